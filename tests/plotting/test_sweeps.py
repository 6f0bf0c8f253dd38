import numpy as np
import pandas as pd
import pytest
from matplotlib import colors
from matplotlib.figure import Figure

import jaxtransfer as jt
from jaxtransfer.plotting import style
from tests.analysis.synthetic import RAMP, denormalize_score, make_curve_table


def make_arm(name, score, game="Pong", **columns):
    """Returns three constant curves, whose mean is `score` and whose standard deviation is 1."""
    scores = [np.full(50, score + offset) for offset in (-1, 0, 1)]
    return make_curve_table(game, **{name: scores}).assign(**columns)


def make_alpha_sweep(game="Pong", scale=lambda score: score):
    mix = {"strategy": "mix", "sources": "a + b", "mixing_weights": "0.75 0.25"}
    arms = [
        ("scratch", 0, {}),
        ("finetune from a", 10, {"strategy": "finetune", "sources": "a", "alphas": "0 0.5"}),
        ("finetune from b", 20, {"strategy": "finetune", "sources": "b", "alphas": "1 actions"}),
        ("finetune from c", 99, {"strategy": "finetune", "sources": "c"}),
        ("mix from a + b", 5, mix | {"alphas": "0 0.5 1 actions"}),
    ]
    return pd.concat([make_arm(name, scale(score), game, **rest) for name, score, rest in arms])


def get_legend_labels(figure):
    return [[text.get_text() for text in legend.texts] for legend in figure.legends]


def find_source(strip, x, y):
    """Returns the index in `SOURCE_PALETTE` of the area that contains a point."""
    (area,) = [
        area
        for area in strip.collections
        if any(path.contains_point((x, y)) for path in area.get_paths())
    ]
    return style.SOURCE_PALETTE.index(colors.to_hex(area.get_facecolor()[0]))


def test_plot_alpha_draws_each_alpha_baseline_interval_and_sources():
    figure = Figure()
    ax = jt.compare(make_alpha_sweep()).plot_alpha(figure)
    scratch, finetune, mix = (line.get_xydata().tolist() for line in ax.lines)
    assert [y for _, y in scratch] == [0, 0]
    assert finetune == [[0, 10], [0.5, 10], [1, 20]]
    assert mix == [[0, 5], [0.5, 5], [1, 5]]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(2.4841, abs=1e-4)
    assert get_legend_labels(figure) == [["scratch", "finetune", "mix"], ["a", "b"]]

    strip = figure.axes[1]
    assert [label.get_text() for label in strip.get_yticklabels()] == ["finetune", "mix"]
    assert strip.get_xticklabels()[-1].get_text() == "actions"
    finetune_y, mix_y = strip.get_yticks()
    assert [find_source(strip, x, finetune_y) for x in strip.get_xticks()] == [0, 0, 1, 1]
    boundary_y = (mix_y + strip.get_ylim()[0]) / 2  # Three quarters into the last row.
    assert [find_source(strip, 0.5, boundary_y + shift) for shift in (-1e-3, 1e-3)] == [0, 1]


def test_plot_alpha_starts_with_iqm_over_games():
    tables = [
        make_alpha_sweep(game, lambda score, game=game: denormalize_score(game, score))
        for game in ("Qbert", "Gopher")
    ]
    results = jt.compare(*tables)
    axes = results.plot_alpha(Figure())
    assert [ax.get_title() for ax in axes] == ["IQM over 2 games", "Gopher", "Qbert"]
    np.testing.assert_allclose(axes[0].lines[1].get_ydata(), [10, 10, 20], atol=1e-3)
    assert results.plot_alpha(Figure(), game="Qbert").get_title() == "Qbert"


def test_plot_alpha_leaves_gap_for_arm_without_runs(ax):
    runs = make_alpha_sweep()
    runs["state"] = np.where(runs.arm == "finetune from b", "diverged", "done")
    assert jt.compare(runs).plot_alpha(ax) is ax
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [10, 10, np.nan])
    assert "3 diverged" in ax.get_title()


def test_plot_sweep_uses_log_scale_for_learning_rates(ax):
    tables = [
        make_arm(f"rate={rate}", score, strategy="scratch", settings=f"rate={rate}")
        for rate, score in ((0.01, 3), (0.0001, 1), (0.001, 7))
    ]
    jt.compare(*tables).plot_sweep("rate", ax)
    assert ax.get_xscale() == "log"
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1e-4, 1], [1e-3, 7], [1e-2, 3]])


def test_plot_sweep_draws_error_bars_for_names(ax):
    tables = [
        make_arm(f"loss={name}", score, strategy="scratch", settings=f"loss={name}")
        for name, score in (("huber", 3), (r"$\frac{$", 1))
    ]
    jt.compare(*tables).plot_sweep("loss", ax, band="range")
    error_bars = ax.collections[0].get_segments()
    assert [segment[:, 1].tolist() for segment in error_bars] == [[0, 2], [2, 4]]


def test_plot_alpha_rejects_runs_without_alphas():
    with pytest.raises(jt.InputError, match="key='alpha' is not swept in these runs"):
        jt.compare(make_curve_table(scratch=[RAMP])).plot_alpha()
