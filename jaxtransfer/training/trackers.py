"""Trackers: the observers of the training loop, each with one side effect.

Every host runs the same trackers on equal counters, so all hosts make the same collective calls.
"""

import abc
import dataclasses
import importlib
from collections.abc import Sequence

import jax
import numpy as np

from jaxtransfer.config import Config
from jaxtransfer.errors import Interrupted, require_extra
from jaxtransfer.storage.run import Row
from jaxtransfer.training.checkpointer import Checkpointer
from jaxtransfer.training.diagnostics import DiagnosticsFn
from jaxtransfer.training.loop import LoopStep
from jaxtransfer.training.metrics import MetricsTracker
from jaxtransfer.training.run_evaluator import RunEvaluator, make_interrupted_error
from jaxtransfer.training.run_writer import RowsCallback, RunWriter


@dataclasses.dataclass(slots=True)
class StepEvent:
    """One vector step, and the writes that the trackers request for it."""

    loop_step: LoopStep
    previous_steps: int
    """The agent steps before this vector step."""
    budget_steps: int
    needs_row: bool = False
    needs_checkpoint: bool = False
    """Implies a row, since a resume continues the log from the checkpoint's row."""
    evaluation_fields: Row | None = None
    """The fields that mark the row as awaiting its evaluation. They also imply a row."""

    @property
    def is_final(self) -> bool:
        return self.loop_step.steps >= self.budget_steps

    @property
    def is_stopping(self) -> bool:
        """False on a step of resets only, because the log has one row per value of `steps`."""
        return self.loop_step.stop_requested and self.loop_step.steps > self.previous_steps

    def has_crossed_period(self, period_steps: int) -> bool:
        """Returns whether this step reached a multiple of `period_steps`. A period of 0 is off."""
        if period_steps <= 0:
            return False
        return self.loop_step.steps // period_steps > self.previous_steps // period_steps


class Tracker(abc.ABC):
    """An observer of the training loop. It must not keep the state, which the loop donates."""

    def observe_step(self, event: StepEvent) -> None:  # noqa: B027 (overriding is optional)
        """Sets the requests in `event`.

        It runs at every vector step, so it must not routinely wait for a device or another host.
        """

    @abc.abstractmethod
    def write_step(self, event: StepEvent) -> None:
        """Performs the side effect. It runs only at the steps that get a row in the log."""


def check_installed(config: Config) -> None:
    """Raises an `InputError` if `config` enables a tracker whose library is not installed."""
    for name in ("tensorboard", "wandb"):
        if getattr(config.log, name):
            with require_extra(name, f"log.{name}"):
                importlib.import_module(name)


def feed_trackers(trackers: Sequence[Tracker], event: StepEvent) -> None:
    """Collects the requests of all `trackers`, and if there is any, lets them write in order."""
    for tracker in trackers:
        tracker.observe_step(event)
    if event.needs_row or event.needs_checkpoint or event.evaluation_fields:
        for tracker in trackers:
            tracker.write_step(event)


class LogTracker(Tracker):
    """Appends a row of metrics to the log, at least every `log.every_steps`.

    Only those periodic rows have diagnostics, so a run shorter than the period compiles none.
    """

    def __init__(
        self,
        config: Config,
        metrics: MetricsTracker,
        writer: RunWriter,
        diagnostics_fn: DiagnosticsFn,
    ) -> None:
        self._diagnostics_fn = diagnostics_fn if config.log.diagnostics else None
        self._period_steps = config.log.every_steps
        self._metrics = metrics
        self._writer = writer

    def observe_step(self, event: StepEvent) -> None:
        self._metrics.record_step(event.loop_step)
        if event.has_crossed_period(self._period_steps):
            event.needs_row = True

    def write_step(self, event: StepEvent) -> None:
        diagnostics = self._compute_diagnostics(event)
        row = self._metrics.make_row(event.loop_step) | diagnostics
        row |= event.evaluation_fields or {}
        self._writer.add_row(row, event.loop_step.learner, event.needs_checkpoint)

    def _compute_diagnostics(self, event: StepEvent) -> Row:
        loop_step = event.loop_step
        is_due = loop_step.updates and event.has_crossed_period(self._period_steps)
        if not (is_due and self._diagnostics_fn):
            return {}
        values = jax.device_get(self._diagnostics_fn(loop_step.learner, loop_step.sample_batch()))
        return {key: float(value) for key, value in values.items() if np.isfinite(value)}


class CheckpointTracker(Tracker):
    """Saves a checkpoint every `checkpoint.every_steps`, at the budget, and on a stop request."""

    def __init__(
        self, config: Config, checkpointer: Checkpointer, writer: RunWriter, saved_steps: int
    ) -> None:
        self._period_steps = config.checkpoint.every_steps
        self._checkpointer = checkpointer
        self._writer = writer
        self._saved_steps = saved_steps

    def observe_step(self, event: StepEvent) -> None:
        if event.is_final or event.is_stopping or event.has_crossed_period(self._period_steps):
            event.needs_checkpoint = True

    def write_step(self, event: StepEvent) -> None:
        if event.needs_checkpoint:
            self._save_checkpoint(event.loop_step)

    def ensure_saved(self, loop_step: LoopStep) -> None:
        """Saves a checkpoint for the log's last row, unless that row has one."""
        if self._saved_steps < loop_step.steps:
            self._writer.prepare_checkpoint(loop_step.learner, loop_step.steps)
            self._save_checkpoint(loop_step)

    def _save_checkpoint(self, loop_step: LoopStep) -> None:
        # The log is already durable, and a resume can rebuild the model from the checkpoint.
        self._checkpointer.save(loop_step.state)
        self._writer.publish_model(loop_step.learner)
        self._saved_steps = loop_step.steps


class EvaluationTracker(Tracker):
    """Runs an evaluation phase every `eval.every_steps`, and the points of the evaluation curve."""

    def __init__(
        self,
        config: Config,
        evaluator: RunEvaluator,
        metrics: MetricsTracker,
        checkpoint_tracker: CheckpointTracker,
    ) -> None:
        self._phase_period_steps = config.eval.every_steps if config.eval.episodes else 0
        self._evaluator = evaluator
        self._metrics = metrics
        self._checkpoint_tracker = checkpoint_tracker

    def observe_step(self, event: StepEvent) -> None:
        if event.has_crossed_period(self._phase_period_steps):
            event.evaluation_fields = self._evaluator.plan_phase()
            event.needs_checkpoint = True
        elif not event.is_final:
            event.evaluation_fields = self._evaluator.plan_curve_point(
                event.previous_steps, event.loop_step.steps
            )

    def write_step(self, event: StepEvent) -> None:
        if not event.evaluation_fields:
            return
        learner = event.loop_step.learner
        try:
            with self._metrics.pause_clock():
                self._evaluator.evaluate_if_pending(event.evaluation_fields, learner)
        except Interrupted:
            # The row stays pending, so the resume runs its evaluation.
            self._checkpoint_tracker.ensure_saved(event.loop_step)
            raise make_interrupted_error(event.loop_step.steps) from None


class CallbackTracker(Tracker):
    """Passes the log to `on_rows`, on the first host, after each new row."""

    def __init__(self, writer: RunWriter, on_rows: RowsCallback) -> None:
        self._writer = writer
        self._on_rows = on_rows

    def write_step(self, event: StepEvent) -> None:
        self._writer.call_with_rows(self._on_rows)
