"""Reads the `.cleanrl_model` files of CleanRL's DQN and C51, in PyTorch and in JAX."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from jaxtransfer.importers import base, numbered_layers, pytorch
from jaxtransfer.importers.base import CheckpointError, ExternalCheckpoint, LayerParams

_FLAX_ARRAY_CODE = 1  # The msgpack extension type of arrays in `flax.serialization`.


def read_torch_checkpoint(content: bytes) -> ExternalCheckpoint:
    """Reads a file that `torch.save` wrote."""
    state_dict, args = _split_weights_and_args(pytorch.load_arrays(content))
    has_known_keys = all(key.startswith("network.") or key == "atoms" for key in state_dict)
    if not state_dict or not has_known_keys:
        raise CheckpointError(base.UNKNOWN_FORMAT)
    if "atoms" in state_dict:
        support = state_dict["atoms"]
        support_args = {"v_min": float(support[0]), "v_max": float(support[-1])}
        args = support_args | {"n_atoms": len(support)} | args
    layers = pytorch.extract_layers(state_dict, ["network"])
    return _build_checkpoint("CleanRL (PyTorch)", layers, args, init="uniform")


def read_jax_checkpoint(content: bytes) -> ExternalCheckpoint:
    """Reads a file that `flax.serialization.to_bytes` wrote."""
    with base.convert_parse_errors():
        payload = msgpack.unpackb(content, ext_hook=_decode_flax_extension)
        variables, args = _split_weights_and_args(payload)
        if variables.keys() != {"params"}:
            raise CheckpointError(base.UNKNOWN_FORMAT)
        layers = numbered_layers.extract_layers(variables["params"])
        return _build_checkpoint("CleanRL (JAX)", layers, args, init="lecun")


def _decode_flax_extension(code: int, data: bytes) -> np.ndarray | None:
    """Decodes an array, and returns None for every other extension type."""
    if code != _FLAX_ARRAY_CODE:
        return None
    shape, dtype, buffer = msgpack.unpackb(data)
    return np.frombuffer(buffer, dtype).reshape(shape)


def _split_weights_and_args(payload: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the weights and the training script's arguments, which only C51 saves."""
    if not isinstance(payload, dict):
        raise CheckpointError(base.UNKNOWN_FORMAT)
    return payload.get("model_weights", payload), payload.get("args", {})


def _build_checkpoint(
    library: str, layers: list[LayerParams], args: Mapping[str, Any], init: str
) -> ExternalCheckpoint:
    stored_config = base.SCALAR_HEAD | {"steps": args.get("total_timesteps")}
    if "n_atoms" in args:
        stored_config |= {
            "network.head.kind": "categorical",
            "network.head.atoms": args["n_atoms"],
            "network.head.v_min": args["v_min"],
            "network.head.v_max": args["v_max"],
        }
    env_id = args.get("env_id")
    default_config = dict(base.ATARI_WRAPPER_CONFIG)
    if env_id and not env_id.endswith("-v4"):
        default_config["env.sticky_actions"] = 0.25
    if env_id and "NoFrameskip" not in env_id:
        # The wrappers' frame skip of 4 multiplies the environment's own frame skip of 4.
        default_config["env.frame_skip"] = 16
    return ExternalCheckpoint(
        library, layers, stored_config, default_config, init=init, env_id=env_id
    )
