import numpy as np
import pytest
from scipy import stats

from benchmarks import interval_coverage
from jaxtransfer.analysis import intervals


@pytest.mark.parametrize("seed", range(3))
def test_welch_interval_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    treatment = rng.normal(0, 1, 3)
    baseline = rng.normal(1, 4, 5)
    expected = stats.ttest_ind(treatment, baseline, equal_var=False).confidence_interval(0.95)
    assert intervals.compute_welch_interval(treatment, baseline) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("seed", range(3))
def test_welch_p_value_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    treatment = rng.normal(0, 1, 3)
    baseline = rng.normal(1, 4, 5)
    expected = stats.ttest_ind(treatment, baseline, equal_var=False).pvalue
    assert intervals.compute_welch_p_value(treatment, baseline) == pytest.approx(expected)


def test_welch_p_value_handles_zero_variance():
    assert intervals.compute_welch_p_value(np.ones(3), np.ones(3)) == 1
    assert intervals.compute_welch_p_value(np.ones(3), np.zeros(3)) == 0


@pytest.mark.parametrize(("game_count", "seed_count"), [(1, 3), (2, 5), (6, 3), (7, 10)])
def test_iqm_and_win_rate_match_scipy(game_count, seed_count):
    rng = np.random.default_rng(seed_count)
    treatment, baseline = rng.integers(9, size=(2, game_count, seed_count)).astype(float)
    expected_iqm = stats.trim_mean(treatment, 0.25, axis=None)
    assert intervals.compute_iqm(list(treatment)) == pytest.approx(expected_iqm)
    statistics = stats.mannwhitneyu(treatment, baseline, axis=1).statistic
    win_rate = intervals.compute_win_rate(list(treatment), list(baseline))
    assert win_rate == pytest.approx(statistics.mean() / seed_count**2)


def test_iqm_weights_games_equally():
    assert intervals.compute_iqm([np.zeros(2), np.ones(10)]) == pytest.approx(0.5)


def test_improvement_interval_is_wide_for_three_disjoint_seeds():
    estimate = intervals.estimate_improvement_probability([np.arange(3.0) + 9], [np.arange(3.0)])
    # Three runs against three are 27 / 7 effective trials, and low ** (27 / 7) = 0.025.
    assert estimate == pytest.approx((1, 0.025 ** (7 / 27), 1))


def test_iqm_interval_is_determined_by_seed():
    strata = list(np.random.default_rng(0).normal(size=(4, 3)))
    estimate = intervals.estimate_iqm(strata, seed=0)
    assert intervals.estimate_iqm(strata, seed=0) == estimate
    assert intervals.estimate_iqm(strata, seed=1) != estimate


def test_intervals_have_higher_coverage_than_percentiles_with_three_seeds():
    normal = interval_coverage.DISTRIBUTIONS["normal"]
    coverage = interval_coverage.simulate_coverage(normal, seeds=3, games=6, trials=200)
    assert min(coverage["IQM"], coverage["improvement"]) > 0.92 > coverage["IQM, plain percentiles"]


def test_false_verdict_rate_is_below_four_percent_with_three_seeds():
    normal = interval_coverage.DISTRIBUTIONS["normal"]
    rates = interval_coverage.simulate_false_verdicts(normal, seeds=3, trials=600)
    assert max(rates.values()) < 0.04
