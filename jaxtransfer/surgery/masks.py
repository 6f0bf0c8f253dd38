"""Boolean masks over units, for freezing them and for scaling their updates."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxtransfer.config.transfer import TuningConfig
from jaxtransfer.errors import InputError
from jaxtransfer.pytrees import Params, flatten_params, unflatten_params
from jaxtransfer.wiring import Wiring

type Mask = Mapping[str, np.ndarray]
"""By layer path, one boolean for each output of the layer."""


def get_frozen_mask(wiring: Wiring, transferred_mask: Mask, tuning: TuningConfig) -> Mask:
    """Computes which units are frozen when training starts.

    Args:
        wiring: The network's wiring.
        transferred_mask: True for the transferred units.
        tuning: Gives `freeze_layers`, `freeze_units` and `freeze_indices`.

    Returns:
        True for all units of `freeze_layers`, for the transferred units of `freeze_units`, and for
        the units in `freeze_indices`.

    Raises:
        InputError: If a pattern matches no layer, `freeze_units` matches no transferred unit, or
            an index is out of range.
    """
    fully_frozen = wiring.match_layers(tuning.freeze_layers, "tuning.freeze_layers")
    partly_frozen = wiring.match_layers(tuning.freeze_units, "tuning.freeze_units")
    if partly_frozen and not any(transferred_mask[path].any() for path in partly_frozen):
        raise InputError(
            f"tuning.freeze_units={','.join(tuning.freeze_units)} matches no layer with "
            "transferred units."
        )
    frozen = {
        path: (transferred_mask[path] & (path in partly_frozen)) | (path in fully_frozen)
        for path in wiring.layers
    }
    for pattern, indices in tuning.freeze_indices:
        for path in wiring.match_layers([pattern], "tuning.freeze_indices"):
            frozen[path] |= _get_index_mask(wiring, path, indices)
    return frozen


def _get_index_mask(wiring: Wiring, path: str, indices: Sequence[int]) -> np.ndarray:
    """An output layer's unit is an action, with all of its atoms."""
    if not wiring.layers[path].outputs:
        raise InputError(
            f"tuning.freeze_indices: {path} is a custom torso, which has no indexed units. "
            "Use tuning.freeze_layers."
        )
    units = np.array([unit for _, unit, _ in wiring.list_outputs(path)])
    if max(indices) > units.max():
        raise InputError(
            f"tuning.freeze_indices: index {max(indices)} must be from 0 to {units.max()} "
            f"in {path}."
        )
    return np.isin(units, indices)


def broadcast_mask(mask: Mask, params: Params) -> Params:
    """Converts `mask` to a tree with the structure of `params`.

    Args:
        mask: A mask for each layer of `params`.
        params: The parameters, of which only the ranks are used.

    Returns:
        Boolean leaves that broadcast against those of `params`. A uniform mask becomes a scalar.
    """

    def get_leaf_mask(path: str, ndim: int) -> np.ndarray:
        layer_mask = next(mask[layer] for layer in mask if path.startswith(f"{layer}/"))
        if layer_mask.all() or not layer_mask.any():
            return layer_mask[0]
        return np.expand_dims(layer_mask, tuple(range(ndim - 1)))

    return unflatten_params(
        {path: get_leaf_mask(path, leaf.ndim) for path, leaf in flatten_params(params).items()}
    )
