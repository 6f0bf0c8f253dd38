"""Reads Dopamine checkpoints: `ckpt.N` of its JAX agents and `tf_ckpt-N` of its TensorFlow ones."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtransfer.importers import base, numbered_layers, safe_pickle
from jaxtransfer.importers.base import CheckpointError, ExternalCheckpoint, LayerParams
from jaxtransfer.pytrees import unflatten_params

_DEFAULT_CONFIG = {
    "env.sticky_actions": 0.25,
    "env.noop_max": 0,
    "env.fire_on_reset": False,
    "env.stack_padding": "zeros",
}

_TENSORFLOW_ENVIRONMENT = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
"""Environment variables that suppress the log output of `import tensorflow`."""


def read_jax_checkpoint(content: bytes) -> ExternalCheckpoint:
    """Reads the online network from the pickled bundle of a JAX agent."""
    with base.convert_parse_errors():
        bundle = safe_pickle.load_pickle(content)
        if not isinstance(bundle, dict) or not bundle.keys() & {"online_params", "training_steps"}:
            raise CheckpointError(base.UNKNOWN_FORMAT)
        if "online_params" not in bundle:
            raise CheckpointError(
                "it has no online_params. For a TensorFlow agent, pass tf_ckpt-N from the same "
                "directory"
            )
        variables = safe_pickle.as_dict(bundle["online_params"])
        # Flax before Linen has no "params" level.
        pickled_params = safe_pickle.as_dict(variables.get("params", variables))
        params = {
            name: _decode_layer(pickled_params[name])
            for name in numbered_layers.sort_layer_names(pickled_params)
        }
        return _build_checkpoint("Dopamine (JAX)", params, bundle.get("training_steps"))


def _decode_layer(pickled_layer: Any) -> LayerParams:
    leaves = safe_pickle.as_dict(pickled_layer)
    return {name: safe_pickle.as_array(leaf) for name, leaf in leaves.items()}


def read_tensorflow_checkpoint(content_by_suffix: Mapping[str, bytes]) -> ExternalCheckpoint:
    """Reads the online network from the index and data files of a TensorFlow checkpoint."""
    for name, value in _TENSORFLOW_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    tensorflow = base.import_optional_module("tensorflow")
    # TensorFlow would interpret the original path as a glob pattern, so it reads copies.
    with tempfile.TemporaryDirectory() as directory:
        for suffix, content in content_by_suffix.items():
            Path(directory, f"copy{suffix}").write_bytes(content)
        with base.convert_parse_errors():
            reader = tensorflow.train.load_checkpoint(str(Path(directory, "copy")))
            # Optimizer slot variables are one level deeper, as in Online/Conv/weights/Adam.
            flat_params = {
                name.removeprefix("Online/"): reader.get_tensor(name)
                for name in reader.get_variable_to_shape_map()
                if name.startswith("Online/") and name.count("/") == 2
            }
            if not flat_params:
                raise CheckpointError(
                    "it has no variables in the scope Online, so it is not a Dopamine checkpoint"
                )
            return _build_checkpoint("Dopamine (TensorFlow)", unflatten_params(flat_params))


def _build_checkpoint(
    library: str, params: Mapping[str, LayerParams], steps: int | None = None
) -> ExternalCheckpoint:
    layers = numbered_layers.extract_layers(params)
    ranks = [layer["kernel"].ndim for layer in layers]
    if ranks not in ([4, 4, 4, 2, 2], [4, 4, 4, 2, 2, 2]):
        raise CheckpointError(
            f"the kernel ranks {ranks} do not match Dopamine's DQN, Rainbow, QR-DQN or IQN network"
        )
    stored_config: dict[str, Any] = {"steps": steps}
    value_layer = None
    embedding_layer = None
    if len(layers) == 6 and len(layers[5]["kernel"]) == len(layers[4]["kernel"]):
        # Dueling: the last two layers have the same input, the hidden layer.
        value_layer = layers.pop()
        stored_config["network.head.atoms"] = len(value_layer["bias"])
    elif len(layers) == 6:
        embedding_layer = layers.pop(3)
        stored_config["network.head.kind"] = "implicit"
        stored_config["network.head.cosines"] = len(embedding_layer["kernel"])
    return ExternalCheckpoint(
        library,
        layers,
        stored_config,
        _DEFAULT_CONFIG,
        padding="same",
        init="xavier",
        value_layer=value_layer,
        embedding_layer=embedding_layer,
    )
