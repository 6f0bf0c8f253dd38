"""Layers. Each parameterized layer owns all its parameters, including those of its LayerNorm."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn import initializers

from jaxtransfer.config.network import (
    Activation,
    ConvConfig,
    DenseConfig,
    ResidualConfig,
    StandardizeConfig,
)
from jaxtransfer.networks.convolution import LazyInputs, convolve
from jaxtransfer.networks.precision import multiply_matrices
from jaxtransfer.runtime import accelerators

INITIALIZERS = {
    "lecun": (1.0, "fan_in", "truncated_normal"),
    "he": (2.0, "fan_in", "truncated_normal"),
    "xavier": (1.0, "fan_avg", "uniform"),
    "uniform": (1 / 3, "fan_in", "uniform"),
    "dopamine": (3**-0.5, "fan_in", "uniform"),
}
"""The `scale`, `mode` and `distribution` of `variance_scaling`, by `network.init`."""

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "tanh": nn.tanh,
    "elu": nn.elu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "leaky_relu": nn.leaky_relu,
    "mish": jax.nn.mish,
    "selu": nn.selu,
    "sigmoid": nn.sigmoid,
    "silu": nn.silu,
}


def make_initializer(name: str, gain: float = 1.0) -> initializers.Initializer:
    """Creates a variance-scaling kernel initializer.

    Args:
        name: A key of `INITIALIZERS`.
        gain: Multiplies the standard deviation.

    Returns:
        A function of `(key, shape, dtype)`.
    """
    scale, mode, distribution = INITIALIZERS[name]
    return initializers.variance_scaling(scale * gain**2, mode, distribution)  # type: ignore[arg-type]


def spectral_norm(kernel: jax.Array) -> jax.Array:
    """Estimates the spectral norm of a kernel (Miyato et al. 2018).

    Squaring the small Gram matrix 8 times equals 256 power iterations, so the layer does not have
    to store a singular vector between steps.

    Args:
        kernel: Weights `[..., units]`, treated as a matrix with `units` columns.

    Returns:
        The largest singular value, a scalar.
    """
    matrix = kernel.reshape(-1, kernel.shape[-1])
    gram = jax.lax.stop_gradient(multiply_matrices(matrix.T, matrix))
    for _ in range(8):
        gram /= jnp.trace(gram)
        gram = multiply_matrices(gram, gram)
    singular_vector = gram[jnp.argmax(jnp.diag(gram))]
    projection = multiply_matrices(matrix, singular_vector)
    return jnp.linalg.norm(projection) / jnp.linalg.norm(singular_vector)


def adaptive_max_pool(x: jax.Array, size: int) -> jax.Array:
    """Max-pools to a fixed output size, with the windows of PyTorch's `AdaptiveMaxPool2d`.

    Args:
        x: Feature maps, `[batch, rows, columns, channels]`.
        size: The number of windows along each spatial axis. Adjacent windows may overlap.

    Returns:
        Maxima, `[batch, size, size, channels]`.
    """
    for axis in (1, 2):
        length = x.shape[axis]
        maxima = []
        for index in range(size):
            start = index * length // size
            stop = ((index + 1) * length + size - 1) // size
            maxima.append(jax.lax.slice_in_dim(x, start, stop, axis=axis).max(axis))
        x = jnp.stack(maxima, axis)
    return x


def strip_max_pool(x: jax.Array) -> jax.Array:
    """Max-pools each column and each row, which encodes the two coordinates separately.

    A following dense layer then learns the relation between two objects' vertical positions once,
    instead of once per column.

    Args:
        x: Feature maps, `[batch, rows, columns, channels]`.

    Returns:
        Maxima, `[batch, columns + rows, channels]`.
    """
    return jnp.concatenate([x.max(axis=1), x.max(axis=2)], axis=1)


def standardize_inputs(x: jax.Array, config: StandardizeConfig) -> jax.Array:
    """Applies the fixed statistics and the clipping of `config` to `x`, `[batch, inputs]`."""
    mean = jnp.array([config.mean], x.dtype)
    std = jnp.array([config.std], x.dtype)
    return jnp.clip((x - mean) / std, -config.clip, config.clip)


def _standardize_units(x: jax.Array) -> jax.Array:
    """Standardizes the last axis in two passes, which avoids cancellation in the variance."""
    centered = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.mean(centered**2, axis=-1, keepdims=True)
    return centered * jax.lax.rsqrt(variance + 1e-6)


def _apply_kernel(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes `x @ kernel` in the dtype of `kernel`."""
    return multiply_matrices(x.astype(kernel.dtype), kernel)


