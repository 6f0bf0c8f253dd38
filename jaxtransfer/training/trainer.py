"""One run: its validation, and its stages from the last checkpoint to the final evaluation."""

import contextlib
from collections.abc import Callable, Hashable

import jax

from jaxtransfer.agents import AgentState
from jaxtransfer.config import Config, tables
from jaxtransfer.errors import InputError
from jaxtransfer.models.model import Model
from jaxtransfer.models.run import Run
from jaxtransfer.storage.checkpoints import CheckpointStore
from jaxtransfer.storage.run import MODEL, RunOrigin, is_run
from jaxtransfer.training import distributed, tensorboard_log, trackers, wandb_log
from jaxtransfer.training.builder import AgentBlueprint, compile_stack, init_state
from jaxtransfer.training.checkpointer import Checkpointer, read_saved_row_count
from jaxtransfer.training.diagnostics import get_diagnostics_fn
from jaxtransfer.training.distributed import run_on_first_host
from jaxtransfer.training.loop import LoopStep
from jaxtransfer.training.metrics import MetricsTracker
from jaxtransfer.training.run_evaluator import RunEvaluator, make_interrupted_error
from jaxtransfer.training.run_writer import RowsCallback, RunWriter


class Trainer:
    """The validated inputs of a run, for a `TrainingSession`. The constructor writes nothing.

    Args:
        config: The run's config. Durations may be fractions of the budget.
        run: The output directory, which is new or holds this same run.
        initial_model: The initial model, for the network of `config`.
        origin: The origin of that model. With a `source_name`, the run stores a copy of it.
    """

    def __init__(self, config: Config, run: Run, initial_model: Model, origin: RunOrigin) -> None:
        trackers.check_installed(config)
        self.run = run
        self.initial_model = initial_model
        self.checkpoints = CheckpointStore(run.path)
        self.requested_config = config
        self.origin = origin
        self.schedule_budget_steps = self.check_directory()
        self.config = config.resolve_durations(self.schedule_budget_steps)
        self.blueprint = AgentBlueprint(self.config, initial_model)
        self.compiled = compile_stack([self.blueprint])

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached its budget and has its final evaluation."""
        expected_count = self.config.eval.episodes
        return self.is_trained and expected_count in (0, len(self.run.status.eval_scores))

    @property
    def is_trained(self) -> bool:
        """False also if the model file is damaged, so that it is rebuilt from the checkpoint."""
        if not is_run(self.run.path):
            return False
        status = self.run.status
        has_reached_budget = status.state == "done" and status.steps >= self.requested_config.steps
        return has_reached_budget and self.run.has_complete_model()

    def check_hosts_agree(self) -> None:
        settings = tables.flatten_table(self.config.to_dict()) | {"init": self.origin.init}
        # These two keys may differ between hosts.
        distributed.check_equal_configs(settings | {"env.threads": 0, "explicit_keys": None})

    def check_directory(self) -> int:
        """Checks that the run can start or resume, and returns the budget of its schedules."""
        budget_steps = self.run.check_request(self.requested_config, self.origin.init)
        saved_steps = self.run.status.steps if is_run(self.run.path) else 0
        if saved_steps > self.checkpoints.get_latest_steps() and not self.is_trained:
            purpose = "resume" if self.run.has_complete_model() else f"rebuild {MODEL}"
            raise InputError(
                f"{self.run.path} has lost the checkpoint at steps={saved_steps:,}, which is "
                f"required to {purpose}. Restore checkpoints/ and replay/, or use another output "
                "directory."
            )
        return budget_steps


class ActiveRun:
    """A run whose directory this process has locked, until `finish` or `abort`.

    Args:
        trainer: The run.
        on_rows: Called on the first host with all rows of the log, after each new row.
        should_stop: Polled at every step of an evaluation.

    Attributes:
        steps: The run's agent steps.
        needs_training: False if the run has reached its budget and has its model.
    """

    def __init__(
        self, trainer: Trainer, on_rows: RowsCallback, should_stop: Callable[[], bool]
    ) -> None:
        self.trainer = trainer
        run = trainer.run
        self._writer = RunWriter(
            run, trainer.checkpoints, trainer.compiled, trainer.initial_model, trainer.origin
        )
        self._evaluator = RunEvaluator(trainer.config, run, self._writer, should_stop)
        trainer.check_hosts_agree()
        with contextlib.ExitStack() as stack:
            stack.enter_context(distributed.lock_shared_directory(run.path))
            # Another process may have written to the directory since the trainer's check.
            run_on_first_host(trainer.check_directory)()
            stack.enter_context(self._writer.record_failure())
            self._trackers: list[trackers.Tracker] = []
            for open_trackers in (tensorboard_log.open_trackers, wandb_log.open_trackers):
                context = open_trackers(trainer.config, run, self._writer)
                self._trackers += stack.enter_context(context)
            self._trackers.append(trackers.CallbackTracker(self._writer, on_rows))
            self.steps = run_on_first_host(trainer.checkpoints.get_latest_steps)()
            self.needs_training = not run_on_first_host(lambda: trainer.is_trained)()
            if not self.needs_training:
                self._writer.record_repeat()
            self._exit_stack = stack.pop_all()

    def get_stack_key(self) -> Hashable:
        """Returns a value that is equal for the runs that can train in one stack."""
        rollout = self.trainer.config.rollout
        rollout_row = None
        if rollout and self.steps and jax.process_count() == 1:
            rollout_row = read_saved_row_count(self.trainer.checkpoints) % rollout.length
        return self.trainer.blueprint.stack_key, rollout_row

    def restore_state(self) -> AgentState:
        """Returns the last checkpoint or the initial state, and resets the directory to it."""
        trainer = self.trainer
        config = trainer.config
        checkpointer = Checkpointer(trainer.compiled, trainer.checkpoints)
        with distributed.synchronize_hosts():
            state = init_state(trainer.compiled, trainer.initial_model)
            if self.steps:
                state = checkpointer.restore(state)
        last_row = self._writer.record_start(
            trainer.requested_config,
            trainer.schedule_budget_steps,
            state.learner,
            self._evaluator.plan_initial_evaluation(),
        )
        if last_row:
            self._evaluator.evaluate_if_pending(last_row, state.learner)
        metrics = MetricsTracker(trainer.compiled.agent.schedules, last_row)
        checkpoints = trackers.CheckpointTracker(config, checkpointer, self._writer, self.steps)
        diagnostics_fn = get_diagnostics_fn(
            trainer.blueprint, trainer.compiled, trainer.initial_model
        )
        # This is the order of writes. A row is durable before its checkpoint, and the checkpoint
        # precedes the evaluation, so a kill during the evaluation loses no training.
        self._trackers[:0] = [
            trackers.LogTracker(config, metrics, self._writer, diagnostics_fn),
            checkpoints,
            trackers.EvaluationTracker(config, self._evaluator, metrics, checkpoints),
        ]
        return state

    @property
    def has_reached_budget(self) -> bool:
        return self.steps >= self.trainer.config.steps

    def record_step(self, loop_step: LoopStep) -> None:
        """Feeds a vector step to the trackers.

        Raises:
            Interrupted: A stop was requested, and the run has been saved.
            RunError: The run diverged, a write failed, or a host was lost.
        """
        event = trackers.StepEvent(loop_step, self.steps, self.trainer.config.steps)
        trackers.feed_trackers(self._trackers, event)
        self.steps = loop_step.steps
        if event.is_stopping:
            raise make_interrupted_error(self.steps)

    def finish(self) -> None:
        """Runs the final evaluation if the run lacks it, and releases the directory."""
        with self._exit_stack:
            if not run_on_first_host(lambda: self.trainer.is_finished)():
                self._evaluator.evaluate_final_model()
        with distributed.synchronize_hosts():
            # Otherwise a caller with more runs to train would miss a late request.
            self._evaluator.raise_if_interrupted()

    def abort(self, error: BaseException) -> None:
        """Records `error` in the run's status, releases the directory, and raises the error."""
        with self._exit_stack:
            raise error
