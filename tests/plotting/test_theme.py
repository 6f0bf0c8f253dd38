"""Tests the options and the colors that all figures of results have in common."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import colors
from matplotlib.figure import Figure

import jaxtransfer as jt
from tests.analysis import synthetic
from tests.analysis.sweep_tables import make_sweep_table
from tests.analysis.synthetic import RAMP, make_curve_table


@pytest.fixture(scope="module")
def results():
    runs = make_curve_table(scratch=[RAMP - 3, RAMP + 1, RAMP + 2])
    return jt.compare(runs.assign(seconds=runs.steps / 100 * (1 + runs.seed)))


def get_styles(legend):
    return {
        text.get_text(): (colors.to_hex(line.get_color()), line.get_linestyle())
        for text, line in zip(legend.texts, legend.legend_handles, strict=True)
    }


@pytest.mark.parametrize(
    ("band", "expected"),
    [
        (None, (47, 52)),
        ("std", (50 - 7**0.5, 50 + 7**0.5)),
        ("sem", (50 - (7 / 3) ** 0.5, 50 + (7 / 3) ** 0.5)),
        ("ci", (50 - 4.302653 * (7 / 3) ** 0.5, 50 + 4.302653 * (7 / 3) ** 0.5)),
    ],
)
def test_band_has_expected_bounds(results, band, expected):
    ax = results.plot(Figure(), band=band, smoothing=0)
    x, y = ax.collections[0].get_paths()[0].vertices.T
    assert (y[x == 50_000].min(), y[x == 50_000].max()) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["plot", "plot_iqm_curves", "plot_profiles"])
def test_band_none_draws_no_area(results, name):
    assert getattr(results, name)(Figure()).collections
    assert not getattr(results, name)(Figure(), band="none").collections


@pytest.mark.parametrize(("smoothing", "expected"), [(None, 48), (0, 50), (0.2, 45.5), (1, 25.5)])
def test_smoothing_is_fraction_of_budget(results, smoothing, expected):
    assert results.plot(Figure(), smoothing=smoothing).lines[0].get_ydata()[-1] == expected


@pytest.mark.parametrize("name", ["plot", "plot_iqm_curves"])
@pytest.mark.parametrize(
    ("axis", "title", "end"),
    [("frames", "Frames", 200_000), ("time", "Wall time (minutes)", 1000 / 60)],
)
def test_axis_converts_steps(results, name, axis, title, end):
    ax = getattr(results, name)(Figure(), axis=axis)
    assert ax.get_xlabel() == title
    np.testing.assert_allclose(ax.lines[0].get_xdata(), end * RAMP / 50)


def test_axes_use_frame_skip_and_seconds_of_saved_runs(tmp_path):
    synthetic.write_run(tmp_path / "runs" / "a", RAMP, changes={"env.frame_skip": 2})
    synthetic.compare_directory(tmp_path / "runs").save(tmp_path / "curves.csv")
    results = synthetic.compare_directory(tmp_path / "curves.csv")
    assert results.plot(Figure(), axis="frames").get_xlim() == (0, 100_000)
    assert results.plot(Figure(), axis="time").get_xlim() == pytest.approx((0, 50 / 3))
    small_task = jt.compare(make_curve_table("CartPole", a=[RAMP]))
    assert small_task.plot(Figure(), axis="frames").get_xlim() == (0, 50_000)


def test_labels_replace_names_and_whole_words(ax):
    runs = make_curve_table(**{name: [RAMP] for name in ("a", "a (x=0.1)", "ab (x=0.15)", "c")})
    labels = {"a": "A", "0.1": "low", "c": r"$\frac{$", "Pong": "Tennis", "Agent steps": "Steps"}
    jt.compare(runs).plot(ax, labels=labels)
    assert list(get_styles(ax.get_legend())) == ["A", "A (x=low)", "ab (x=0.15)", r"\$\frac{\$"]
    assert (ax.get_title(), ax.get_xlabel()) == ("Tennis", "Steps")


def test_arm_has_one_style_in_every_panel_and_figure():
    results = jt.compare(make_sweep_table(["Boxing", "Pong", "Qbert"], np.linspace(0, 1, 9)))
    styles = {}
    for ax in results.plot(Figure()):
        panel_styles = get_styles(ax.get_legend())
        assert len(set(panel_styles.values())) == len(panel_styles)
        assert all(styles.setdefault(name, each) == each for name, each in panel_styles.items())
    single_figure = results.plot(Figure(), game="Qbert").figure
    assert get_styles(single_figure.legends[0]).items() <= styles.items()


def test_method_has_color_of_its_arms_in_aggregate_figures():
    tables = [
        make_curve_table(game, **{arm: [RAMP, RAMP + 1] for arm in ("a", "b", "scratch")})
        for game in ("Boxing", "Pong")
    ]
    results = jt.compare(pd.concat(tables))
    styles = get_styles(results.plot(Figure())[0].figure.legends[0])
    for plot in (results.plot_profiles, results.plot_iqm_curves):
        assert get_styles(plot(Figure(), methods="b").figure.legends[0]) == {"b": styles["b"]}
    ax = results.plot_aggregates(Figure())[0]
    for label, bar in zip(ax.get_yticklabels(), ax.patches, strict=True):
        assert colors.to_hex(bar.get_facecolor()) == styles[label.get_text()][0]


def test_out_writes_file_with_embedded_truetype_fonts(results, tmp_path):
    results.plot(out=tmp_path / "figures" / "curves.pdf")
    content = (tmp_path / "figures" / "curves.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": "stdev"}, "Unknown band 'stdev'"),
        ({"smooth": 0.1}, "Did you mean .smoothing."),
        ({"axis": "frame"}, "Did you mean 'frames'"),
        ({"axis": "time"}, "needs the column 'seconds', which is empty for the run Pong/a/seed-0"),
        ({"smoothing": 5}, "smoothing=5 must be a fraction"),
        ({"smoothing": "much"}, "smoothing='much' must be a fraction"),
        ({"labels": ["a"]}, r"labels=\['a'\] must map"),
        ({"labels": {"Pnog": "x"}}, "Unknown label 'Pnog'. Did you mean 'Pong'"),
        ({"game": []}, "list of games is empty"),
        ({"out": "figure.doc"}, "must end in .pdf, .svg or .png"),
        ({"out": "figure.pdf", "ax": Figure()}, "Omit ax"),
    ],
)
def test_plot_rejects_invalid_option(options, message):
    with pytest.raises(jt.InputError, match=message):
        jt.compare(make_curve_table(a=[RAMP])).plot(**options)
