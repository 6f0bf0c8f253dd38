"""Simulates the coverage of the 95% intervals of the aggregates other than the IQM.

    python -m benchmarks.aggregate_coverage

Five games each have their own mean and variance. True values come from 20,000 runs per game.
"""

import argparse
import functools
import itertools

import numpy as np
import pandas as pd

from benchmarks.interval_coverage import DISTRIBUTIONS, POPULATION_SIZE, SEED_COUNTS, Distribution
from jaxtransfer.analysis import aggregates, intervals
from jaxtransfer.config import suites

WEIGHTS = suites.load_suites()["atari-5"].weights
PROFILE_THRESHOLD = 0.9
ESTIMATORS = {"profile": intervals.estimate_fraction}
MEDIAN = functools.partial(np.median, axis=-1)
SUITE_SCORE = functools.partial(aggregates.compute_suite_score, weights=WEIGHTS)


def simulate_coverage(distribution: Distribution, seeds: int, trials: int) -> pd.Series:
    """Returns the fraction of trials in which each interval contains the true value."""
    rng = np.random.default_rng(0)
    locations = np.linspace(0.4, 1.4, len(WEIGHTS))[:, None]
    scales = np.geomspace(0.1, 0.4, len(WEIGHTS))[:, None]

    def sample_scores(run_count: int) -> np.ndarray:
        return locations + scales * distribution(rng, (len(WEIGHTS), run_count))

    def transform_scores(scores: np.ndarray) -> dict[str, np.ndarray]:
        gaps = np.maximum(1 - scores, 0)
        return {"mean": scores, "optimality gap": gaps, "profile": scores > PROFILE_THRESHOLD}

    population = sample_scores(POPULATION_SIZE)
    functions = {"median": MEDIAN, "Atari-5": SUITE_SCORE}
    true_values = {name: values.mean() for name, values in transform_scores(population).items()}
    true_values |= {name: function(population.mean(axis=1)) for name, function in functions.items()}
    rows = []
    for trial in range(trials):
        scores = sample_scores(seeds)
        estimates = {
            name: ESTIMATORS.get(name, intervals.estimate_mean)(list(values))
            for name, values in transform_scores(scores).items()
        }
        for name, function in functions.items():
            estimates[name] = intervals.estimate_function_of_means(list(scores), function, trial)
        rows.append(
            {name: low <= true_values[name] <= high for name, (_, low, high) in estimates.items()}
        )
    return pd.DataFrame(rows).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    rows = {
        (name, seeds): simulate_coverage(DISTRIBUTIONS[name], seeds, trials)
        for name, seeds in itertools.product(DISTRIBUTIONS, SEED_COUNTS)
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
