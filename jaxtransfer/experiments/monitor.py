"""Shows the progress of an experiment from its files, so that any process can watch it."""

import collections
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxtransfer.experiments.status import ExperimentStatus, RunStatus
from jaxtransfer.runtime.phase_progress import format_duration
from jaxtransfer.storage.metrics_log import MetricsReader
from jaxtransfer.storage.run import RunDirectory
from jaxtransfer.storage.specs import RunSpec
from jaxtransfer.training.progress import ProgressDisplay

TOTAL_LABEL = "Total"

_PERIOD_SECONDS = 1
_RATE_WINDOW_SECONDS = 120
_MAX_BARS = 32


class ExperimentMonitor:
    """Shows a bar for each run that is training, and one with the total rate and the time left.

    Args:
        status: The runs to watch, as they are at the start.
        display: Shows the bars.
    """

    def __init__(self, status: ExperimentStatus, display: ProgressDisplay) -> None:
        self._directory = status.path
        self._display = display
        self._budgets = {run.spec.id: run.spec.arm.steps for run in status.jobs}
        self._steps = {run.spec.id: run.steps_done for run in status.jobs}
        self._monitors: dict[str, _RunMonitor] = {}
        self._history: collections.deque[tuple[float, int]] = collections.deque()
        self._update_time = time.monotonic()
        self.remove_runs(run for run in status.jobs if run.is_final)

    def update(self, running: Sequence[RunSpec]) -> None:
        """Reads the logs of the `running` runs and redraws, at most once a second."""
        now = time.monotonic()
        if now - self._update_time < _PERIOD_SECONDS:
            return
        self._update_time = now
        for index, spec in enumerate(running):
            if spec.id not in self._monitors:
                self._monitors[spec.id] = _RunMonitor(self._directory, spec)
            monitor = self._monitors[spec.id]
            monitor.poll()
            self._steps[spec.id] = monitor.steps or self._steps[spec.id]
            if index < _MAX_BARS:
                monitor.update_display(self._display)
        self._update_total(now)

    def remove_runs(self, statuses: Iterable[RunStatus]) -> None:
        """Removes the bars of runs that have ended, and their remaining steps from the total."""
        for status in statuses:
            self._monitors.pop(status.spec.id, None)
            self._display.remove_bar(status.spec.label)
            self._steps[status.spec.id] = self._budgets[status.spec.id] = status.steps_done

    def _update_total(self, now: float) -> None:
        steps = sum(min(self._steps[key], budget) for key, budget in self._budgets.items())
        budget_steps = sum(self._budgets.values())
        history = self._history
        # A resume goes back to its checkpoint. Until the first step, the time is start-up.
        if history and steps <= history[0][1]:
            history.clear()
        history.append((now, steps))
        while len(history) > 2 and now - history[1][0] > _RATE_WINDOW_SECONDS:
            history.popleft()
        text = f"{steps:,} of {budget_steps:,} steps"
        if len(history) > 1:
            start_time, start_steps = history[0]
            rate = (steps - start_steps) / (now - start_time)
            text += f"  {rate:,.0f}/s  {format_duration((budget_steps - steps) / rate)} left"
        self._display.draw_bar(TOTAL_LABEL, steps, budget_steps, text)


class _RunMonitor:
    """Follows the log of a run, and infers its phase from the last row."""

    def __init__(self, directory: Path, spec: RunSpec) -> None:
        self._spec = spec
        self._reader = MetricsReader(RunDirectory(directory / spec.directory))
        self._phase = ""
        self._phase_start_time = time.monotonic()

    @property
    def steps(self) -> int:
        return self._reader.rows[-1]["steps"] if self._reader.rows else 0

    def poll(self) -> None:
        rows = self._reader.poll()
        if not rows:
            phase = "grafting" if self._spec.arm.sources else "compiling"
        elif rows[-1].get("eval_score", 0) is None:
            phase = "evaluation"
        elif self.steps >= self._spec.arm.steps:
            phase = "final evaluation"
        else:
            phase = ""
        if phase != self._phase:
            self._phase = phase
            self._phase_start_time = time.monotonic()

    def update_display(self, display: ProgressDisplay) -> None:
        duration = format_duration(time.monotonic() - self._phase_start_time)
        text = f"{self._phase} for {duration}" if self._phase else ""
        display.update(self._spec.label, self._spec.arm.steps, self._reader.rows, text)
