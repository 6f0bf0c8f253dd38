"""Pins the user's code of an experiment, and carries it to worker processes."""

import base64
import dataclasses
import functools
import pickle

from jaxtransfer.config import Config, user_code
from jaxtransfer.executors.serialization import serialize_by_value
from jaxtransfer.experiments.request import ExperimentRequest
from jaxtransfer.storage.specs import Variant


def pin_request(request: ExperimentRequest, may_import: bool = True) -> ExperimentRequest:
    """Returns `request` with its references pinned, and with their objects in `code`.

    Args:
        request: The user's request. What is in its `code` keeps its digest.
        may_import: False leaves the modules that are not loaded to the planning subprocess, since
            importing one could initialize an accelerator.
    """
    user_code.add_objects(request.code)
    code = dict(request.code)

    @functools.cache
    def pin_reference(key: str, reference: str) -> str:
        if reference in request.code or not (may_import or user_code.is_loaded(reference)):
            return reference
        pinned = user_code.pin_reference(key, reference, request.base_directory)
        code[pinned] = user_code.get_object(pinned)
        return pinned

    def pin_config(config: Config) -> Config:
        references = user_code.get_references(config)
        return config.derive({key: pin_reference(key, references[key]) for key in references})

    def pin_variant(variant: Variant) -> Variant:
        config = pin_config(variant.config)
        references = user_code.get_references(config)
        grid = {key: references.get(key, value) for key, value in variant.grid.items()}
        return Variant(config=config, grid=grid)

    changes = {
        "variants": tuple(map(pin_variant, request.spec.variants)),
        "trained_sources": tuple(map(pin_config, request.spec.trained_sources)),
    }
    if not may_import:
        for reference, value in code.items():
            _serialize_object(reference, value)
    return dataclasses.replace(request, spec=request.spec.model_copy(update=changes), code=code)


def serialize_worker_code(request: ExperimentRequest) -> str:
    """Returns the code of a pinned `request` as text for `load_worker_code`, or "" if it has none.

    Raises:
        UserCodeError: If an object cannot be pickled.
    """
    if not request.code:
        return ""
    pickles = {name: _serialize_object(name, value) for name, value in request.code.items()}
    return base64.b64encode(pickle.dumps((pickles, request.torso_reference))).decode()


@functools.lru_cache(maxsize=1)
def load_worker_code(text: str) -> str | None:
    """Adds the code that this worker's scheduler has sent, and returns the torso's reference."""
    pickles, torso_reference = pickle.loads(base64.b64decode(text))
    user_code.add_objects({name: pickle.loads(content) for name, content in pickles.items()})
    return torso_reference


def _serialize_object(reference: str, value: object) -> bytes:
    try:
        return serialize_by_value(value)
    except Exception as error:  # `__reduce__` may raise any type.
        raise user_code.UserCodeError(
            f"{user_code.get_name(reference)} cannot be sent to a worker process: {error}. "
            'Use executor="in-process".'
        ) from error
