"""Converts between the user's torso, a Flax module, and its reference in a config."""

from collections.abc import Iterable

from jaxtransfer.config import Config, user_code
from jaxtransfer.networks import Torso


def with_torso(config: Config, torso: Torso | str | None, sources: Iterable[object]) -> Config:
    """Returns `config` with `torso`, or else with its own, or else with that of a source object."""
    if torso is None and config.torso is None:
        torso = next(filter(None, (getattr(source, "torso", None) for source in sources)), None)
    return config if torso is None else config.replace(torso=torso)


def get_torso(reference: str | None) -> Torso | None:
    """Returns the module of a pinned `reference`. A class or a function is called to build it."""
    if reference is None:
        return None
    torso = user_code.get_object(reference)
    if not isinstance(torso, Torso):
        with user_code.report_errors("torso", reference):
            torso = torso()
    if not isinstance(torso, Torso):
        problem = f"must be or return a flax.linen.Module, but gives a {type(torso).__name__}"
        raise user_code.UserCodeError.from_reference("torso", reference, problem)
    return torso


def resolve_torso(torso: Torso | str | None) -> Torso | None:
    """Returns the module for the user's argument `torso`, which may be `module:name`."""
    if torso is None or isinstance(torso, Torso):
        return torso
    return get_torso(user_code.pin_reference("torso", str(user_code.to_reference(torso))))
