"""The interface through which the learner samples the ring buffer."""

from typing import Any, Protocol

import jax

from jaxtransfer.replay.ring_buffer import RingBuffer


class Buffer(Protocol):
    """Pure functions that turn one device's shard of the ring buffer into batches.

    A buffer holds no arrays. Its state, `priorities`, is a pytree that may be None.
    """

    @property
    def frame_stack(self) -> int:
        """The number of frames in a state."""

    @property
    def row_count(self) -> int:
        """The number of rows that the ring buffer must have."""

    @property
    def is_prioritized(self) -> bool:
        """Whether an update changes the distribution of later batches."""

    def init(self, ring: RingBuffer) -> Any:
        """Returns the priorities of an empty ring buffer."""

    def get_batch_size(self, ring: RingBuffer) -> int:
        """Returns the number of samples in this device's part of a batch."""

    def mark_sampleable(self, ring: RingBuffer, priorities: Any) -> Any:
        """Returns the priorities after a complete row has been appended to `ring`."""

    def sample(
        self,
        ring: RingBuffer,
        priorities: Any,
        key: jax.Array,
        update_index: jax.Array,
        steps: jax.Array,
    ) -> tuple[Any, Any]:
        """Samples this device's part of a batch.

        Args:
            ring: This device's shard of the ring buffer.
            priorities: The buffer's state.
            key: A PRNG key that is the same for all updates and devices.
            update_index: The number of updates before the one that the batch is for.
            steps: Agent steps so far.

        Returns:
            A batch with at least the fields `state` and `weight`, and its indices in `ring`.
        """

    def update_priorities(
        self,
        priorities: Any,
        indices: Any,
        error: jax.Array,
        valid: jax.Array,
        is_due: jax.Array | None = None,
    ) -> Any:
        """Returns the priorities after an update with `error` on the samples at `indices`.

        They are unchanged if the scalar `is_due` is false.
        """
