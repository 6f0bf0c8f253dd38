"""95% confidence intervals for three to five seeds. benchmarks/interval_coverage.py checks them.

A stratum holds the scores of one method's runs on one game. Games are fixed, and have equal weight.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

RESAMPLE_COUNT = 2_000
SIGNIFICANCE_LEVEL = 0.05
_TAIL_PROBABILITY = SIGNIFICANCE_LEVEL / 2
_MIN_VARIANCE = 1e-12  # A smaller bootstrap variance is rounding error.

type Strata = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """A point estimate and its interval. The bounds are NaN if a stratum has only one run.

    The fields are numbers, or arrays for pointwise estimates.
    """

    value: Any
    low: Any = np.nan
    high: Any = np.nan

    def clip(self, minimum: float, maximum: float) -> "Estimate":
        """Returns the estimate within the range of values that its statistic can take."""
        return Estimate(*(np.clip(field, minimum, maximum) for field in self))


MISSING_ESTIMATE = Estimate(np.nan)


def _get_sample_sizes(strata: Strata) -> np.ndarray:
    return np.array([len(stratum) for stratum in strata])


def _compute_variances_of_means(strata: Strata) -> np.ndarray:
    """Returns `[..., strata]` for strata of shape `[runs, ...]`."""
    return np.stack([stratum.var(axis=0, ddof=1) / len(stratum) for stratum in strata], axis=-1)


def _compute_degrees_of_freedom(variances: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the Welch-Satterthwaite approximation for means with these `variances`."""
    denominator = (variances**2 / (sizes - 1)).sum(axis=-1)
    default = np.full(denominator.shape, sizes.min() - 1.0)
    return np.divide(variances.sum(axis=-1) ** 2, denominator, out=default, where=denominator > 0)


def _make_t_interval(
    value: Any, variance: Any, stratum_variances: np.ndarray, sizes: np.ndarray
) -> Estimate:
    """Returns Student's t interval. `stratum_variances` determine its degrees of freedom."""
    degrees_of_freedom = _compute_degrees_of_freedom(stratum_variances, sizes)
    margin = special.stdtrit(degrees_of_freedom, 1 - _TAIL_PROBABILITY) * np.sqrt(variance)
    return Estimate(value, value - margin, value + margin)


def estimate_contrast(strata: Strata, weights: Sequence[float]) -> Estimate:
    """Estimates a weighted sum of means.

    Args:
        strata: Independent samples `[runs, ...]`. Estimates are pointwise along the other axes.
        weights: The coefficient of each stratum's mean.

    Returns:
        The sum, with Welch's interval.
    """
    value = np.dot(weights, [stratum.mean(axis=0) for stratum in strata])
    sizes = _get_sample_sizes(strata)
    if sizes.min() < 2:
        return Estimate(value)
    variances = np.square(weights) * _compute_variances_of_means(strata)
    return _make_t_interval(value, variances.sum(axis=-1), variances, sizes)


def estimate_mean(strata: Strata) -> Estimate:
    """Estimates the mean of the strata's means. For one stratum it gives Student's interval."""
    return estimate_contrast(strata, [1 / len(strata)] * len(strata))


def estimate_fraction(strata: Strata) -> Estimate:
    """Estimates the mean over games of a proportion, with an adjusted Wald interval.

    Two successes and two failures are shared among the games. Without them, the interval would
    have no width wherever the few runs of each game agree.

    Args:
        strata: Boolean samples `[runs, ...]`. Estimates are pointwise along the other axes.
    """
    value = np.mean([stratum.mean(axis=0) for stratum in strata], axis=0)
    sizes = _get_sample_sizes(strata)
    if sizes.min() < 2:
        return Estimate(value)
    pseudocount = 2 / len(strata)
    trial_counts = sizes + 2 * pseudocount
    successes = np.stack([stratum.sum(axis=0) for stratum in strata], axis=-1) + pseudocount
    proportions = successes / trial_counts
    variance = (proportions * (1 - proportions) / trial_counts).sum(axis=-1) / len(strata) ** 2
    margin = special.ndtri(1 - _TAIL_PROBABILITY) * np.sqrt(variance)
    center = proportions.mean(axis=-1)
    return Estimate(value, center - margin, center + margin).clip(0, 1)


def compute_welch_interval(treatment: np.ndarray, baseline: np.ndarray) -> tuple[float, float]:
    """Returns the interval of the difference in means, without assuming equal variances."""
    estimate = estimate_contrast([treatment, baseline], [1, -1])
    return float(estimate.low), float(estimate.high)


