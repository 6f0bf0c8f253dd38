import dataclasses
import json

import numpy as np
import pytest

from jaxtransfer.analysis import Comparison
from jaxtransfer.reporting import comparison_text
from tests.analysis.synthetic import RAMP

SEED_OFFSETS = np.array([[-1.0], [0], [1]])


def build_comparison(treatment, baseline, seed_offsets=SEED_OFFSETS, selection_steps=0):
    return Comparison(
        "Pong", 50_000, treatment + seed_offsets, baseline + seed_offsets, selection_steps
    )


@pytest.mark.parametrize(
    ("shift", "verdict"),
    [(2.3, "helped"), (2.2, "inconclusive"), (-2.2, "inconclusive"), (-2.3, "hurt")],
)
def test_verdict_requires_difference_above_margin(shift, verdict):
    # The margin is t(0.975, 4) * sqrt(2 / 3) = 2.267.
    assert build_comparison(RAMP + shift, RAMP).verdict == verdict


@pytest.mark.parametrize("seeds", [1, 2])
def test_verdict_is_inconclusive_below_three_seeds(seeds):
    comparison = build_comparison(RAMP + 1000, RAMP, SEED_OFFSETS[:seeds])
    assert comparison.verdict == "inconclusive"
    assert (comparison.measures["area"].low is None) == (seeds == 1)
    assert "illustration" in comparison_text.format_conclusions(comparison)[1]


def test_speedup_includes_selection_steps():
    # The threshold is 48. Smoothed, the steeper ramp is 2 * (n - 2), and reaches it at n = 26.
    assert build_comparison(2 * RAMP, RAMP).speedup == pytest.approx(50 / 26)
    assert build_comparison(2 * RAMP, RAMP, selection_steps=4000).speedup == pytest.approx(50 / 30)
    assert build_comparison(RAMP, RAMP).speedup == 1


@pytest.mark.parametrize(
    ("treatment", "baseline", "reason"),
    [(RAMP / 2, RAMP, "never reached"), (RAMP, -RAMP, "no better"), (RAMP, 0 * RAMP, "no better")],
)
def test_speedup_is_missing_with_reason(treatment, baseline, reason):
    comparison = build_comparison(treatment, baseline)
    assert comparison.speedup is None
    assert reason in comparison_text.format_conclusions(comparison)[0]


def test_speedup_ignores_outlier_at_first_point():
    outlier = np.r_[99, np.zeros(49)]
    assert build_comparison(outlier, RAMP).speedup is None
    assert build_comparison(2 * RAMP, RAMP + outlier).speedup == pytest.approx(50 / 26)


def test_best_is_taken_at_maximum_of_mean_curve():
    treatment = np.zeros((3, 50))
    treatment[[0, 1, 2], [10, 20, 30]] = 9  # Each seed's own maximum is 9, but their mean is 3.
    treatment[:, 40] = [3, 4, 5]
    best = Comparison("Pong", 50_000, treatment, np.full((3, 50), 2.0)).measures["best"]
    assert (best.transfer, best.scratch, best.difference, best.ratio) == (4, 2, 2, 2)


def test_ratios_match_paper_and_require_positive_baseline():
    baseline = np.r_[RAMP[:-1], 40]
    initial_evaluations = (np.array([10.0, 11, 12]), np.array([0.0, 1, 2]))
    comparison = build_comparison(RAMP + 10, baseline)
    table = dataclasses.replace(comparison, initial_evaluations=initial_evaluations).table()
    np.testing.assert_allclose(table.ratio[:3], [10 / 49, 60 / 49, 60 / 40])
    np.testing.assert_allclose(table.difference[:3], [10, 11, 20])
    assert build_comparison(RAMP, RAMP - 99).table().ratio.isna().all()


def test_summary_is_valid_json_without_episodes():
    comparison = build_comparison(RAMP * np.nan, RAMP)
    summary = json.loads(json.dumps(comparison.summary(), allow_nan=False))
    assert (summary["verdict"], summary["speedup"]) == ("inconclusive", None)
    assert "train longer" in comparison_text.format_conclusions(comparison)[1]
