"""Runs an experiment: plans it, stores the plan, and schedules its runs."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxtransfer.errors import InputError, Interrupted, RunError, join_phrases
from jaxtransfer.executors.base import Command, Executor
from jaxtransfer.executors.in_process import InProcessExecutor
from jaxtransfer.executors.local import estimate_peak_bytes
from jaxtransfer.executors.subprocess_call import call_on_cpu
from jaxtransfer.experiments import worker
from jaxtransfer.experiments.batching import make_batches
from jaxtransfer.experiments.code_transport import pin_request
from jaxtransfer.experiments.plan import ExperimentPlan
from jaxtransfer.experiments.recording import record_plan
from jaxtransfer.experiments.request import ExperimentRequest
from jaxtransfer.experiments.row_forwarding import RowCallback
from jaxtransfer.experiments.scheduler import Scheduler
from jaxtransfer.experiments.status import ExperimentStatus, read_statuses
from jaxtransfer.runtime.phase_progress import PhaseProgress
from jaxtransfer.storage import files
from jaxtransfer.storage.specs import FAILURES, RunSpec
from jaxtransfer.training.progress import ProgressDisplay

_LOCKS = ".sweeps"
_MANIFEST_LOCK = "study.json"
_MANIFEST_LOCK_POLL_SECONDS = 0.2

_logger = logging.getLogger(__name__)


class Part(NamedTuple):
    """One of several sweeps that share a study's directory and divide its runs."""

    number: int = 0
    total: int = 1

    @classmethod
    def parse(cls, text: str) -> "Part":
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise InputError(f"part={text!r} must be I/N with I from 0 to N - 1, such as 0/4.")
        return cls(int(match[1]), int(match[2]))

    @property
    def lock_name(self) -> str:
        return f"{self.number}-of-{self.total}"

    def select_runs(self, runs: Sequence[RunSpec]) -> Sequence[RunSpec]:
        return runs[self.number :: self.total]


WHOLE_EXPERIMENT = Part()


