"""Aggregates over games: those of rliable (Agarwal et al. 2021), and the scores of suites."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxtransfer.analysis import curves, intervals, normalization
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.intervals import Estimate
from jaxtransfer.analysis.methods import Method, get_scores, has_metric
from jaxtransfer.config import suites

SUITE_METRICS = {"atari_5": "atari-5", "atari_10": "atari-10"}
"""The suites that have a score of their own, by column."""

METRIC_TITLES = {
    "iqm": "IQM",
    "improvement": "Probability of improvement",
    **{metric: f"{suite.title()} score" for metric, suite in SUITE_METRICS.items()},
    "median": "Median",
    "mean": "Mean",
    "optimality_gap": "Optimality gap",
}
"""The aggregates with an interval, by column."""

_ESTIMATE_SUFFIXES = ("", "_low", "_high")
_COLUMNS = (
    *("method", "strategy", "alpha", "games", "runs", "diverged", "iqm_games", "baseline_iqm"),
    *(metric + suffix for metric in METRIC_TITLES for suffix in _ESTIMATE_SUFFIXES),
)
_THRESHOLD_COUNT = 201


def compute_aggregates(
    methods: Iterable[Method], baselines: Mapping[Arm, Arm], measure: str, seed: int
) -> pd.DataFrame:
    """Returns one row for each of `methods`, with every aggregate of `METRIC_TITLES`.

    Args:
        methods: The methods to aggregate.
        baselines: The baseline of each arm that has one.
        measure: A key of `Arm.metrics`.
        seed: The seed of the bootstrap.
    """
    # Many alphas may have the same arms.
    aggregate_arms = functools.cache(lambda arms: _aggregate_arms(arms, baselines, measure, seed))
    rows = [
        {
            "method": method.name,
            "strategy": method.arms[0].strategy,
            "alpha": ", ".join(method.alphas),
            **aggregate_arms(method.arms),
        }
        for method in methods
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _aggregate_arms(
    arms: Sequence[Arm], baselines: Mapping[Arm, Arm], measure: str, seed: int
) -> dict[str, Any]:
    scored_arms = [arm for arm in arms if has_metric(arm, measure)]
    treatment_arms = [
        arm for arm in scored_arms if arm in baselines and has_metric(baselines[arm], measure)
    ]
    baseline_arms = [baselines[arm] for arm in treatment_arms]
    strata = list(get_scores(scored_arms, measure).values())
    row: dict[str, Any] = {
        "games": len(scored_arms),
        "runs": sum(len(arm.runs) for arm in scored_arms),
        "diverged": sum(arm.diverged_count for arm in arms),
        "iqm_games": len(strata),
    }
    estimates = estimate_suite_scores(scored_arms, measure, seed)
    if strata:
        estimates |= _estimate_statistics(strata, seed)
        baseline_strata = list(get_scores(baseline_arms, measure).values())
        if len(baseline_strata) == len(strata):
            row["baseline_iqm"] = float(intervals.compute_iqm(baseline_strata))
    if treatment_arms:
        estimates["improvement"] = intervals.estimate_improvement_probability(
            [arm.metrics[measure] for arm in treatment_arms],
            [arm.metrics[measure] for arm in baseline_arms],
            seed,
        )
    for metric, estimate in estimates.items():
        row |= zip((metric + suffix for suffix in _ESTIMATE_SUFFIXES), estimate, strict=True)
    return row


def _estimate_statistics(strata: intervals.Strata, seed: int) -> dict[str, Estimate]:
    """Estimates the statistics of human-normalized scores. Each game has equal weight."""
    gaps = [np.maximum(1 - stratum, 0) for stratum in strata]
    median = functools.partial(np.median, axis=-1)
    return {
        "iqm": intervals.estimate_iqm(strata, seed),
        "median": intervals.estimate_function_of_means(strata, median, seed),
        "mean": intervals.estimate_mean(strata),
        "optimality_gap": intervals.estimate_mean(gaps).clip(0, np.inf),
    }


def compute_suite_score(scores: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Predicts the median over Atari-57 from a suite's games (Aitchison et al. 2023).

    The regression is linear in log(1 + x), where x is a percentage that is clipped at zero.

    >>> compute_suite_score(np.array([0.99, 0.24, -3.0]), [0.5, 0.5, 0.2]).round(6).item()
    0.49

    Args:
        scores: The mean human-normalized score of each game, `[..., games]`.
        weights: The suite's coefficients.

    Returns:
        A human-normalized score for each leading index.
    """
    return np.asarray(np.expm1(np.log1p(100 * scores.clip(min=0)) @ weights) / 100)


