"""A `[row, environment]` ring buffer of single frames.

A row holds every environment's timestep at one vector step, and the actions taken in response.
Rows are numbered from the start of the run, and row `r` is stored at index `r % capacity`. Rows
`r` and `r + 1` form a transition unless `r + 1` starts an episode. That rule covers both the reset
row after an episode's end and the episodes that a resume truncates.
"""

from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxtransfer.replay import frame_layout


class BufferEntries(NamedTuple):
    """One entry, one row `[envs, ...]` or many rows `[rows, envs, ...]`."""

    frame: Any
    """An array. In `RingBuffer.entries` it may be `TiledFrames`, which the methods decode."""
    reward: jax.Array
    """The reward of the transition into this frame."""
    elapsed_steps: jax.Array
    """Agent steps since the start of the episode."""
    last: jax.Array
    """Whether the episode ends at this frame."""
    terminal: jax.Array
    """Whether returns stop at this frame without bootstrapping. False at a time limit."""
    action: jax.Array
    """The action taken at this frame."""
    value: jax.Array
    """The actor's value estimate for this state."""

    def gather_rows(self, indices: jax.Array) -> Self:
        """Returns the rows at `indices`, with frames in their original shape on any platform."""
        rows: Self = jax.tree.map(lambda field: field[indices], self)
        return rows._replace(frame=frame_layout.decode_frames(rows.frame))

    def scatter_rows(self, indices: jax.Array, rows: Self) -> Self:
        """Writes `rows` as `gather_rows` returns them, and drops those with an index too large."""
        rows = rows._replace(frame=frame_layout.encode_frames(rows.frame, like=self.frame))
        return jax.tree.map(lambda field, new: field.at[indices].set(new, mode="drop"), self, rows)


class RingBuffer(NamedTuple):
    """The stored entries and the write position. Methods return a new buffer."""

    entries: BufferEntries
    rows_written: jax.Array
    """Rows appended since the start of the run."""

    @classmethod
    def init(cls, row_count: int, num_envs: int, frame_spec: jax.ShapeDtypeStruct) -> Self:
        """Returns an empty buffer for frames with the shape and dtype of `frame_spec`."""
        shape = (row_count, num_envs)
        entries = BufferEntries(
            frame=frame_layout.allocate_frames(shape, frame_spec),
            reward=jnp.zeros(shape, jnp.float32),
            elapsed_steps=jnp.zeros(shape, jnp.int32),
            last=jnp.zeros(shape, jnp.bool),
            terminal=jnp.zeros(shape, jnp.bool),
            action=jnp.zeros(shape, jnp.int32),
            value=jnp.zeros(shape, jnp.float32),
        )
        return cls(entries, jnp.int32(0))

    @property
    def capacity(self) -> int:
        return self.entries.elapsed_steps.shape[0]

    @property
    def num_envs(self) -> int:
        return self.entries.elapsed_steps.shape[1]

    @property
    def last_row(self) -> jax.Array:
        """The number of the most recently appended row."""
        return self.rows_written - 1

    def append(self, first_env: int = 0, **fields: jax.Array) -> Self:
        """Writes `fields` as `update_last_row` does, in a new row if `first_env` is 0."""
        ring = self._replace(rows_written=self.rows_written + (first_env == 0))
        return ring.update_last_row(first_env, **fields)

    def update_last_row(self, first_env: int = 0, **fields: jax.Array) -> Self:
        """Overwrites part of the last row.

        Args:
            first_env: The index of the first environment to write.
            **fields: Arrays `[envs, ...]`, named as in `BufferEntries`.

        Returns:
            The updated buffer.
        """

        def write_field(field: jax.Array, value: jax.Array) -> jax.Array:
            chex.assert_shape(value, (None, *field.shape[2:]))
            chex.assert_type(value, field.dtype)
            offsets = np.int32([first_env] + [0] * (value.ndim - 1))
            start_indices = (self.last_row % self.capacity, *offsets)
            return jax.lax.dynamic_update_slice(field, value[None], start_indices)

        updated = {}
        for name, value in fields.items():
            field = getattr(self.entries, name)
            encoded = frame_layout.encode_frames(value, like=field) if name == "frame" else value
            updated[name] = jax.tree.map(write_field, field, encoded)
        return self._replace(entries=self.entries._replace(**updated))

    def get_entries(self, rows: jax.Array, envs: jax.Array) -> BufferEntries:
        """Returns the entries at `rows` and `envs`, which broadcast. XLA prunes unused fields."""
        chex.assert_type([rows, envs], int)
        # Two indices, because a flat int32 offset would overflow at 304,000 Atari frames.
        indices = (rows % self.capacity, envs)
        entries: BufferEntries = jax.tree.map(
            lambda field: field.at[indices].get(mode="promise_in_bounds"), self.entries
        )
        return entries._replace(frame=frame_layout.decode_frames(entries.frame))

    def get_states(self, rows: jax.Array, envs: jax.Array, frame_stack: int) -> jax.Array:
        """Stacks frames into states.

        Args:
            rows: `[batch]`, the row of each state's last frame.
            envs: `[batch]`, the environment of each state.
            frame_stack: The number of frames in a state.

        Returns:
            `[batch, frame_stack, ...]`, oldest frame first, padded with the episode's first frame.
        """
        chex.assert_rank([rows, envs], 1)
        chex.assert_equal_shape([rows, envs])
        elapsed_steps = self.get_entries(rows, envs).elapsed_steps
        lags = jnp.minimum(jnp.arange(frame_stack - 1, -1, -1)[None], elapsed_steps[:, None])
        return self.get_entries(rows[:, None] - lags, envs[:, None]).frame
