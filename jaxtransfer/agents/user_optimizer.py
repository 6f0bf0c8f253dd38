"""Adapts the user's optimizer, `agent.optimizer`, to the learner and to checkpoints."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtransfer.agents import optimizers
from jaxtransfer.config import Config, user_code
from jaxtransfer.config.run import AgentConfig

_KEY = "agent.optimizer"
_OPTIMIZER_SETTINGS = (
    "learning_rate",
    "decay_to",
    "decay_steps",
    "optimizer_eps",
    "max_grad_norm",
    "weight_decay",
)


def follows_learning_rate(config: AgentConfig) -> bool:
    """Returns False for an optimizer that the user has built, with a learning rate of its own."""
    reference = config.optimizer
    return not user_code.is_reference(reference) or callable(user_code.get_object(reference))


def describe_unused_settings(config: Config) -> list[str]:
    """Returns a message if the user has set keys that their optimizer does not read."""
    keys = [key for name in _OPTIMIZER_SETTINGS if config.is_explicit(key := f"agent.{name}")]
    if not keys or follows_learning_rate(config.agent):
        return []
    return [
        f"{_KEY}={user_code.get_name(config.agent.optimizer)} is a complete optimizer, and ignores "
        f"{', '.join(keys)}. A function of the learning rate, such as optax.adam, follows them."
    ]


def make_user_optimizer(
    config: AgentConfig, learning_rate_schedule: Callable[[jax.Array], jax.Array]
) -> optax.GradientTransformationExtraArgs:
    """Builds the optimizer that `config.optimizer` refers to.

    Args:
        config: Its `optimizer` is a pinned reference. An optax optimizer is used as it is. A
            function from the learning rate to one also follows the other settings of `config`.
        learning_rate_schedule: Maps agent steps to the learning rate, which may be traced.

    Returns:
        An optimizer whose `update` takes the extra argument `steps`.
    """
    reference = config.optimizer

    def build_optimizer(steps: jax.Array) -> optax.GradientTransformationExtraArgs:
        optimizer = user_code.get_object(reference)
        if callable(optimizer):
            optimizer = _call_factory(optimizer, config, learning_rate_schedule(steps))
        return optax.with_extra_args_support(optimizer)

    def init_state(params: optax.Params) -> optax.OptState:
        return build_optimizer(jnp.int32(0)).init(params)

    def init_fn(params: optax.Params) -> optax.OptState:
        with user_code.report_errors(_KEY, reference):
            return _unwrap_keys(init_state(params))

    def update_fn(
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        with user_code.report_errors(_KEY, reference):
            typed_state = _wrap_keys(state, jax.eval_shape(init_state, params))
            optimizer = build_optimizer(extra_args["steps"])
            updates, new_state = optimizer.update(grads, typed_state, params, **extra_args)
        _check_shapes(reference, "updates", updates, grads)
        _check_shapes(reference, "a state", new_state, typed_state)
        return updates, _unwrap_keys(new_state)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _call_factory(
    factory: Callable[..., Any], config: AgentConfig, learning_rate: jax.Array
) -> optax.GradientTransformation:
    """Builds the optimizer for one update, as `optax.inject_hyperparams` does."""
    bound_keywords = getattr(factory, "keywords", {})  # Those of a `functools.partial`.
    takes_eps = "eps" in inspect.signature(factory).parameters and "eps" not in bound_keywords
    optimizer = factory(learning_rate, **({"eps": config.optimizer_eps} if takes_eps else {}))
    if not user_code.is_optimizer(optimizer):
        problem = f"must return an optax optimizer, but returned {type(optimizer).__name__}"
        raise user_code.UserCodeError.from_reference(_KEY, config.optimizer, problem)
    return optax.chain(
        optimizers.make_clipping(config),
        optimizer,
        optimizers.make_weight_decay(config, -learning_rate),
    )


def _check_shapes(reference: str, description: str, actual: Any, expected: Any) -> None:
    actual_shapes = jax.tree.flatten(jax.tree.map(jnp.shape, actual))
    if actual_shapes != jax.tree.flatten(jax.tree.map(jnp.shape, expected)):
        problem = f"must return {description} with the structure and shapes that it receives"
        raise user_code.UserCodeError.from_reference(_KEY, reference, problem)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _unwrap_keys(state: optax.OptState) -> optax.OptState:
    """A checkpoint holds NumPy arrays, so the PRNG key of `optax.add_noise` becomes its data."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _wrap_keys(state: optax.OptState, template: optax.OptState) -> optax.OptState:
    def wrap_leaf(leaf: jax.Array, template_leaf: Any) -> jax.Array:
        return jax.random.wrap_key_data(leaf) if _is_key(template_leaf) else leaf

    return jax.tree.map(wrap_leaf, state, template)