def compute_welch_p_value(treatment: np.ndarray, baseline: np.ndarray) -> float:
    """Returns the two-sided p-value of equal means. Each sample needs at least two values."""
    samples = [treatment, baseline]
    difference = treatment.mean() - baseline.mean()
    variances = _compute_variances_of_means(samples)
    if variances.sum() == 0:
        return 1.0 if difference == 0 else 0.0
    statistic = abs(difference) / np.sqrt(variances.sum())
    degrees_of_freedom = _compute_degrees_of_freedom(variances, _get_sample_sizes(samples))
    return float(2 * special.stdtr(degrees_of_freedom, -statistic))


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Applies Holm's step-down adjustment, and preserves the order of `p_values`.

    >>> adjust_p_values(np.array([0.04, 0.01, 0.03])).tolist()
    [0.06, 0.03, 0.06]
    """
    order = np.argsort(p_values)
    scaled = p_values[order] * np.arange(len(p_values), 0, -1)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return adjusted


def resample_strata(strata: Strata, rng: np.random.Generator) -> list[np.ndarray]:
    """Samples `[RESAMPLE_COUNT, runs]` from each stratum, with replacement."""
    return [rng.choice(stratum, (RESAMPLE_COUNT, len(stratum))) for stratum in strata]


@functools.lru_cache(maxsize=2)
def _sample_run_weights(sizes: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns `[RESAMPLE_COUNT, runs]`: each run's fraction of its stratum in `resample_strata`.

    With these weights, a statistic needs one sort of the scores, instead of one per resample.
    """
    weights = []
    for indices in resample_strata(list(map(np.arange, sizes)), np.random.default_rng(seed)):
        size = indices.shape[1]
        flat_indices = indices + size * np.arange(RESAMPLE_COUNT)[:, None]
        counts = np.bincount(flat_indices.ravel(), minlength=indices.size)
        weights.append(counts.reshape(indices.shape) / size)
    return np.concatenate(weights, axis=1)


def _compute_bootstrap_variance(replicates: np.ndarray, sizes: np.ndarray) -> float:
    """Applies Bessel's correction, since resampling n runs gives (n - 1) / n of their variance."""
    return float(replicates.var() * sizes.min() / (sizes.min() - 1))


def compute_iqm(strata: Strata) -> np.ndarray:
    """Computes the interquartile mean of all runs, with equal weight for each stratum.

    For strata of equal size it equals SciPy's `trim_mean` at 0.25, which trims whole runs only.

    >>> compute_iqm([np.array([0.0, 1.0]), np.array([3.0, 100.0])]).item()
    2.0

    Args:
        strata: Arrays `[..., runs]` with the same leading dimensions.

    Returns:
        An array with those leading dimensions.
    """
    scores = np.concatenate(strata, axis=-1)
    sizes = np.array([stratum.shape[-1] for stratum in strata])
    order = scores.argsort(axis=-1)
    weights = np.repeat(1 / sizes / len(sizes), sizes)[order]
    return _compute_trimmed_mean(np.take_along_axis(scores, order, axis=-1), weights)


