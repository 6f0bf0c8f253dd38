"""Loads models from files, runs, directories and the zoo."""

import collections
from collections.abc import Iterable
from pathlib import Path

from jaxtransfer.errors import InputError
from jaxtransfer.models.deserialization import read_model
from jaxtransfer.models.model import Model
from jaxtransfer.models.run import Run
from jaxtransfer.networks import Torso
from jaxtransfer.storage import files
from jaxtransfer.storage.locations import locate_model, locate_models

type Source = Model | Run | files.PathLike


def load_model(source: Source, torso: Torso | str | None = None) -> Model:
    """Loads a model file, a run's model or `zoo:GAME`.

    Args:
        source: Any of those, or a `Model`.
        torso: The Flax module of a model that was trained with a custom torso, or `module:name`.

    Returns:
        The model. One that was given as a `Model` is marked as edited if its weights have changed.
    """
    if isinstance(source, Model):
        return source.record_edits()
    if isinstance(source, Run):
        return load_model(source.path, torso or source.torso)
    return read_model(*locate_model(source), torso)


def list_sources(sources: Source | Iterable[Source]) -> list[Source]:
    """Returns one source, or several, as a list that is not empty."""
    if isinstance(sources, str) or not isinstance(sources, Iterable):
        return [sources]
    if listed := list(sources):
        return listed
    raise InputError(
        "sources must not be empty. Pass a model file, a run directory, zoo:GAME or zoo."
    )


def load_sources(
    sources: Source | Iterable[Source],
    target: str,
    torso: Torso | str | None = None,
    excluded_directory: Path | None = None,
) -> list[Model]:
    """Loads every distinct model that `sources` name.

    Args:
        sources: Models, model files, runs, directories of those, `zoo:GAME` or `zoo`.
        target: The game whose model `zoo` excludes.
        torso: The Flax module of sources that have a custom torso.
        excluded_directory: The search of a directory does not enter this one.

    Returns:
        The models, ordered by name. Names that would be equal get a part of the hash as a suffix.
    """
    models = []
    for source in list_sources(sources):
        if isinstance(source, Model | Run):
            models.append(load_model(source, torso))
        else:
            locations = locate_models(source, target, excluded_directory)
            models += [read_model(path, name, torso) for path, name in locations]
    by_hash: dict[str, Model] = {}
    for model in sorted(models, key=lambda model: model.name):
        by_hash.setdefault(model.hash, model)
    name_counts = collections.Counter(model.name for model in by_hash.values())
    distinct = (
        model.with_name(f"{model.name}@{model_hash[:6]}") if name_counts[model.name] > 1 else model
        for model_hash, model in by_hash.items()
    )
    return sorted(distinct, key=lambda model: model.name)
