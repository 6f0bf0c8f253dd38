"""Estimates and checks the memory and disk space that a run requires."""

import math
from typing import Any

import jax

from jaxtransfer.agents import ShardedAgent
from jaxtransfer.errors import InputError
from jaxtransfer.models.model import Model
from jaxtransfer.runtime.resources import get_free_memory_bytes
from jaxtransfer.storage.specs import Resources, estimate_batch_bytes
from jaxtransfer.training.builder import init_state


def estimate_resources(sharded_agent: ShardedAgent, model: Model) -> Resources:
    """Computes the size of the training state from its shapes, without allocating it."""
    state = jax.eval_shape(lambda: init_state(sharded_agent, model))
    # Two checkpoints overlap during a save. Replay is counted as if it did not compress.
    checkpoint_bytes = 2 * _count_bytes((state.learner, state.priorities))
    return Resources(
        parameters=model.num_parameters,
        devices=sharded_agent.mesh.size,
        replay_bytes=_count_bytes((state.ring, state.priorities)),
        memory_bytes=_count_bytes(state),
        disk_bytes=checkpoint_bytes + _count_bytes((state.ring, state.learner.params)),
    )


def check_memory(resources: Resources, run_count: int = 1) -> int:
    """Returns how many runs with `resources` this process's devices can hold at once.

    Raises:
        InputError: If that is less than `run_count`.
    """
    devices = jax.local_devices()[: resources.devices // jax.process_count()]
    run_bytes = get_device_bytes(resources)
    if devices[0].platform == "cpu":
        return check_free_bytes(run_bytes * len(devices), get_free_memory_bytes(), run_count, None)
    statistics = [device.memory_stats() or {} for device in devices]
    free_by_device = (
        entry["bytes_limit"] - entry["bytes_in_use"]
        for entry in statistics
        if "bytes_limit" in entry
    )
    free_bytes = min(free_by_device, default=estimate_batch_bytes([run_bytes] * run_count))
    return check_free_bytes(run_bytes, free_bytes, run_count, devices[0].device_kind)


def get_device_bytes(resources: Resources) -> int:
    """Returns the memory of a run on each of its devices. Only the replay buffer is sharded."""
    replicated_bytes = resources.memory_bytes - resources.replay_bytes
    return resources.replay_bytes // resources.devices + replicated_bytes


def check_free_bytes(
    run_bytes: int, free_bytes: int, run_count: int, device_kind: str | None
) -> int:
    """Returns how many runs fit in `free_bytes` of each `device_kind`, or with None of the host.

    Raises:
        InputError: If that is less than `run_count`.
    """
    settings = "replay.capacity or env.num_envs"
    location = "of memory"
    if device_kind is not None:
        settings += ", or use more devices"
        location = f"on each {device_kind}"
    required_bytes = estimate_batch_bytes([run_bytes] * run_count)
    if required_bytes <= free_bytes:
        return max(free_bytes // run_bytes - 1, 1)
    usage = f"{required_bytes / 1e9:,.1f} GB {location}, and {free_bytes / 1e9:,.1f} GB is free"
    if run_count == 1:
        raise InputError(f"The run needs {usage}. Lower {settings}.")
    raise InputError(f"{run_count} runs need {usage}. Lower hardware.runs_per_process, {settings}.")


def count_runs_in_memory(sharded_agent: ShardedAgent, model: Model, run_count: int = 1) -> int:
    """Applies `check_memory`, on an accelerator to the compiler's figure for an update.

    That figure includes the temporary arrays, and the padding of a TPU's tiles.
    """
    resources = estimate_resources(sharded_agent, model)
    max_count = check_memory(resources, run_count)
    if sharded_agent.mesh.local_devices[0].platform == "cpu":
        return max_count
    return check_memory(measure_resources(sharded_agent, model), run_count)


def measure_resources(sharded_agent: ShardedAgent, model: Model) -> Resources:
    """Returns `estimate_resources`, with the memory that the compiled update takes."""
    resources = estimate_resources(sharded_agent, model)
    state = jax.eval_shape(lambda: init_state(sharded_agent, model))
    memory = sharded_agent.learn.lower(state).compile().memory_analysis()
    device_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    replicated_bytes = device_bytes - resources.replay_bytes // resources.devices
    return resources._replace(memory_bytes=resources.replay_bytes + replicated_bytes)


def _count_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
