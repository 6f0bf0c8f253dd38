"""Pins the user's code in a config, and compares it with the code of stored runs."""

import operator
from collections.abc import Iterable
from pathlib import Path

from jaxtransfer.config import Config, user_code
from jaxtransfer.config.run import TRANSFER_SECTIONS
from jaxtransfer.errors import InputError


def pin_config(config: Config) -> Config:
    """Returns `config` with each reference pinned. It imports, so `config` must be the user's."""
    references = user_code.get_references(config)
    return config.derive({key: user_code.pin_reference(key, references[key]) for key in references})


def check_same_code(directory: Path, stored: Config, requested: Config, has_graft: bool) -> None:
    """Raises an `InputError` unless a run resumes with the code that it was started with.

    Args:
        directory: The run's directory.
        stored: The run's config.
        requested: The pinned config of this command.
        has_graft: Whether the run starts from a model, so that `graft.score` may apply.
    """
    references = user_code.get_references(stored) | user_code.get_references(requested)
    for key in references:
        is_used = not key.startswith(TRANSFER_SECTIONS) or (has_graft and key == "graft.score")
        stored_value, requested_value = map(operator.attrgetter(key), (stored, requested))
        if is_used and stored_value != requested_value:
            raise _make_mismatch_error(directory, key, stored_value, requested_value)


def check_unchanged_code(
    directory: Path, stored: Iterable[Config], requested: Iterable[Config]
) -> None:
    """Raises an `InputError` if an experiment requests an edited version of its runs' code.

    Code with another name is another setting, and gets runs of its own.
    """
    stored_references, requested_references = (
        {item for config in configs for item in user_code.get_references(config).items()}
        for configs in (stored, requested)
    )
    replaced = {
        (key, user_code.get_name(reference)): reference
        for key, reference in sorted(stored_references - requested_references)
    }
    for key, reference in sorted(requested_references - stored_references):
        if stored_reference := replaced.get((key, user_code.get_name(reference))):
            raise _make_mismatch_error(directory, key, stored_reference, reference)


def _make_mismatch_error(
    directory: Path, key: str, stored: str | None, requested: str | None
) -> InputError:
    return InputError(
        f"Code mismatch in {directory}: {key}={stored or 'unset'} (stored), "
        f"{key}={requested or 'unset'} (requested). Pass the code that the stored runs were "
        "trained with, or use another output directory. The values of the globals that a function "
        "reads, such as a list that it appends to, are part of its code."
    )