def _compute_trimmed_mean(sorted_scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Trims a quarter of the runs at each end of the last axis, along which `weights` sum to 1."""
    run_count = sorted_scores.shape[-1]
    trim_fraction = run_count // 4 / run_count
    cumulative_weights = weights.cumsum(axis=-1).clip(trim_fraction, 1 - trim_fraction)
    trimmed_weights = np.diff(cumulative_weights, prepend=trim_fraction)
    return np.asarray(np.vecdot(trimmed_weights, sorted_scores) / (1 - 2 * trim_fraction))


def estimate_iqm(strata: Strata, seed: int = 0) -> Estimate:
    """Estimates the interquartile mean. A percentile interval of so few runs would be too narrow.

    Args:
        strata: The scores of each game's runs.
        seed: The seed of the bootstrap.

    Returns:
        The IQM, with Student's t interval for the bootstrap's standard error.
    """
    value = float(compute_iqm(strata))
    sizes = _get_sample_sizes(strata)
    if sizes.min() < 2:
        return Estimate(value)
    scores = np.concatenate(strata)
    order = scores.argsort()
    weights = _sample_run_weights(tuple(sizes), seed).take(order, axis=1) / len(strata)
    variance = _compute_bootstrap_variance(_compute_trimmed_mean(scores[order], weights), sizes)
    # Only games with runs between the quartiles affect the IQM and add degrees of freedom.
    quartiles = np.quantile(scores, [0.25, 0.75])
    variances = _compute_variances_of_means([stratum.clip(*quartiles) for stratum in strata])
    return _make_t_interval(value, variance, variances, sizes)


def estimate_function_of_means(
    strata: Strata, function: Callable[[np.ndarray], np.ndarray], seed: int = 0
) -> Estimate:
    """Estimates a function of the games' mean scores, such as their median.

    Args:
        strata: The scores of each game's runs.
        function: Maps means `[..., games]` to a value for each leading index.
        seed: The seed of the bootstrap.

    Returns:
        The value, with Student's t interval for the bootstrap's standard error.
    """
    value = float(function(np.array([stratum.mean() for stratum in strata])))
    sizes = _get_sample_sizes(strata)
    if sizes.min() < 2:
        return Estimate(value)
    weighted_scores = _sample_run_weights(tuple(sizes), seed) * np.concatenate(strata)
    means = np.add.reduceat(weighted_scores, sizes.cumsum() - sizes, axis=1)
    replicates = function(means)
    # A game adds degrees of freedom by the variance of the replicates that its mean explains.
    covariances = (replicates - replicates.mean()) @ (means - means.mean(axis=0)) / RESAMPLE_COUNT
    variances = covariances**2 / means.var(axis=0).clip(min=_MIN_VARIANCE)
    return _make_t_interval(value, _compute_bootstrap_variance(replicates, sizes), variances, sizes)


def compute_win_rate(treatment: Strata, baseline: Strata) -> np.ndarray:
    """Returns the fraction of pairs of runs in which `treatment` is higher, averaged over games.

    A tie counts as one half.

    >>> compute_win_rate([np.array([1.0, 3.0])], [np.array([1.0, 2.0])]).item()
    0.625
    """
    win_rates = []
    for treatment_scores, baseline_scores in zip(treatment, baseline, strict=True):
        signs = np.sign(treatment_scores[..., None] - baseline_scores[..., None, :])
        win_rates.append((1 + signs.mean(axis=(-2, -1))) / 2)
    return np.asarray(np.mean(win_rates, axis=0))


def estimate_improvement_probability(
    treatment: Strata, baseline: Strata, seed: int = 0
) -> Estimate:
    """Estimates the probability that a run of `treatment` scores above a run of `baseline`.

    The effective number of trials is that of a binomial with the bootstrap's variance. That
    variance is zero if the samples do not overlap, so the number is capped at its value under the
    null hypothesis of equal distributions.

    Args:
        treatment: The scores of each game's runs.
        baseline: The scores of the baseline on the same games.
        seed: The seed of the bootstrap.

    Returns:
        The win rate, with the Clopper-Pearson interval for the effective number of trials.
    """
    value = float(compute_win_rate(treatment, baseline))
    treatment_sizes = _get_sample_sizes(treatment)
    baseline_sizes = _get_sample_sizes(baseline)
    sizes = np.append(treatment_sizes, baseline_sizes)
    if sizes.min() < 2:
        return Estimate(value)
    rng = np.random.default_rng(seed)
    replicates = np.mean(
        [_resample_win_rates(*scores, rng) for scores in zip(treatment, baseline, strict=True)],
        axis=0,
    )
    # The null variance of each game's Mann-Whitney statistic, relative to that of one fair trial.
    null_variances = (treatment_sizes + baseline_sizes + 1) / (3 * treatment_sizes * baseline_sizes)
    trial_count = len(treatment) / null_variances.mean()
    variance = _compute_bootstrap_variance(replicates, sizes)
    if variance > _MIN_VARIANCE:
        trial_count = min(trial_count, value * (1 - value) / variance)
    successes = value * trial_count
    failures = (1 - value) * trial_count
    low = special.betaincinv(successes, failures + 1, _TAIL_PROBABILITY) if successes else 0
    high = special.betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY) if failures else 1
    return Estimate(value, float(low), float(high))


def _resample_win_rates(
    treatment: np.ndarray, baseline: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns `RESAMPLE_COUNT` bootstrap replicates of one game's win rate.

    Weighting the runs by their sample counts avoids materializing the pairs of each resample.
    """
    treatment_weights = _sample_bootstrap_weights(len(treatment), rng)
    baseline_weights = _sample_bootstrap_weights(len(baseline), rng)
    signs = np.sign(np.subtract.outer(treatment, baseline))
    mean_signs = (treatment_weights @ signs * baseline_weights).sum(axis=-1)
    return np.asarray((1 + mean_signs) / 2)


def _sample_bootstrap_weights(run_count: int, rng: np.random.Generator) -> np.ndarray:
    counts = rng.multinomial(run_count, [1 / run_count] * run_count, RESAMPLE_COUNT)
    return np.asarray(counts / run_count)
