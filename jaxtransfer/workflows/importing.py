"""Imports another library's checkpoint as a model."""

import contextlib
import logging
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtransfer import importers
from jaxtransfer.config import games, tables
from jaxtransfer.errors import InputError
from jaxtransfer.models.model import Model
from jaxtransfer.storage import files, hub

_logger = logging.getLogger(__name__)


def import_model(
    file: files.PathLike,
    game: str,
    changes: Mapping[str, Any] | None = None,
    *,
    out: files.PathLike | None = None,
    vec_normalize: files.PathLike | None = None,
) -> Model:
    """Imports the online network of a Stable-Baselines3, CleanRL or Dopamine agent.

    No code in the file is executed. Config values that the file does not store take its library's
    defaults, and a logged warning lists them.

    Args:
        file: A `.zip`, a `.cleanrl_model`, a `ckpt.N` or a `tf_ckpt-N`, or `hf://ORG/REPO/FILE`.
        game: The game on which the agent was trained.
        changes: Overrides of the library's defaults, by dotted key: the protocol's `env` keys,
            `network.head.kind`, `network.head.v_min`, `network.head.v_max` and `steps`.
        out: A path at which to save the model. A file with different content is not overwritten.
        vec_normalize: The file that `VecNormalize.save` wrote, for an agent trained under it.

    Returns:
        A model that computes the same outputs as the agent's network.

    Raises:
        InputError: If `file` is corrupt or unsupported, or contradicts `game` or `changes`.
    """
    result = import_checkpoint(file, game, changes or {}, out, vec_normalize)
    if result.assumed_config:
        assignments = ", ".join(f"{key}={value}" for key, value in result.assumed_config.items())
        _logger.warning(
            "Using the defaults of %s for values that %s does not store: %s.",
            result.library,
            file,
            assignments,
        )
    return result.model


def import_checkpoint(
    file: files.PathLike,
    game: str,
    overrides: Mapping[str, Any],
    out: files.PathLike | None,
    vec_normalize: files.PathLike | None = None,
) -> importers.ImportResult:
    """Implements `import_model`, and returns the assumed config instead of logging it."""
    game = games.resolve_game(game)
    output_path = None if out is None else files.as_path(out)
    if output_path:
        files.check_output_file("out", output_path)
    checkpoint = importers.read_checkpoint(_locate_file(file))
    if vec_normalize is None and checkpoint.may_be_normalized and hub.is_hub_url(file):
        with contextlib.suppress(InputError):  # Most repositories have no such file.
            vec_normalize = hub.download_file(f"{posixpath.dirname(str(file))}/vec_normalize.pkl")
    if vec_normalize is not None:
        checkpoint = importers.read_vec_normalize(_locate_file(vec_normalize), checkpoint)
    name = str(file if hub.is_hub_url(file) else files.as_path(file))
    result = importers.convert_checkpoint(checkpoint, game, tables.flatten_table(overrides), name)
    if output_path:
        files.check_no_overwrite("out", output_path, result.model.to_bytes())
        if not output_path.exists():
            result.model.save(output_path)
    return result


def _locate_file(file: files.PathLike) -> Path:
    return hub.download_file(str(file)) if hub.is_hub_url(file) else files.as_path(file)
