"""Tests the aggregates over games against naive references and hand-worked values."""

import math
import statistics

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxtransfer as jt
from jaxtransfer.analysis import intervals
from jaxtransfer.config import suites
from jaxtransfer.reporting import headline
from tests.analysis.synthetic import RAMP, denormalize_score, make_curve_table

ATARI_10 = suites.load_suites()["atari-10"].games


def compare_scores(scores_by_game, curve=np.ones(50)):  # noqa: B008
    """Compares one arm, whose human-normalized curves are each of the scores times `curve`."""
    tables = [
        make_curve_table(game, a=denormalize_score(game, np.outer(scores, curve)))
        for game, scores in scores_by_game.items()
    ]
    return jt.compare(pd.concat(tables))


@pytest.mark.parametrize("seed", range(3))
def test_aggregates_match_naive_references(seed):
    rng = np.random.default_rng(seed)
    games = sorted(ATARI_10[: rng.integers(2, 8)])
    matrix = rng.lognormal(-0.3, 1, (rng.integers(2, 6), len(games))) - 0.2
    results = compare_scores(dict(zip(games, matrix.T, strict=True)), curve=RAMP / 50)
    actual_matrix = results.get_score_matrices("final")["a"]
    assert actual_matrix.columns.tolist() == games
    np.testing.assert_allclose(actual_matrix, matrix)

    game_means = [statistics.fmean(column) for column in matrix.T]
    expected = {
        "iqm": stats.trim_mean(matrix, 0.25, axis=None),
        "median": statistics.median(game_means),
        "mean": statistics.fmean(game_means),
        "optimality_gap": statistics.fmean(1 - min(score, 1) for score in matrix.flat),
    }
    row = results.aggregates("final").iloc[0]
    for metric, value in expected.items():
        assert row[metric] == pytest.approx(value)
        assert row[f"{metric}_low"] < value < row[f"{metric}_high"]

    profile = results.get_profiles("final")
    fractions = [sum(matrix.flat > score) / matrix.size for score in profile.threshold]
    np.testing.assert_allclose(profile.fraction, fractions)

    iqm_curve = results.get_iqm_curves()
    np.testing.assert_allclose(iqm_curve.steps, 1000 * RAMP)
    np.testing.assert_allclose(iqm_curve.iqm, expected["iqm"] * RAMP / 50)
    assert iqm_curve.high.iloc[-1] == pytest.approx(row.iqm_high)


def test_games_have_equal_weight_with_unequal_seeds():
    results = compare_scores({"Pong": [0.25], "Boxing": [0.5, 1.5, 2.5]})
    row = results.aggregates().iloc[0]
    # The games' means are 0.25 and 1.5, and their mean gaps 0.75 and 1 / 6.
    assert (row["mean"], row.optimality_gap) == pytest.approx((0.875, 11 / 24))
    profile = results.get_profiles(thresholds=[0, 0.4, 1, 3])
    assert profile.fraction.tolist() == pytest.approx([1, 0.5, 1 / 3, 0])
    assert profile.low.isna().all()
    assert results.get_score_matrices()["a"].Pong.isna().tolist() == [False, True, True]


def test_intervals_on_one_game_are_students():
    scores = np.array([0.1, 0.4, 0.5, 0.8])
    row = compare_scores({"Pong": scores}).aggregates().iloc[0]
    expected = stats.t.interval(0.95, 3, 0.45, stats.sem(scores))
    assert (row.mean_low, row.mean_high) == pytest.approx(expected)
    assert (row.median_low, row.median_high) == pytest.approx(expected, abs=0.02)


def test_profile_interval_has_width_where_runs_agree():
    results = compare_scores({"Pong": [0.1, 0.2, 0.3], "Boxing": [1.1, 1.2, 1.3]})
    (row,) = results.get_profiles(thresholds=[1]).itertuples()
    # With one more success and failure each, the proportions are 1/5 and 4/5 of five trials.
    margin = 1.959964 * math.sqrt(2 * 0.16 / 5) / 2
    assert (row.low, row.fraction, row.high) == pytest.approx((0.5 - margin, 0.5, 0.5 + margin))


