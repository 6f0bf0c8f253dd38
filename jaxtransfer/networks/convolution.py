"""Convolutions, reformulated so that matrix products dominate their run time.

If the stride divides the kernel size, space-to-depth moves each stride x stride block of pixels
into the channels: 8x8/4 on 84x84x4 equals 2x2/1 on 21x21x64, and a kernel without overlap becomes
one matrix product. Parameters keep the standard `[rows, columns, inputs, units]` layout.

The packed bytes, the barriers and the custom gradient work around XLA's CPU backend, and only a CPU
uses them.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxtransfer.networks.precision import get_precision, multiply_matrices
from jaxtransfer.runtime import accelerators

_PIXELS_PER_WORD = 4  # uint8 pixels in a uint32.

type _PadWidths = list[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class LazyInputs:
    """Network inputs whose conversion to float32 is deferred to the first layer.

    A convolution can then rearrange uint8 pixels, which moves a quarter of the bytes.

    Attributes:
        states: Frame stacks, `[batch, stack, ...]`.
        gain: Multiplies the inputs, after uint8 pixels are scaled to [0, 1].
        center: Whether to subtract the mean of each state's newest frame.
    """

    states: jax.Array
    gain: float
    center: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """`[batch, rows, columns, channels]`, or `[batch, inputs]` if frames are not images."""
        batch_size, stack_size, *frame_shape = self.states.shape
        if len(frame_shape) < 2:
            return (batch_size, stack_size * math.prod(frame_shape))
        return (batch_size, *frame_shape[:2], stack_size * math.prod(frame_shape[2:]))

    def to_array(self) -> jax.Array:
        """Returns the normalized float32 inputs, of shape `self.shape`."""
        states = self.states
        if len(self.shape) == 4:
            states = jnp.moveaxis(states, 1, 3)
        return self.normalize_values(states.reshape(self.shape))

    def normalize_values(self, values: jax.Array) -> jax.Array:
        """Casts to float32, centers and scales `values`, any batch-major layout of `states`."""
        x = values.astype(jnp.float32)
        if self.center:
            newest_frame = self.states[:, -1].reshape(x.shape[0], -1)
            # Integer accumulation of uint8 pixels is exact.
            total = newest_frame.sum(axis=1, dtype=jnp.result_type(newest_frame, jnp.int32))
            mean = total / newest_frame.shape[1]
            x -= mean.reshape(-1, *[1] * (x.ndim - 1))
        max_value = 255 if values.dtype == jnp.uint8 else 1
        return x * (self.gain / max_value)


def as_array(x: jax.Array | LazyInputs) -> jax.Array:
    """Returns `x` as an array, converting it if it is a `LazyInputs`."""
    return x.to_array() if isinstance(x, LazyInputs) else x


def convolve(x: jax.Array | LazyInputs, kernel: jax.Array, stride: int, padding: str) -> jax.Array:
    """Computes a 2D convolution in the dtype of `kernel`.

    Args:
        x: Images, `[batch, rows, columns, channels]`.
        kernel: A square kernel, `[size, size, channels, units]`.
        stride: The stride along both spatial axes.
        padding: "valid" or "same".

    Returns:
        Feature maps, `[batch, output_rows, output_columns, units]`.
    """
    pad_widths = jax.lax.padtype_to_pads(
        x.shape[1:3], kernel.shape[:2], (stride, stride), padding.upper()
    )
    if accelerators.get_traced_platform() == accelerators.CPU:
        return _convolve_on_cpu(x, kernel, stride, padding, pad_widths)
    return _convolve_on_accelerator(x, kernel, stride, pad_widths)


def _convolve_on_accelerator(
    x: jax.Array | LazyInputs, kernel: jax.Array, stride: int, pad_widths: _PadWidths
) -> jax.Array:
    """Uses space-to-depth for a kernel without overlap, and for the network's few input channels.

    Other layers have enough channels to fill a matrix unit, and rearranging them adds kernels.
    """
    size, _, channels, units = kernel.shape
    is_first_layer = isinstance(x, LazyInputs)
    x = as_array(x).astype(kernel.dtype)
    if not (size == stride or (is_first_layer and stride > 1 and size % stride == 0)):
        return _convolve_directly(x, kernel, stride, pad_widths)
    size //= stride
    kernel = kernel.reshape(size, stride, size, stride, channels, units)
    kernel = kernel.swapaxes(1, 2)
    kernel = kernel.reshape(size, size, -1, units)
    x = jnp.pad(x, [(0, 0), *pad_widths, (0, 0)])
    rows = x.shape[1] // stride
    columns = x.shape[2] // stride
    x = x[:, : rows * stride, : columns * stride]
    x = x.reshape(-1, rows, stride, columns, stride, channels)
    x = x.swapaxes(2, 3)
    x = x.reshape(-1, rows, columns, stride * stride * channels)
    if size == 1:
        return multiply_matrices(x, kernel[0, 0])
    return _convolve_directly(x, kernel, 1, [(0, 0), (0, 0)])


def _convolve_on_cpu(
    x: jax.Array | LazyInputs, kernel: jax.Array, stride: int, padding: str, pad_widths: _PadWidths
) -> jax.Array:
    """Uses space-to-depth wherever `stride` divides the kernel size."""
    size, _, channels, units = kernel.shape
    if size % stride == 0 and (stride > 1 or size == 1):
        size //= stride
        kernel = kernel.reshape(size, stride, size, stride, channels, units)
        if isinstance(x, LazyInputs) and _can_pack_pixels(x, stride, padding):
            x = x.normalize_values(_space_to_depth_packed(x.states, pad_widths))
            kernel = kernel.transpose(0, 2, 4, 1, 3, 5)
        else:
            x = _space_to_depth(as_array(x), stride, pad_widths)
            kernel = kernel.swapaxes(1, 2)
        x = x.astype(kernel.dtype)
        kernel = kernel.reshape(size, size, -1, units)
        if size == 1:
            y = _tall_matmul(x.reshape(-1, x.shape[-1]), kernel[0, 0])
            return y.reshape(*x.shape[:3], -1)
        stride = 1
        pad_widths = [(0, 0), (0, 0)]
    return _convolve_directly(as_array(x).astype(kernel.dtype), kernel, stride, pad_widths)


def _convolve_directly(
    x: jax.Array, kernel: jax.Array, stride: int, pad_widths: _PadWidths
) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        pad_widths,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_precision(kernel.dtype),
    )


def _pad_with_zeros(x: jax.Array, pad_widths: _PadWidths) -> jax.Array:
    """Computes `jnp.pad(x, pad_widths)` without its per-element bounds check on a CPU."""
    shape = [size + sum(widths) for size, widths in zip(x.shape, pad_widths, strict=True)]
    if tuple(shape) == x.shape:
        return x
    # Without the barrier, XLA rewrites the update as a pad.
    zeros = jax.lax.optimization_barrier(jnp.zeros(shape, x.dtype))
    return jax.lax.dynamic_update_slice(zeros, x, [low for low, _ in pad_widths])


def _space_to_depth(x: jax.Array, stride: int, pad_widths: _PadWidths) -> jax.Array:
    """Moves `stride` x `stride` blocks into channels, ordered by row, column and input channel."""
    x = _pad_with_zeros(x, [(0, 0), *pad_widths, (0, 0)])
    batch_size = x.shape[0]
    rows = x.shape[1] // stride
    columns = x.shape[2] // stride
    x = x[:, : rows * stride, : columns * stride]
    x = x.reshape(batch_size * rows, stride, columns, -1)
    # XLA's CPU backend concatenates these slices twice as fast as it transposes.
    x = jnp.concatenate([x[:, row] for row in range(stride)], -1)
    return x.reshape(batch_size, rows, columns, -1)


def _can_pack_pixels(x: LazyInputs, stride: int, padding: str) -> bool:
    """Returns whether `_space_to_depth_packed` applies to `x`."""
    is_grayscale_uint8 = x.states.dtype == jnp.uint8 and x.states.ndim == 4
    # The packed path pads before it centers, which would make the padding nonzero.
    preserves_zero_padding = padding == "valid" or not x.center
    return is_grayscale_uint8 and stride == _PIXELS_PER_WORD and preserves_zero_padding


def _space_to_depth_packed(states: jax.Array, pad_widths: _PadWidths) -> jax.Array:
    """Moves 4x4 blocks of grayscale uint8 frames into channels, ordered by frame, row and column.

    Each row of a block is transposed as one uint32.
    """
    block_size = _PIXELS_PER_WORD
    states = _pad_with_zeros(states, [(0, 0), (0, 0), *pad_widths])
    batch_size, stack_size, height, width = states.shape
    rows = height // block_size
    columns = width // block_size
    states = states[..., : rows * block_size, : columns * block_size]
    states = states.reshape(batch_size, stack_size, rows, block_size, columns, block_size)
    words = jax.lax.bitcast_convert_type(states, jnp.uint32)
    words = words.transpose(0, 2, 4, 1, 3)
    return jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(batch_size, rows, columns, -1)


@jax.custom_vjp
def _tall_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes `x @ kernel` for a tall `x`. The VJP transposes the narrow cotangent, not `x`."""
    return x @ kernel


def _tall_matmul_fwd(
    x: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return x @ kernel, (x, kernel)


def _tall_matmul_bwd(
    residuals: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = residuals
    x_grad = cotangent @ kernel.T
    kernel_grad = jax.lax.optimization_barrier(cotangent.T @ x).T
    return x_grad, kernel_grad


_tall_matmul.defvjp(_tall_matmul_fwd, _tall_matmul_bwd)
