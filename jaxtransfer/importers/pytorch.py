"""Reads PyTorch files, and converts PyTorch's weight layouts to Flax's."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtransfer.importers import base
from jaxtransfer.importers.base import CheckpointError, LayerParams


def load_arrays(content: bytes) -> Any:
    """Deserializes the output of `torch.save` with `weights_only=True`, so no stored code runs.

    Args:
        content: The bytes of the file.

    Returns:
        The saved object, with float32 NumPy arrays in place of the tensors in its dictionaries.
    """
    torch = base.import_optional_module("torch")

    def convert_tensors(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert_tensors(item) for key, item in value.items()}
        return value.detach().float().numpy() if isinstance(value, torch.Tensor) else value

    try:
        payload = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            "it contains objects that cannot be loaded without executing stored code. "
            "Save a state_dict() instead"
        ) from None
    except RuntimeError as error:
        if "maximum supported version" in str(error):
            raise base.make_version_error("of torch.save", "PyTorch") from None
        raise
    return convert_tensors(payload)


def extract_layers(
    state_dict: Mapping[str, np.ndarray], module_names: Sequence[str]
) -> list[LayerParams]:
    """Converts the convolutions and dense layers of the given modules to Flax's layout.

    Args:
        state_dict: Arrays by dotted parameter name.
        module_names: The dotted names of the modules, in forward-pass order.

    Returns:
        The layers, ordered by `module_names` and then by their position in `state_dict`.
    """
    keys = [key for module in module_names for key in state_dict if key.startswith(f"{module}.")]
    layers: list[LayerParams] = []
    for key in keys:
        layer_name, _, param_name = key.rpartition(".")
        if param_name == "bias":
            continue
        weight = state_dict[key]
        bias_key = f"{layer_name}.bias"
        if param_name != "weight" or weight.ndim not in (2, 4) or bias_key not in state_dict:
            raise CheckpointError(f"layer {layer_name} must be a Conv2d or Linear with a bias")
        if weight.ndim == 4:
            kernel = weight.transpose(2, 3, 1, 0)
        elif layers and layers[-1]["kernel"].ndim == 4:
            # PyTorch flattens feature maps in CHW order, and Flax in HWC order.
            channel_count = len(layers[-1]["bias"])
            weight_by_channel = weight.reshape(len(weight), channel_count, -1)
            kernel = weight_by_channel.transpose(2, 1, 0).reshape(-1, len(weight))
        else:
            kernel = weight.T
        layers.append({"kernel": kernel, "bias": state_dict[bias_key]})
    return layers
