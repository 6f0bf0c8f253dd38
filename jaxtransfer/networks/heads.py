"""Output heads. Each maps features to predictions of shape `[batch, actions, atoms]`."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxtransfer.config.network import DenseConfig, HeadConfig
from jaxtransfer.networks.layers import Dense, FactorizedNoise, make_initializer, sample_noise

type _NoiseByLayerName = dict[str | None, FactorizedNoise]


class NetworkOutput(NamedTuple):
    """The predictions of a network for a batch of states."""

    atoms: jax.Array
    """`[batch, actions, atoms]`: Q-values, quantiles, logits over the support, or policy logits."""
    action_values: jax.Array
    """`[batch, actions]`: Q-values, or the logits of a policy head."""
    value: jax.Array
    """`[batch]`: the maximum Q-value, or a policy's baseline (zero if it has none)."""
    fractions: jax.Array
    """`[batch, atoms]`: the quantile fractions, tau."""
    features: jax.Array
    """`[batch, units]`: the last hidden activations: the action stream's, then the value's."""


def get_support(head: HeadConfig) -> jax.Array:
    """Returns the support of the return distribution.

    Args:
        head: The config of a categorical or histogram head.

    Returns:
        The return at each atom, `[atoms]`, increasing from `head.v_min` to `head.v_max`.
    """
    if head.kind == "histogram":
        return jnp.sinh(get_bin_centers(head))
    return jnp.linspace(head.v_min, head.v_max, head.atoms)


def get_bin_centers(head: HeadConfig) -> jax.Array:
    """Returns the bin centers of a histogram head, in asinh space.

    Uniform spacing in asinh space gives both high resolution near zero and a wide range.

    Args:
        head: The config of a histogram head.

    Returns:
        The asinh of the return at each atom, `[atoms]`.
    """
    return jnp.linspace(math.asinh(head.v_min), math.asinh(head.v_max), head.atoms)


class Head(nn.Module):
    """An action stream, and a value stream if `config.dueling` or `config.baseline` is set.

    An implicit head samples its quantile fractions from the `fractions` RNG stream. Without that
    stream it uses the midpoints of a uniform grid. Noisy layers sample from the `noise` stream,
    and use their means without it.

    Attributes:
        config: The kind of head and its sizes.
        num_actions: The number of discrete actions.
        initializer_name: A key of `layers.INITIALIZERS`.
    """

    config: HeadConfig
    num_actions: int
    initializer_name: str

    @nn.compact
    def __call__(self, x: jax.Array) -> NetworkOutput:
        """Returns the predictions for features `x` of shape `[batch, units]`."""
        config = self.config
        fractions_shape = (x.shape[0], config.atoms)
        midpoints = (jnp.arange(config.atoms) + 0.5) / config.atoms
        fractions = jnp.broadcast_to(midpoints, fractions_shape)
        x = x[:, None]  # [batch, 1, units]; an implicit head broadcasts axis 1 over its fractions.
        if config.kind == "implicit":
            if self.has_rng("fractions"):
                key = self.make_rng("fractions")
                fractions = jax.random.uniform(key, fractions_shape, jnp.float32)
            x *= self._embed_fractions(fractions, units=x.shape[-1])

        streams = [self._make_stream("", self.num_actions)]
        if config.dueling or config.baseline:
            streams.append(self._make_stream("value_", 1))
        noise = self._sample_noise(streams, input_size=x.shape[-1])
        features, atoms = self._apply_stream(x, streams[0], noise)
        value_atoms = jnp.zeros_like(atoms[:, :1])
        if config.dueling or config.baseline:
            value_features, value_atoms = self._apply_stream(x, streams[1], noise)
            if config.hidden:
                features = jnp.concatenate([features, value_features], axis=-1)
        if config.dueling:
            atoms += value_atoms - atoms.mean(axis=1, keepdims=True)

        if config.has_support:
            action_values = jnp.sum(nn.softmax(atoms) * get_support(config)[None, None], axis=-1)
        else:
            action_values = atoms.mean(axis=-1)
        value = value_atoms[:, 0, 0] if config.kind == "policy" else action_values.max(axis=-1)
        return NetworkOutput(atoms, action_values, value, fractions, features.mean(axis=1))

    def _embed_fractions(self, fractions: jax.Array, units: int) -> jax.Array:
        """Returns the cosine embedding `[batch, atoms, units]` (Dabney et al. 2018, equation 4)."""
        frequencies = jnp.pi * jnp.arange(1, self.config.cosines + 1)
        cosines = jnp.cos(fractions[..., None] * frequencies[None, None])
        layer_config = DenseConfig.model_construct(units=units)
        kernel_init = make_initializer(self.initializer_name)
        return Dense(layer_config, kernel_init, name="embedding")(cosines)

    def _make_stream(self, prefix: str, output_count: int) -> list[Dense]:
        """Creates the layers of one stream.

        Args:
            prefix: Prepended to the layer names "hidden" and "output".
            output_count: The number of actions, or 1 for the value stream.

        Returns:
            The hidden layer, if there is one, and the output layer.
        """
        config = self.config
        stream = []
        if config.hidden_layer:
            hidden_init = make_initializer(self.initializer_name)
            hidden = Dense(config.hidden_layer, hidden_init, config.noise, name=f"{prefix}hidden")
            stream.append(hidden)
        units = output_count * config.outputs_per_action
        output_config = DenseConfig.model_construct(units=units, relu=False)
        output_init = make_initializer(self.initializer_name, config.output_gain)
        return [*stream, Dense(output_config, output_init, config.noise, name=f"{prefix}output")]

    def _sample_noise(self, streams: list[list[Dense]], input_size: int) -> _NoiseByLayerName:
        """Samples the noise of all layers of `streams`, or of none if the pass is deterministic."""
        if not (self.config.noise and self.has_rng("noise")):
            return {}
        layers = []
        input_sizes = []
        for stream in streams:
            layers += stream
            input_sizes += [input_size, *(layer.config.units for layer in stream[:-1])]
        names = [layer.name for layer in layers]
        return dict(zip(names, sample_noise(layers, input_sizes), strict=True))

    def _apply_stream(
        self, x: jax.Array, stream: list[Dense], noise: _NoiseByLayerName
    ) -> tuple[jax.Array, jax.Array]:
        """Applies the layers of one stream.

        Args:
            x: Features, `[batch, 1, units]`, or `[batch, atoms, units]` in an implicit head.
            stream: The result of `_make_stream`.
            noise: The result of `_sample_noise`.

        Returns:
            The inputs of the output layer, and predictions `[batch, output_count, atoms]`.
        """
        *hidden_layers, output_layer = stream
        for layer in hidden_layers:
            x = layer(x, noise.get(layer.name))
        y = output_layer(x, noise.get(output_layer.name))
        if self.config.kind == "implicit":
            return x, y.swapaxes(1, 2)
        return x, y.reshape(y.shape[0], -1, self.config.atoms)