def estimate_suite_scores(arms: Iterable[Arm], measure: str, seed: int = 0) -> dict[str, Estimate]:
    """Estimates each of `SUITE_METRICS` for which `arms` have scores on every game."""
    scores = {arm.game: values for arm, values in get_scores(arms, measure).items()}
    estimates = {}
    for metric, name in SUITE_METRICS.items():
        suite = suites.load_suites()[name]
        if scores.keys() >= set(suite.games):
            strata = [scores[game] for game in suite.games]
            score_fn = functools.partial(compute_suite_score, weights=suite.weights)
            estimate = intervals.estimate_function_of_means(strata, score_fn, seed)
            estimates[metric] = estimate.clip(0, np.inf)
    return estimates


def build_score_matrix(scores: Mapping[Arm, np.ndarray]) -> pd.DataFrame:
    """Returns one method's `scores` as seeds by games, with NaN for a missing run."""
    columns = {arm.game: pd.Series(values, arm.seeds) for arm, values in scores.items()}
    return pd.DataFrame(columns).sort_index().rename_axis(index="seed", columns="game")


def compute_profiles(
    scores: Mapping[Method, Mapping[Arm, np.ndarray]], thresholds: Sequence[float] | None
) -> pd.DataFrame:
    """Computes performance profiles: the fraction of runs that score above each threshold.

    Args:
        scores: The scores of each method's arms.
        thresholds: By default, equally spaced over all scores except outliers.

    Returns:
        One row for each method and threshold, with a pointwise interval.
    """
    strata_by_method = {method.name: list(scores[method].values()) for method in scores}
    if thresholds is None:
        pooled = np.concatenate([np.concatenate(strata) for strata in strata_by_method.values()])
        # A few games have scores of many times the human's, which would take most of the axis.
        low, bulk_high, high = np.quantile(pooled, [0.01, 0.9, 1], method="closest_observation")
        high = min(high, 2 * bulk_high - low)
        margin = 0.02 * (high - low) or 1
        thresholds = np.linspace(low - margin, high + margin, _THRESHOLD_COUNT)
    tables = []
    for name, strata in strata_by_method.items():
        indicators = [np.greater.outer(stratum, thresholds) for stratum in strata]
        fraction, low, high = intervals.estimate_fraction(indicators)
        columns = {"threshold": thresholds, "fraction": fraction, "low": low, "high": high}
        tables.append(pd.DataFrame({"method": name} | columns))
    return pd.concat(tables, ignore_index=True)


def compute_iqm_curve(
    arms: Sequence[Arm], budget_steps: int, normalize: bool, smoothing_points: int = 1
) -> pd.DataFrame:
    """Computes the IQM at each step of the grid at which every run has a score.

    Args:
        arms: The arms of one method. Each has runs.
        budget_steps: The end of the grid, which no arm's budget is below.
        normalize: Whether scores are human-normalized.
        smoothing_points: The length of the trailing mean that is applied to each run first.

    Returns:
        One row for each step, with a pointwise interval.
    """
    strata = [arm.compute_curves(budget_steps) for arm in arms]
    if normalize:
        strata = list(map(normalization.normalize_score, (arm.game for arm in arms), strata))
    has_scores = ~np.isnan(np.concatenate(strata)).any(axis=0)
    steps = curves.make_step_grid(budget_steps)[has_scores]
    if steps.size:
        strata = [
            curves.smooth_curves(scores[:, has_scores], smoothing_points) for scores in strata
        ]
    rows = [
        (step, *intervals.estimate_iqm([scores[:, index] for scores in strata]))
        for index, step in enumerate(steps)
    ]
    return pd.DataFrame(rows, columns=["steps", "iqm", "low", "high"], dtype=float)
