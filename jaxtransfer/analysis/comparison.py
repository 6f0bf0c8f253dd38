"""Compares the curves of a treatment arm with those of its baseline, and derives a verdict."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from jaxtransfer.analysis import curves, intervals

if TYPE_CHECKING:
    import pandas as pd

Verdict = Literal["helped", "hurt", "inconclusive", "scratch"]

MIN_SEEDS = 3

MIN_SEEDS_P_VALUE_FACTOR = 2
"""Multiplies the p-value of a comparison with only `MIN_SEEDS` seeds before Holm's adjustment.

With so few seeds, Welch's test understates small p-values if some runs fail to learn: all seeds
of one arm can fail while none of the other does. benchmarks/interval_coverage.py measures the
family-wise error with and without this factor.
"""


class Measure(NamedTuple):
    """One metric in raw score, as a mean over seeds. The field names are JSON keys and columns."""

    transfer: float | None = None
    """The mean of the treatment."""
    scratch: float | None = None
    """The mean of the baseline."""
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, the difference's 95% interval."""
    ratio: float | None = None
    """The paper's ratio, which is undefined unless the baseline's mean is positive."""


def compute_curve_metrics(scores: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each seed's metrics from curves `[seeds, points]`.

    `best` is taken at the highest point of the mean curve, so its mean is that curve's maximum.
    """
    return {
        "best": scores[:, curves.compute_seed_mean(scores).argmax()],
        "final": scores[:, -1],
        "area": scores.mean(axis=-1),
    }


def compute_final_window_mean(scores: np.ndarray) -> float:
    """Returns the mean of curves `[seeds, points]` over the last tenth of the budget."""
    return float(curves.compute_window_means(curves.compute_seed_mean(scores))[-1])


def has_improved(scores: np.ndarray) -> bool:
    """Returns whether the last window of curves `[seeds, points]` averages above the first."""
    window_means = curves.compute_window_means(curves.compute_seed_mean(scores))
    return bool(window_means[0] < window_means[-1])


def _compute_measure(treatment: np.ndarray, baseline: np.ndarray) -> Measure:
    """Compares the per-seed values of one metric. The ratio is that of the means."""
    treatment_mean = float(curves.compute_seed_mean(treatment))
    baseline_mean = float(curves.compute_seed_mean(baseline))
    difference = treatment_mean - baseline_mean
    interval = (np.nan, np.nan)
    if np.isfinite(difference):
        interval = intervals.compute_welch_interval(treatment, baseline)
    ratio = treatment_mean / baseline_mean if baseline_mean > 0 else np.nan
    values = (treatment_mean, baseline_mean, difference, *interval, ratio)
    return Measure(*(float(value) if np.isfinite(value) else None for value in values))


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """A treatment arm and its baseline on one game, on the step grid of one budget."""

    game: str
    budget_steps: int
    treatment: np.ndarray
    """The curves `[seeds, points]` of the treatment."""
    baseline: np.ndarray
    """The curves `[seeds, points]` of the baseline."""
    selection_steps: int = 0
    """The agent steps of the target that source selection took. They reduce the speed-up."""
    baseline_selection_steps: int = 0
    """The same for the baseline. It is 0 unless the baseline is itself a transfer."""
    curve: curves.CurveKind = "training"
    min_start_index: int = 0
    """The first grid point at which all included runs of the game, in any arm, have a value."""
    initial_evaluations: tuple[np.ndarray, np.ndarray] | None = None
    """Each seed's evaluation in the first grid interval, for treatment and baseline."""
    evaluations: tuple[np.ndarray, np.ndarray] | None = None
    """Each seed's final evaluation, for treatment and baseline."""
    logs: tuple[tuple[curves.RunLog, ...], tuple[curves.RunLog, ...]] | None = None
    """Each seed's log, for treatment and baseline, to plot evaluations at their exact steps."""
    excluded_counts: tuple[int, int] = (0, 0)
    """Counts of excluded runs that could contradict `helped`, and that could contradict `hurt`."""
    declined: bool = False
    """Whether `auto` selected no source, so that both arms consist of the same runs."""
    family_size: int = 1
    """The number of comparisons that were tested together with this one, itself included."""
    holm_p_value: float | None = None
    """Set by `adjust_comparisons` if `family_size` exceeds 1."""

    @property
    def seeds(self) -> int:
        return min(len(self.treatment), len(self.baseline))

    @functools.cached_property
    def start_index(self) -> int:
        """The first grid point that enters the metrics."""
        own_index = curves.find_start_index(np.concatenate([self.treatment, self.baseline]))
        return max(self.min_start_index, own_index)

    @property
    def window_start_steps(self) -> int:
        """The start of the first grid interval that enters the metrics."""
        return self.budget_steps * self.start_index // self.baseline.shape[1]

    @property
    def _treatment_window(self) -> np.ndarray:
        return self.treatment[:, self.start_index :]

    @property
    def _baseline_window(self) -> np.ndarray:
        return self.baseline[:, self.start_index :]

    @functools.cached_property
    def measures(self) -> dict[str, Measure]:
        """Jumpstart, best, final, the area under the curve, and the final evaluation."""
        treatment = compute_curve_metrics(self._treatment_window)
        baseline = compute_curve_metrics(self._baseline_window)
        measures = {name: _compute_measure(treatment[name], baseline[name]) for name in treatment}
        measures = {"jumpstart": self._compute_jumpstart(measures["best"].scratch)} | measures
        if self.evaluations:
            measures["evaluation"] = _compute_measure(*self.evaluations)
        if self.declined:  # The difference is exactly zero.
            return {
                name: measure._replace(low=None, high=None) for name, measure in measures.items()
            }
        return measures

    def _compute_jumpstart(self, baseline_best: float | None) -> Measure:
        """Compares the initial evaluations. The paper's ratio divides by `baseline_best`."""
        if not self.initial_evaluations:
            return Measure()
        measure = _compute_measure(*self.initial_evaluations)
        if measure.difference is None or baseline_best is None or baseline_best <= 0:
            return measure._replace(ratio=None)
        return measure._replace(ratio=measure.difference / baseline_best)

    @property
    def jumpstart_missing_reason(self) -> str | None:
        if not self.seeds:
            return "an arm has no run with a score"
        if self.initial_evaluations:
            return None
        max_steps = self.budget_steps // curves.POINT_COUNT
        return f"not every run has an evaluation within its first {max_steps:,} steps"

    @functools.cached_property
    def p_value(self) -> float | None:
        """The two-sided p-value of Welch's test of the difference in area under the curve."""
        if self.declined or self.seeds < 2:
            return None
        p_value = intervals.compute_welch_p_value(
            self._treatment_window.mean(axis=-1), self._baseline_window.mean(axis=-1)
        )
        return p_value if np.isfinite(p_value) else None

    @property
    def is_testable(self) -> bool:
        """Whether the seeds and exclusions permit the verdict `helped` or `hurt`."""
        return (
            self.seeds >= MIN_SEEDS and self.p_value is not None and not all(self.excluded_counts)
        )

    @property
    def adjusted_p_value(self) -> float | None:
        """The p-value that decides the verdict. None unless `is_testable`."""
        if not self.is_testable:
            return None
        return self.p_value if self.holm_p_value is None else self.holm_p_value

    @property
    def is_significant(self) -> bool:
        p_value = self.adjusted_p_value
        return p_value is not None and p_value < intervals.SIGNIFICANCE_LEVEL

    @property
    def verdict(self) -> Verdict:
        """The sign of the difference in area under the curve, if that is significant."""
        if self.declined:
            return "scratch"
        if not self.is_significant:
            return "inconclusive"
        if (self.measures["area"].difference or 0) > 0:
            return "inconclusive" if self.excluded_counts[0] else "helped"
        return "inconclusive" if self.excluded_counts[1] else "hurt"

    @functools.cached_property
    def threshold(self) -> float:
        """The baseline's mean score over the last tenth of the budget."""
        return compute_final_window_mean(self._baseline_window)

    @property
    def has_baseline_improved(self) -> bool:
        return has_improved(self._baseline_window)

    @property
    def speedup(self) -> float | None:
        """The baseline's steps to `threshold` divided by the treatment's, selection included.

        None if the treatment never reaches it, the baseline did not improve, or no source was used.
        """
        if self.declined or not self.has_baseline_improved:
            return None
        treatment_steps = self._find_steps_to_threshold(self._treatment_window)
        if np.isinf(treatment_steps):
            return None
        baseline_steps = self._find_steps_to_threshold(self._baseline_window)
        baseline_steps += self.baseline_selection_steps
        return baseline_steps / (treatment_steps + self.selection_steps)

    def _find_steps_to_threshold(self, scores: np.ndarray) -> float:
        steps = curves.make_step_grid(self.budget_steps, self.baseline.shape[1])
        mean_curve = curves.compute_seed_mean(scores)
        return float(curves.find_first_crossing(mean_curve, self.threshold, steps))

    def summary(self) -> dict[str, Any]:
        """Returns the verdict and the measures as JSON values."""
        fields = (
            *("game", "budget_steps", "curve", "window_start_steps", "seeds", "selection_steps"),
            *("verdict", "p_value", "adjusted_p_value", "speedup", "jumpstart_missing_reason"),
        )
        measures = {name: measure._asdict() for name, measure in self.measures.items()}
        return {name: getattr(self, name) for name in fields} | measures

    def table(self) -> "pd.DataFrame":
        """Returns `measures` with one row for each measure."""
        import pandas as pd

        return pd.DataFrame(self.measures.values(), index=list(self.measures), dtype=float)


def adjust_comparisons[Key](comparisons: Mapping[Key, Comparison]) -> dict[Key, Comparison]:
    """Controls the family-wise error of the testable `comparisons` by Holm's method.

    Args:
        comparisons: The comparisons of one report.

    Returns:
        `comparisons` with adjusted p-values, or unchanged if fewer than two are testable.
    """
    family = {key: comparison for key, comparison in comparisons.items() if comparison.is_testable}
    adjusted = dict(comparisons)
    if len(family) < 2:
        return adjusted
    p_values = np.array([comparison.p_value for comparison in family.values()])
    seed_counts = np.array([comparison.seeds for comparison in family.values()])
    p_values[seed_counts == MIN_SEEDS] *= MIN_SEEDS_P_VALUE_FACTOR
    for key, p_value in zip(family, intervals.adjust_p_values(p_values), strict=True):
        adjusted[key] = dataclasses.replace(
            family[key], family_size=len(family), holm_p_value=float(p_value)
        )
    return adjusted
