"""The layout of stored frames.

A TPU pads the last two axes of an array to tiles of 8 x 128, so an 84 x 84 frame of 7,056 bytes
would occupy 11,264. There, frames are flattened and cut into whole tiles: 56 x 128, or 7,168 bytes.
"""

import dataclasses
import math

import chex
import jax
import jax.numpy as jnp

from jaxtransfer.runtime import accelerators

_TILE_ROWS = 8
_TILE_COLUMNS = 128
_TILE_SIZE = _TILE_ROWS * _TILE_COLUMNS
_MIN_TILED_FRAME_SIZE = 4 * _TILE_SIZE  # Bounds the padding at a quarter of the frame.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TiledFrames:
    """Flattened frames, each padded with zeros to whole tiles.

    Attributes:
        tiles: `[..., rows, 128]`, where `rows` is a multiple of 8.
        frame_shape: The original shape of a frame, which is static.
    """

    tiles: jax.Array
    frame_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


type StoredFrames = jax.Array | TiledFrames


def allocate_frames(batch_shape: tuple[int, ...], frame_spec: jax.ShapeDtypeStruct) -> StoredFrames:
    """Allocates frames of zeros, in the layout of the platform that is being traced.

    Args:
        batch_shape: The leading axes.
        frame_spec: The shape and dtype of one frame.

    Returns:
        `TiledFrames` for large frames on a TPU, and otherwise `[*batch_shape, *frame_spec.shape]`.
    """
    is_tpu = accelerators.get_traced_platform() == accelerators.TPU
    if not is_tpu or frame_spec.size < _MIN_TILED_FRAME_SIZE:
        return jnp.zeros((*batch_shape, *frame_spec.shape), frame_spec.dtype)
    row_count = math.ceil(frame_spec.size / _TILE_SIZE) * _TILE_ROWS
    tiles = jnp.zeros((*batch_shape, row_count, _TILE_COLUMNS), frame_spec.dtype)
    return TiledFrames(tiles, frame_spec.shape)


def encode_frames(frames: jax.Array, like: StoredFrames) -> StoredFrames:
    """Converts frames to a stored layout.

    Args:
        frames: `[..., *frame_shape]`.
        like: Stored frames with the same `frame_shape`.

    Returns:
        `frames` in the layout of `like`.
    """
    if not isinstance(like, TiledFrames):
        return frames
    chex.assert_shape(frames, (..., *like.frame_shape))
    batch_shape = frames.shape[: -len(like.frame_shape)]
    flat = frames.reshape(math.prod(batch_shape), -1)
    flat = jnp.pad(flat, [(0, 0), (0, -flat.shape[1] % _TILE_SIZE)])
    return TiledFrames(flat.reshape(*batch_shape, -1, _TILE_COLUMNS), like.frame_shape)


def decode_frames(frames: StoredFrames) -> jax.Array:
    """Inverts `encode_frames`.

    Args:
        frames: Frames in either layout.

    Returns:
        `[..., *frame_shape]`.
    """
    if not isinstance(frames, TiledFrames):
        return frames
    batch_shape = frames.tiles.shape[:-2]
    flat = frames.tiles.reshape(*batch_shape, -1)
    flat = flat[..., : math.prod(frames.frame_shape)]
    return flat.reshape(*batch_shape, *frames.frame_shape)