class ExperimentRunner:
    """The one runner of `transfer` and `sweep`. Only `run_plan` writes anything.

    Args:
        request: The experiment.
        directory: Its output directory: new, empty, or holding the same kind of experiment.
        display: Shows the progress.
        plans_in_process: False plans in a subprocess on the CPU. A process keeps each accelerator
            that it has opened, so one that hands accelerators to workers must not use JAX.
        part: The runs that this process trains.

    Attributes:
        request: The experiment, with the user's code pinned as far as this process may import it.
    """

    def __init__(
        self,
        request: ExperimentRequest,
        directory: Path,
        display: ProgressDisplay,
        plans_in_process: bool,
        part: Part = WHOLE_EXPERIMENT,
    ) -> None:
        files.check_output_directory(directory, request.layout.value, request.layout.name.lower())
        self.request = pin_request(request, may_import=plans_in_process)
        self._directory = directory
        self._display = display
        self._plans_in_process = plans_in_process
        self._part = part
        self._shown_notices: set[str] = set()
        self._scheduler: Scheduler | None = None

    def make_in_process_executor(self) -> InProcessExecutor:
        """Returns an executor that trains in this process, which has the user's environments."""
        import jax

        def poll_runs() -> None:
            assert self._scheduler
            self._scheduler.poll_runs()

        def run_command(command: Command) -> None:
            batch = worker.BATCH.validate_json(command[-1])
            worker.train_batch(self._directory, batch, self.request.torso, poll_runs)

        return InProcessExecutor(run_command, has_accelerator=jax.default_backend() != "cpu")

    def make_plan(
        self,
        wait_for_sources: bool = True,
        check_plan: Callable[[ExperimentPlan], object] | None = None,
    ) -> ExperimentPlan:
        """Plans the experiment, and logs a warning for each input that has changed."""
        arguments = (self.request, self._directory, wait_for_sources, check_plan)
        if self._plans_in_process:
            from jaxtransfer.agents import select_devices
            from jaxtransfer.experiments.planner import plan_experiment

            for config in self.request.spec.configs:
                select_devices(config)  # This process must have the devices that they request.
            plan = plan_experiment(*arguments)
        else:
            progress = PhaseProgress("Planning")
            function = "jaxtransfer.experiments.planner:plan_for_workers"
            plan = call_on_cpu(function, *arguments, on_poll=progress.update)
        for notice in plan.notices:
            if notice not in self._shown_notices:
                _logger.warning(notice)
        self._shown_notices.update(plan.notices)
        return plan

    def check_unlocked(self) -> None:
        if files.is_local(self._directory):  # A bucket cannot tell at once that an owner has died.
            self._check_other_parts(includes_own_part=True)

    def run_plan(
        self,
        plan: ExperimentPlan,
        executor: Executor,
        worker_count: int | None = None,
        callback: RowCallback | None = None,
    ) -> tuple[ExperimentPlan, ExperimentStatus]:
        """Trains the sources, if any, and then this part of the runs.

        Args:
            plan: From `make_plan`.
            executor: Provides the workers.
            worker_count: The number of workers, or None to let the executor decide.
            callback: Called in this process with each new row of each run's log.

        Returns:
            The plan that was stored, and the status of its runs.

        Raises:
            RunError: After all runs have been attempted, if one has failed or diverged.
            Interrupted: If a run was told to stop.
        """
        check_memory(plan, self._directory, self._part, executor, worker_count)
        scheduler = Scheduler(
            self._directory, executor, worker_count, self._display, plan.worker_code, callback
        )
        self._scheduler = scheduler
        with self._lock_part():
            plan = self._record_plan(plan, wait_for_sources=True)
            if plan.is_provisional:
                scheduler.finish_runs(self._part.select_runs(plan.source_runs), plan.resources)
                # Every part needs them all.
                scheduler.finish_runs(plan.source_runs, plan.resources)
                _raise_if_interrupted(read_statuses(self._directory, plan.source_runs))
                plan = self._record_plan(self.make_plan(False), wait_for_sources=False)
                scheduler.worker_code = plan.worker_code
            own_runs = self._part.select_runs(plan.target_runs)
            scheduler.finish_runs(own_runs, plan.resources)
        status = read_statuses(self._directory, [*plan.source_runs, *own_runs])
        self._raise_if_failed(status)
        _raise_if_interrupted(status)
        return plan, status

    @contextlib.contextmanager
    def _lock_part(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(
                    files.lock_directory(self._directory / _LOCKS / self._part.lock_name)
                )
            except InputError:
                raise self._make_locked_error() from None
            self._check_other_parts(includes_own_part=False)
            yield

    def _check_other_parts(self, includes_own_part: bool) -> None:
        """Only the other parts of the same division may work beside this one."""
        for name in files.list_names(self._directory / _LOCKS) - {_MANIFEST_LOCK}:
            if name == self._part.lock_name:
                conflicts = includes_own_part
            else:
                conflicts = not name.endswith(f"-of-{self._part.total}")
            if conflicts and files.is_locked(self._directory / _LOCKS / name):
                raise self._make_locked_error()

    def _make_locked_error(self) -> InputError:
        return InputError(
            f"Another sweep or transfer is working in {self._directory}. Stop it, or wait."
        )

    def _record_plan(self, plan: ExperimentPlan, wait_for_sources: bool) -> ExperimentPlan:
        """If another part has measured first, plans again with that part's distances."""
        while True:
            with self._lock_manifest():
                if record_plan(self._directory, self.request.layout, plan):
                    return plan
            plan = self.make_plan(wait_for_sources)

    @contextlib.contextmanager
    def _lock_manifest(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            while self._part.total > 1:
                try:
                    stack.enter_context(
                        files.lock_directory(self._directory / _LOCKS / _MANIFEST_LOCK)
                    )
                    break
                except InputError:
                    time.sleep(_MANIFEST_LOCK_POLL_SECONDS)
            yield

    def _raise_if_failed(self, status: ExperimentStatus) -> None:
        failures = [run for run in status.jobs if run.state in ("failed", "diverged")]
        if not failures:
            return
        causes = join_phrases([f"{run.spec.label}: {run.error or run.state}" for run in failures])
        message = f"Not every run finished: {status}. {causes.rstrip('.')}."
        if "failed" in status.counts:
            message += (
                f" Their output is in {self._directory / FAILURES}, and repeating the command "
                "tries the failed ones again."
            )
        raise RunError(message)


def list_unfinished_runs(plan: ExperimentPlan, directory: Path, part: Part) -> list[RunSpec]:
    runs = [*plan.source_runs, *part.select_runs(plan.target_runs)]
    return [status.spec for status in read_statuses(directory, runs).jobs if not status.is_final]


def check_memory(
    plan: ExperimentPlan, directory: Path, part: Part, executor: Executor, worker_count: int | None
) -> None:
    """Raises an `InputError` if the executor's workers cannot hold the unfinished runs."""
    runs = list_unfinished_runs(plan, directory, part)
    if batches := make_batches(runs, plan.resources, executor, worker_count):
        executor.make_workers(worker_count, [batch.memory_bytes for batch in batches])


def describe_workers(
    plan: ExperimentPlan, runs: Sequence[RunSpec], executor: Executor, worker_count: int | None
) -> dict[str, int]:
    """Returns the workers, the runs per process and the peak memory that `runs` would take."""
    batches = make_batches(runs, plan.resources, executor, worker_count)
    memory_bytes = [batch.memory_bytes for batch in batches]
    worker_count = executor.get_capacity(worker_count, memory_bytes).worker_count
    return {
        "workers": worker_count,
        "runs_per_process": max((len(batch.specs) for batch in batches), default=0),
        "memory_bytes": estimate_peak_bytes(worker_count, memory_bytes),
    }


def has_live_runner(directory: Path) -> bool:
    """Returns whether a sweep or a transfer is working in `directory`."""
    names = files.list_names(directory / _LOCKS)
    return any(files.is_locked(directory / _LOCKS / name) for name in names)


def _raise_if_interrupted(status: ExperimentStatus) -> None:
    if "interrupted" in status.counts:
        raise Interrupted(f"Runs were stopped: {status}. Repeat the command to resume.")
