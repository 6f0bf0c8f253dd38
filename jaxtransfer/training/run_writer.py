"""Writes the log, the status and the model of a run that is training."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxtransfer.agents import LearnerState, ShardedAgent
from jaxtransfer.config import Config
from jaxtransfer.errors import RunError
from jaxtransfer.models.model import Model
from jaxtransfer.storage import files
from jaxtransfer.storage.checkpoints import CheckpointStore
from jaxtransfer.storage.metrics_log import MetricsWriter
from jaxtransfer.storage.run import (
    CONFIG,
    INITIAL_MODEL,
    KEPT_MODELS,
    MODEL,
    Row,
    RunDirectory,
    RunOrigin,
)
from jaxtransfer.training.distributed import is_first_host, run_on_first_host
from jaxtransfer.training.metrics import make_initial_row
from jaxtransfer.training.provenance import get_provenance

type RowsCallback = Callable[[list[Row]], object]
"""Takes all rows of a run's log."""


class RunWriter:
    """The writer of a locked run directory. All hosts call its methods, and the first one writes.

    Args:
        run: The run's directory.
        checkpoints: The run's checkpoints.
        compiled: The agent that is trained.
        initial_model: The model at step 0.
        origin: The origin of `initial_model`.
    """

    _log: MetricsWriter
    """Exists on the first host only, after `record_start`."""

    def __init__(
        self,
        run: RunDirectory,
        checkpoints: CheckpointStore,
        compiled: ShardedAgent,
        initial_model: Model,
        origin: RunOrigin,
    ) -> None:
        self._run = run
        self._checkpoints = checkpoints
        self._compiled = compiled
        self._initial_model = initial_model
        self._origin = origin

    @property
    def rows(self) -> list[Row]:
        """The rows of the log. Only the first host has them."""
        return self._log.rows

    @run_on_first_host
    def record_start(
        self,
        requested_config: Config,
        schedule_budget_steps: int,
        learner: LearnerState,
        initial_evaluation_fields: Row | None,
    ) -> Row | None:
        """Makes the directory consistent with `learner`, and returns the log's last row.

        Args:
            requested_config: The config, with its fractions of the budget.
            schedule_budget_steps: The budget at which those fractions are resolved.
            learner: The initial state, or that of the last checkpoint.
            initial_evaluation_fields: If given, a new log starts with a row for step 0 that has
                these fields.
        """
        steps = int(learner.steps)
        provenance = get_provenance(self._compiled)
        self._run.record_start(
            requested_config, schedule_budget_steps, self._origin, provenance, steps
        )
        if self._origin.source_name and not (self._run.path / INITIAL_MODEL).exists():
            self._initial_model.save(self._run.path / INITIAL_MODEL)
        self._checkpoints.remove_incomplete()
        self._log = MetricsWriter(self._run)
        if steps:
            self._write_model_and_counters(learner)
        elif initial_evaluation_fields and not self.rows:
            row = make_initial_row(self._compiled.agent.schedules)
            self._log.add(row | initial_evaluation_fields)
        return self.rows[-1] if self.rows else None

    @run_on_first_host
    def record_repeat(self) -> None:
        """Records a start of a run that had already reached its budget."""
        status = self._run.status
        self._run.update_record(resumed_from=status.steps, label=self._origin.label or status.label)
        if not (self._run.path / CONFIG).exists():
            self._run.write_config_file()

    @run_on_first_host
    def record_completion(self, eval_scores: tuple[float, ...]) -> None:
        self._run.update_record(state="done", eval_scores=list(eval_scores))

    @contextlib.contextmanager
    def record_failure(self) -> Iterator[None]:
        """Marks a running run as interrupted or failed if the block raises. Uses no collective."""
        try:
            yield
        except BaseException as error:
            # `GeneratorExit` means that the caller closed the session early.
            is_interrupted = isinstance(error, KeyboardInterrupt | GeneratorExit)
            with contextlib.suppress(OSError, RunError):  # The cause may be a full disk.
                if is_first_host() and self._run.status.state == "running":
                    self._run.update_record(state="interrupted" if is_interrupted else "failed")
            raise

    @run_on_first_host
    def add_row(self, row: Row, learner: LearnerState, precedes_checkpoint: bool) -> None:
        """Appends `row`. Before a checkpoint, checks all of `learner` and flushes the log."""
        self._check_finite(learner if precedes_checkpoint else learner.loss, row["steps"])
        self._log.add(row, flush=precedes_checkpoint)

    @run_on_first_host
    def prepare_checkpoint(self, learner: LearnerState, steps: int) -> None:
        """Checks `learner` and flushes the log, for a row that was added without a checkpoint."""
        self._check_finite(learner, steps)
        self._log.flush()

    @run_on_first_host
    def update_last_row(self, values: Row) -> None:
        self._log.update_last_row(values)

    @run_on_first_host
    def call_with_rows(self, callback: RowsCallback) -> None:
        callback(self.rows)

    @run_on_first_host
    def publish_model(self, learner: LearnerState) -> None:
        """Writes the model and the counters of the checkpoint that was just saved."""
        self._write_model_and_counters(learner)

    def build_model(self, learner: LearnerState) -> Model:
        """Returns a model with a host copy of `learner.params`, on any host."""
        initial_metadata = self._initial_model.card
        steps = initial_metadata.steps + int(learner.steps)
        metadata = initial_metadata.model_copy(
            update={"steps": steps, "edited": False, "weights_hash": None}
        )
        params = jax.tree.map(np.array, learner.params)  # A view would prevent donation.
        return Model(metadata, params, torso=self._initial_model.torso)

    def _write_model_and_counters(self, learner: LearnerState) -> None:
        content = self.build_model(learner).to_bytes()
        if self._compiled.agent.config.checkpoint.keep_models:
            name = f"{int(learner.steps)}.safetensors"
            files.write_atomically(self._run.path / KEPT_MODELS / name, content)
        files.write_atomically(self._run.path / MODEL, content)
        self._run.update_record(
            steps=int(learner.steps),
            trained_samples=int(learner.updates) * self._compiled.agent.schedules.batch_size,
            steps_per_second=self.rows[-1]["steps_per_second"] if self.rows else None,
            eval_scores=[],
            log_rows=len(self.rows),
        )

    def _check_finite(self, tree: Any, steps: int) -> None:
        """Ends the run if `tree` has a NaN or an infinity, before it reaches the directory."""
        if all(np.isfinite(np.array(leaf)).all() for leaf in jax.tree.leaves(tree)):
            return
        self._log.flush()
        self._run.update_record(state="diverged")
        learning_rate = self._compiled.agent.config.agent.learning_rate
        raise RunError(
            f"The run diverged by step {steps:,}, with agent.learning_rate={learning_rate}. "
            "Try a lower rate, in another output directory."
        )
