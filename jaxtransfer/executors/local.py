"""Runs commands concurrently on this machine, each with dedicated cores and one accelerator."""

import math
from collections.abc import Sequence

from jaxtransfer.errors import InputError
from jaxtransfer.executors.base import Capacity
from jaxtransfer.executors.processes import PersistentWorker
from jaxtransfer.runtime import accelerators, resources

PROCESS_OVERHEAD_BYTES = 1 << 30
"""The memory of Python, JAX and the emulators, excluding a run's arrays."""


class LocalExecutor:
    """One worker per accelerator, or else per core, limited by the free memory.

    Args:
        devices: The accelerators to use. By default, all that are visible.
        devices_per_worker: The number of accelerators, or of cores, that each worker gets.
    """

    def __init__(
        self, devices: accelerators.Accelerators | None = None, devices_per_worker: int = 1
    ) -> None:
        self._devices = devices or accelerators.find_accelerators()
        self._devices_per_worker = devices_per_worker

    def get_capacity(self, requested_count: int | None, memory_bytes: Sequence[int]) -> Capacity:
        core_count = resources.count_usable_cores()
        device_count = len(self._devices.ids) or core_count
        default_count = max(device_count // self._devices_per_worker, 1)
        count = min(requested_count or default_count, len(memory_bytes))
        free_bytes = math.inf if requested_count else resources.get_free_memory_bytes()
        while count > 1 and self._estimate_host_bytes(count, memory_bytes) > free_bytes:
            count -= 1
        return Capacity(count, max(core_count // (count or 1), 1) if self._devices.ids else 0)

    def make_workers(
        self, requested_count: int | None, memory_bytes: Sequence[int]
    ) -> list[PersistentWorker]:
        worker_count = self.get_capacity(requested_count, memory_bytes).worker_count
        self._check_memory(worker_count, memory_bytes)
        cores = resources.get_usable_cores()
        return [
            PersistentWorker(
                cores[index % len(cores) :: worker_count],
                self._devices.get_environment(index, worker_count, self._devices_per_worker)
                | resources.get_thread_environment(index, worker_count),
            )
            for index in range(worker_count)
        ]

    def _check_memory(self, worker_count: int, memory_bytes: Sequence[int]) -> None:
        required_bytes = self._estimate_host_bytes(worker_count, memory_bytes)
        free_bytes = resources.get_free_memory_bytes()
        if required_bytes <= free_bytes:
            return
        usage = f"{required_bytes / 1e9:,.1f} GB of memory, and {free_bytes / 1e9:,.1f} GB is free"
        settings = "hardware.runs_per_process, replay.capacity or env.num_envs"
        if worker_count > 1:
            raise InputError(f"{worker_count} workers need {usage}. Lower --workers, {settings}.")
        raise InputError(f"A worker needs {usage}. Lower {settings}.")

    def _estimate_host_bytes(self, worker_count: int, memory_bytes: Sequence[int]) -> int:
        """Excludes the runs' arrays if they are in accelerator memory."""
        return estimate_peak_bytes(worker_count, [] if self._devices.ids else memory_bytes)


def estimate_peak_bytes(worker_count: int, memory_bytes: Sequence[int]) -> int:
    """Returns the memory in use while the `worker_count` largest commands execute concurrently."""
    largest_run_bytes = sorted(memory_bytes, reverse=True)[:worker_count]
    return worker_count * PROCESS_OVERHEAD_BYTES + sum(largest_run_bytes)
