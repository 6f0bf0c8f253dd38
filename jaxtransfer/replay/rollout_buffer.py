"""On-policy rollouts: the most recent rows, with lambda-returns or Monte Carlo returns."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxtransfer.replay.ring_buffer import RingBuffer


class RolloutBatch(NamedTuple):
    """A batch of steps, each with the return that followed it."""

    state: jax.Array
    action: jax.Array
    returns: jax.Array
    weight: jax.Array
    """1 for a valid step, and 0 for any other."""


@dataclasses.dataclass(frozen=True)
class RolloutBuffer:
    """A `Buffer` of the most recent steps. It has no priorities.

    Attributes:
        frame_stack: The number of frames in a state.
        length: Steps of each environment in a rollout.
        minibatches: Updates per epoch.
        discount: The discount per agent step.
        trace_decay: The lambda of the returns.
        bootstrap: If true, an epoch visits each of the last `length` steps once. If false, batches
            are sampled from the complete episodes that ended within those steps.
        max_episode_steps: An upper bound on the length of an episode.
        axis_name: The mapped axis of devices.
    """

    frame_stack: int
    length: int
    minibatches: int
    discount: float
    trace_decay: float
    bootstrap: bool
    max_episode_steps: int
    axis_name: str

    @property
    def window_rows(self) -> int:
        """The number of most recent rows that a batch can come from."""
        return self.length if self.bootstrap else self.length + self.max_episode_steps

    @property
    def row_count(self) -> int:
        return self.window_rows + self.frame_stack

    @property
    def is_prioritized(self) -> bool:
        return False

    def init(self, ring: RingBuffer) -> None:
        return None

    def get_batch_size(self, ring: RingBuffer) -> int:
        return self.length * ring.num_envs // self.minibatches

    def mark_sampleable(self, ring: RingBuffer, priorities: None) -> None:
        return None

    def update_priorities(
        self,
        priorities: None,
        indices: None,
        error: jax.Array,
        valid: jax.Array,
        is_due: jax.Array | None = None,
    ) -> None:
        return None

    def compute_returns(self, ring: RingBuffer) -> tuple[jax.Array, jax.Array]:
        """Computes the return of every step in the window.

        Args:
            ring: This device's shard of the ring buffer.

        Returns:
            The returns and the mask of steps to learn from, both `[window_rows, envs]`.
        """
        import rlax  # The import takes seconds, and most runs with replay do not need it.

        rows_t = ring.last_row - self.window_rows + 1 + jnp.arange(self.window_rows)
        entries_t = ring.get_entries(rows_t[:, None], jnp.arange(ring.num_envs)[None])
        valid = (rows_t > 0)[:, None] & (entries_t.elapsed_steps > 0)
        discount_t = jnp.where(entries_t.terminal, 0, jnp.float32(self.discount))
        # Where the next step is not a transition, the trace is cut and bootstraps from `v_t`.
        next_valid = jnp.pad(valid[1:], [(0, 1), (0, 0)])
        v_t = entries_t.value if self.bootstrap else jnp.zeros_like(entries_t.value)
        lambda_returns = jax.vmap(rlax.lambda_returns, in_axes=1, out_axes=1)
        returns = lambda_returns(entries_t.reward, discount_t, v_t, next_valid * self.trace_decay)
        if not self.bootstrap:
            offsets = jnp.arange(self.window_rows)[:, None]
            ends = jax.lax.cummin(jnp.where(next_valid, self.window_rows, offsets), reverse=True)
            episode_complete = jnp.take_along_axis(entries_t.last, ends, axis=0)
            valid &= episode_complete & (ends >= self.window_rows - self.length)
        return returns, valid

    def sample(
        self,
        ring: RingBuffer,
        priorities: None,
        key: jax.Array,
        update_index: jax.Array,
        steps: jax.Array,
    ) -> tuple[RolloutBatch, None]:
        """Samples a minibatch as `Buffer.sample` specifies. It returns no indices."""
        chex.assert_rank([update_index, steps], 0)
        # The counter is constant, because all minibatches of an epoch share one permutation.
        key = jax.random.fold_in(key, 0)
        key = jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))
        returns, valid = self.compute_returns(ring)
        batch_size = self.get_batch_size(ring)
        if self.bootstrap:
            epoch, minibatch = jnp.divmod(update_index, self.minibatches)
            permutation = jax.random.permutation(jax.random.fold_in(key, epoch), valid.size)
            flat_indices = permutation.reshape(self.minibatches, batch_size)[minibatch]
        else:
            valid_counts = jnp.cumsum(valid.ravel())
            key = jax.random.fold_in(key, update_index)
            ranks = jax.random.randint(key, (batch_size,), 0, valid_counts[-1])
            flat_indices = jnp.minimum(jnp.searchsorted(valid_counts, ranks + 1), valid.size - 1)
        offsets, envs = jnp.divmod(flat_indices, ring.num_envs)
        rows = ring.last_row - self.window_rows + offsets
        batch = RolloutBatch(
            state=ring.get_states(rows, envs, self.frame_stack),
            action=ring.get_entries(rows, envs).action,
            returns=returns[offsets, envs],
            weight=valid[offsets, envs].astype(jnp.float32),
        )
        return batch, None
