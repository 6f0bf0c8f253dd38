"""Objectives: which forward passes an algorithm runs on a batch, and which loss it applies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxtransfer.agents import losses
from jaxtransfer.agents.losses import LossOutput
from jaxtransfer.agents.network_fn import NetworkFn
from jaxtransfer.config import Config
from jaxtransfer.config.network import HeadConfig
from jaxtransfer.config.run import AgentConfig
from jaxtransfer.networks import NetworkOutput
from jaxtransfer.pytrees import Params
from jaxtransfer.replay import RolloutBatch, Transitions


class ForwardKeys(NamedTuple):
    """Independent PRNG keys for the forward passes of one update."""

    online: jax.Array
    """For the online network at time t-1."""
    target: jax.Array
    """For the target network at time t."""
    auxiliary: jax.Array
    """For double Q-learning's action selection, or for the Munchausen bonus."""


class Objective(NamedTuple):
    """A pair of pure functions that defines what the learner minimizes.

    Attributes:
        loss_fn: Maps `(network_fn, params, target_outputs, batch, keys)` to per-sample losses.
            The learner differentiates their weighted mean with respect to `params`.
        target_fn: Maps `(network_fn, target_params, batch, keys)` to `target_outputs`, any
            pytree. It is separate so that the learner can vectorize it over several updates.
            If None, there is no target network, and `target_outputs` is None.
    """

    loss_fn: Callable[[NetworkFn, Params, Any, Any, ForwardKeys], LossOutput]
    target_fn: Callable[[NetworkFn, Params, Any, ForwardKeys], Any] | None = None


class TargetOutputs(NamedTuple):
    """The target network's outputs on a batch of transitions."""

    target_tm1: NetworkOutput | None
    """None unless the Munchausen bonus needs it."""
    target_t: NetworkOutput


def make_objective(config: Config) -> Objective:
    """Returns the objective for the buffer and the head of `config`."""
    head = config.network.head
    if config.replay:
        return make_q_learning_objective(config.agent, head)
    if head.kind == "policy":
        return make_policy_gradient_objective(config.agent, head)
    return make_q_lambda_objective(config.agent, head)


def make_q_learning_objective(config: AgentConfig, head: HeadConfig) -> Objective:
    """Returns n-step Q-learning on `Transitions`, in its plain, double or Munchausen form."""

    def target_fn(
        network_fn: NetworkFn, target_params: Params, batch: Transitions, keys: ForwardKeys
    ) -> TargetOutputs:
        target_tm1 = None
        if config.munchausen and not config.munchausen.online_bonus:
            target_tm1 = network_fn(target_params, batch.state, keys.auxiliary)
        target_t = network_fn(target_params, batch.next_state, keys.target)
        return TargetOutputs(target_tm1, target_t)

    def loss_fn(
        network_fn: NetworkFn,
        params: Params,
        target_outputs: TargetOutputs,
        batch: Transitions,
        keys: ForwardKeys,
    ) -> LossOutput:
        online_tm1 = network_fn(params, batch.state, keys.online)
        target_tm1, target_t = target_outputs
        if config.munchausen:
            policy_tm1 = online_tm1 if target_tm1 is None else target_tm1
            target = losses.munchausen_target(
                config.munchausen, batch.action, batch.reward, batch.discount, policy_tm1, target_t
            )
        else:
            selector_t = target_t
            if config.double_q:
                selector_t = network_fn(params, batch.next_state, keys.auxiliary)
            target = losses.q_learning_target(
                head, batch.reward, batch.discount, target_t, selector_t
            )
        return losses.value_loss(config, head, online_tm1, batch.action, target)

    return Objective(loss_fn, target_fn)


def make_q_lambda_objective(config: AgentConfig, head: HeadConfig) -> Objective:
    """Returns the regression of Q-values on the lambda-returns of a `RolloutBatch`."""

    def loss_fn(
        network_fn: NetworkFn, params: Params, _: None, batch: RolloutBatch, keys: ForwardKeys
    ) -> LossOutput:
        online_tm1 = network_fn(params, batch.state, keys.online)
        return losses.value_loss(config, head, online_tm1, batch.action, batch.returns[:, None])

    return Objective(loss_fn)


def make_policy_gradient_objective(config: AgentConfig, head: HeadConfig) -> Objective:
    """Returns the policy gradient on the returns of a `RolloutBatch`."""

    def loss_fn(
        network_fn: NetworkFn, params: Params, _: None, batch: RolloutBatch, keys: ForwardKeys
    ) -> LossOutput:
        online_tm1 = network_fn(params, batch.state, keys.online)
        return losses.policy_gradient_loss(config, head, online_tm1, batch.action, batch.returns)

    return Objective(loss_fn)
