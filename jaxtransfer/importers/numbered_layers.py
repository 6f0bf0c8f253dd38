"""Orders the layers that Flax and TensorFlow name automatically: `Conv_0`, `Conv_1`, `Dense_0`."""

import re
from collections.abc import Iterable, Mapping

from jaxtransfer.importers.base import CheckpointError, LayerParams

_LAYER_TYPES = ("Conv", "Dense", "NoisyNetwork", "dense", "fully_connected")
_PARAM_NAMES = {"weights": "kernel", "biases": "bias", "kernel_mu": "kernel", "bias_mu": "bias"}


def extract_layers(params: Mapping[str, LayerParams]) -> list[LayerParams]:
    """Returns the layers in forward-pass order, with the parameter names of `LayerParams`."""
    return [
        {_PARAM_NAMES.get(name, name): array for name, array in params[layer_name].items()}
        for layer_name in sort_layer_names(params)
    ]


def sort_layer_names(names: Iterable[str]) -> list[str]:
    """Sorts `names` into forward-pass order.

    Flax before Linen used one counter for all layer types, as in `Conv_2`, `Dense_3`.
    """
    return sorted(names, key=_get_sort_key)


def _get_sort_key(name: str) -> tuple[int, int]:
    match = re.fullmatch(rf"({'|'.join(_LAYER_TYPES)})(?:_(\d+))?", name)
    if not match:
        raise CheckpointError(
            f"layer {name} has an unsupported type. Supported types: {', '.join(_LAYER_TYPES)}"
        )
    return _LAYER_TYPES.index(match[1]), int(match[2] or 0)
