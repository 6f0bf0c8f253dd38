"""Converts the observations of a Gymnasium space to frames, or rejects them with the cause."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxtransfer.envs.base import MIN_IMAGE_SIZE
from jaxtransfer.errors import InputError

_MAX_FRAME_SIZE = 2**24
_ONE_HOT_SPACES = (spaces.Discrete, spaces.MultiDiscrete)


class ObservationEncoder:
    """Keeps the shape of a `Box`, and flattens any other space, with one-hot discrete values.

    Args:
        space: The observation space.
        transpose_images: Whether to move the other axes of an image behind its rows and columns.

    Raises:
        InputError: If `space` has no fixed size, or is empty or too large.
    """

    def __init__(self, space: spaces.Space[Any], transpose_images: bool) -> None:
        size = _count_values(space, "observation_space")
        if not 0 < size <= _MAX_FRAME_SIZE:
            raise InputError(
                f"observation_space has {size:,} values, but must have 1 to {_MAX_FRAME_SIZE:,}."
            )
        self.frame_shape: tuple[int, ...] = (size,)
        self.frame_dtype = "float32"
        self.has_unit_range = False
        self._space = space
        self._row_axis = 0
        if not (isinstance(space, spaces.Box) and len(space.shape) > 1):
            return
        self.frame_shape = space.shape
        self.has_unit_range = bool((space.low == 0).all() and (space.high == 1).all())
        if space.dtype == np.uint8:
            self.frame_dtype = "uint8"
        if transpose_images and (space.dtype == np.uint8 or self.has_unit_range):
            self._row_axis = _find_row_axis(space.shape)
        if self._row_axis:
            image_shape = space.shape[self._row_axis : self._row_axis + 2]
            self.frame_shape = (*image_shape, size // math.prod(image_shape))

    def encode_observation(self, observation: Any) -> np.ndarray:
        """Returns a new array, since an environment may overwrite the one that it has returned."""
        frame = _encode_value(self._space, observation, "observation", self.frame_dtype)
        if self._row_axis:
            frame = np.moveaxis(frame, (self._row_axis, self._row_axis + 1), (0, 1))
        return frame.reshape(self.frame_shape)


def convert_array(value: Any, shape: tuple[int, ...], dtype: Any, name: str) -> np.ndarray:
    """Returns a copy of `value` with `shape` and `dtype`.

    Raises:
        InputError: If more than axes of size 1, or the rounding of floats, would change.
    """
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be numeric, but has type {type(value).__name__}.")
    if array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise InputError(f"{name} has shape {array.shape}, expected {shape}.")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(dtype)
    is_valid = np.isfinite(converted) if converted.dtype.kind == "f" else converted == array
    if not is_valid.all():
        raise InputError(
            f"{name} has the value {array[~is_valid][0]}, which is not a finite {converted.dtype}."
        )
    return converted.reshape(shape)


def _find_row_axis(shape: tuple[int, ...]) -> int:
    """Returns the first of the two adjacent axes that form the largest image, or 0 for a grid."""
    sizes = [min(shape[axis : axis + 2]) for axis in range(len(shape) - 1)]
    return sizes.index(max(sizes)) if max(sizes) >= MIN_IMAGE_SIZE else 0


def _get_subspaces(space: Any) -> dict[Any, spaces.Space[Any]]:
    """Returns the children of a `Dict` by key, or those of a `Tuple` by index."""
    return space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))


def _count_values(space: spaces.Space[Any], name: str) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        subspaces = _get_subspaces(space).items()
        return sum(_count_values(subspace, f"{name}[{key!r}]") for key, subspace in subspaces)
    try:
        return int(spaces.flatdim(space))
    except (NotImplementedError, ValueError):
        raise InputError(
            f"{name} is a {type(space).__name__}, which has no encoding of a fixed size. "
            "Encode or remove it with an ObservationWrapper."
        ) from None


def _encode_value(space: Any, value: Any, name: str, dtype: str) -> np.ndarray:
    """Encodes like `spaces.flatten`, which would truncate floats and ignore undeclared keys."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return convert_array(value, space.shape, dtype, name)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        subspaces = _get_subspaces(space)
        values = value if isinstance(value, Mapping) else dict(enumerate(value))
        if values.keys() != subspaces.keys():
            raise InputError(f"{name} has the keys {list(values)}, expected {list(subspaces)}.")
        parts = [
            _encode_value(subspace, values[key], f"{name}[{key!r}]", dtype).ravel()
            for key, subspace in subspaces.items()
        ]
        return np.concatenate([np.zeros(0, dtype), *parts])
    if isinstance(space, _ONE_HOT_SPACES):
        value = convert_array(value, space.shape or (), space.dtype, name)
        if value not in space:
            raise InputError(f"{name}={value} is not in {space}.")
    return np.asarray(spaces.flatten(space, value), dtype)
