"""The network of every agent: parallel columns on the state, a join, and a head."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxtransfer.config import user_code
from jaxtransfer.config.network import (
    AdaptivePoolConfig,
    ConvConfig,
    CustomConfig,
    DenseConfig,
    LayerConfig,
    NetworkConfig,
    PoolConfig,
    ResidualConfig,
    StandardizeConfig,
    StripPoolConfig,
)
from jaxtransfer.errors import InputError
from jaxtransfer.networks import layers
from jaxtransfer.networks.convolution import LazyInputs, as_array
from jaxtransfer.networks.heads import Head, NetworkOutput
from jaxtransfer.networks.precision import get_precision
from jaxtransfer.pytrees import Params, flatten_params

Torso = nn.Module
"""A user-defined module that maps float32 inputs `[batch, ..., channels]` to features."""


def get_layer_name(layer: LayerConfig, index: int) -> str:
    """Returns the name, in parameter paths, of the layer at `index` in a column or the join."""
    return f"{layer.kind}_{index}"


def has_spatial_join(config: NetworkConfig) -> bool:
    """Returns whether the columns' outputs are concatenated as images, without flattening."""
    return bool(config.join) and not isinstance(config.join[0], DenseConfig)


def _flatten_features(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], -1)


def _check_image_shape(shape: tuple[int, ...], layer: LayerConfig, path: str) -> None:
    """Raises `InputError` unless `shape` is that of images large enough for `layer`."""
    min_size = 1
    if isinstance(layer, ConvConfig) and layer.padding == "valid":
        min_size = layer.kernel
    if len(shape) != 4 or min(shape[1:3]) < min_size:
        raise InputError(
            f"Network layer {path} needs an image of at least {min_size}x{min_size}, "
            f"but its input has shape {shape[1:]}."
        )


def _check_statistics_size(input_size: int, layer: StandardizeConfig, path: str) -> None:
    if not len(layer.mean) == len(layer.std) == input_size:
        raise InputError(
            f"Network layer {path} has {len(layer.mean)} values of mean and {len(layer.std)} of "
            f"std, but {input_size} inputs."
        )


class _LayerStack(nn.Module):
    """One column, or the join. Sows each layer's output in `intermediates`."""

    layer_configs: Sequence[LayerConfig]
    initializer_name: str
    make_torso: Any

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        kernel_init = layers.make_initializer(self.initializer_name)
        for index, layer in enumerate(self.layer_configs):
            name = get_layer_name(layer, index)
            if not isinstance(layer, DenseConfig | StandardizeConfig | CustomConfig):
                _check_image_shape(x.shape, layer, f"{self.name}/{name}")
            if not isinstance(layer, ConvConfig):
                x = as_array(x)
            match layer:
                case ConvConfig():
                    x = layers.Conv(layer, kernel_init, name=name)(x)
                case DenseConfig():
                    x = layers.Dense(layer, kernel_init, name=name)(_flatten_features(x))
                case ResidualConfig():
                    x = layers.ResidualBlock(layer, kernel_init, name=name)(x)
                case PoolConfig(kernel=kernel, stride=stride):
                    x = nn.max_pool(x, (kernel, kernel), (stride, stride), "SAME")
                case AdaptivePoolConfig(size=size):
                    x = layers.adaptive_max_pool(x, size)
                case StripPoolConfig():
                    x = layers.strip_max_pool(x)
                case StandardizeConfig():
                    x = _flatten_features(x)
                    _check_statistics_size(x.shape[1], layer, f"{self.name}/{name}")
                    x = layers.standardize_inputs(x, layer)
                case CustomConfig():
                    x = self._apply_torso(x, name)
            self.sow("intermediates", f"{name}_output", x)
        return as_array(x)

    @nn.nowrap
    def _apply_torso(self, x: jax.Array, name: str) -> jax.Array:
        """Applies the custom torso, at full precision unless its kernels are bfloat16."""
        params = self.variables.get("params", {}).get(name)
        is_mixed = any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(params))
        precision = get_precision(jnp.bfloat16 if is_mixed else jnp.float32)
        torso = self.make_torso(parent=self, name=name)
        torso_name = f"{type(torso).__module__}:{type(torso).__qualname__}"
        with (
            jax.default_matmul_precision("highest" if precision else "default"),
            user_code.report_errors("torso", torso_name),
        ):
            features = torso(x)
        shape = list(getattr(features, "shape", ()))
        if len(shape) < 2 or shape[0] != x.shape[0]:
            actual = f"shape {shape}" if shape else f"a {type(features).__name__}"
            problem = f"must return features [batch, ...] for {list(x.shape)}, but gave {actual}"
            raise user_code.UserCodeError.from_reference("torso", torso_name, problem)
        return features


class _NetworkModule(nn.Module):
    """The root module. Submodule names determine parameter paths and RNG keys."""

    config: NetworkConfig
    num_actions: int
    make_torso: Any

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        config = self.config
        outputs = []
        for index, (column, center) in enumerate(zip(config.columns, config.centers, strict=True)):
            stack = _LayerStack(column, config.init, self.make_torso, name=f"column_{index}")
            outputs.append(stack(LazyInputs(states, config.input_gain, center)))
        if not has_spatial_join(config):
            outputs = [_flatten_features(output) for output in outputs]
        spatial_shapes = {output.shape[1:-1] for output in outputs}
        if len(spatial_shapes) > 1:
            raise InputError(
                "The convolution in network.join cannot join columns with different spatial "
                f"shapes: {sorted(spatial_shapes)}."
            )
        join = _LayerStack(config.join, config.init, self.make_torso, name="join")
        x = join(jnp.concatenate(outputs, axis=-1))
        head = Head(config.head, self.num_actions, config.init, name="head")
        return head(_flatten_features(x))


