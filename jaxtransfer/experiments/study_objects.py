"""Reads a study that holds Python objects: the user's code, and `Model` or `Run` sources."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtransfer.config import user_code
from jaxtransfer.experiments import grid
from jaxtransfer.experiments.request import ExperimentRequest, get_relative_name, get_request_name
from jaxtransfer.storage import files


def read_study_with_objects(
    study: files.PathLike | Mapping[str, Any], changes: Mapping[str, Any] | None
) -> ExperimentRequest:
    """Applies `grid.read_study`, with each object replaced by a name that stands for it."""
    table = user_code.replace_objects(study) if isinstance(study, Mapping) else {}
    overrides = user_code.replace_objects(changes or {})
    sources = (table | overrides).get("sources")
    objects = {}
    if sources is not None:
        listed = list(sources) if isinstance(sources, list | tuple) else [sources]
        names = [item if isinstance(item, str) else get_request_name(item) for item in listed]
        objects = {
            name: item for name, item in zip(names, listed, strict=True) if hasattr(item, "torso")
        }
        overrides["sources"] = names
    torsos = [source.torso for source in objects.values() if source.torso]
    if torsos and not (table | overrides).keys() & {"torso", "grid.torso"}:
        overrides["torso"] = user_code.to_reference(torsos[0])
    request = grid.read_study(table if isinstance(study, Mapping) else study, overrides)
    base_directory = request.base_directory
    assert base_directory
    named_objects = {
        get_relative_name(grid.resolve_source_path(name, base_directory), base_directory): source
        for name, source in objects.items()
    }
    return dataclasses.replace(request, sources={**request.sources, **named_objects})
