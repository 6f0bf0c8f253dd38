"""Aggregates the steps of the training loop into rows of metrics."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np

from jaxtransfer.agents import Schedules
from jaxtransfer.agents.user_optimizer import follows_learning_rate
from jaxtransfer.envs import Episode
from jaxtransfer.storage.run import Row
from jaxtransfer.training.loop import LoopStep


def make_initial_row(schedules: Schedules) -> Row:
    """Returns the row for step 0, which holds the evaluation of the initial weights."""
    return {
        "steps": 0,
        "frames": 0,
        "episodes": 0,
        "score": None,
        "episode_length": None,
        "loss": None,
        "epsilon": float(schedules.get_epsilon(np.array(0))),
        "learning_rate": None,
        "updates": 0,
        "seconds": 0.0,
        "steps_per_second": None,
    }


class MetricsTracker:
    """Accumulates episode scores and measures the training time.

    Args:
        schedules: The agent's schedules.
        last_row: The last row of the log, whose counters a resumed run continues.
    """

    def __init__(self, schedules: Schedules, last_row: Row | None) -> None:
        self._schedules = schedules
        self._episode_count = last_row["episodes"] if last_row else 0
        self._episodes: list[Episode] = []
        self._start_time = time.perf_counter() - (last_row["seconds"] if last_row else 0)
        self._initial_updates: int | None = None
        self._has_updated = False
        self._rate_start_steps = 0
        self._rate_start_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        """The training time, summed over all starts of the run."""
        return time.perf_counter() - self._start_time

    def record_step(self, loop_step: LoopStep) -> None:
        """Accumulates the episodes that ended at `loop_step`."""
        self._episodes += loop_step.episodes
        if self._initial_updates is None:
            self._initial_updates = loop_step.updates
            self._restart_rate(loop_step)
        elif not self._has_updated and loop_step.updates > self._initial_updates:
            self._has_updated = True
            self._restart_rate(loop_step)

    def make_row(self, loop_step: LoopStep) -> Row:
        """Returns the metrics at `loop_step`, with episode means since the previous row."""
        loss = float(loop_step.learner.loss)  # Blocks, so the clock is read after it.
        scores = [episode.score for episode in self._episodes]
        lengths = [episode.steps for episode in self._episodes]
        self._episodes = []
        self._episode_count += len(scores)
        rate_steps = loop_step.steps - self._rate_start_steps
        rate_seconds = self.elapsed_seconds - self._rate_start_seconds
        return {
            "steps": loop_step.steps,
            "frames": self._schedules.config.count_frames(loop_step.steps),
            "episodes": self._episode_count,
            "score": statistics.fmean(scores) if scores else None,
            "episode_length": statistics.fmean(lengths) if lengths else None,
            "loss": loss if loop_step.updates else None,
            "epsilon": float(self._schedules.get_epsilon(np.array(loop_step.steps))),
            "learning_rate": self._get_learning_rate(loop_step),
            "updates": loop_step.updates,
            "seconds": round(self.elapsed_seconds, 3),
            "steps_per_second": round(rate_steps / rate_seconds, 1) if rate_steps else None,
        }

    @contextlib.contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Excludes the block from the training time."""
        pause_time = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - pause_time

    def _get_learning_rate(self, loop_step: LoopStep) -> float | None:
        if not (loop_step.updates and follows_learning_rate(self._schedules.config.agent)):
            return None
        return float(self._schedules.get_learning_rate(np.array(loop_step.steps)))

    def _restart_rate(self, loop_step: LoopStep) -> None:
        """Measures `steps_per_second` from here on, to exclude the warm-up and compilation."""
        jax.block_until_ready(loop_step.stack_state.learner.updates)
        self._rate_start_steps = loop_step.steps
        self._rate_start_seconds = self.elapsed_seconds