class Network:
    """The pure functions of a network, for one state shape and one number of actions.

    Args:
        config: The architecture.
        state_spec: The shape `[stack, ...]` and dtype of one state.
        num_actions: The number of discrete actions.
        torso: The module of each `custom` layer in `config`.

    Raises:
        InputError: If `config` has a `custom` layer and `torso` is None.
    """

    def __init__(
        self,
        config: NetworkConfig,
        state_spec: jax.ShapeDtypeStruct,
        num_actions: int,
        torso: Torso | None = None,
    ) -> None:
        if config.is_custom and torso is None:
            raise InputError(
                "The network has a custom torso, but torso=None. Pass its Flax module as `torso=`."
            )
        self.config = config
        self.state_spec = state_spec
        self.num_actions = num_actions
        self.torso = torso
        self._module = _NetworkModule(config, num_actions, torso and torso.clone)
        self._jitted_init_params = jax.jit(self._init_params)
        self.predict = jax.jit(self.apply)
        """`apply`, JIT-compiled."""
        self.trace_layers = jax.jit(self._trace_layers, static_argnums=(2, 3))
        """`_trace_layers`, JIT-compiled with static `paths` and `fields`."""

    def init(self, seed: int, stream: int = 0) -> Params:
        """Initializes the parameters randomly.

        Args:
            seed: The random seed.
            stream: Selects one of several independent initializations for the same `seed`.

        Returns:
            The parameter tree.
        """
        key = jax.random.key(seed)
        if stream:
            key = jax.random.fold_in(jax.random.fold_in(key, 0), stream)
        params: Params = self._jitted_init_params(key)
        return params

    def _init_params(self, key: jax.Array) -> Params:
        variables = self._module.init(
            key, jnp.zeros((1, *self.state_spec.shape), self.state_spec.dtype)
        )
        unsupported_collections = variables.keys() - {"params", "intermediates"}
        if unsupported_collections:
            raise InputError(
                "`torso` may hold only parameters, but it has the variable collections "
                f"{sorted(unsupported_collections)}."
            )
        return dict(variables["params"])

    def apply(self, params: Params, states: jax.Array, **keys: jax.Array) -> NetworkOutput:
        """Computes the forward pass.

        Args:
            params: The parameter tree.
            states: Frame stacks, `[batch, stack, ...]`.
            **keys: RNG keys: `noise` for noisy layers, and `fractions` for an implicit head.
                Without them the output is deterministic.

        Returns:
            The predictions for each state.
        """
        output: Any = self._module.apply({"params": params}, states, rngs=keys)
        return NetworkOutput(*output)

    def get_activations(self, params: Params, states: jax.Array) -> dict[str, jax.Array]:
        """Computes the output of each layer of the columns and the join.

        Args:
            params: The parameter tree.
            states: Frame stacks, `[batch, stack, ...]`.

        Returns:
            Activations `[batch, ...]` by layer path, such as "column_0/conv_0".
        """
        _, variables = self._module.apply({"params": params}, states, mutable="intermediates")
        return {
            f"{stack_name}/{name.removesuffix('_output')}": sown_values[0]
            for stack_name, outputs in variables.get("intermediates", {}).items()
            for name, sown_values in outputs.items()
            if isinstance(sown_values, tuple)
        }

    def _trace_layers(
        self, params: Params, states: jax.Array, paths: tuple[str, ...], fields: tuple[str, ...]
    ) -> dict[str, list[jax.Array | None]]:
        """Computes the intermediate values of parameterized layers.

        Args:
            params: The parameter tree.
            states: Frame stacks, `[batch, stack, ...]`.
            paths: Layer paths, such as "head/hidden".
            fields: Field names of `LayerTrace`.

        Returns:
            For each path, one `[batch, ..., size]` array or None per field.
        """
        _, variables = self._module.apply({"params": params}, states, mutable="traces")
        traces = flatten_params(variables["traces"])

        def average_over_fractions(x: jax.Array) -> jax.Array:
            """Reduces dense layers to one row per state; implicit heads have one per fraction."""
            if x.ndim != 2:
                return x
            return x.reshape(states.shape[0], -1, x.shape[-1]).mean(axis=1)

        selected_traces = {
            path: [getattr(traces[f"{path}/trace"][0], field) for field in fields] for path in paths
        }
        return jax.tree.map(average_over_fractions, selected_traces)

    @functools.cached_property
    def param_shapes(self) -> Params:
        """The parameter tree, with `jax.ShapeDtypeStruct` leaves."""
        shapes: Params = jax.eval_shape(lambda: self._init_params(jax.random.key(0)))
        return shapes

    @functools.cached_property
    def activation_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes that `get_activations` returns for a batch of one state."""
        states = jax.ShapeDtypeStruct((1, *self.state_spec.shape), self.state_spec.dtype)
        outputs = jax.eval_shape(self.get_activations, self.param_shapes, states)
        return {path: output.shape for path, output in outputs.items()}
