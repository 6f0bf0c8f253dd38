"""Schedules the points of an evaluation curve, and their episode counts.

The schedule depends on steps alone. It is the same for every budget, machine and host.
"""

import math
from collections.abc import Sequence

from jaxtransfer.config import Config, games
from jaxtransfer.storage.run import Row

IDLE_TIMEOUT_STEPS = 1_000
"""An episode of the curve ends after this many steps without a reward. Otherwise an untrained
policy that never launches the ball in Breakout would run for 27,000 steps."""

_MAX_EPISODES = 16
_INITIAL_EPISODES = 4

_COST_BUDGET_PER_STEP = 0.45
"""The evaluation cost allowed per training step, in steps of one emulator."""

_MAX_EXCESS_COST = 30_000
"""The cost by which the first, dense points may exceed the cost budget."""


class EvaluationSchedule:
    """Schedules points at 1, 4, 9, ... times `eval.curve_steps` after the warm-up.

    Each point gets as many episodes as fit in the remaining cost budget, estimated from the
    previous point's episode length. The count is fixed in advance, so the mean is unbiased.
    """

    def __init__(self, config: Config) -> None:
        self._period_steps = config.eval.curve_steps if config.eval.episodes else 0
        self._warmup_steps = config.replay.warmup_steps if config.replay else 0
        if config.game in games.SMALL_TASKS:
            # A step of these environments is negligible compared with the network's forward pass.
            self._min_episodes = _MAX_EPISODES
            self._env_step_cost = 0.0
            self._inference_cost = float(config.env.num_envs)
        else:
            self._min_episodes = 1
            self._env_step_cost = 1.0
            self._inference_cost = 1.0

    @property
    def initial_episode_count(self) -> int:
        return max(_INITIAL_EPISODES, self._min_episodes)

    def is_due(self, previous_steps: int, steps: int) -> bool:
        """Returns whether a point lies after `previous_steps`, and no later than `steps`."""
        return self._count_points(steps) > self._count_points(previous_steps)

    def get_episode_count(self, rows: Sequence[Row], steps: int) -> int:
        """Returns the episode count of the point at `steps`, or 0 to skip the point."""
        points = [row for row in rows if row.get("eval_steps")]
        if not points:
            return self.initial_episode_count
        total_cost = sum(self._estimate_cost(row, row["eval_episodes"]) for row in points)
        remaining_cost = _COST_BUDGET_PER_STEP * steps - total_cost
        for episode_count in range(_MAX_EPISODES, self._min_episodes, -1):
            if self._estimate_cost(points[-1], episode_count) <= remaining_cost:
                return episode_count
        if self._estimate_cost(points[-1], self._min_episodes) <= remaining_cost + _MAX_EXCESS_COST:
            return self._min_episodes
        return 0

    def _count_points(self, steps: int) -> int:
        if not self._period_steps:
            return 0
        return math.isqrt(max(steps - self._warmup_steps, 0) // self._period_steps)

    def _estimate_cost(self, row: Row, episode_count: int) -> float:
        """Returns the cost of `episode_count` parallel episodes as long as those of `row`."""
        episode_steps = row["eval_steps"] / row["eval_episodes"]
        return episode_steps * (episode_count * self._env_step_cost + self._inference_cost)