def test_bootstrap_weights_give_replicates_of_resampled_scores():
    strata = [np.array([0.0, 1, 5]), np.array([2.0, 3, 4]), np.array([2.5, 7, 9])]
    replicates = intervals.compute_iqm(intervals.resample_strata(strata, np.random.default_rng(4)))
    estimate = intervals.estimate_iqm(strata, seed=4)
    quantile = (estimate.high - estimate.value) / (replicates.std() * math.sqrt(3 / 2))
    # Clipped to the quartiles 2 and 5, the strata's means have the variances 1, 1/3 and 25/36.
    degrees_of_freedom = 2 * (73 / 36) ** 2 / (1 + 1 / 9 + (25 / 36) ** 2)
    assert quantile == pytest.approx(stats.t.ppf(0.975, degrees_of_freedom))


def test_suite_scores_match_hand_worked_values():
    # 1 + 100 * score is 1,000 on BattleZone, 10 on Qbert, 1 on DoubleDunk, and 100 elsewhere.
    scores = dict.fromkeys(ATARI_10, (0.89, 1.09))
    scores |= {"BattleZone": (9.99, 9.99), "Qbert": (0.09, 0.09), "DoubleDunk": (-2, 1)}
    results = compare_scores(scores)
    row = results.aggregates().iloc[0]
    atari_5_exponent = 3 * 0.3820 + 2 * (0.3108 + 0.1241) + 0.0805
    other_weights = [0.0825, 0.0559, 0.0691, 0.0986, 0.0486, 0.1287, 0.1643]
    atari_10_exponent = 3 * 0.1888 + 2 * sum(other_weights) + 0.0592
    assert row.atari_5 == pytest.approx((10**atari_5_exponent - 1) / 100, rel=1e-3)
    assert row.atari_10 == pytest.approx((10**atari_10_exponent - 1) / 100, rel=1e-3)
    assert row.atari_5_low < row.atari_5 < row.atari_5_high
    assert "Atari-5 score of final scores: 1.238 for a." in headline.format_headline(results)

    del scores["Amidar"]
    partial_row = compare_scores(scores).aggregates().iloc[0]
    assert partial_row.atari_5 == row.atari_5
    assert np.isnan(partial_row.atari_10)


def test_evaluation_scores_are_aggregated():
    tables = [
        make_curve_table(game, a=[0 * RAMP]).assign(
            eval_score=denormalize_score(game, score),
            evaluation=denormalize_score(game, score * RAMP / 50),
        )
        for game, score in (("Pong", 1), ("Boxing", 3))
    ]
    results = jt.compare(*tables)
    assert results.aggregates("evaluation")["median"].item() == pytest.approx(2)
    assert results.get_profiles("evaluation", [2]).fraction.item() == 0.5
    np.testing.assert_allclose(results.get_iqm_curves().iqm, RAMP / 25)


def test_iqm_curve_covers_steps_at_which_all_runs_have_scores():
    late_scores = np.where(RAMP > 10, denormalize_score("Pong", 1), np.nan)
    long_scores = denormalize_score("Boxing", np.repeat([3, 99], 50))
    results = jt.compare(
        make_curve_table("Pong", a=[late_scores]), make_curve_table("Boxing", a=[long_scores])
    )
    curve = results.get_iqm_curves()
    np.testing.assert_allclose(curve.steps, 1000 * RAMP[10:])
    np.testing.assert_allclose(curve.iqm, 2)


def test_scores_are_raw_without_reference_scores():
    results = jt.compare(make_curve_table("CartPole", a=[RAMP, 2 * RAMP]))
    assert results.get_score_matrices("final")["a"].CartPole.tolist() == [50, 100]
    with pytest.raises(jt.InputError, match="No arm has a score for measure='evaluation'"):
        results.get_profiles("evaluation")
