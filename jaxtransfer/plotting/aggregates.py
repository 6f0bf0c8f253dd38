"""Plots aggregates over games: their intervals, performance profiles, and IQM against steps."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from jaxtransfer.analysis import aggregates
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.intervals import Estimate
from jaxtransfer.analysis.methods import Method
from jaxtransfer.analysis.results import ComparisonResults
from jaxtransfer.errors import InputError
from jaxtransfer.plotting import bands, style
from jaxtransfer.plotting.options import count_smoothing_points
from jaxtransfer.plotting.theme import MEASURE_TITLES, PROFILE_TITLE, CurveAxis, Line, Theme

_LABEL_WIDTH = 44
_TITLE_WIDTH = 16


def plot_aggregates(
    table: pd.DataFrame,
    methods: Sequence[Method],
    measure: str,
    theme: Theme,
    canvas: style.Canvas,
) -> np.ndarray:
    """Plots each method's aggregates as bars that span their intervals.

    Args:
        table: The result of `Results.aggregates`.
        methods: Those to plot, if they are in `table`.
        measure: The measure of `table`.
        theme: The styles and the options.
        canvas: Where to draw. If it has too few axes, the last metrics are omitted.

    Returns:
        The axes of each metric that has a value.
    """
    table = table.set_index("method")
    methods = [method for method in methods if method.name in table.index]
    table = table.loc[[method.name for method in methods]]
    metrics = [metric for metric in aggregates.METRIC_TITLES if table[metric].notna().any()]
    if not metrics:
        raise InputError(
            f"No aggregate of measure={measure!r} to plot: no arm has it together with a baseline "
            "or with reference scores."
        )
    if not style.owns_figure(canvas):
        metrics = metrics[: np.size(np.array(canvas, object))]
    lines = _count_games_in_labels(theme.get_method_lines(methods), table.games)
    labels = [style.escape_label(line.label, _LABEL_WIDTH) for line in lines]
    colors = [line.style["color"] for line in lines]
    height_inches = 0.65 + (0.06 + 0.12 * style.count_lines(labels)) * len(table)
    axes = style.make_panels(len(metrics), height_inches, canvas, max_columns=4)
    for ax, metric in zip(axes, metrics, strict=True):
        _draw_interval_panel(ax, table, metric, colors)
        ax.set_title(theme.format_title(aggregates.METRIC_TITLES[metric], _TITLE_WIDTH))
        is_first = (
            ax.get_subplotspec().is_first_col() if style.owns_figure(canvas) else ax is axes[0]
        )
        if is_first:
            ax.set_yticks(range(len(table)), labels)
    if style.owns_figure(canvas):
        title = _format_score_title(measure, table.iqm.notna().any(), theme)
        axes[0].figure.supxlabel(title, fontsize="medium")
    return axes


def plot_profiles(
    results: ComparisonResults,
    methods: Sequence[Method],
    measure: str,
    thresholds: Sequence[float] | None,
    theme: Theme,
    canvas: style.Canvas,
) -> Axes:
    """Plots the performance profile of each of `methods` that has scores, and returns the axes."""
    scores = results.get_method_scores(methods, measure)
    profiles = aggregates.compute_profiles(scores, thresholds).groupby("method")
    axes = style.make_panels(1, 3.0, canvas)
    ax: Axes = axes[0]
    handles: dict[str, Artist] = {}
    for method, line in _get_scored_lines(methods, scores, theme).items():
        rows = profiles.get_group(method.name)
        handles[line.label] = _draw_estimates(ax, rows.threshold, rows, "fraction", line, theme)
    ax.set_xlabel(_format_score_title(measure, results.is_normalized, theme))
    ax.set(ylabel=theme.format_title(PROFILE_TITLE), ylim=(-0.01, 1.01), xmargin=0)
    style.add_shared_legend(axes, handles, canvas)
    return ax


def plot_iqm_curves(
    results: ComparisonResults, methods: Sequence[Method], theme: Theme, canvas: style.Canvas
) -> Axes:
    """Plots the IQM of each of `methods` against steps, and returns the axes."""
    scores = results.get_method_scores(methods, "area")
    axis = CurveAxis(theme, (arm for arms in scores.values() for arm in arms))
    smoothing = max(theme.options.get_smoothing(arm.curve) for arm in results.arms)
    axes = style.make_panels(1, 3.0, canvas)
    ax: Axes = axes[0]
    handles: dict[str, Artist] = {}
    for method, line in _get_scored_lines(methods, scores, theme).items():
        arms = list(scores[method])
        rows = results.compute_iqm_curve(arms, count_smoothing_points(smoothing))
        x = axis.convert_steps(rows.steps.to_numpy(), arms)
        handles[line.label] = _draw_estimates(ax, x, rows, "iqm", line, theme)
    title = "IQM, human-normalized" if results.is_normalized else "IQM"
    style.format_curve_axes(ax, axis.title, theme.format_title(title))
    style.add_shared_legend(axes, handles, canvas)
    return ax


def _format_score_title(measure: str, is_normalized: bool, theme: Theme) -> str:
    title = MEASURE_TITLES[measure]
    return theme.format_title(f"{title}, human-normalized" if is_normalized else title)


def _get_scored_lines(
    methods: Sequence[Method], scores: Mapping[Method, Mapping[Arm, np.ndarray]], theme: Theme
) -> dict[Method, Line]:
    lines = dict(zip(methods, theme.get_method_lines(methods), strict=True))
    game_counts = [len(arms) for arms in scores.values()]
    labeled_lines = _count_games_in_labels([lines[method] for method in scores], game_counts)
    return dict(zip(scores, labeled_lines, strict=True))


def _count_games_in_labels(lines: Sequence[Line], game_counts: Sequence[int]) -> list[Line]:
    """Marks the methods that lack some games, since their aggregates are not comparable."""
    max_count = max(game_counts)
    return [
        Line(f"{line.label} ({count} of {max_count} games)", line.style)
        if count < max_count
        else line
        for line, count in zip(lines, game_counts, strict=True)
    ]


def _draw_estimates(
    ax: Axes, x: np.ndarray, rows: pd.DataFrame, column: str, line: Line, theme: Theme
) -> Artist:
    estimate = Estimate(*rows[[column, "low", "high"]].to_numpy().T)
    if theme.options.band == "none":
        estimate = Estimate(estimate.value)
    return bands.draw_line_with_band(ax, x, estimate, **line.style | {"marker": None})


def _draw_interval_panel(ax: Axes, table: pd.DataFrame, metric: str, colors: Sequence[str]) -> None:
    rows = np.arange(len(table))
    low = table[f"{metric}_low"]
    high = table[f"{metric}_high"]
    ax.barh(rows, high - low, height=0.6, left=low, color=colors, alpha=0.55)
    ax.vlines(table[metric], rows - 0.3, rows + 0.3, color=style.BLACK, linewidth=1.2)
    ax.use_sticky_edges = False
    ax.set(ylim=(len(rows) - 0.4, -0.6), yticks=[])
    ax.xaxis.set_major_locator(ticker.MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.grid(axis="x", linewidth=0.4, alpha=0.5)
    ax.set_axisbelow(True)
    if metric == "iqm":
        ax.plot(table.baseline_iqm, rows, "D", ms=3, mfc="white", mec=style.BLACK, mew=0.7)
    if metric == "improvement":
        ax.axvline(0.5, color=style.BLACK, linewidth=0.8, linestyle=":")
        ax.set(xlim=(-0.02, 1.02), xticks=[0, 0.5, 1])
