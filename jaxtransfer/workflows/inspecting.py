"""Describes a preset, a model or a run."""

import os
from typing import TYPE_CHECKING, Any

from jaxtransfer.config import Config, presets, tables
from jaxtransfer.errors import make_unknown_name_error
from jaxtransfer.models.run import Run
from jaxtransfer.storage import files
from jaxtransfer.storage.locations import is_named_model
from jaxtransfer.storage.run import is_run
from jaxtransfer.training.configuration import preset

if TYPE_CHECKING:  # Only a model needs JAX.
    from jaxtransfer.models.loading import Source
    from jaxtransfer.networks import Torso

_HIDDEN_KEYS = ("game", "preset", "explicit_keys")


def inspect(subject: "Source", torso: "Torso | str | None" = None) -> dict[str, Any]:
    """Describes a preset, a run or a model.

    Args:
        subject: A preset's name, a run or its directory, a model or its file, or `zoo:GAME`.
        torso: The Flax module of a model that has a custom torso.

    Returns:
        What the command prints with `--json`. Its `kind` is `preset`, `run` or `model`.
    """
    if isinstance(subject, str | os.PathLike) and not is_named_model(subject):
        path = files.as_path(subject)
        if is_run(path):
            subject = Run(path)
        elif isinstance(subject, str) and subject.lower() in presets.list_presets():
            return _describe_preset(subject.lower())
        elif isinstance(subject, str) and not (path.exists() or set(subject) & set("./\\")):
            raise make_unknown_name_error("preset, model or run", subject, presets.list_presets())
    if isinstance(subject, Run):
        return {"kind": "run"} | subject.summary() | {"config": subject.config.to_dict()}

    from jaxtransfer.models.loading import load_model

    return {"kind": "model"} | load_model(subject, torso).summary()


def _describe_preset(name: str) -> dict[str, Any]:
    values = tables.flatten_table(preset(name, game="Pong").to_dict())
    keys = {
        key: {"value": values.get(key), "meaning": description}
        for key, description in Config.get_descriptions().items()
        if key not in _HIDDEN_KEYS and (key in values or key.startswith("agent."))
    }
    return {"kind": "preset", "name": name, "keys": keys}
