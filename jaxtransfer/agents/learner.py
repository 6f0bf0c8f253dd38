"""The learner: samples batches, and minimizes an objective with an optax optimizer.

Every method is pure and runs once per device, under the mapped axis `DEVICE_AXIS`. Each device
samples its own shard of the ring buffer. Parameters are replicated, and gradients are averaged.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxtransfer.agents.kickstarting import Teacher
from jaxtransfer.agents.network_fn import NetworkFn
from jaxtransfer.agents.objectives import ForwardKeys, Objective
from jaxtransfer.agents.prng import DEVICE_AXIS, Stream, derive_key
from jaxtransfer.pytrees import Params
from jaxtransfer.replay import Buffer, RingBuffer

_MAX_PREFETCHED_SAMPLES = 8_192  # Per device. Their Atari states take 460 MB.
_LOSS_WINDOW_UPDATES = 100


class LearnerState(NamedTuple):
    """The part of the training state that is replicated on every device."""

    params: Params
    target_params: Params | None
    opt_state: optax.OptState
    key: jax.Array
    """The run's root key. It is constant: each use folds in a stream and a counter."""
    steps: jax.Array
    """Agent steps so far, over all environments."""
    updates: jax.Array
    """Optimizer steps so far."""
    loss: jax.Array
    """A moving average over about `_LOSS_WINDOW_UPDATES` updates."""
    teacher_params: Params | None = None


