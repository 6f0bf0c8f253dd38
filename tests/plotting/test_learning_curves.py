import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxtransfer as jt
from jaxtransfer.analysis import curves
from jaxtransfer.plotting import learning_curves
from tests.analysis.synthetic import RAMP, make_curve_table


def test_plot_draws_smoothed_means_and_threshold_on_given_axes(ax):
    results = jt.compare(make_curve_table(scratch=[RAMP - 1, RAMP + 1], treatment=[2 * RAMP]))
    assert results.plot(ax) is ax
    baseline, treatment, threshold = (line.get_ydata() for line in ax.lines)
    expected = curves.smooth_curves(np.array([RAMP, 2 * RAMP]))
    np.testing.assert_allclose([baseline, treatment], expected)
    assert list(threshold) == [48, 48]


def test_plot_uses_separate_legends_for_many_distinct_arms(ax):
    tables = [
        make_curve_table(game, **{f"{game} {index}": [RAMP] for index in range(7)})
        for game in ("Boxing", "Pong")
    ]
    results = jt.compare(*tables)
    boxing, pong = results.plot(Figure())
    assert boxing.get_legend().texts[0].get_text() == "Boxing 0"
    assert pong.get_legend().texts[0].get_text() == "Pong 0"
    with pytest.raises(jt.InputError, match="2 panels, but ax has 1 axes"):
        results.plot(ax)


@pytest.mark.parametrize(("kind", "expected"), [("training", [96, 48]), ("evaluation", [100, 50])])
def test_plot_comparison_smooths_only_training_curves(ax, kind, expected):
    runs = make_curve_table(scratch=[RAMP], treatment=[2 * RAMP])
    results = jt.compare(runs.assign(evaluation=runs.score), curve=kind)
    learning_curves.plot_comparison(results.comparisons["Pong", "treatment"], ax, "treatment")
    assert [line.get_ydata()[-1] for line in ax.lines[:2]] == expected
    assert ax.get_xlim() == (0, 50_000)
