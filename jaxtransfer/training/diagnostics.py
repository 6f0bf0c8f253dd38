"""Measures a run's network on one training batch, in a program that is separate from the update.

So the update has no extra operation, and the measurement changes nothing in training.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtransfer.agents import DEVICE_AXIS, Learner, LearnerState, ShardedAgent
from jaxtransfer.agents.learner import derive_forward_keys
from jaxtransfer.agents.losses import index_actions
from jaxtransfer.agents.sharding import BY_ENV, REPLICATED
from jaxtransfer.models.model import Model
from jaxtransfer.networks import Network
from jaxtransfer.replay import Transitions
from jaxtransfer.surgery.unit_scores import find_dormant_units
from jaxtransfer.training.builder import AgentBlueprint

type DiagnosticsFn = Callable[[LearnerState, Any], Mapping[str, jax.Array]]


_compiled_fns: dict[Hashable, DiagnosticsFn] = {}


def get_diagnostics_fn(
    blueprint: AgentBlueprint, sharded_agent: ShardedAgent, model: Model
) -> DiagnosticsFn:
    """Returns `compute_diagnostics` for one run's global state and batch.

    Runs that could share a stack share its compiled program.
    """
    function = functools.partial(
        compute_diagnostics, sharded_agent.agent.learner, model.network, model.hidden_layers
    )
    compiled_fn = jax.jit(sharded_agent.shard_map(function, (REPLICATED, BY_ENV), REPLICATED))
    return _compiled_fns.setdefault(blueprint.stack_key, compiled_fn)


def compute_diagnostics(
    learner: Learner,
    network: Network,
    hidden_layers: tuple[str, ...],
    state: LearnerState,
    batch: Any,
) -> dict[str, jax.Array]:
    """Computes the diagnostics over the batch of all devices.

    Args:
        learner: Defines the loss and the forward pass.
        network: The network that `learner` trains.
        hidden_layers: The paths of the layers whose units may be dormant.
        state: The learner's state.
        batch: This device's part of a batch of `Transitions`, or of a `RolloutBatch`.

    Returns:
        Scalars by their key in the log. A mean is NaN if the batch has no valid sample.
    """
    keys = derive_forward_keys(state.key, state.updates)
    online_tm1 = learner.network_fn(state.params, batch.state, keys.online)
    prediction = index_actions(online_tm1.action_values, batch.action)
    if network.config.head.kind == "policy":
        prediction = online_tm1.value
    if isinstance(batch, Transitions):
        assert state.target_params is not None
        target_t = learner.network_fn(state.target_params, batch.next_state, keys.target)
        target = batch.reward + batch.discount * target_t.value
    else:
        target = batch.returns
    grads, _, _ = learner.compute_gradients(state, batch)
    valid = batch.weight > 0
    diagnostics = {
        "q_value": _average_samples(online_tm1.value, valid),
        "td_error": _average_samples(jnp.abs(target - prediction), valid),
        "grad_norm": optax.tree.norm(grads),
    }
    if hidden_layers:
        traces = network.trace_layers(state.params, batch.state, hidden_layers, ("activations",))
        activations = [trace for (trace,) in traces.values()]
        diagnostics["dormant_fraction"] = compute_dormant_fraction(activations, valid)
    return diagnostics


def compute_dormant_fraction(activations: Sequence[jax.Array], valid: jax.Array) -> jax.Array:
    """Computes the fraction of dormant units over all layers, by their mean absolute activations.

    Args:
        activations: `[batch, ..., units]` for each layer.
        valid: `[batch]`, the samples that count.

    Returns:
        A scalar.
    """
    dormant_masks = []
    for layer in activations:
        position_axes = tuple(range(1, layer.ndim - 1))
        activities = _average_samples(jnp.abs(layer).mean(position_axes), valid[:, None])
        dormant_masks.append(find_dormant_units(activities))
    return jnp.concatenate(dormant_masks).mean()


def _average_samples(values: jax.Array, valid: jax.Array) -> jax.Array:
    sums = (jnp.where(valid, values, 0).sum(axis=0), valid.sum(axis=0))
    total, count = jax.lax.psum(sums, DEVICE_AXIS)
    return total / count
