"""Predicts a job's use of a TPU slice, with the rules of the trainer and of the scheduler."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxtransfer.config import Config, games
from jaxtransfer.config.launch import GENERATIONS, LaunchConfig
from jaxtransfer.errors import InputError
from jaxtransfer.executors.base import Capacity, Worker
from jaxtransfer.experiments.batching import make_batches
from jaxtransfer.experiments.plan import ExperimentPlan
from jaxtransfer.experiments.runner import Part
from jaxtransfer.runtime import accelerators
from jaxtransfer.storage.specs import Resources, RunSpec, estimate_batch_bytes

_SINGLE_CHIP_GENERATION = "v6e"


class RunPlan(NamedTuple):
    config: Config
    resources: Resources


type Workload = RunPlan | ExperimentPlan


class SliceUsage(NamedTuple):
    """The fields of a dry run. Those of a study are the maxima over its hosts and its phases."""

    runs: int
    steps: int
    chips_used: int
    chips_idle: int
    runs_per_chip: int
    emulator_threads: int
    """On one host."""
    host_cores: int
    chip_memory_bytes: int
    """The training state, without the temporary arrays of an update."""
    chip_capacity_bytes: int


class _ProcessUsage(NamedTuple):
    """What one training process takes of its host."""

    chip_count: int
    run_count: int
    thread_count: int
    chip_bytes: int


def plan_run(config: Config) -> RunPlan:
    """Returns the resources of a run, whose references to the user's code must be pinned."""
    from jaxtransfer.initialization.graft_config import get_scratch_config, make_zero_model
    from jaxtransfer.models.torsos import get_torso
    from jaxtransfer.training.builder import check_user_code, compile_agent
    from jaxtransfer.training.resources import estimate_resources

    # The size of the state does not depend on the devices, of which this machine may have one.
    local_config = get_scratch_config(config).derive({"devices": 1})
    model = make_zero_model(local_config, get_torso(config.torso))
    sharded_agent = compile_agent(local_config, model)
    check_user_code(sharded_agent, model)
    return RunPlan(config, estimate_resources(sharded_agent, model))


def check_workload(workload: Workload, launch: LaunchConfig) -> SliceUsage:
    """Returns the use that `workload` makes of the slice of `launch`.

    Raises:
        InputError: The trainer would reject the job there, or more than half of the chips would
            be idle without `allow_idle_chips`. The message names a slice that fits.
    """
    try:
        usage = _compute_usage(workload, launch)
    except InputError as error:
        message = f'The job cannot run on accelerator="{launch.accelerator}": {error}'
    else:
        if launch.allow_idle_chips or not _is_mostly_idle(usage):
            return usage
        message = (
            f'The job uses {usage.chips_used} of the {launch.chips} chips of accelerator="'
            f'{launch.accelerator}", and all are billed. To accept that, set allow_idle_chips=true.'
        )
    if accelerator := _find_fitting_accelerator(workload, launch):
        message += f' The job fits accelerator="{accelerator}".'
    raise InputError(message)


def _is_mostly_idle(usage: SliceUsage) -> bool:
    return usage.chips_idle > usage.chips_used


def _find_fitting_accelerator(workload: Workload, launch: LaunchConfig) -> str | None:
    """Returns the smallest slice on which the job uses the most chips, and leaves few idle."""
    for name in (launch.accelerator.partition("-")[0], _SINGLE_CHIP_GENERATION):
        chips_used = {}
        for count in GENERATIONS[name].list_type_counts():
            candidate = launch.model_copy(update={"accelerator": f"{name}-{count}"})
            with contextlib.suppress(InputError):
                usage = _compute_usage(workload, candidate)
                if not _is_mostly_idle(usage):
                    chips_used[candidate.accelerator] = usage.chips_used
        if chips_used:
            return max(chips_used, key=chips_used.__getitem__)
    return None


def _compute_usage(workload: Workload, launch: LaunchConfig) -> SliceUsage:
    if isinstance(workload, RunPlan):
        steps = [workload.config.steps]
        process = _size_process(
            [workload], launch, launch.hosts, launch.chips_per_host, launch.cores_per_host
        )
        phases = [[[process]] * launch.hosts]
    else:
        runs_by_phase = (workload.source_runs, workload.target_runs)
        steps = [run.arm.steps for runs in runs_by_phase for run in runs]
        phases = [list(_size_hosts(workload, runs, launch)) for runs in runs_by_phase]
    hosts = [host for phase in phases for host in phase]
    processes = [process for host in hosts for process in host]
    chips_used = max(sum(item.chip_count for host in phase for item in host) for phase in phases)
    return SliceUsage(
        runs=len(steps),
        steps=sum(steps),
        chips_used=chips_used,
        chips_idle=launch.chips - chips_used,
        runs_per_chip=max(process.run_count for process in processes),
        emulator_threads=max(sum(process.thread_count for process in host) for host in hosts),
        host_cores=launch.cores_per_host,
        chip_memory_bytes=max(process.chip_bytes for process in processes),
        chip_capacity_bytes=launch.generation.chip_memory_gib << 30,
    )


