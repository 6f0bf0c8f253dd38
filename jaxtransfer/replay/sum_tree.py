"""A sum tree for sampling entries in proportion to their priority, in logarithmic time.

Each environment has its own wide, shallow tree, so the trees shard by environment as the ring
buffer does. Parents are recomputed from their children, so rounding errors do not accumulate.
"""

from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp

FAN_OUT = 16


class SumTree(NamedTuple):
    levels: tuple[jax.Array, ...]
    """`[nodes, envs, FAN_OUT]` each: the sums of every node's children, from leaves to root."""

    @classmethod
    def from_priorities(cls, priorities: jax.Array) -> Self:
        """Builds the trees whose leaves are `priorities`, of shape `[rows, envs]`."""
        chex.assert_rank(priorities, 2)
        chex.assert_type(priorities, float)
        levels: list[jax.Array] = []
        sums = priorities
        while not levels or len(sums) > 1:
            sums = jnp.pad(sums, [(0, -len(sums) % FAN_OUT), (0, 0)])
            levels.append(sums.reshape(-1, FAN_OUT, sums.shape[1]).swapaxes(1, 2))
            sums = levels[-1].sum(axis=-1)
        return cls(tuple(levels))

    def get_priorities(self, row_count: int) -> jax.Array:
        """Returns the priorities, of shape `[row_count, envs]`."""
        leaves = self.levels[0]
        return leaves.swapaxes(1, 2).reshape(-1, leaves.shape[1])[:row_count]

    def set_priorities(self, rows: jax.Array, envs: jax.Array, priorities: jax.Array) -> Self:
        """Writes leaves. Of a duplicate index one priority is kept, and the sums stay exact."""
        chex.assert_equal_shape([rows, envs, priorities])
        chex.assert_type([rows, envs, priorities], [int, int, float])
        levels = []
        nodes = rows
        sums = priorities
        for level in self.levels:
            nodes, children = jnp.divmod(nodes, FAN_OUT)
            levels.append(level.at[nodes, envs, children].set(sums))
            sums = levels[-1][nodes, envs].sum(axis=-1)
        return self._replace(levels=tuple(levels))

    def sample(self, key: jax.Array, sample_count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Samples leaves independently, in proportion to their priorities.

        Args:
            key: A PRNG key.
            sample_count: The number of samples.

        Returns:
            The row, the environment and the probability of each sample. The probabilities are 0
            if all priorities are.
        """
        # A separate uniform for each level keeps small priorities reachable in float32.
        uniforms = jax.random.uniform(key, (len(self.levels) + 1, sample_count), jnp.float32)
        env_totals = self.levels[-1][0].sum(axis=-1)
        envs = _invert_cdf(env_totals[None], uniforms[0])
        rows = jnp.zeros(sample_count, jnp.int32)
        for level, uniform in zip(reversed(self.levels), uniforms[1:], strict=True):
            rows = rows * FAN_OUT + _invert_cdf(level[rows, envs], uniform)
        priorities = self.levels[0][rows // FAN_OUT, envs, rows % FAN_OUT]
        return rows, envs, jnp.where(priorities > 0, priorities / env_totals.sum(), 0)


def _invert_cdf(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """Returns an index into each row of `weights`. Rounding never selects a weight of 0."""
    cumulative = jnp.cumsum(weights, axis=-1)
    eligible = (cumulative - weights <= uniform[:, None] * cumulative[:, -1:]) & (weights > 0)
    indices = jnp.arange(weights.shape[-1], dtype=jnp.int32)[None]
    return jnp.max(jnp.where(eligible, indices, 0), axis=-1)
