"""Runs a study."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxtransfer.config.user_code import map_keywords
from jaxtransfer.errors import check_range, make_unknown_name_error, require_extra
from jaxtransfer.executors.base import Executor
from jaxtransfer.executors.local import LocalExecutor
from jaxtransfer.experiments import grid
from jaxtransfer.experiments.plan import ExperimentPlan
from jaxtransfer.experiments.row_forwarding import RowCallback, resolve_callback
from jaxtransfer.experiments.runner import (
    ExperimentRunner,
    Part,
    check_memory,
    describe_workers,
    list_unfinished_runs,
)
from jaxtransfer.experiments.status import ExperimentStatus, read_statuses
from jaxtransfer.experiments.study_objects import read_study_with_objects
from jaxtransfer.storage import files
from jaxtransfer.storage.manifests import find_layout
from jaxtransfer.storage.specs import ExperimentSpec
from jaxtransfer.training.progress import ProgressDisplay, open_display

MAX_WORKERS = 10_000

_IN_PROCESS = "in-process"
_EXECUTORS = ("local", "ray", _IN_PROCESS)


def sweep(
    study: files.PathLike | Mapping[str, Any],
    out: files.PathLike,
    changes: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    executor: str = "local",
    part: str = "0/1",
    progress: bool = True,
    callback: RowCallback | str | None = None,
    **code: Any,
) -> ExperimentStatus:
    """Trains every run of a study. Repeating the call resumes the unfinished runs.

    Args:
        study: A study's file, or its contents as a dictionary. That may hold the user's functions,
            and `Model` or `Run` objects as sources.
        out: The study's directory. All workers must reach it.
        changes: Overrides of any of the file's keys, by dotted key.
        workers: Concurrent runs. By default one per accelerator or else per core, within memory.
        executor: `local` for a process per run, `ray` for the cluster that `ray.init` has joined or
            would join, or `in-process` for one run after another in this process.
        part: `I/N` trains every Nth run from the Ith on, for N machines that share `out`.
        progress: Show progress on standard error.
        callback: Called in this process with each row of metrics, which also has the keys `run`,
            `game`, `strategy` and `seed`.
        **code: For all runs: `optimizer`, `loss_fn` and `torso` as in `train`, and `score`,
            `feature_distance` and `action_distance` as in `graft`.

    Returns:
        The status of each run.

    Raises:
        RunError: After all runs have been attempted, if one has failed or diverged.
    """
    on_row = resolve_callback(callback)
    changes = {**(changes or {}), **map_keywords(**code)}
    with open_display(progress) as display:
        return Sweep(study, out, changes, workers, executor, part, display).run(on_row)


class Sweep:
    """The checked arguments of `sweep`. Only `run` writes anything."""

    def __init__(
        self,
        study: files.PathLike | Mapping[str, Any],
        out: files.PathLike,
        changes: Mapping[str, Any] | None,
        worker_count: int | None,
        executor_name: str,
        part: str,
        display: ProgressDisplay,
    ) -> None:
        if worker_count is not None:
            check_range("workers", worker_count, 1, MAX_WORKERS)
        if executor_name not in _EXECUTORS:
            raise make_unknown_name_error("executor", executor_name, _EXECUTORS)
        request = read_study_with_objects(study, changes)
        is_in_process = executor_name == _IN_PROCESS
        if not is_in_process:
            grid.check_portable(request.spec)
        self._directory = files.as_path(out)
        self._worker_count = worker_count
        self._part = Part.parse(part)
        self._display = display
        self._runner = ExperimentRunner(
            request, self._directory, display, is_in_process, self._part
        )
        self._executor = self._make_executor(executor_name, request.spec)

    def describe_plan(self) -> dict[str, Any]:
        """Returns the runs, and the memory and disk space that the unfinished ones need."""
        plan = self._make_plan(checks_memory_early=False)
        own_runs = self._part.select_runs(plan.target_runs)
        runs = [*plan.source_runs, *(() if plan.is_provisional else own_runs)]
        unfinished = list_unfinished_runs(plan, self._directory, self._part)
        resources = [plan.resources[run.arm.key] for run in unfinished]
        return {
            "runs": len(runs),
            **({"later_runs": len(own_runs)} if plan.is_provisional else {}),
            "steps": sum(run.arm.steps for run in unfinished),
            **describe_workers(plan, unfinished, self._executor, self._worker_count),
            "disk_bytes": sum(entry.disk_bytes for entry in resources),
            "distances": plan.manifest.distances,
        } | read_statuses(self._directory, runs).summary()

    def run(self, callback: RowCallback | None = None) -> ExperimentStatus:
        self._runner.check_unlocked()
        # The planning subprocess cannot query a Ray cluster for its memory.
        is_new = find_layout(self._directory) is None
        plan = self._make_plan(
            checks_memory_early=is_new and isinstance(self._executor, LocalExecutor)
        )
        _, status = self._runner.run_plan(plan, self._executor, self._worker_count, callback)
        return status

    def _make_plan(self, checks_memory_early: bool) -> ExperimentPlan:
        self._display.print_line("Planning the study.")
        check_plan = functools.partial(
            check_memory,
            directory=self._directory,
            part=self._part,
            executor=self._executor,
            worker_count=self._worker_count,
        )
        plan = self._runner.make_plan(check_plan=check_plan if checks_memory_early else None)
        for game, distances in plan.manifest.distances.items():
            for name, reason in distances["excluded"].items():
                self._display.print_line(f"{game} excludes the source {name}: {reason}.")
        return plan

    def _make_executor(self, name: str, spec: ExperimentSpec) -> Executor:
        devices_per_worker = max(1, *(config.devices for config in spec.configs))
        if name == _IN_PROCESS:
            return self._runner.make_in_process_executor()
        if name == "local":
            return LocalExecutor(devices_per_worker=devices_per_worker)
        with require_extra("ray", "The ray executor"):
            from jaxtransfer.executors.ray_cluster import RayExecutor

        return RayExecutor(devices_per_worker)
