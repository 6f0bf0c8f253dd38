"""Trains a list of runs on an executor, beside any other process that works on them."""

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxtransfer.errors import INTERRUPTED_STATUS, Interrupted
from jaxtransfer.executors.base import Command, CommandResult, Executor, run_commands
from jaxtransfer.experiments.batching import Batch, make_batches
from jaxtransfer.experiments.monitor import ExperimentMonitor
from jaxtransfer.experiments.row_forwarding import RowCallback, RowForwarder
from jaxtransfer.experiments.status import ExperimentStatus, RunStatus, read_statuses
from jaxtransfer.experiments.worker import make_worker_command
from jaxtransfer.runtime.signals import catch_stop_signals
from jaxtransfer.storage import files
from jaxtransfer.storage.specs import Resources, RunSpec
from jaxtransfer.training.progress import ProgressDisplay

_LOCK_POLL_SECONDS = 2


class Scheduler:
    """Attempts each run at most once.

    Args:
        directory: The experiment's directory.
        executor: Provides the workers.
        worker_count: The number of workers, or None to let the executor decide.
        display: Shows the runs' progress.
        worker_code: The user's code, for workers in other processes.
        callback: Called in this process with each new row of each run's log.
    """

    def __init__(
        self,
        directory: Path,
        executor: Executor,
        worker_count: int | None,
        display: ProgressDisplay,
        worker_code: str = "",
        callback: RowCallback | None = None,
    ) -> None:
        self._directory = directory
        self._executor = executor
        self._worker_count = worker_count
        self._display = display
        self.worker_code = worker_code
        self._row_forwarder = RowForwarder(directory, callback) if callback else None
        self._attempted_ids: set[str] = set()
        self._monitor: ExperimentMonitor | None = None
        self._running: dict[str, RunSpec] = {}

    def finish_runs(self, specs: Sequence[RunSpec], resources: Mapping[str, Resources]) -> None:
        """Trains the unfinished runs, and waits for those that another process has locked.

        That process is another part of the sweep, or the worker of a killed one that is saving.

        Args:
            specs: In the order in which to start them.
            resources: What a run needs, by the key of its arm.
        """
        has_announced_wait = False
        while specs := [spec for spec in specs if spec.id not in self._attempted_ids]:
            statuses = read_statuses(self._directory, specs).jobs
            unfinished = [status for status in statuses if not status.is_final]
            specs = [status.spec for status in unfinished]
            if unlocked := [status for status in unfinished if status.state != "running"]:
                self._train_runs(unlocked, resources)
            elif specs:
                if not has_announced_wait:
                    label = specs[0].label
                    self._display.print_line(f"Waiting for another process to finish {label}.")
                has_announced_wait = True
                _wait_for_locks()

    def poll_runs(self) -> None:
        """Updates the display, and calls the callback with the rows that have been logged."""
        if self._row_forwarder:
            self._row_forwarder.poll()
        if self._monitor:
            self._monitor.update(list(self._running.values()))

    def _train_runs(self, runs: Sequence[RunStatus], resources: Mapping[str, Resources]) -> None:
        specs = [run.spec for run in runs]
        batches = make_batches(specs, resources, self._executor, self._worker_count)
        memory_bytes = [batch.memory_bytes for batch in batches]
        workers = self._executor.make_workers(self._worker_count, memory_bytes)
        concurrent_count = sum(len(batch.specs) for batch in batches[: len(workers)])
        self._display.print_line(f"Runs to do: {len(specs):,}, {concurrent_count:,} at a time.")
        monitor = ExperimentMonitor(ExperimentStatus(self._directory, runs), self._display)
        self._monitor = monitor
        ended_count = 0

        def start_batch(batch: Batch) -> Command:
            for spec in batch.specs:
                (self._directory / spec.failure_file).unlink(missing_ok=True)
                self._running[spec.id] = spec
                if self._row_forwarder:
                    self._row_forwarder.add_run(spec)
            return make_worker_command(self._directory, batch.specs, self.worker_code)

        def end_batch(index: int, result: CommandResult) -> None:
            nonlocal ended_count
            statuses = read_statuses(self._directory, batches[index].specs).jobs
            monitor.remove_runs(statuses)
            for status in statuses:
                del self._running[status.spec.id]
                if self._row_forwarder:
                    self._row_forwarder.remove_run(status.spec)
                ended_count += 1
                text = f"{status.spec.label}: {self._record_result(status, result)}"
                self._display.print_line(f"[{ended_count}/{len(specs)}] {text}")

        run_commands(map(start_batch, batches), workers, lambda _: self.poll_runs(), end_batch)

    def _record_result(self, status: RunStatus, result: CommandResult) -> str:
        """Describes how a run has ended. If its worker failed, it stores the worker's output."""
        spec = status.spec
        if status.state == "running" and result.status == 0:
            return "taken by another process"
        self._attempted_ids.add(spec.id)
        if status.is_final:
            score = "" if status.eval_score is None else f", score {status.eval_score:,.1f}"
            return status.state + score
        if (self._directory / spec.failure_file).exists():
            return f"failed. {status.error}"
        if result.status == INTERRUPTED_STATUS:
            return "interrupted"
        text = result.output.rstrip()
        if result.status == -signal.SIGKILL:
            text += f"\nKilled by signal {signal.SIGKILL.value}, perhaps for lack of memory."
        elif result.status < 0:
            text += f"\nKilled by signal {-result.status}."
        text = text.strip() or f"Ended with status {result.status}."
        files.write_atomically(self._directory / spec.failure_file, f"{text}\n")
        return f"failed. {text.splitlines()[-1]}"


def _wait_for_locks() -> None:
    with catch_stop_signals() as stop:
        if stop.wait(_LOCK_POLL_SECONDS):
            raise Interrupted("Interrupted. Repeat the command to resume.")