@dataclasses.dataclass(frozen=True)
class Learner:
    """Updates a network's parameters from stored experience.

    Attributes:
        network_fn: The forward pass.
        optimizer: Any optax optimizer. One that takes extra arguments receives `steps`.
        objective: The per-sample loss, and the target network's forward passes.
        buffer: Samples the batches that `objective` expects.
        teacher: Adds a kickstarting loss, if the state has `teacher_params`.
    """

    network_fn: NetworkFn
    optimizer: optax.GradientTransformation
    objective: Objective
    buffer: Buffer
    teacher: Teacher | None = None

    def init(self, params: Params, key: jax.Array) -> LearnerState:
        """Returns the state of a run that starts from `params`, with the root key `key`."""
        return LearnerState(
            params=params,
            target_params=jax.tree.map(jnp.copy, params) if self.objective.target_fn else None,
            opt_state=self.optimizer.init(params),
            key=key,
            steps=jnp.int32(0),
            updates=jnp.int32(0),
            loss=jnp.float32(0),
        )

    def learn(
        self,
        state: LearnerState,
        ring: RingBuffer,
        priorities: Any,
        update_count: int = 1,
        is_due: jax.Array | None = None,
    ) -> tuple[LearnerState, Any]:
        """Samples batches and updates on each, with the result of `update_count` single calls.

        Args:
            state: The learner's state.
            ring: This device's shard of the ring buffer.
            priorities: The state of `buffer`.
            update_count: The number of updates, which is static.
            is_due: A scalar. If false, nothing changes. Each update applies it in place, whereas
                a selection on the result would copy the parameters, moments and priorities.

        Returns:
            The new `state` and `priorities`.
        """
        if update_count == 1:
            return self._sample_and_update(state, ring, priorities, is_due)
        sample_count = update_count * self.buffer.get_batch_size(ring)
        if not self.buffer.is_prioritized and sample_count <= _MAX_PREFETCHED_SAMPLES:
            state = self._prefetch_and_update(state, ring, priorities, update_count, is_due)
            return state, priorities

        def scan_fn(carry: tuple[LearnerState, Any], _: None) -> tuple[Any, None]:
            state, priorities = carry
            return self._sample_and_update(state, ring, priorities, is_due), None

        (state, priorities), _ = jax.lax.scan(scan_fn, (state, priorities), length=update_count)
        return state, priorities

    def update(
        self, state: LearnerState, batch: Any, target_outputs: Any = None
    ) -> tuple[LearnerState, jax.Array]:
        """Takes one optimizer step.

        Args:
            state: The learner's state.
            batch: This device's part of the batch.
            target_outputs: The result of `objective.target_fn`, if it is already computed.

        Returns:
            The new state, and the error of each sample.
        """
        grads, loss, error = self.compute_gradients(state, batch, target_outputs)
        optimizer = optax.with_extra_args_support(self.optimizer)
        updates, opt_state = optimizer.update(
            grads, state.opt_state, state.params, steps=state.steps
        )
        params = optax.apply_updates(state.params, updates)
        update_count = state.updates + 1
        window = jnp.minimum(update_count, _LOSS_WINDOW_UPDATES)
        mean_loss = state.loss + (loss - state.loss) / window
        state = state._replace(
            params=params, opt_state=opt_state, updates=update_count, loss=mean_loss
        )
        return state, error

    def compute_gradients(
        self, state: LearnerState, batch: Any, target_outputs: Any = None
    ) -> tuple[Params, jax.Array, jax.Array]:
        """Differentiates the importance-weighted mean loss.

        Args:
            state: The learner's state.
            batch: This device's part of the batch.
            target_outputs: The result of `objective.target_fn`, if it is already computed.

        Returns:
            The gradients and the loss, both averaged over devices, and the error of each sample.
        """
        keys = derive_forward_keys(state.key, state.updates)
        if target_outputs is None:
            target_outputs = self._compute_target_outputs(state, batch, keys)

        def loss_fn(params: Params) -> tuple[jax.Array, jax.Array]:
            losses, error = self.objective.loss_fn(
                self.network_fn, params, target_outputs, batch, keys
            )
            chex.assert_equal_shape([losses, error, batch.weight])
            if self.teacher and state.teacher_params:
                # The objective uses the same key, so XLA merges the two forward passes.
                online_tm1 = self.network_fn(params, batch.state, keys.online)
                losses += self.teacher.compute_loss(
                    state.teacher_params, batch.state, online_tm1, state.steps
                )
            return jnp.mean(batch.weight * losses), error

        (loss, error), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        if jax.lax.axis_size(DEVICE_AXIS) > 1:  # On one device, pmean would copy every gradient.
            grads, loss = jax.lax.pmean((grads, loss), DEVICE_AXIS)
        return grads, loss, error

    def sample_batch(
        self, state: LearnerState, ring: RingBuffer, priorities: Any, update_index: jax.Array
    ) -> tuple[Any, Any]:
        """Returns this device's part of the batch for `update_index`, and its indices."""
        key = jax.random.fold_in(state.key, Stream.SAMPLING)
        return self.buffer.sample(ring, priorities, key, update_index, state.steps)

    def copy_target(self, state: LearnerState, is_due: jax.Array | None = None) -> LearnerState:
        """Copies the online parameters to the target network, if any, unless `is_due` is false."""
        if state.target_params is None:
            return state
        new_state = state._replace(target_params=jax.tree.map(jnp.copy, state.params))
        return _select_state(is_due, new_state, state)

    def _sample_and_update(
        self, state: LearnerState, ring: RingBuffer, priorities: Any, is_due: jax.Array | None
    ) -> tuple[LearnerState, Any]:
        batch, indices = self.sample_batch(state, ring, priorities, state.updates)
        new_state, error = self.update(state, batch)
        valid = batch.weight > 0
        priorities = self.buffer.update_priorities(priorities, indices, error, valid, is_due)
        return _select_state(is_due, new_state, state), priorities

    def _prefetch_and_update(
        self,
        state: LearnerState,
        ring: RingBuffer,
        priorities: Any,
        update_count: int,
        is_due: jax.Array | None,
    ) -> LearnerState:
        """Computes all batches and target outputs in one `vmap`, and then scans over them.

        Without prioritization, neither depends on `params`.
        """

        def prefetch_batch(update_index: jax.Array) -> tuple[Any, Any]:
            batch, _ = self.sample_batch(state, ring, priorities, update_index)
            keys = derive_forward_keys(state.key, update_index)
            return batch, self._compute_target_outputs(state, batch, keys)

        def scan_fn(state: LearnerState, inputs: tuple[Any, Any]) -> tuple[LearnerState, None]:
            new_state, _ = self.update(state, *inputs)
            return _select_state(is_due, new_state, state), None

        batches = jax.vmap(prefetch_batch)(state.updates + jnp.arange(update_count))
        new_state, _ = jax.lax.scan(scan_fn, state, batches)
        return new_state

    def _compute_target_outputs(self, state: LearnerState, batch: Any, keys: ForwardKeys) -> Any:
        if self.objective.target_fn is None:
            return None
        assert state.target_params is not None
        return self.objective.target_fn(self.network_fn, state.target_params, batch, keys)


def _select_state(is_due: jax.Array | None, new: LearnerState, old: LearnerState) -> LearnerState:
    """Returns `new` unless `is_due` is false. Leaves that both states share are passed through."""
    if is_due is None:
        return new

    def select_leaf(new_leaf: jax.Array, old_leaf: jax.Array) -> jax.Array:
        return old_leaf if new_leaf is old_leaf else jnp.where(is_due, new_leaf, old_leaf)

    selected: LearnerState = jax.tree.map(select_leaf, new, old)
    return selected


def derive_forward_keys(root_key: jax.Array, update_index: jax.Array) -> ForwardKeys:
    """Returns the keys of the forward passes of the update `update_index`."""
    return ForwardKeys(*jax.random.split(derive_key(root_key, Stream.LEARNING, update_index), 3))