class _SliceExecutor(NamedTuple):
    """The capacity that `LocalExecutor` has on one host of a slice. It starts no worker."""

    max_worker_count: int
    core_count: int

    def get_capacity(self, requested_count: int | None, memory_bytes: Sequence[int]) -> Capacity:
        worker_count = min(self.max_worker_count, len(memory_bytes))
        return Capacity(worker_count, self.core_count // worker_count)

    def make_workers(
        self, requested_count: int | None, memory_bytes: Sequence[int]
    ) -> list[Worker]:
        return []


def _size_hosts(
    plan: ExperimentPlan, runs: Sequence[RunSpec], launch: LaunchConfig
) -> Iterator[list[_ProcessUsage]]:
    """Yields the workers of each host that has some of `runs`, in their largest batches."""
    chip_count = max(1, *(run.config.devices for run in (*plan.source_runs, *plan.target_runs)))
    chip_ids = tuple(map(str, range(launch.chips_per_host)))
    # This raises if a host cannot give a worker `chip_count` chips.
    accelerators.Accelerators(accelerators.TPU, chip_ids).get_environment(0, 1, chip_count)
    executor = _SliceExecutor(launch.chips_per_host // chip_count, launch.cores_per_host)
    for host_index in range(min(launch.hosts, len(runs))):
        host_runs = Part(host_index, launch.hosts).select_runs(runs)
        batches = make_batches(host_runs, plan.resources, executor, None)
        capacity = executor.get_capacity(None, [batch.memory_bytes for batch in batches])
        processes = []
        for batch in batches:
            arms = [run.arm for run in batch.specs]
            run_plans = [RunPlan(arm.config, plan.resources[arm.key]) for arm in arms if arm.config]
            core_count = capacity.cores_per_accelerator
            processes.append(_size_process(run_plans, launch, 1, chip_count, core_count))
        processes.sort(key=lambda process: process.chip_bytes, reverse=True)
        yield processes[: capacity.worker_count]


def _size_process(
    runs: Sequence[RunPlan], launch: LaunchConfig, host_count: int, chip_count: int, core_count: int
) -> _ProcessUsage:
    """Sizes a process that has `chip_count` chips and `core_count` cores, on each of its hosts."""
    from jaxtransfer.training.resources import check_free_bytes, get_device_bytes

    devices_per_chip = launch.generation.devices_per_chip
    device_counts = []
    run_bytes = []
    for config, resources in runs:
        device_count = _count_run_devices(config, host_count, chip_count * devices_per_chip)
        device_counts.append(device_count // host_count)
        run_bytes.append(get_device_bytes(resources._replace(devices=device_count)))
    is_explicit = any(run.config.hardware.runs_per_process for run in runs)
    max_run_count = check_free_bytes(
        max(run_bytes),
        (launch.generation.chip_memory_gib << 30) // devices_per_chip,
        len(runs) if is_explicit else 1,
        f"{launch.accelerator} device",
    )
    run_count = min(len(runs), max_run_count)
    thread_counts = [_count_threads(run.config, host_count) for run in runs]
    device_bytes = estimate_batch_bytes(sorted(run_bytes)[-run_count:])
    return _ProcessUsage(
        chip_count=math.ceil(max(device_counts) / devices_per_chip),
        run_count=run_count,
        thread_count=min(sum(sorted(thread_counts)[-run_count:]), core_count),
        chip_bytes=device_bytes * min(max(device_counts), devices_per_chip),
    )


@functools.lru_cache(maxsize=1024)  # The runs of an arm have the same config.
def _count_run_devices(config: Config, host_count: int, devices_per_host: int) -> int:
    from jaxtransfer.agents.backend_options import check_group_count
    from jaxtransfer.agents.sharding import count_devices

    device_count = count_devices(config, host_count, devices_per_host)
    check_group_count(config, device_count)
    return device_count


def _count_threads(config: Config, host_count: int) -> int:
    """Returns how many threads can step a run's environments on one host."""
    if config.game.startswith(games.GYMNASIUM_PREFIX):
        return 1
    env_count = config.env.num_envs // host_count
    return min(config.env.threads or env_count, env_count)
