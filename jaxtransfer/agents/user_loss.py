"""Adapts the user's loss function, `agent.loss`, to an `Objective`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtransfer.agents.losses import LossOutput
from jaxtransfer.agents.network_fn import NetworkFn
from jaxtransfer.agents.objectives import ForwardKeys, Objective, TargetOutputs
from jaxtransfer.config import user_code
from jaxtransfer.networks import NetworkOutput
from jaxtransfer.pytrees import Params
from jaxtransfer.replay import Transitions

_KEY = "agent.loss"


class LossInputs(NamedTuple):
    """The argument of a custom loss. XLA computes only the fields that the loss reads.

    `_tm1` is the time of the action, and `_t` the end of the n-step transition, as in rlax.
    """

    batch: Any
    """This device's samples: `Transitions` with replay, and a `RolloutBatch` otherwise."""
    online_tm1: NetworkOutput
    """The online network's output on `batch.state`."""
    target_tm1: NetworkOutput | None
    """The target network's output on `batch.state`. None without replay."""
    target_t: NetworkOutput | None
    """The target network's output on `batch.next_state`. None without replay."""
    builtin: LossOutput
    """The `loss` and the `error` of the built-in objective. A scalar head's loss is squared."""
    params: Params
    """The online parameters, with respect to which the loss is differentiated."""
    network_fn: NetworkFn
    """Maps `(params, states, key)` to outputs, for further forward passes."""
    key: jax.Array
    """A PRNG key that is new in each update, and equal on all devices."""


def make_user_objective(reference: str, builtin: Objective) -> Objective:
    """Returns the objective that applies the function `reference` to `LossInputs`.

    Args:
        reference: A pinned function. It returns the losses `[batch]`, or those and the errors
            from which priorities are derived.
        builtin: The objective that the config would have without it.
    """
    user_loss_fn = user_code.get_object(reference)

    def target_fn(
        network_fn: NetworkFn, target_params: Params, batch: Transitions, keys: ForwardKeys
    ) -> tuple[TargetOutputs, NetworkOutput]:
        assert builtin.target_fn
        target_tm1 = network_fn(target_params, batch.state, keys.auxiliary)
        return builtin.target_fn(network_fn, target_params, batch, keys), target_tm1

    def loss_fn(
        network_fn: NetworkFn, params: Params, target_outputs: Any, batch: Any, keys: ForwardKeys
    ) -> LossOutput:
        builtin_outputs, target_tm1 = target_outputs or (None, None)
        inputs = LossInputs(
            batch=batch,
            # The built-in objective uses the same key, so XLA merges the two forward passes.
            online_tm1=network_fn(params, batch.state, keys.online),
            target_tm1=target_tm1,
            target_t=builtin_outputs and builtin_outputs.target_t,
            builtin=builtin.loss_fn(network_fn, params, builtin_outputs, batch, keys),
            params=params,
            network_fn=network_fn,
            key=jax.random.fold_in(keys.auxiliary, 2),  # `network_fn` splits off 0 and 1.
        )
        with user_code.report_errors(_KEY, reference):
            result = user_loss_fn(inputs)
        return _validate_result(reference, result, inputs.builtin)

    return Objective(loss_fn, target_fn if builtin.target_fn else None)


def _validate_result(reference: str, result: Any, builtin: LossOutput) -> LossOutput:
    parts = result if isinstance(result, tuple) else (result, builtin.error)
    shape = builtin.loss.shape

    def is_valid(part: Any) -> bool:
        is_float = isinstance(part, jax.Array) and jnp.issubdtype(part.dtype, jnp.floating)
        return is_float and part.shape == shape

    if len(parts) != 2 or not all(map(is_valid, parts)):
        actual = jax.tree.map(
            lambda leaf: f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "shape") else leaf,
            result,
        )
        problem = (
            f"must return one loss per sample, float32{list(shape)}, or a pair (loss, error) of "
            f"such arrays, but returned {actual}"
        )
        raise user_code.UserCodeError.from_reference(_KEY, reference, problem)
    loss, error = (part.astype(jnp.float32) for part in parts)
    return LossOutput(loss, jnp.abs(error))
