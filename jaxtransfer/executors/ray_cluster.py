"""Runs Python commands on a Ray cluster, each in a new process on a node with free resources."""

import contextlib
import fcntl
import functools
import itertools
import logging
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from jaxtransfer.errors import InputError
from jaxtransfer.executors import local
from jaxtransfer.executors.base import Capacity, Command, CommandResult, Worker, run_commands
from jaxtransfer.executors.processes import PersistentWorker
from jaxtransfer.runtime import accelerators, signals
from jaxtransfer.runtime.resources import (
    count_usable_cores,
    get_thread_environment,
    get_usable_cores,
)

type RayResources = Mapping[str, float]

_MAX_QUEUED_TASKS = 1000
_logger = logging.getLogger(__name__)


class RayExecutor:
    """Uses the Ray instance that this process is connected to, or else the one `ray.init` finds.

    Runs wait in Ray's queue, where an autoscaler sees them, until a node has free resources.

    Args:
        devices_per_worker: The number of GPUs, TPU chips or CPU devices of each run.
    """

    def __init__(self, devices_per_worker: int = 1) -> None:
        self._devices_per_worker = devices_per_worker

    def get_capacity(self, requested_count: int | None, memory_bytes: Sequence[int]) -> Capacity:
        """Before Ray is connected, it assumes one CPU worker for each command."""
        max_count = min(requested_count or _MAX_QUEUED_TASKS, len(memory_bytes))
        nodes = _list_nodes() if ray.is_initialized() else []
        accelerator = _find_accelerator_resource(nodes)
        resource = accelerator or "CPU"
        nodes = [node for node in nodes if node.get(resource, 0) >= self._devices_per_worker]
        worker_count = int(sum(node[resource] // self._devices_per_worker for node in nodes))
        if not worker_count:
            return Capacity(max_count)
        core_count = int(sum(node.get("CPU", 0) for node in nodes) // worker_count)
        return Capacity(min(worker_count, max_count), max(core_count, 1) if accelerator else 0)

    def make_workers(
        self, requested_count: int | None, memory_bytes: Sequence[int]
    ) -> list[Worker]:
        if not ray.is_initialized():
            # Leaving the block also removes the SIGTERM handler that Ray installs.
            with signals.catch_stop_signals() as stop_event:
                ray.init(include_dashboard=False, log_to_driver=False)
            if stop_event.is_set():
                raise KeyboardInterrupt
        resources = get_run_resources(_list_nodes(), max(memory_bytes), self._devices_per_worker)
        worker = functools.partial(_RayTask, resources=resources)
        return [worker] * min(requested_count or _MAX_QUEUED_TASKS, len(memory_bytes))


def get_run_resources(
    nodes: Sequence[RayResources], memory_bytes: int, device_count: int = 1
) -> RayResources:
    """Returns the resources to request for each run.

    Args:
        nodes: The total resources of each node that is running or that the autoscaler can start.
            The latter may have no `memory`.
        memory_bytes: The size of the largest run's arrays.
        device_count: The number of devices of a run.

    Returns:
        `device_count` accelerators and a proportional number of cores if any node has an
        accelerator, or else `device_count` cores.

    Raises:
        InputError: No node has enough devices or memory.
    """
    accelerator = _find_accelerator_resource(nodes)
    if accelerator == "TPU":
        accelerators.check_tpu_chip_count(device_count)
    device_resource = accelerator or "CPU"
    max_device_count = max((node.get(device_resource, 0) for node in nodes), default=0)
    if 0 < max_device_count < device_count:
        raise InputError(
            f"Each run needs {device_count} devices, and no node has more than "
            f"{device_resource}={max_device_count:g}."
        )
    eligible_nodes = [node for node in nodes if node.get(device_resource, 0) >= device_count]
    request = {device_resource: float(device_count), "memory": local.PROCESS_OVERHEAD_BYTES}
    if accelerator:
        request["CPU"] = min(
            node.get("CPU", 0) * device_count // node[accelerator] for node in eligible_nodes
        )
    else:
        _logger.warning("Ray reports no node or node type with a GPU or TPU, so runs use the CPU.")
        request["memory"] += memory_bytes
    # The memory of a node that the autoscaler has yet to start may be unknown.
    max_bytes = max((node.get("memory", math.inf) for node in eligible_nodes), default=math.inf)
    if max_bytes < request["memory"]:
        raise InputError(
            f"The largest run needs {request['memory'] / 1e9:,.1f} GB of memory, and no node "
            f"has more than {max_bytes / 1e9:,.1f} GB. Lower replay.capacity or env.num_envs."
        )
    return request


def _list_nodes() -> list[RayResources]:
    """Returns the resources of the running nodes, and of the autoscaler's node types."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # Ray has no public accessor. The result is None unless a version 2 autoscaler is running.
    cluster_config = ray._private.state.state.get_cluster_config()
    node_types = cluster_config.node_group_configs if cluster_config else []
    return nodes + [dict(node_type.resources) for node_type in node_types if node_type.max_count]


def _find_accelerator_resource(resource_sets: Sequence[RayResources]) -> str | None:
    for name in accelerators.PLATFORM_BY_RAY_RESOURCE:
        if any(resources.get(name) for resources in resource_sets):
            return name
    return None


class _RayTask:
    def __init__(self, command: Command, resources: RayResources) -> None:
        remote_function = _REMOTE_FUNCTION.options(
            num_cpus=resources["CPU"],
            num_gpus=resources.get("GPU", 0),
            memory=resources["memory"],
            resources={"TPU": resources["TPU"]} if "TPU" in resources else {},
        )
        self._object_ref = remote_function.remote(command, resources)
        self._future = self._object_ref.future()

    def poll(self) -> CommandResult | None:
        if not self._future.done():
            return None
        # If the node failed, Ray has already retried the task on other nodes.
        error = self._future.exception()
        return CommandResult(1, str(error)) if error else self._future.result()

    def stop(self) -> None:
        ray.cancel(self._object_ref)  # The task receives SIGINT, and stops its subprocess.

    def wait(self) -> None:
        self._future.exception()


def _run_on_node(command: Command, resources: RayResources) -> CommandResult:
    """Runs `command` in a subprocess, which inherits Ray's variables for the visible device."""
    accelerator = _find_accelerator_resource([resources])
    platform = accelerators.CPU
    if accelerator:
        platform = accelerators.PLATFORM_BY_RAY_RESOURCE[accelerator]
    environment = accelerators.get_platform_environment(platform)
    if not accelerator:  # Each requested core is one device.
        cpu = accelerators.Accelerators(platform)
        environment |= cpu.get_environment(0, 1, devices_per_worker=int(resources["CPU"]))
    tasks_per_node = count_usable_cores() // max(int(resources["CPU"]), 1)
    environment |= get_thread_environment(worker_count=max(tasks_per_node, 1))
    with _reserve_cores(int(resources["CPU"])) as cores:
        worker = PersistentWorker(cores, environment)
        return run_commands([[sys.executable, *command[1:]]], [worker])[0]


_REMOTE_FUNCTION: Any = ray.remote(_run_on_node)


@contextlib.contextmanager
def _reserve_cores(core_count: int) -> Iterator[list[int]]:
    """Yields up to `core_count` cores, each reserved by a file lock, or all if none is free.

    Ray counts cores but sets no affinity, and JAX and EnvPool start a thread per visible core.
    If Ray manages only some of the node's cores, which ones is unknown, so all are yielded.
    """
    cores = get_usable_cores()
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    if node["Resources"].get("CPU", 0) < len(cores):
        yield cores
        return
    with contextlib.ExitStack() as lock_files:

        def try_lock_core(core: int) -> bool:
            path = Path(tempfile.gettempdir(), f"jaxtransfer-{os.getuid()}-core-{core}")
            lock_file = lock_files.enter_context(path.open("ab"))
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        yield list(itertools.islice(filter(try_lock_core, cores), core_count)) or cores
