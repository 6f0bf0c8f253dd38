"""Targets and per-sample losses, as pure functions of network outputs.

Names follow rlax: `_tm1` is the time of the action, and `_t` the end of the transition. Importing
rlax takes seconds, so only the losses that use it import it.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxtransfer.config.network import HeadConfig
from jaxtransfer.config.run import AgentConfig, MunchausenConfig
from jaxtransfer.networks import NetworkOutput, get_support
from jaxtransfer.networks.heads import get_bin_centers
from jaxtransfer.networks.precision import multiply_matrices
from jaxtransfer.runtime import accelerators

_HISTOGRAM_STDDEV = 0.75  # In bins.
_QUANTILE_HUBER_THRESHOLD = 1.0


class LossOutput(NamedTuple):
    loss: jax.Array
    """`[batch]`, without importance weights."""
    error: jax.Array
    """`[batch]`, non-negative. Prioritized replay derives the priorities from it."""


def index_actions(values: jax.Array, action: jax.Array) -> jax.Array:
    """Indexes `values` of shape `[batch, actions, ...]` with `action`, giving `[batch, ...]`."""
    chex.assert_rank(action, 1)
    chex.assert_type(action, int)
    chex.assert_equal_shape_prefix([values, action], 1)
    if accelerators.get_traced_platform() == accelerators.CPU:
        return values[jnp.arange(len(action)), action]
    # A masked sum and its gradient fuse with their neighbors. A gather's gradient is a scatter.
    mask = jax.nn.one_hot(action, values.shape[1], dtype=jnp.bool)
    mask = jnp.expand_dims(mask, range(2, values.ndim))
    return jnp.where(mask, values, 0).sum(axis=1)


def q_learning_target(
    head: HeadConfig,
    r_t: jax.Array,
    discount_t: jax.Array,
    target_t: NetworkOutput,
    selector_t: NetworkOutput,
) -> jax.Array:
    """Computes the Q-learning target for any value head.

    Args:
        head: Defines the meaning of the atoms.
        r_t: `[batch]`, the n-step reward.
        discount_t: `[batch]`, the n-step discount.
        target_t: The target network's output at time t.
        selector_t: The output that selects the action at time t: `target_t`, or the online
            network's for double Q-learning (van Hasselt et al. 2016).

    Returns:
        `[batch, atoms]`: returns, or probabilities if the head has a support.
    """
    chex.assert_rank([r_t, discount_t, target_t.atoms, selector_t.action_values], [1, 1, 3, 2])
    chex.assert_type([r_t, discount_t, target_t.atoms, selector_t.action_values], float)
    chex.assert_equal_shape_prefix([r_t, discount_t, target_t.atoms], 1)
    a_t = selector_t.action_values.argmax(axis=-1)
    if head.kind == "histogram":
        return histogram_target(head, r_t + discount_t * index_actions(target_t.action_values, a_t))
    atoms_t = index_actions(target_t.atoms, a_t)
    if head.kind != "categorical":
        return r_t[:, None] + discount_t[:, None] * atoms_t
    import rlax

    # Bellemare et al. 2017: apply the Bellman operator to the support, and project back onto it.
    support = get_support(head)
    target_support = r_t[:, None] + discount_t[:, None] * support[None]
    project = jax.vmap(rlax.categorical_l2_project, in_axes=(0, 0, None))
    return jnp.asarray(project(target_support, jax.nn.softmax(atoms_t), support))


def histogram_target(head: HeadConfig, returns: jax.Array) -> jax.Array:
    """Computes the HL-Gauss target (Farebrother et al. 2024): a binned Gaussian at each return.

    Args:
        head: Defines the bins, which are evenly spaced in `arcsinh(returns)`.
        returns: `[batch]`.

    Returns:
        Probabilities `[batch, atoms]`. The outer bins are unbounded, so each row sums to 1.
    """
    chex.assert_rank(returns, 1)
    chex.assert_type(returns, float)
    centers = get_bin_centers(head)
    edges = (centers[:-1] + centers[1:]) / 2
    width = centers[1] - centers[0]
    # Noise of variance v multiplies the mean of a sinh by exp(v / 2). Binning adds 1/12 to v.
    means = jnp.arcsinh(returns * jnp.exp(-(_HISTOGRAM_STDDEV**2 + 1 / 12) * width**2 / 2))
    cdf = jax.scipy.special.ndtr((edges[None] - means[:, None]) / (_HISTOGRAM_STDDEV * width))
    return jnp.diff(cdf, prepend=0.0, append=1.0)


def munchausen_target(
    config: MunchausenConfig,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    policy_tm1: NetworkOutput,
    target_t: NetworkOutput,
) -> jax.Array:
    """Computes soft returns with a log-policy bonus (Vieillard et al. 2020).

    Args:
        config: The policy's temperature, and the scale and lower bound of the bonus.
        a_tm1: `[batch]`, the action taken.
        r_t: `[batch]`, the n-step reward.
        discount_t: `[batch]`, the n-step discount.
        policy_tm1: The output at time t-1 that defines the bonus, usually the target network's.
        target_t: The target network's output at time t.

    Returns:
        Returns of shape `[batch, atoms]`.
    """
    chex.assert_rank([policy_tm1.action_values, target_t.action_values, target_t.atoms], [2, 2, 3])
    chex.assert_equal_shape([a_tm1, r_t, discount_t])
    chex.assert_type([a_tm1, r_t, discount_t], [int, float, float])
    temperature = config.temperature
    log_pi_a_tm1 = index_actions(jax.nn.log_softmax(policy_tm1.action_values / temperature), a_tm1)
    bonus = config.scale * jnp.clip(temperature * log_pi_a_tm1, config.floor, 0)
    log_pi_t = jax.nn.log_softmax(target_t.action_values / temperature)[..., None]
    soft_v_t = jnp.sum(jnp.exp(log_pi_t) * (target_t.atoms - temperature * log_pi_t), axis=1)
    return (r_t + bonus)[:, None] + discount_t[:, None] * soft_v_t


def value_loss(
    config: AgentConfig,
    head: HeadConfig,
    online_tm1: NetworkOutput,
    a_tm1: jax.Array,
    target: jax.Array,
) -> LossOutput:
    """Computes the loss between the atoms of the action taken and `target`.

    Args:
        config: Selects the squared or the Huber loss for a scalar head.
        head: Selects regression, cross-entropy or quantile regression (Dabney et al. 2018).
        online_tm1: The online network's output at time t-1.
        a_tm1: `[batch]`, the action taken.
        target: `[batch, atoms]`. No gradient flows into it.

    Returns:
        The losses. The error is the absolute TD error for a scalar or histogram head, and the
        loss for any other.
    """
    chex.assert_rank([online_tm1.atoms, target], [3, 2])
    chex.assert_type([online_tm1.atoms, target], float)
    atoms_tm1 = index_actions(online_tm1.atoms, a_tm1)
    chex.assert_equal_shape([atoms_tm1, target])
    target = jax.lax.stop_gradient(target)
    if head.kind == "scalar":
        td_error = (target - atoms_tm1)[:, 0]
        loss_fn = optax.huber_loss if config.loss == "huber" else optax.squared_error
        return LossOutput(jnp.asarray(loss_fn(td_error)), jnp.abs(td_error))
    if head.has_support:
        loss = jnp.asarray(optax.softmax_cross_entropy(atoms_tm1, target))
        if head.kind == "histogram":
            # The target's entropy bounds this loss from below, so it is a poor priority.
            target_mean = multiply_matrices(target, get_support(head))
            td_error = target_mean - index_actions(online_tm1.action_values, a_tm1)
            return LossOutput(loss, jnp.abs(td_error))
        return LossOutput(loss, loss)
    import rlax

    quantile_loss = jax.vmap(rlax.quantile_regression_loss, in_axes=(0, 0, 0, None))
    loss = quantile_loss(atoms_tm1, online_tm1.fractions, target, _QUANTILE_HUBER_THRESHOLD)
    return LossOutput(loss, loss)


def policy_gradient_loss(
    config: AgentConfig,
    head: HeadConfig,
    online_tm1: NetworkOutput,
    a_tm1: jax.Array,
    returns: jax.Array,
) -> LossOutput:
    """Computes the policy gradient loss (Williams 1992), with entropy and baseline terms.

    Args:
        config: The weights of the entropy bonus and of the baseline's squared error.
        head: Specifies whether the network has a baseline.
        online_tm1: The online network's output at time t-1.
        a_tm1: `[batch]`, the action taken.
        returns: `[batch]`, the return that followed.

    Returns:
        The losses, with the absolute advantage as the error.
    """
    chex.assert_rank(online_tm1.action_values, 2)
    chex.assert_equal_shape([a_tm1, returns, online_tm1.value])
    chex.assert_type([a_tm1, returns], [int, float])
    advantage = returns - online_tm1.value
    log_pi_tm1 = jax.nn.log_softmax(online_tm1.action_values)
    entropy = -jnp.sum(jnp.exp(log_pi_tm1) * log_pi_tm1, axis=-1)
    loss = -index_actions(log_pi_tm1, a_tm1) * jax.lax.stop_gradient(advantage)
    loss -= config.entropy_weight * entropy
    if head.baseline:
        loss += config.value_weight * advantage**2
    return LossOutput(loss, jnp.abs(advantage))


def imitation_loss(student_logits: jax.Array, teacher_logits: jax.Array) -> jax.Array:
    """Computes KL(teacher || student) over the actions that the teacher has.

    Args:
        student_logits: `[batch, actions]`.
        teacher_logits: `[batch, actions]`. Both policies are renormalized without the actions
            whose logit here is `-inf`.

    Returns:
        The divergences, `[batch]`.
    """
    chex.assert_equal_shape([student_logits, teacher_logits])
    chex.assert_type([student_logits, teacher_logits], float)
    mask = jnp.isfinite(teacher_logits)
    # Zeros in place of -inf contribute nothing to the sum, and keep the gradient finite.
    student_log_pi = jnp.where(mask, jax.nn.log_softmax(student_logits, where=mask), 0)
    teacher_log_pi = jnp.where(mask, jax.nn.log_softmax(teacher_logits, where=mask), 0)
    return optax.losses.kl_divergence_with_log_targets(student_log_pi, teacher_log_pi)
