"""The cores and the memory that are available to this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _MemoryController(NamedTuple):
    """The file and counter names of one cgroup version."""

    limit_file: str
    usage_file: str
    counter_prefix: str


_PROC_CGROUP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_THREAD_COUNT_VARIABLE = "PJRT_NPROC"  # The size of XLA's CPU thread pools.
# Both tables are keyed by the cgroup version.
_CPU_FILES = {2: ("cpu.max",), 1: ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_MEMORY_CONTROLLERS = {
    2: _MemoryController("memory.max", "memory.current", ""),
    1: _MemoryController("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_usable_cores() -> list[int]:
    """Returns the ids of the cores in this process's CPU affinity mask, for pinning.

    A CPU quota limits time and names no cores, so it does not shorten this list. For a number of
    workers or threads, use `count_usable_cores`.
    """
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def count_usable_cores() -> int:
    """Returns the number of threads that this process can keep busy.

    It is the minimum of the affinity mask's size, the CPU quotas of the container or job rounded
    up, and the limit that `get_thread_environment` has set for this process.
    """
    limits = [len(get_usable_cores()), *map(math.ceil, _iterate_cgroup_cpu_quotas())]
    thread_limit = os.environ.get(_THREAD_COUNT_VARIABLE, "")
    if thread_limit.isdecimal():
        limits.append(int(thread_limit))
    return max(min(limits), 1)


def get_thread_environment(worker_index: int = 0, worker_count: int = 1) -> dict[str, str]:
    """Returns the variables that limit a worker's threads to its part of `count_usable_cores`.

    There are none if the affinity mask is the only limit, because thread pools follow the mask.
    """
    core_count = count_usable_cores()
    if core_count == len(get_usable_cores()):
        return {}
    thread_count = max(len(range(worker_index, core_count, worker_count)), 1)
    return {_THREAD_COUNT_VARIABLE: str(thread_count)}


def get_free_memory_bytes() -> int:
    """Returns what this process can still allocate, within the limits of its container or job."""
    return min([int(psutil.virtual_memory().available), *_iterate_cgroup_free_bytes()])


def _iterate_cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """Yields the version and directory of this process's cgroups and of their ancestors."""
    for line in _read_lines(_PROC_CGROUP_FILE):
        _, controllers, path = line.split(":", 2)
        version = 1 if controllers else 2
        if version == 1 and controller not in controllers.split(","):
            continue
        # A v1 hierarchy such as "cpu,cpuacct" is also linked under each controller's name.
        mount = _CGROUP_ROOT / controller if version == 1 else _CGROUP_ROOT
        if not mount.exists():
            mount = _CGROUP_ROOT / controllers
        cgroup = Path(path.lstrip("/"))
        # A container may have its cgroup mounted at the root, while `path` is the host's.
        for ancestor in (cgroup, *cgroup.parents):
            yield version, mount / ancestor


def _iterate_cgroup_cpu_quotas() -> Iterator[float]:
    """Yields each CPU quota that applies to this process, in cores."""
    for version, directory in _iterate_cgroups("cpu"):
        lines = [line for name in _CPU_FILES[version] for line in _read_lines(directory / name)]
        match " ".join(lines).split():
            case [quota, period] if quota not in ("max", "-1"):
                yield int(quota) / int(period)


def _iterate_cgroup_free_bytes() -> Iterator[int]:
    """Yields the free bytes under each memory limit that applies to this process."""
    for version, directory in _iterate_cgroups("memory"):
        controller = _MEMORY_CONTROLLERS[version]
        limit_lines = _read_lines(directory / controller.limit_file)
        if limit_lines in ([], ["max"]):
            continue
        used_bytes = int((directory / controller.usage_file).read_text())
        reclaimable_bytes = _read_page_cache_bytes(directory, controller.counter_prefix)
        yield max(int(limit_lines[0]) - used_bytes + reclaimable_bytes, 0)


def _read_page_cache_bytes(directory: Path, counter_prefix: str) -> int:
    """Returns the size of the page cache, which counts as usage but is reclaimable."""
    # Sandboxes such as gVisor have no memory.stat.
    counters = map(str.split, _read_lines(directory / "memory.stat"))
    cache_counters = (f"{counter_prefix}active_file", f"{counter_prefix}inactive_file")
    return sum(int(value) for name, value in counters if name in cache_counters)


def _read_lines(path: Path) -> list[str]:
    """Returns no lines for a missing file."""
    return path.read_text().splitlines() if path.exists() else []
