"""Experience replay: n-step transitions, sampled uniformly or by priority (Schaul et al. 2016)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxtransfer.replay.ring_buffer import RingBuffer
from jaxtransfer.replay.sum_tree import SumTree

_PRIORITY_EPSILON = 1e-10  # Keeps a transition with zero error sampleable.
_OUT_OF_BOUNDS_ROW = 2**31 - 1  # A scatter drops it at every level of the sum tree.

type Indices = tuple[jax.Array, jax.Array]
"""The rows and the environments of a batch."""


class Transitions(NamedTuple):
    """A batch of n-step transitions. The target is `reward + discount * value(next_state)`."""

    state: jax.Array
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_state: jax.Array
    weight: jax.Array
    """The importance weight. It is 0 for the padding that an empty shard returns."""


class PriorityState(NamedTuple):
    tree: SumTree
    """Entries that cannot be sampled have priority 0, so the tree is also the validity mask."""
    max_priority: jax.Array
    """The largest priority so far, which new transitions get."""


@dataclasses.dataclass(frozen=True)
class ReplayBuffer:
    """A `Buffer` of n-step transitions from all rows of the ring buffer.

    Attributes:
        capacity_rows: The number of rows that can be sampled once the ring buffer is full.
        frame_stack: The number of frames in a state.
        batch_size: Samples per update, over all devices.
        n_step: The maximum number of rewards in a transition.
        discount: The discount per agent step.
        priority_exponent: Priorities are errors to this power. 0 samples uniformly.
        importance_schedule: Maps agent steps to the exponent of the importance weights.
        axis_name: The mapped axis of devices.
    """

    capacity_rows: int
    frame_stack: int
    batch_size: int
    n_step: int
    discount: float
    priority_exponent: float
    importance_schedule: Callable[[jax.Array], jax.Array]
    axis_name: str

    @property
    def row_count(self) -> int:
        """`capacity_rows`, plus the rows that their frame stacks and n-step returns extend into."""
        return self.capacity_rows + self.n_step + self.frame_stack - 1

    @property
    def is_prioritized(self) -> bool:
        return self.priority_exponent > 0

    def init(self, ring: RingBuffer) -> PriorityState:
        """Returns priorities under which no entry can be sampled."""
        tree = SumTree.from_priorities(jnp.zeros((ring.capacity, ring.num_envs), jnp.float32))
        return PriorityState(tree, max_priority=jnp.float32(1))

    def get_batch_size(self, ring: RingBuffer) -> int:
        return self.batch_size // jax.lax.axis_size(self.axis_name)

    def mark_sampleable(self, ring: RingBuffer, priorities: PriorityState) -> PriorityState:
        """Enables the row whose n-step returns are now complete, and disables the oldest row."""
        envs = jnp.arange(ring.num_envs)
        completed_row = ring.last_row - self.n_step
        # The first frame of this row's stacks has just been overwritten.
        expired_row = ring.last_row + self.frame_stack - 1
        next_entries = ring.get_entries(completed_row + 1, envs)
        valid = (completed_row >= 0) & (next_entries.elapsed_steps > 0)
        rows = jnp.repeat(jnp.stack([completed_row, expired_row]) % ring.capacity, ring.num_envs)
        priority = jnp.concatenate([valid, jnp.zeros_like(valid)]) * priorities.max_priority
        tree = priorities.tree.set_priorities(rows, jnp.tile(envs, 2), priority)
        return priorities._replace(tree=tree)

    def sample(
        self,
        ring: RingBuffer,
        priorities: PriorityState,
        key: jax.Array,
        update_index: jax.Array,
        steps: jax.Array,
    ) -> tuple[Transitions, Indices]:
        """Samples transitions as `Buffer.sample` specifies.

        Importance weights are normalized by their maximum over all devices.
        """
        chex.assert_rank([update_index, steps], 0)
        key = jax.random.fold_in(key, update_index)
        key = jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))
        rows, envs, probability = priorities.tree.sample(key, self.get_batch_size(ring))
        exponent = self.importance_schedule(steps) if self.is_prioritized else 0.0
        weight = jnp.where(probability > 0, probability**-exponent, 0)
        max_weight = jax.lax.pmax(weight.max(), self.axis_name)
        weight /= jnp.where(max_weight > 0, max_weight, 1)
        return self.get_transitions(ring, rows, envs)._replace(weight=weight), (rows, envs)

    def get_transitions(self, ring: RingBuffer, rows: jax.Array, envs: jax.Array) -> Transitions:
        """Builds n-step transitions.

        Args:
            ring: This device's shard of the ring buffer.
            rows: `[batch]`, the row at which each transition starts.
            envs: `[batch]`, the environment of each transition.

        Returns:
            Transitions of weight 1. Each stops early at a terminal entry or its episode's end.
        """
        chex.assert_rank([rows, envs], 1)
        chex.assert_equal_shape([rows, envs])
        future = ring.get_entries(rows[:, None] + 1 + jnp.arange(self.n_step)[None], envs[:, None])
        after_terminal = jnp.pad(future.terminal[:, :-1], [(0, 0), (1, 0)])
        in_episode = jnp.cumsum((future.elapsed_steps == 0) | after_terminal, axis=1) == 0
        step_count = in_episode.sum(axis=1)
        discounts = self.discount ** jnp.arange(self.n_step, dtype=jnp.float32)[None]
        terminal = (future.terminal & in_episode).any(axis=1)
        return Transitions(
            state=ring.get_states(rows, envs, self.frame_stack),
            action=ring.get_entries(rows, envs).action,
            reward=jnp.sum(in_episode * discounts * future.reward, axis=1),
            discount=jnp.where(terminal, 0, self.discount ** step_count.astype(jnp.float32)),
            next_state=ring.get_states(rows + step_count, envs, self.frame_stack),
            weight=jnp.ones(len(rows), jnp.float32),
        )

    def update_priorities(
        self,
        priorities: PriorityState,
        indices: Indices,
        error: jax.Array,
        valid: jax.Array,
        is_due: jax.Array | None = None,
    ) -> PriorityState:
        """Sets the priorities of a batch from its errors.

        Args:
            priorities: The current priorities.
            indices: The indices that `sample` returned.
            error: `[batch]`, non-negative and without importance weights.
            valid: `[batch]`, false for the padding that an empty shard returns.
            is_due: A scalar. If false, no priority changes.

        Returns:
            The new priorities, which are unchanged under uniform sampling.
        """
        chex.assert_equal_shape([*indices, error, valid])
        chex.assert_type([error, valid], [float, bool])
        if not self.is_prioritized:
            return priorities
        priority = jnp.where(valid, (error + _PRIORITY_EPSILON) ** self.priority_exponent, 0)
        rows, envs = indices
        if is_due is not None:
            rows = jnp.where(is_due, rows, _OUT_OF_BOUNDS_ROW)
            priority = jnp.where(is_due, priority, 0)
        batch_max_priority = jax.lax.pmax(priority.max(), self.axis_name)
        return PriorityState(
            tree=priorities.tree.set_priorities(rows, envs, priority),
            max_priority=jnp.maximum(priorities.max_priority, batch_max_priority),
        )
