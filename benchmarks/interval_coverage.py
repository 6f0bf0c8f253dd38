"""Simulates the coverage of the 95% intervals, and the error rates and power of the verdicts.

    python benchmarks/interval_coverage.py [--tables coverage verdicts family-wise power]

Each game's scores have their own mean and variance. True values come from 20,000 runs per game.
"""

import argparse
import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import stats

from jaxtransfer.analysis import Comparison, intervals
from jaxtransfer.analysis.comparison import adjust_comparisons

Distribution = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

DISTRIBUTIONS: dict[str, Distribution] = {
    "normal": lambda rng, size: rng.normal(size=size),
    "log-normal": lambda rng, size: rng.lognormal(0, 0.75, size),
    "one in five fails": lambda rng, size: rng.normal(size=size) / 2 - 3 * (rng.random(size) < 0.2),
}
SEED_COUNTS = (3, 4, 5)
GAME_COUNTS = (1, 6)
POPULATION_SIZE = 20_000
EFFECT_SIZES = (1, 2, 3, 5, 10)
"""Differences in mean area, in standard deviations of one run's area."""


def simulate_coverage(
    distribution: Distribution, seeds: int, games: int, trials: int
) -> dict[str, float]:
    """Returns the fraction of trials in which each interval contains the true value."""
    rng = np.random.default_rng(0)
    locations = np.linspace(0, 1, games)[:, None]
    scales = np.geomspace(0.1, 0.4, games)[:, None]

    def sample_scores(run_count: int, shift: float = 0) -> np.ndarray:
        return locations + scales * (distribution(rng, (games, run_count)) + shift)

    true_iqm = stats.trim_mean(sample_scores(POPULATION_SIZE), 0.25, axis=None)
    true_improvement = (sample_scores(POPULATION_SIZE, 0.5) > sample_scores(POPULATION_SIZE)).mean()
    rows = []
    for trial in range(trials):
        treatment = list(sample_scores(seeds, 0.5))
        baseline = list(sample_scores(seeds))
        iqm = intervals.estimate_iqm(baseline, trial)
        replicates = intervals.compute_iqm(intervals.resample_strata(baseline, rng))
        percentile_low, percentile_high = np.quantile(replicates, [0.025, 0.975])
        improvement = intervals.estimate_improvement_probability(treatment, baseline, trial)
        rows.append({
            "IQM": iqm.low <= true_iqm <= iqm.high,
            "IQM, plain percentiles": percentile_low <= true_iqm <= percentile_high,
            "improvement": improvement.low <= true_improvement <= improvement.high,
        })  # fmt: skip
    return pd.DataFrame(rows).mean().to_dict()


def simulate_false_verdicts(
    distribution: Distribution, seeds: int, trials: int
) -> dict[str, float]:
    """Returns the rates of `helped` and `hurt` for arms with equal means.

    The treatment's standard deviation is that of the baseline, and then three times as large.
    """
    rng = np.random.default_rng(0)
    mean = distribution(rng, (100 * POPULATION_SIZE,)).mean()
    rates = {}
    for name, scale in (("equal SD", 1), ("3x SD", 3)):
        samples = distribution(rng, (trials, 2, seeds, 1)) - mean
        verdicts = np.array(
            [
                Comparison("", 1, scale * treatment, baseline).verdict
                for treatment, baseline in samples
            ]
        )
        for verdict in ("helped", "hurt"):
            rates[f"{verdict}, {name}"] = (verdicts == verdict).mean()
    return rates


def build_comparisons(areas: np.ndarray) -> dict[tuple[int, int], Comparison]:
    """Builds comparisons from `areas[game, arm, seed]`, in which arm 0 is each game's baseline."""
    curves = areas[..., None]
    return {
        (game, arm): Comparison("", 1, curves[game, arm], curves[game, 0])
        for game in range(areas.shape[0])
        for arm in range(1, areas.shape[1])
    }


def simulate_family_wise_error(
    distribution: Distribution, seeds: int, trials: int, games: int = 4, arms: int = 7
) -> dict[str, float]:
    """Returns the fraction of studies without a true effect that contain a `helped` or a `hurt`."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(trials):
        comparisons = build_comparisons(distribution(rng, (games, 1 + arms, seeds)))
        p_values = np.array([comparison.p_value for comparison in comparisons.values()])
        adjusted = adjust_comparisons(comparisons).values()
        rows.append({
            "unadjusted": p_values.min() < intervals.SIGNIFICANCE_LEVEL,
            "plain Holm": intervals.adjust_p_values(p_values).min() < intervals.SIGNIFICANCE_LEVEL,
            "report": any(comparison.verdict != "inconclusive" for comparison in adjusted),
        })  # fmt: skip
    return pd.DataFrame(rows).mean().to_dict()


def simulate_power(seeds: int, comparison_count: int, trials: int) -> dict[str, float]:
    """Returns how often the only arm with a true effect gets `helped`, on normal scores."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(trials):
        areas = rng.normal(size=(1, 1 + comparison_count, seeds))
        comparisons = build_comparisons(areas)
        original = comparisons[0, 1]
        row = {}
        for effect_size in EFFECT_SIZES:
            comparisons[0, 1] = Comparison(
                "", 1, original.treatment + effect_size, original.baseline
            )
            row[f"{effect_size} SD"] = adjust_comparisons(comparisons)[0, 1].verdict == "helped"
        rows.append(row)
    return pd.DataFrame(rows).mean().to_dict()


def print_table(rows: dict[tuple, dict[str, float]], index_names: list[str]) -> None:
    table = pd.DataFrame(rows).T.rename_axis(index_names)
    print(table.to_string(float_format="{:.1%}".format), end="\n\n", flush=True)


def main() -> None:
    table_names = ("coverage", "verdicts", "family-wise", "power")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000, help="error rates get 5 times as many")
    parser.add_argument("--tables", nargs="+", choices=table_names, default=table_names)
    arguments = parser.parse_args()
    trials = arguments.trials
    if "coverage" in arguments.tables:
        rows = {
            (name, games, seeds): simulate_coverage(DISTRIBUTIONS[name], seeds, games, trials)
            for name, games, seeds in itertools.product(DISTRIBUTIONS, GAME_COUNTS, SEED_COUNTS)
        }
        print_table(rows, ["scores", "games", "seeds"])
    if "verdicts" in arguments.tables:
        rows = {
            (name, seeds): simulate_false_verdicts(DISTRIBUTIONS[name], seeds, 5 * trials)
            for name, seeds in itertools.product(DISTRIBUTIONS, SEED_COUNTS)
        }
        print_table(rows, ["scores", "seeds"])
    if "family-wise" in arguments.tables:
        rows = {
            (name, seeds): simulate_family_wise_error(DISTRIBUTIONS[name], seeds, 5 * trials)
            for name, seeds in itertools.product(DISTRIBUTIONS, SEED_COUNTS)
        }
        print_table(rows, ["scores", "seeds"])
    if "power" in arguments.tables:
        rows = {
            (seeds, count): simulate_power(seeds, count, trials)
            for seeds, count in itertools.product((3, 5, 10), (1, 4, 28))
        }
        print_table(rows, ["seeds", "comparisons"])


if __name__ == "__main__":
    main()
