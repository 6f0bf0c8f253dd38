"""Plans and runs the evaluations of a run that is training.

A row is first logged with `eval_score=None`, which marks its evaluation as pending. So a resume
completes an evaluation that a kill or a stop request cut short.
"""

import time
from collections.abc import Callable
from typing import Any

from jaxtransfer.agents import LearnerState
from jaxtransfer.config import Config
from jaxtransfer.errors import Interrupted
from jaxtransfer.models.model import Model
from jaxtransfer.models.run import Run
from jaxtransfer.storage.run import Row
from jaxtransfer.training.distributed import run_on_first_host, synchronize_hosts
from jaxtransfer.training.evaluation import EvaluationResult, evaluate_model
from jaxtransfer.training.evaluation_schedule import IDLE_TIMEOUT_STEPS, EvaluationSchedule
from jaxtransfer.training.run_writer import RunWriter


def make_interrupted_error(saved_steps: int) -> Interrupted:
    return Interrupted(f"Saved at {saved_steps:,} steps. Repeat the command to resume.")


class RunEvaluator:
    """Evaluates one run. Each `plan_*` method returns the fields of a pending row, or None.

    Args:
        config: The run's resolved config.
        run: The run's directory.
        writer: Receives the results.
        should_stop: Polled at each step of an evaluation, which raises `Interrupted` if it is true.
    """

    def __init__(
        self, config: Config, run: Run, writer: RunWriter, should_stop: Callable[[], bool]
    ) -> None:
        self._config = config
        self._run = run
        self._writer = writer
        self._should_stop = should_stop
        self._schedule = EvaluationSchedule(config)

    def plan_initial_evaluation(self) -> Row | None:
        if not (self._config.eval.initial and self._config.eval.episodes):
            return None
        return {"eval_score": None, "eval_episodes": self._schedule.initial_episode_count}

    def plan_phase(self) -> Row:
        """Plans an evaluation of `eval.phase_steps`, which has no fixed episode count."""
        return {"eval_score": None}

    def plan_curve_point(self, previous_steps: int, steps: int) -> Row | None:
        """Plans the point in `(previous_steps, steps]`. Hosts communicate only if one is due."""
        if not self._schedule.is_due(previous_steps, steps):
            return None
        episode_count = self._get_episode_count(steps)
        return {"eval_score": None, "eval_episodes": episode_count} if episode_count else None

    def evaluate_if_pending(self, row: Row, learner: LearnerState) -> None:
        """Runs the evaluation that `row` awaits, if any, and adds it to the log's last row."""
        if "eval_score" not in row or row["eval_score"] is not None:
            return
        start_time = time.perf_counter()
        model = self._writer.build_model(learner)
        episode_count = row.get("eval_episodes")
        if episode_count:
            result = self._evaluate_model(
                model, episodes=episode_count, idle_timeout_steps=IDLE_TIMEOUT_STEPS
            )
            values = {"eval_score": result.mean, "eval_steps": result.steps}
        else:
            result = self._evaluate_model(model, min_steps=self._config.eval.phase_steps)
            values = {"eval_score": result.mean}
        values["eval_seconds"] = round(time.perf_counter() - start_time, 3)
        self._writer.update_last_row(values)

    def evaluate_final_model(self) -> None:
        """Evaluates the stored model for `eval.episodes`, and marks the run as done."""
        scores: tuple[float, ...] = ()
        if self._config.eval.episodes:
            with synchronize_hosts():
                model = self._run.model
            scores = self._evaluate_model(model, episodes=self._config.eval.episodes).scores
        self._writer.record_completion(scores)

    def raise_if_interrupted(self) -> None:
        if self._should_stop():
            raise make_interrupted_error(self._run.status.steps)

    @run_on_first_host
    def _get_episode_count(self, steps: int) -> int:
        return self._schedule.get_episode_count(self._writer.rows, steps)

    def _evaluate_model(self, model: Model, **limits: Any) -> EvaluationResult:
        # Every host evaluates, since a host that only waited could time out.
        with synchronize_hosts():
            return evaluate_model(
                model,
                self.raise_if_interrupted,
                epsilon=self._config.eval.epsilon,
                seed=self._config.seed,
                **limits,
            )
