"""Learning curves of evaluations or of training episodes, on a step grid common to all runs."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

type CurveKind = Literal["evaluation", "training"]

CURVE_KINDS: tuple[CurveKind, ...] = ("evaluation", "training")

POINT_COUNT = 50
"""The number of points on a curve, as in the paper."""

WINDOW_SIZE = POINT_COUNT // 10
"""The number of points in the smoothing window, and in the window that sets the threshold."""

_RELATIVE_TOLERANCE = 1e-9  # Absorbs the rounding of means and of a CSV file's ten digits.


def make_step_grid(budget_steps: int, points: int = POINT_COUNT) -> np.ndarray:
    """Returns the agent step at the end of each of `points` equal intervals."""
    return budget_steps * np.arange(1, points + 1) / points


class RunLog(NamedTuple):
    """The columns of a run's metrics from which its curves are computed."""

    steps: np.ndarray
    episodes: np.ndarray
    """The cumulative count. Where it is NaN, all rows have equal weight."""
    score: np.ndarray
    """The mean of the training episodes that ended since the previous row, or NaN if none did."""
    evaluation: np.ndarray
    """The mean score of the evaluation at this step, or NaN if there was none."""
    seconds: np.ndarray
    """The cumulative training time, or NaN if it is unknown."""

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, Any]]) -> "RunLog":
        """Converts the rows of metrics.jsonl, in which `eval_score` is optional."""
        return cls(
            steps=np.array([row["steps"] for row in rows], float),
            episodes=np.array([row["episodes"] for row in rows], float),
            score=np.array([row["score"] for row in rows], float),
            evaluation=np.array([row.get("eval_score") for row in rows], float),
            seconds=np.array([row.get("seconds") for row in rows], float),
        )

    def add_final_evaluation(self, eval_scores: Sequence[float]) -> "RunLog":
        """Returns a log whose last row has the mean of `eval_scores` as its evaluation.

        A log without periodic evaluations, or with one in its last row, is returned unchanged.
        """
        is_missing = np.isnan(self.evaluation)
        if not eval_scores or is_missing.all() or not is_missing[-1]:
            return self
        return self._replace(evaluation=np.append(self.evaluation[:-1], np.mean(eval_scores)))

    def _get_interval_indices(self, budget_steps: int, points: int) -> np.ndarray:
        """Returns the index of the grid interval that contains each row's midpoint."""
        doubled_midpoints = self.steps + np.append(0, self.steps)[:-1]
        return doubled_midpoints * points // (2 * budget_steps)

    def _merge_rows(self, is_group_end: np.ndarray) -> "RunLog":
        """Merges each group of consecutive rows into its last, weighting scores by episodes."""
        last_indices = np.flatnonzero(is_group_end)
        first_indices = np.append(0, last_indices + 1)[:-1]
        weights = np.nan_to_num(np.diff(self.episodes, prepend=0), nan=1) * ~np.isnan(self.score)
        totals = np.add.reduceat(weights * np.nan_to_num(self.score), first_indices)
        counts = np.add.reduceat(weights, first_indices)
        scores = totals / np.where(counts, counts, np.nan)
        return RunLog(*(column[last_indices] for column in self))._replace(score=scores)

    def condense_rows(self, budget_steps: int) -> "RunLog":
        """Returns a log with the same curves, and one row per grid interval and per evaluation."""
        has_evaluation = ~np.isnan(self.evaluation)
        if has_evaluation.any() and np.isnan(self.episodes).any():
            return self  # Without episode counts, merging part of an interval changes its weights.
        intervals = self._get_interval_indices(budget_steps, POINT_COUNT)
        return self._merge_rows((np.diff(intervals, append=np.inf) > 0) | has_evaluation)

    def compute_training_curve(self, budget_steps: int, points: int = POINT_COUNT) -> np.ndarray:
        """Returns the mean score of the training episodes that ended in each grid interval.

        Intervals before the first episode are NaN. Later ones without an episode are interpolated.
        """
        intervals = self._get_interval_indices(budget_steps, points)
        is_interval_end = np.diff(intervals, append=np.inf) > 0
        scores = self._merge_rows(is_interval_end).score
        intervals = intervals[is_interval_end]
        has_value = (intervals < points) & ~np.isnan(scores)
        return _interpolate_scores(np.arange(points), intervals[has_value], scores[has_value])

    def interpolate_evaluations(self, steps: np.ndarray) -> np.ndarray:
        """Interpolates linearly, with NaN before the first evaluation and the last one after it."""
        has_value = ~np.isnan(self.evaluation)
        return _interpolate_scores(steps, self.steps[has_value], self.evaluation[has_value])

    def compute_curve(self, kind: CurveKind, budget_steps: int) -> np.ndarray:
        """Returns the curve of this `kind` at the `POINT_COUNT` steps of the grid."""
        if kind == "evaluation":
            steps = make_step_grid(budget_steps)
            # A run ends at the first vector step that reaches its budget, and is evaluated there.
            if self.steps.size and 0 < self.steps[-1] - budget_steps < budget_steps / POINT_COUNT:
                steps[-1] = self.steps[-1]
            return self.interpolate_evaluations(steps)
        return self.compute_training_curve(budget_steps)

    def get_evaluation_steps(self) -> np.ndarray:
        return np.asarray(self.steps[~np.isnan(self.evaluation)])

    def has_curve(self, kind: CurveKind, budget_steps: int) -> bool:
        """Returns whether the curve of this `kind` has a value.

        An evaluation curve needs two evaluations, the first before `budget_steps`.
        """
        if kind == "evaluation":
            steps = self.get_evaluation_steps()
            return bool(len(steps) >= 2 and steps[0] < budget_steps)
        return not np.isnan(self.compute_training_curve(budget_steps)[-1])

    def get_initial_evaluation(self, budget_steps: int) -> float:
        """Returns the first evaluation if it lies within the first grid interval, or else NaN."""
        is_initial = ~np.isnan(self.evaluation) & (self.steps <= budget_steps / POINT_COUNT)
        return float(self.evaluation[is_initial][0]) if is_initial.any() else np.nan

    def count_episodes(self, steps: float) -> float:
        """Counts the training episodes that ended within `steps`, interpolated between rows."""
        return float(np.interp(steps, np.append(0, self.steps), np.append(0, self.episodes)))

    def interpolate_seconds(self, steps: np.ndarray) -> np.ndarray:
        """Returns the training time at `steps`, which is NaN if no row has one."""
        has_value = ~np.isnan(self.seconds)
        if not has_value.any():
            return np.full(steps.shape, np.nan)
        known_steps = np.append(0, self.steps[has_value])
        return np.asarray(np.interp(steps, known_steps, np.append(0, self.seconds[has_value])))


