"""Plots learning curves with their spread over seeds."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from jaxtransfer.analysis import curves
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.comparison import compute_final_window_mean
from jaxtransfer.analysis.loading import ITERATION_STEPS, PUBLISHED
from jaxtransfer.analysis.naming import group_items
from jaxtransfer.plotting import bands, style
from jaxtransfer.plotting.options import AXIS_TITLES, PlotOptions, count_smoothing_points
from jaxtransfer.plotting.theme import SCORE_TITLES, THRESHOLD_LABEL, CurveAxis, Theme

if TYPE_CHECKING:
    from jaxtransfer.analysis.comparison import Comparison

DEFAULT_BAND = "range"

_MAX_MARKED_POINTS = 9
_MAX_LARGE_PANELS = 12
_MAX_NARROW_LABEL_LENGTH = 34


def plot_comparison(comparison: "Comparison", canvas: style.Canvas, label: str) -> Axes:
    """Plots the learning curves of a treatment and its baseline.

    Args:
        comparison: The two arms.
        canvas: Where to draw.
        label: The treatment's label in the legend.

    Returns:
        The axes of the plot.
    """
    (ax,) = style.make_panels(1, 3.4, canvas)
    budget_steps = comparison.budget_steps
    lines = [
        (label, comparison.treatment, style.PALETTE[0]),
        ("scratch", comparison.baseline, style.BLACK),
    ]
    handles = {}
    for index, (name, scores, color) in enumerate(lines):
        if not len(scores):
            continue
        if comparison.curve == "evaluation" and comparison.logs:
            steps, values = _join_evaluations(budget_steps, comparison.logs[index])
        else:
            smoothing = PlotOptions().get_smoothing("training")
            steps, values = _smooth_grid_curves(budget_steps, scores, smoothing)
        estimate = bands.estimate_band(values, DEFAULT_BAND)
        handles[name] = bands.draw_line_with_band(ax, steps, estimate, color=color)
    if np.isfinite(comparison.threshold):
        handles["scratch's final performance"] = _draw_threshold(ax, comparison.threshold)
    style.add_legend(ax, handles)
    seeds = "one seed" if comparison.seeds == 1 else f"{comparison.seeds} seeds"
    ax.set_title(style.escape_label(f"{comparison.game}, {seeds}"))
    style.format_curve_axes(ax, AXIS_TITLES["steps"], SCORE_TITLES[comparison.curve])
    return ax


def plot_curves_by_game(arms: Sequence[Arm], theme: Theme, canvas: style.Canvas) -> np.ndarray:
    """Plots learning curves in one panel per game, like Figure 19 of the paper.

    Args:
        arms: The arms to plot.
        theme: Their styles, and the options.
        canvas: Where to draw.

    Returns:
        The axes of each game.
    """
    if theme.options.axis == "time":  # Published curves have no times.
        arms = [arm for arm in arms if arm.strategy != PUBLISHED] or arms
    axis = CurveAxis(theme, arms)
    arms = theme.sort_arms(arms)
    arms_by_game = sorted(group_items(arms, lambda arm: arm.game), key=lambda arms: arms[0].game)
    lines = dict(theme.get_arm_line(arm) for arm in arms if arm.runs)
    # Arms of different games may have one style, if their labels outnumber the colors.
    distinct_styles = {tuple(line_style.values()) for line_style in lines.values()}
    if len(arms_by_game) > 1 and len(distinct_styles) < len(lines):
        return _plot_with_separate_legends(arms_by_game, theme, axis, canvas)

    game_count = len(arms_by_game)
    if game_count > _MAX_LARGE_PANELS:
        axes = style.make_panels(game_count, 0.85, canvas, max_columns=6)
    else:
        axes = style.make_panels(game_count, 3.4 if game_count == 1 else 2.0, canvas)
    handles: dict[str, Artist] = {}
    for ax, game_arms in zip(axes, arms_by_game, strict=True):
        handles |= _draw_game_panel(ax, game_arms, theme, axis)
    if style.owns_figure(canvas):
        _hide_repeated_titles(axes)
        if game_count > _MAX_LARGE_PANELS:
            _shrink_panel_text(axes)
    if handles:
        labels = [label for label in (*lines, theme.relabel(THRESHOLD_LABEL)) if label in handles]
        style.add_shared_legend(axes, {label: handles[label] for label in labels}, canvas)
    return axes


def format_game_title(game: str, arms: Iterable[Arm], theme: Theme) -> str:
    """Returns the escaped title of a panel of `arms`, which counts their diverged runs."""
    title = theme.format_title(game)
    diverged_count = sum(arm.diverged_count for arm in arms)
    return f"{title}\n({diverged_count} diverged, not drawn)" if diverged_count else title


def _hide_repeated_titles(axes: np.ndarray) -> None:
    has_mixed_kinds = len({ax.get_ylabel() for ax in axes}) > 1
    for ax in axes:
        ax.xaxis.label.set_visible(style.is_bottom_panel(ax, axes))
        ax.yaxis.label.set_visible(has_mixed_kinds or ax.get_subplotspec().is_first_col())


def _shrink_panel_text(axes: np.ndarray) -> None:
    """Fits the panels of a suite on one page."""
    has_equal_limits = len({ax.get_xlim() for ax in axes}) == 1
    for ax in axes:
        for text in (ax.title, ax.xaxis.label, ax.yaxis.label):
            text.set_fontsize("small")
        is_labeled = not has_equal_limits or style.is_bottom_panel(ax, axes)
        ax.tick_params(labelsize="x-small", length=2, pad=1.5, labelbottom=is_labeled)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(2))
        ax.yaxis.set_major_locator(ticker.MaxNLocator(3, steps=[1, 2, 5, 10]))
        if np.abs(ax.get_ylim()).max() >= 1000:
            ax.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def _plot_with_separate_legends(
    arms_by_game: Sequence[Sequence[Arm]], theme: Theme, axis: CurveAxis, canvas: style.Canvas
) -> np.ndarray:
    labels = [theme.get_arm_line(arm).label for arms in arms_by_game for arm in arms]
    column_count = 2 if max(map(len, labels)) <= _MAX_NARROW_LABEL_LENGTH else 1
    line_count = style.count_lines(
        style.escape_label(label, style.LEGEND_WIDTH) for label in labels
    )
    row_count = math.ceil((max(map(len, arms_by_game)) + 1) / column_count)
    height_inches = 2.1 + 0.13 * line_count * row_count
    axes = style.make_panels(len(arms_by_game), height_inches, canvas, max_columns=2)
    for ax, arms in zip(axes, arms_by_game, strict=True):
        options: dict[str, Any] = {}
        if style.owns_figure(canvas):
            # The offset is in inches, so that it does not change with the height of the axes.
            offset = ScaledTranslation(-0.4, -0.4, ax.figure.dpi_scale_trans)
            options = {"bbox_to_anchor": (0, 0), "bbox_transform": ax.transAxes + offset}
            options |= {"loc": "upper left", "fontsize": "x-small", "ncols": column_count}
            options |= {"columnspacing": 0.8, "handletextpad": 0.4}
        style.add_legend(ax, _draw_game_panel(ax, arms, theme, axis), **options)
    return axes


def _draw_game_panel(
    ax: Axes, arms: Sequence[Arm], theme: Theme, axis: CurveAxis
) -> dict[str, Artist]:
    """Draws the arms of one game, and returns their legend handles by label."""
    handles = {
        theme.get_arm_line(arm).label: _draw_arm(ax, arm, theme, axis) for arm in arms if arm.runs
    }
    game_baselines = [arm for arm in arms if arm in theme.baseline_arms]
    if len(game_baselines) == 1:
        threshold = compute_final_window_mean(game_baselines[0].window_scores)
        handles[theme.relabel(THRESHOLD_LABEL)] = _draw_threshold(ax, threshold)
    ax.set_title(format_game_title(arms[0].game, arms, theme))
    style.format_curve_axes(ax, axis.title, theme.format_title(SCORE_TITLES[arms[0].curve]))
    if not handles:
        ax.text(0.5, 0.5, "No scores yet", ha="center", transform=ax.transAxes)
    return handles


def _draw_arm(ax: Axes, arm: Arm, theme: Theme, axis: CurveAxis) -> Artist:
    line_style = theme.get_arm_line(arm).style
    smoothing = theme.options.get_smoothing(arm.curve)
    if arm.strategy == PUBLISHED:
        steps, scores = _smooth_published_curves(arm, smoothing)
        if len(steps) <= _MAX_MARKED_POINTS:
            line_style = {"marker": "o", "markersize": 3.5, "clip_on": False} | line_style
        else:
            line_style["marker"] = None
    elif arm.curve == "evaluation" and not smoothing:
        steps, scores = _join_evaluations(arm.budget_steps, arm.logs)
    else:
        steps, scores = _smooth_grid_curves(arm.budget_steps, arm.scores, smoothing)
    x = axis.convert_steps(steps, [arm])
    estimate = bands.estimate_band(scores, theme.options.band or DEFAULT_BAND)
    if len(steps) == 1:  # A filled band would have zero width.
        ax.vlines(x, estimate.low, estimate.high, line_style["color"], lw=0.8, clip_on=False)
    return bands.draw_line_with_band(ax, x, estimate, **line_style)


def _smooth_grid_curves(
    budget_steps: int, scores: np.ndarray, smoothing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the steps and the smoothed curves, from where every seed has a value."""
    start_index = curves.find_start_index(scores)
    point_count = scores.shape[1]
    window = count_smoothing_points(smoothing, point_count)
    steps = curves.make_step_grid(budget_steps, point_count)
    return steps[start_index:], curves.smooth_curves(scores[:, start_index:], window)


def _join_evaluations(
    budget_steps: int, logs: Sequence[curves.RunLog]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each step at which a seed was evaluated, and the unsmoothed curves there."""
    steps = np.concatenate([log.get_evaluation_steps() for log in logs])
    steps = np.unique(np.append(steps[steps < budget_steps], budget_steps))
    scores = np.array([log.interpolate_evaluations(steps) for log in logs])
    start_index = curves.find_start_index(scores)
    return steps[start_index:], scores[:, start_index:]


def _smooth_published_curves(arm: Arm, smoothing: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns Dopamine's curves on their own grid, which has at least one point."""
    logged_steps = min(arm.budget_steps, *(log.steps[-1] for log in arm.logs))
    point_count = max(int(logged_steps // ITERATION_STEPS), 1)
    end_steps = point_count * ITERATION_STEPS
    scores = np.array([log.compute_training_curve(end_steps, point_count) for log in arm.logs])
    return _smooth_grid_curves(end_steps, scores, smoothing)


def _draw_threshold(ax: Axes, threshold: float) -> Artist:
    return ax.axhline(threshold, color=style.GRAY, linewidth=0.8, linestyle=":")
