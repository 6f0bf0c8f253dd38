"""Divides runs into batches. A worker trains the runs of one batch at the same time."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxtransfer.config import games
from jaxtransfer.executors.base import Capacity, Executor
from jaxtransfer.storage.specs import Resources, RunSpec, estimate_batch_bytes

_MAX_ACCELERATOR_RUNS = 32
_MAX_CPU_RUNS = 16
_MAX_CPU_BATCH_BYTES = 1 << 29


class Batch(NamedTuple):
    specs: Sequence[RunSpec]
    memory_bytes: int


def make_batches(
    specs: Sequence[RunSpec],
    resources: Mapping[str, Resources],
    executor: Executor,
    requested_workers: int | None,
) -> list[Batch]:
    """Returns batches of nearly equal size, in a number that keeps every worker busy.

    Args:
        specs: The runs, in the order in which to start them.
        resources: What a run needs, by the key of its arm.
        executor: Provides the workers.
        requested_workers: The user's `workers`, or None.
    """
    if not specs:
        return []
    run_bytes = {spec.id: resources[spec.arm.key].memory_bytes for spec in specs}
    capacity = executor.get_capacity(requested_workers, list(run_bytes.values()))
    max_size = _get_max_batch_size(specs, max(run_bytes.values()), capacity)
    if max_size > 1:
        # Runs with equal resources most likely have equal shapes, and so can share a stack.
        ranks: dict[Resources, int] = {}
        specs = sorted(
            specs, key=lambda spec: ranks.setdefault(resources[spec.arm.key], len(ranks))
        )
    round_count = math.ceil(len(specs) / (max_size * capacity.worker_count))
    batch_count = min(round_count * capacity.worker_count, len(specs))
    batches = []
    for index in range(batch_count):
        batch = specs[index * len(specs) // batch_count : (index + 1) * len(specs) // batch_count]
        batches.append(Batch(batch, estimate_batch_bytes([run_bytes[spec.id] for spec in batch])))
    return batches


def _get_max_batch_size(specs: Sequence[RunSpec], max_run_bytes: int, capacity: Capacity) -> int:
    """On an accelerator, the worker also limits its runs to those that fit in device memory."""
    requested_sizes = {spec.config.hardware.runs_per_process for spec in specs} - {0}
    if requested_sizes:
        return min(requested_sizes)
    if capacity.cores_per_accelerator:
        return min(max(capacity.cores_per_accelerator, 2), _MAX_ACCELERATOR_RUNS)
    if any(spec.arm.game not in games.SMALL_TASKS for spec in specs):
        return 1  # One run's emulators and convolutions already fill a core.
    return min(max(_MAX_CPU_BATCH_BYTES // max_run_bytes, 1), _MAX_CPU_RUNS)
