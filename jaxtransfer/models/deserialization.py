"""Builds a `Model` from its file."""

from pathlib import Path
from typing import Any

from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.models.model import Model
from jaxtransfer.models.torsos import resolve_torso
from jaxtransfer.networks import Torso
from jaxtransfer.pytrees import Params, find_shape_mismatches, flatten_params, unflatten_params
from jaxtransfer.storage import damage
from jaxtransfer.storage.model_file import TEACHER_KEY, read_model_file


def read_model(path: Path, name: str, torso: Torso | str | None = None) -> Model:
    """Opens a model file, and checks its weights against its network. It runs no stored code."""
    metadata, leaves = read_model_file(path)
    damage.check_finite(path, leaves)

    def build_model(table: Any, params: Params, teacher: Model | None = None) -> Model:
        try:
            metadata = ModelMetadata.parse(table)
        except InputError as error:
            raise InputError(f"{path} has damaged metadata. {error}") from None
        module = resolve_torso(torso) if metadata.network.is_custom else None
        model = Model(metadata, params, name, module, teacher)
        expected = flatten_params(model.network.param_shapes)
        if mismatches := find_shape_mismatches(expected, flatten_params(params)):
            raise InputError(
                f"The weights in {path} do not match its network. {join_phrases(mismatches)}."
            )
        return model

    params = unflatten_params(leaves)
    teacher = None
    if TEACHER_KEY in metadata:
        teacher = build_model(metadata.pop(TEACHER_KEY), params.pop(TEACHER_KEY, {}))
    return build_model(metadata, params, teacher).with_card()
