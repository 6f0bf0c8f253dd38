"""The built-in optimizers, and the gradient transformations for transferred and frozen units.

The learner passes the count of agent steps to `update`, as the extra argument `steps`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtransfer.agents.gradient_norm import compute_global_norm
from jaxtransfer.config.run import AgentConfig
from jaxtransfer.pytrees import Params


class UpdateMasks(NamedTuple):
    """Restricts the updates of a transferred network.

    Any leaf may be traced.

    Attributes:
        transferred_mask: Boolean arrays that broadcast against the parameters.
        frozen_mask: The same, true for the parameters that are frozen.
        transferred_scale: The factor on the updates where `transferred_mask` is true.
        thaw_steps: The agent steps after which frozen parameters train. 0 means never.
    """

    transferred_mask: Params
    frozen_mask: Params
    transferred_scale: float
    thaw_steps: int


def make_optimizer(
    config: AgentConfig,
    learning_rate_schedule: Callable[[jax.Array], jax.Array],
    masks: UpdateMasks | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Builds the optimizer that `config` specifies.

    Args:
        config: The preconditioner, its epsilon, gradient clipping and weight decay.
        learning_rate_schedule: Maps agent steps to the learning rate.
        masks: Restrictions on the updates, which also apply to weight decay.

    Returns:
        An optimizer whose updates are added to the parameters.
    """
    eps = config.optimizer_eps
    # Both forms of RMSProp are TensorFlow's: epsilon is inside the root, and the scale starts at 1.
    preconditioner = {
        "adam": optax.scale_by_adam(eps=eps),
        "radam": optax.scale_by_radam(eps=eps),
        "rmsprop": optax.scale_by_rms(decay=0.99, eps=eps, initial_scale=1.0),
        "centered_rmsprop": optax.scale_by_stddev(decay=0.95, eps=eps, initial_scale=1.0),
    }[config.optimizer]
    # Checkpoint keys contain positions in this chain, so the preconditioner must stay at index 1.
    return optax.chain(
        optax.chain(mask_gradients(masks), make_clipping(config)),
        preconditioner,
        make_weight_decay(config),
        mask_updates(masks),
        scale_by_learning_rate(learning_rate_schedule),
    )


def make_clipping(config: AgentConfig) -> optax.GradientTransformation:
    """Returns the clipping to `config.max_grad_norm`, if that is set."""
    return clip_by_global_norm(config.max_grad_norm) if config.max_grad_norm else optax.identity()


def make_weight_decay(config: AgentConfig, scale: Any = 1) -> optax.GradientTransformation:
    """Returns the transformation that adds `scale * config.weight_decay` times each kernel."""
    if not config.weight_decay:
        return optax.identity()
    return optax.add_decayed_weights(scale * config.weight_decay, mask=_get_kernel_mask)


def scale_by_learning_rate(
    schedule: Callable[[jax.Array], jax.Array],
) -> optax.GradientTransformationExtraArgs:
    """Scales updates by `-schedule(steps)`. Optax's version counts updates, not agent steps."""
    return _make_stateless(lambda updates, steps: optax.tree.scale(-schedule(steps), updates))


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Clips as optax's version does, but by a product, which XLA fuses. A quotient is a copy."""

    def clip_gradients(grads: optax.Updates, _: optax.Params | None) -> optax.Updates:
        return optax.tree.scale(jnp.minimum(max_norm / compute_global_norm(grads), 1), grads)

    return optax.stateless(clip_gradients)


def mask_gradients(masks: UpdateMasks | None) -> optax.GradientTransformation:
    """Zeroes the gradients of permanently frozen parameters, so that XLA can skip computing them.

    Parameters that thaw keep their gradients, so that the optimizer's moments are ready by then.
    """
    if masks is None:
        return optax.identity()

    def mask_leaf(frozen: np.ndarray, grad: jax.Array) -> jax.Array:
        is_constant = frozen & (masks.thaw_steps == 0)
        if not isinstance(is_constant, jax.Array) and is_constant.all():
            return jnp.zeros_like(grad)
        return grad * ~is_constant

    return optax.stateless(lambda grads, _: jax.tree.map(mask_leaf, masks.frozen_mask, grads))


def mask_updates(masks: UpdateMasks | None) -> optax.GradientTransformation:
    """Scales the updates of transferred parameters, and zeroes frozen ones until `thaw_steps`."""
    if masks is None:
        return optax.identity()

    def mask_tree(updates: optax.Updates, steps: jax.Array) -> optax.Updates:
        thawed = (steps >= masks.thaw_steps) & (masks.thaw_steps > 0)

        def mask_leaf(transferred: np.ndarray, frozen: np.ndarray, update: jax.Array) -> jax.Array:
            scale = jnp.where(transferred, masks.transferred_scale, 1).astype(jnp.float32)
            return jnp.where(frozen & ~thawed, 0, scale * update)

        return jax.tree.map(mask_leaf, masks.transferred_mask, masks.frozen_mask, updates)

    return _make_stateless(mask_tree)


def _make_stateless(
    transform_fn: Callable[[optax.Updates, jax.Array], optax.Updates],
) -> optax.GradientTransformationExtraArgs:
    """Returns the stateless transformation that applies `transform_fn(updates, steps)`."""

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        return transform_fn(updates, extra_args["steps"]), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update_fn)


def _get_kernel_mask(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)
