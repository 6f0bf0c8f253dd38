"""Saves the training state to checkpoints, and restores it on any number of devices and hosts."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxtransfer.agents import AgentState, LearnerState, ShardedAgent
from jaxtransfer.agents.sharding import REPLICATED, ROWS_BY_ENV, get_local_envs, get_local_shard
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.pytrees import find_shape_mismatches
from jaxtransfer.replay import BufferEntries, PriorityState, RingBuffer, SumTree
from jaxtransfer.runtime import resources
from jaxtransfer.storage.checkpoints import CheckpointStore
from jaxtransfer.training import distributed

CHUNK_BYTES = 16 << 20
_MAX_THREADS = 8

# The stored key of each field. The values are a file format, and must not change.
_LEARNER_KEYS = {
    "params": "params",
    "target_params": "target_params",
    "opt_state": "optimizer_state",
    "key": "key",
    "steps": "steps",
    "updates": "updates",
    "loss": "loss",
    "teacher_params": "teacher_params",
}
_ENTRY_KEYS = {
    "frame": "frame",
    "reward": "reward",
    "elapsed_steps": "age",
    "last": "last",
    "terminal": "terminal",
    "action": "action",
    "value": "value",
}
_ROW_RANGE_KEY = "ring.rows"
_PRIORITIES_KEY = "ring.priority"
_MAX_PRIORITY_KEY = "ring.highest_priority"


def flatten_learner_state(state: LearnerState) -> dict[str, Any]:
    """Returns the leaves of `state` by checkpoint key, in the order of `jax.tree.leaves`."""
    leaves = {}
    for (field, *path), leaf in jax.tree.leaves_with_path(state):
        stored_path = (jax.tree_util.DictKey(_LEARNER_KEYS[field.name]), *path)
        leaves[jax.tree_util.keystr(stored_path, simple=True, separator=".")] = leaf
    return leaves


def read_saved_row_count(store: CheckpointStore) -> int:
    """Returns the vector steps of the latest checkpoint, or 0 if there is none."""
    return int(store.load()[_ROW_RANGE_KEY][1]) if store.get_latest_steps() else 0


class Checkpointer:
    """Saves and restores one run.

    Rows are stored by row number, so a run can resume with a ring buffer of another capacity.

    Args:
        sharded_agent: The run's compiled agent.
        store: The run's checkpoint files.
    """

    def __init__(self, sharded_agent: ShardedAgent, store: CheckpointStore) -> None:
        agent = sharded_agent.agent
        self._sharded_agent = sharded_agent
        self._store = store
        self._buffer = agent.learner.buffer
        self._local_envs = get_local_envs(agent.config)
        self._saved_rows = range(0)
        frame_bytes = math.prod(agent.spec.frame_shape) * np.dtype(agent.spec.frame_dtype).itemsize
        row_bytes = len(self._local_envs) * frame_bytes
        self._chunk_rows = min(max(CHUNK_BYTES // row_bytes, 1), self._buffer.row_count)
        self._gather_rows = jax.jit(
            sharded_agent.shard_map(
                BufferEntries.gather_rows, (ROWS_BY_ENV, REPLICATED), ROWS_BY_ENV
            )
        )

    def save(self, state: AgentState) -> None:
        """Writes every host's new rows, and then commits the checkpoint on the first host."""
        ring = state.ring
        rows_written = int(ring.rows_written)
        first_row = max(rows_written - ring.capacity, self._saved_rows.start)
        # Deletes the uncommitted chunks of an interrupted save.
        distributed.run_on_first_host(self._store.keep_rows)(0, self._saved_rows.stop)
        with distributed.synchronize_hosts():
            self._save_rows(ring, max(self._saved_rows.stop, first_row), rows_written)

        arrays = flatten_learner_state(state.learner)
        arrays[_ROW_RANGE_KEY] = np.array([first_row, rows_written])
        if state.priorities:
            priorities = self._sharded_agent.replicate(
                state.priorities.tree.get_priorities(ring.capacity)
            )
            indices = np.arange(first_row, rows_written) % ring.capacity
            arrays[_PRIORITIES_KEY] = np.asarray(priorities)[indices]
            arrays[_MAX_PRIORITY_KEY] = state.priorities.max_priority
        self._commit_checkpoint(arrays)
        self._saved_rows = range(first_row, rows_written)

    def restore(self, state: AgentState) -> AgentState:
        """Returns the state in the latest checkpoint.

        Args:
            state: The initial state of the run, whose ring buffer is donated.

        Raises:
            InputError: If the checkpoint is damaged, or its leaves differ from those of `state`.
        """
        arrays = self._store.load()
        learner_state = self._restore_learner_state(state.learner, arrays)
        capacity = state.ring.capacity
        stored_rows = range(*map(int, arrays[_ROW_RANGE_KEY]))
        rows = stored_rows[-capacity:]
        ring = RingBuffer(
            self._restore_rows(state.ring, rows),
            self._sharded_agent.device_put(np.int32(rows.stop), REPLICATED),
        )
        priorities = None
        if state.priorities:
            priorities = self._restore_priorities(arrays, stored_rows, capacity)
        self._saved_rows = rows
        return state._replace(learner=learner_state, ring=ring, priorities=priorities)

    def _save_rows(self, ring: RingBuffer, start_row: int, stop_row: int) -> None:
        chunk_rows = self._chunk_rows
        thread_count = min(resources.count_usable_cores(), _MAX_THREADS)
        envs = self._local_envs if len(self._local_envs) < ring.num_envs else None

        def gather_chunk(start: int) -> BufferEntries:
            return self._gather_rows(ring.entries, (start + np.arange(chunk_rows)) % ring.capacity)

        def write_chunk(start: int, chunk: BufferEntries) -> None:
            stop = min(start + chunk_rows, stop_row)
            fields = {
                _ENTRY_KEYS[name]: get_local_shard(field, axis=1)[: stop - start]
                for name, field in chunk._asdict().items()
            }
            self._store.write_rows(start, stop, envs, fields)

        chunk_starts = range(start_row, stop_row, chunk_rows)
        with ThreadPoolExecutor(thread_count) as executor:
            # At most one chunk per thread is in memory at a time.
            for index in range(0, len(chunk_starts), thread_count):
                starts = chunk_starts[index : index + thread_count]
                list(executor.map(write_chunk, starts, map(gather_chunk, starts)))

    @distributed.run_on_first_host
    def _commit_checkpoint(self, arrays: dict[str, Any]) -> None:
        # Copies, because a NumPy view of a device array prevents its donation.
        copies = {key: np.array(leaf) for key, leaf in arrays.items()}
        self._store.save(int(copies[_LEARNER_KEYS["steps"]]), copies)
        self._store.keep_rows(*copies[_ROW_RANGE_KEY])

    def _restore_learner_state(
        self, template: LearnerState, arrays: dict[str, np.ndarray]
    ) -> LearnerState:
        expected = flatten_learner_state(template)
        stored = {key: leaf for key, leaf in arrays.items() if not key.startswith("ring.")}
        mismatches = find_shape_mismatches(expected, stored)
        if mismatches:
            raise InputError(f"The checkpoint does not match this run. {join_phrases(mismatches)}.")
        state = jax.tree.unflatten(jax.tree.structure(template), [stored[key] for key in expected])
        return self._sharded_agent.device_put(state, REPLICATED)

    def _restore_rows(self, ring: RingBuffer, rows: range) -> BufferEntries:
        in_specs = (ROWS_BY_ENV, REPLICATED, ROWS_BY_ENV)
        scatter_rows = jax.jit(
            self._sharded_agent.shard_map(BufferEntries.scatter_rows, in_specs, ROWS_BY_ENV),
            donate_argnums=0,
        )
        capacity = ring.capacity
        entries = ring.entries
        for start, fields in self._store.read_rows(rows.start, rows.stop, self._local_envs):
            # Padding each chunk to a power of two avoids one compilation per length. The padding
            # gets an out-of-bounds index, so the scatter drops it.
            row_count = len(fields[_ENTRY_KEYS["frame"]])
            offsets = np.arange(1 << (row_count - 1).bit_length())
            indices = np.where(offsets < row_count, (start + offsets) % capacity, capacity)
            padded = {name: fields[key][offsets % row_count] for name, key in _ENTRY_KEYS.items()}
            chunk = self._sharded_agent.device_put(BufferEntries(**padded), ROWS_BY_ENV)
            entries = jax.block_until_ready(scatter_rows(entries, indices, chunk))
        return entries

    def _restore_priorities(
        self, arrays: dict[str, np.ndarray], stored_rows: range, capacity: int
    ) -> PriorityState:
        first_row = stored_rows.start
        if len(stored_rows) > capacity:
            # In a smaller ring buffer, the oldest rows have lost the first frames of their stacks.
            first_row = stored_rows.stop - capacity + self._buffer.frame_stack - 1
        stored = arrays[_PRIORITIES_KEY][first_row - stored_rows.start :, self._local_envs]
        priorities = np.zeros((capacity, len(self._local_envs)), np.float32)
        priorities[np.arange(first_row, stored_rows.stop) % capacity] = stored
        build_tree = jax.jit(
            self._sharded_agent.shard_map(SumTree.from_priorities, ROWS_BY_ENV, ROWS_BY_ENV)
        )
        return PriorityState(
            tree=build_tree(self._sharded_agent.device_put(priorities, ROWS_BY_ENV)),
            max_priority=self._sharded_agent.device_put(arrays[_MAX_PRIORITY_KEY], REPLICATED),
        )