def _interpolate_scores(x: np.ndarray, known_x: np.ndarray, known_y: np.ndarray) -> np.ndarray:
    if not known_x.size:
        return np.full(x.shape, np.nan)
    return np.asarray(np.interp(x, known_x, known_y, left=np.nan))


def compute_training_curve(
    rows: Sequence[Mapping[str, Any]], budget_steps: int, points: int = POINT_COUNT
) -> np.ndarray:
    """Computes the training curve of a run.

    Args:
        rows: The rows of its metrics.jsonl.
        budget_steps: The agent step at which the curve ends.
        points: The number of equal intervals.

    Returns:
        The mean score of the episodes that ended in each interval, or NaN before the first one.
    """
    return RunLog.from_rows(rows).compute_training_curve(budget_steps, points)


def find_start_index(scores: np.ndarray) -> int:
    """Returns the first index at which all curves `[seeds, points]` have a value, or else 0.

    >>> find_start_index(np.array([[np.nan, 1, 2], [np.nan, np.nan, 3]]))
    2
    """
    return int(np.isnan(scores).any(axis=0).argmin())


def compute_seed_mean(values: np.ndarray) -> np.ndarray:
    """Returns the mean over the first axis, which is NaN if that axis is empty."""
    return np.asarray(values.mean(axis=0) if len(values) else np.full(values.shape[1:], np.nan))


def smooth_curves(values: np.ndarray, window: int = WINDOW_SIZE) -> np.ndarray:
    """Returns the trailing mean along the last axis, over fewer points at the start.

    >>> smooth_curves(np.array([0.0, 2.0, 4.0, 12.0]), window=2).tolist()
    [0.0, 1.0, 3.0, 8.0]
    """
    ends = range(1, values.shape[-1] + 1)
    return np.stack([values[..., max(end - window, 0) : end].mean(-1) for end in ends], axis=-1)


def compute_window_means(values: np.ndarray) -> np.ndarray:
    """Returns the mean of each full window. A curve shorter than `WINDOW_SIZE` is one window."""
    window = min(WINDOW_SIZE, values.shape[-1])
    return np.asarray(np.lib.stride_tricks.sliding_window_view(values, window, axis=-1).mean(-1))


def find_first_crossing(scores: np.ndarray, threshold: float, steps: np.ndarray) -> np.ndarray:
    """Returns the step at which each curve's trailing mean first reaches `threshold`, or inf.

    `scores` and `steps` are aligned at their ends, so `scores` may omit the grid's first points.

    >>> scores = np.array([np.arange(50), np.zeros(50)])
    >>> find_first_crossing(scores, 10, make_step_grid(50)).tolist()
    [13.0, inf]
    """
    is_reached = compute_window_means(scores) >= threshold - _RELATIVE_TOLERANCE * abs(threshold)
    return np.asarray(np.where(is_reached, steps[-is_reached.shape[-1] :], np.inf).min(-1))
