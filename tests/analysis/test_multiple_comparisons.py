"""Tests the control of the family-wise error over the verdicts of a report."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxtransfer as jt
from benchmarks import interval_coverage
from jaxtransfer.reporting import comparison_text, headline
from tests.analysis.synthetic import RAMP, make_curve_table


def build_runs(seed_count, **gains):
    """Returns arms whose curves differ by 1 between seeds, and exceed scratch's by `gains`."""
    baseline = RAMP + np.arange(seed_count)[:, None]
    return make_curve_table(
        scratch=baseline, **{arm: baseline + gain for arm, gain in gains.items()}
    )


def compute_gain(p_value, seed_count):
    """Returns the gain that has `p_value` in `build_runs`."""
    standard_error = np.sqrt(2 * np.arange(seed_count).var(ddof=1) / seed_count)
    return stats.t.isf(p_value / 2, 2 * seed_count - 2) * standard_error


def test_compare_applies_holm_adjustment(tmp_path):
    gains = {
        "a": compute_gain(0.01, 5),
        "b": -compute_gain(0.015, 5),
        "c": compute_gain(0.03, 5),
        "d": compute_gain(0.04, 5),
    }
    build_runs(5, **gains).to_csv(tmp_path / "curves.csv", index=False)
    report = jt.report(tmp_path)
    table = pd.DataFrame(report.summary()["arms"][1:])
    np.testing.assert_allclose(table.p_value, [0.01, 0.015, 0.03, 0.04])
    np.testing.assert_allclose(table.adjusted_p_value, [0.04, 0.045, 0.06, 0.06])
    assert table.verdict.tolist() == ["helped", "hurt", "inconclusive", "inconclusive"]
    assert comparison_text.format_conclusions(report.results.comparisons["Pong", "c"])[1] == (
        "Verdict: inconclusive. The interval of the difference in area lies above zero, but "
        "adjusted for the report's 4 comparisons, the p-value is 0.060, which is not below 0.05."
    )
    page = report.path.read_text()
    assert "Inconclusive although the 95% interval excludes zero: 2 arms." in page
    assert "<td>0.030</td><td>0.060</td><td>inconclusive</td>" in page


def test_compare_doubles_three_seed_p_values_in_family():
    runs = build_runs(3, a=compute_gain(0.01, 3), b=compute_gain(0.03, 3))
    table = jt.compare(runs).table().iloc[1:]
    np.testing.assert_allclose(table.adjusted_p_value, [0.04, 0.06])
    assert table.verdict.tolist() == ["helped", "inconclusive"]


def test_family_omits_comparisons_that_cannot_get_verdict():
    runs = build_runs(3, a=compute_gain(0.049, 3), two_seeds=100)
    results = jt.compare(runs[(runs.arm != "two_seeds") | (runs.seed < 2)])
    table = results.table().set_index("arm")
    assert (table.p_value.a, table.adjusted_p_value.a) == pytest.approx((0.049, 0.049))
    assert table.verdict.to_dict() == {"scratch": "", "a": "helped", "two_seeds": "inconclusive"}
    assert np.isnan(table.adjusted_p_value.two_seeds)
    assert "Verdicts: 1 helped, 0 hurt, 1 inconclusive." in headline.format_headline(results)


def test_family_spans_games():
    runs = build_runs(5, a=compute_gain(0.03, 5))
    table = jt.compare(runs, runs.assign(game="Boxing")).table()
    np.testing.assert_allclose(table.adjusted_p_value.dropna(), [0.06, 0.06])


@pytest.mark.parametrize("seed_count", [3, 5])
@pytest.mark.parametrize("distribution_name", interval_coverage.DISTRIBUTIONS)
def test_family_wise_error_is_at_most_five_percent(distribution_name, seed_count):
    distribution = interval_coverage.DISTRIBUTIONS[distribution_name]
    rates = interval_coverage.simulate_family_wise_error(distribution, seed_count, trials=300)
    assert rates["report"] <= 0.05
    assert rates["unadjusted"] > 0.2