class FactorizedNoise(NamedTuple):
    """The two factors of a dense layer's noise."""

    inputs: jax.Array
    """`[1, inputs]`."""
    outputs: jax.Array
    """`[1, units]`."""


class LayerTrace(NamedTuple):
    """The intermediate values of a parameterized layer, each `[batch, ..., size]`."""

    inputs: jax.Array | None
    """The input rows or patches that the kernel multiplies. None with spectral normalization,
    where the output is not linear in the kernel."""
    linear: jax.Array
    """The affine transform of `inputs`."""
    normalized: jax.Array
    """`linear` after LayerNorm, if the layer has one."""
    activations: jax.Array
    """The layer's output: the previous field after the activation function, if there is one."""
    magnitudes: jax.Array
    """How active each unit is: `normalized` rectified, also where the ReLU is left to the next
    layer, or the absolute value of another activation function."""


class _AffineLayer(nn.Module):
    """The bias, LayerNorm, activation and tracing that `Conv` and `Dense` have in common."""

    def _get_unit_param(self, name: str, initial_value: float, y: jax.Array) -> jax.Array:
        """Returns a parameter with one entry per unit, reshaped to broadcast against `y`."""
        param = self.param(name, initializers.constant(initial_value), y.shape[-1:])
        return jax.lax.broadcast_to_rank(param, y.ndim)

    def _apply_bias_norm_activation(
        self,
        y: jax.Array,
        config: ConvConfig | DenseConfig,
        get_inputs: Callable[[], jax.Array | None],
    ) -> jax.Array:
        """Adds the bias, normalizes each group of units, and applies the activation function.

        Args:
            y: The product of the inputs and the kernel, `[batch, ..., units]`.
            config: Selects the normalization groups and the activation function.
            get_inputs: Returns `LayerTrace.inputs`. Called only if `traces` is mutable.

        Returns:
            Activations, of the same shape as `y`.
        """
        linear = y + self._get_unit_param("bias", 0.0, y)
        y = linear
        if config.norm_groups:
            boundaries = list(itertools.accumulate(config.norm_groups[:-1]))
            groups = jnp.split(y, boundaries, axis=-1)
            y = jnp.concatenate([_standardize_units(group) for group in groups], axis=-1)
            y *= self._get_unit_param("norm_scale", 1.0, y)
            y += self._get_unit_param("norm_bias", 0.0, y)
        activations = ACTIVATIONS[config.activation](y) if config.relu else y
        if self.is_mutable_collection("traces") and not self.is_initializing():
            magnitudes = jnp.abs(ACTIVATIONS[config.activation](y))
            trace = LayerTrace(get_inputs(), linear, y, activations, magnitudes)
            self.sow("traces", "trace", trace)
        return activations


class Conv(_AffineLayer):
    """A 2D convolution, with optional LayerNorm and activation.

    Attributes:
        config: The layer's sizes and options.
        kernel_init: The initializer of the kernel.
        use_spectral_norm: Whether to divide the kernel by its spectral norm.
    """

    config: ConvConfig
    kernel_init: initializers.Initializer
    use_spectral_norm: bool = False

    @nn.compact
    def __call__(self, x: jax.Array | LazyInputs) -> jax.Array:
        """Returns the activations for images `x` of shape `[batch, rows, columns, channels]`."""
        config = self.config
        kernel_shape = (config.kernel, config.kernel, x.shape[-1], config.units)
        kernel = self.param("kernel", self.kernel_init, kernel_shape)
        if self.use_spectral_norm:
            promoted_kernel = kernel.astype(jnp.promote_types(kernel.dtype, jnp.float32))
            kernel = (promoted_kernel / spectral_norm(promoted_kernel)).astype(kernel.dtype)

        def extract_patches() -> jax.Array | None:
            if self.use_spectral_norm:
                return None
            identity = jnp.eye(kernel[..., 0].size).reshape(*kernel_shape[:3], -1)
            return convolve(x, identity, config.stride, config.padding)

        y = convolve(x, kernel, config.stride, config.padding)
        return self._apply_bias_norm_activation(y, config, extract_patches)


