"""Copies a model's network into a config, except in the keys that are explicit."""

from collections.abc import Sequence

from jaxtransfer.config import Config, NetworkConfig, presets, tables, user_code
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.models.model import Model

SHAPE_KEYS = tuple(
    f"network.{key}" for key in ("columns", "join", "centre", "head.hidden", "head.norm")
)
"""The keys that a strategy may reshape."""

_ALGORITHM_KEYS = tuple(
    f"network.head.{key}"
    for key in ("kind", "atoms", "v_min", "v_max", "dueling", "baseline", "noise", "output_gain")
)


def get_network_values(network: NetworkConfig) -> tables.Table:
    return tables.flatten_table(network.to_dict(), "network.")


def with_network(config: Config, network: NetworkConfig) -> Config:
    """Returns `config` with `network`, except in the keys that are explicit.

    A preset other than the default names an algorithm, so it keeps its own head.
    """
    if config.network != network:
        config = config.with_defaults(_get_inherited_values(config, network))
    if config.torso and not config.network.is_custom:
        return config.derive({"torso": None})  # It belongs to other sources.
    return config


def with_custom_torso(config: Config) -> Config:
    """Returns `config` with a custom torso in place of the layers before the head."""
    if config.network.is_custom:
        return config
    return config.derive({"network.columns": [[{"kind": "custom"}]], "network.join": []})


def check_torso_is_used(config: Config, sources: Sequence[Model]) -> None:
    """A graft has the torso of its source, so `config.torso` would otherwise be ignored."""
    if config.torso and not any(source.card.network.is_custom for source in sources):
        names = join_phrases([source.name for source in sources])
        raise InputError(
            f"torso={user_code.get_name(config.torso)} requires a source that was trained with it, "
            f"but each has a built-in torso: {names}."
        )


def _get_inherited_values(config: Config, network: NetworkConfig) -> tables.Table:
    values = get_network_values(network)
    keeps_algorithm = (
        config.preset != presets.DEFAULT_PRESET
        or any(map(config.is_explicit, _ALGORITHM_KEYS))
        or config.replay is None
        or network.head.kind == "policy"
    )
    if keeps_algorithm:
        values = {key: values[key] for key in values if key not in _ALGORITHM_KEYS}
    return values