class Dense(_AffineLayer):
    """A dense layer, with optional factorized noise (Fortunato et al. 2018) and LayerNorm.

    Attributes:
        config: The layer's size and options.
        kernel_init: The initializer of the kernel.
        noise_scale: The initial noise scale, sigma_0. If 0, the layer has no noise parameters.
    """

    config: DenseConfig
    kernel_init: initializers.Initializer
    noise_scale: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, noise: FactorizedNoise | None = None) -> jax.Array:
        """Maps `x` from `[..., inputs]` to `[..., units]`. Without `noise`, it uses the means."""
        input_size = x.shape[-1]
        units = self.config.units
        kernel_shape = (input_size, units)
        rows = x.reshape(-1, input_size)
        y = _apply_kernel(rows, self.param("kernel", self.kernel_init, kernel_shape))
        if self.noise_scale:
            sigma = self.noise_scale / input_size**0.5
            kernel_sigma = self.param("kernel_sigma", initializers.constant(sigma), kernel_shape)
            bias_sigma = self._get_unit_param("bias_sigma", sigma, y)
            if noise is not None:
                # Scaling inputs and outputs equals the outer product, and builds no noisy kernel.
                input_noise, output_noise = noise
                y += (_apply_kernel(rows * input_noise, kernel_sigma) + bias_sigma) * output_noise
        activations = self._apply_bias_norm_activation(y, self.config, lambda: rows)
        return activations.reshape(*x.shape[:-1], units)


def sample_noise(layers: Sequence[Dense], input_sizes: Sequence[int]) -> list[FactorizedNoise]:
    """Samples the noise of several layers. On an accelerator, that takes one kernel.

    Args:
        layers: Bound modules. Each supplies two keys from its own `noise` RNG stream.
        input_sizes: The number of inputs of each layer.

    Returns:
        The noise of each layer, which is the same function of the keys on every platform.
    """

    def sample_factor(key: jax.Array, size: int) -> jax.Array:
        noise = jax.random.normal(key, (1, size), jnp.float32)
        # Without the barrier, XLA recomputes the sample for every row of the batch.
        return jax.lax.optimization_barrier(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)))

    keys = []
    sizes = []
    for layer, input_size in zip(layers, input_sizes, strict=True):
        keys += [layer.make_rng("noise"), layer.make_rng("noise")]
        sizes += [input_size, layer.config.units]
    if accelerators.get_traced_platform() == accelerators.CPU:
        factors = list(map(sample_factor, keys, sizes))
    else:
        # Threefry is counter-based, so a shorter sample is a prefix of a longer one.
        padded = jax.vmap(sample_factor, in_axes=(0, None))(jnp.stack(keys), max(sizes))
        factors = [padded[index, :, :size] for index, size in enumerate(sizes)]
    return list(map(FactorizedNoise, factors[::2], factors[1::2]))


class ResidualBlock(nn.Module):
    """IMPALA's pre-activation residual block of two 3x3 convolutions (Espeholt et al. 2018).

    Attributes:
        config: Selects spectral normalization and the final ReLU.
        kernel_init: The initializer of both kernels.
    """

    config: ResidualConfig
    kernel_init: initializers.Initializer

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns activations of the same shape as `x`, `[batch, rows, columns, channels]`."""
        conv_config = ConvConfig(units=x.shape[-1], kernel=3, padding="same", relu=False)
        y = x
        for name in ("first", "second"):
            conv = Conv(conv_config, self.kernel_init, self.config.spectral_norm, name=name)
            y = conv(nn.relu(y))
        y = x + y
        return nn.relu(y) if self.config.relu else y
