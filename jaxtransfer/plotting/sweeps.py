"""Plots performance against alpha or a key of the grid, with the selected sources beneath."""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jaxtransfer.analysis import intervals, methods
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.intervals import MISSING_ESTIMATE, Estimate
from jaxtransfer.analysis.labels import ALPHA
from jaxtransfer.analysis.sweeps import Sweep
from jaxtransfer.errors import InputError
from jaxtransfer.plotting import bands, style
from jaxtransfer.plotting.learning_curves import format_game_title
from jaxtransfer.plotting.theme import MEASURE_TITLES, Theme
from jaxtransfer.plotting.value_axis import ValueAxis

DEFAULT_BAND = "ci"

_MAX_DEFAULT_GAMES = 11
_MAX_MARKED_VALUES = 51
_ROW_GAP = 0.02
_LABEL_WIDTH = 18

type _Estimator = Callable[[tuple[Arm, ...]], Estimate]
"""Returns the point of one panel, from the arms of all games."""

type _SourceWeights = dict[str, float]


def plot_sweep(
    sweep: Sweep, measure: str, games: Sequence[str] | None, theme: Theme, canvas: style.Canvas
) -> np.ndarray:
    """Plots one line for each method against the values of `sweep.key`.

    Args:
        sweep: The arms.
        measure: A key of `Arm.metrics`.
        games: One panel is drawn for each. By default, the IQM over games comes first, and the
            games follow unless they are many.
        theme: The styles and the options.
        canvas: Where to draw. For alpha, each axes gives up space for the sources beneath it.

    Returns:
        The axes of each panel's lines.
    """
    line_arms = {
        label: list(dict.fromkeys(arm for arms in points.values() for arm in arms))
        for label, points in sweep.lines.items()
    }
    swept_arms = [arm for arms in line_arms.values() for arm in arms]
    if not any(methods.has_metric(arm, measure) for arm in swept_arms):
        raise InputError(f"No arm has a score for measure={measure!r} in each of its runs.")
    panels = _select_panels(swept_arms, measure, games)
    groups = {**sweep.references, **line_arms}
    styles = dict(zip(groups, theme.get_group_styles(list(groups.values())), strict=True))
    axis = ValueAxis(sweep.key, sweep.values)
    selections = [_find_selections(sweep, panel) if sweep.key == ALPHA else {} for panel in panels]
    strip_height = max(sum(map(_get_row_height, rows.values())) for rows in selections)
    height_inches = (2.8 if len(panels) == 1 else 2.0) * (1 + 0.7 * strip_height)
    axes = style.make_panels(len(panels), height_inches + (0.2 if axis.names else 0), canvas)
    owns_figure = style.owns_figure(canvas)
    is_bottom = [not owns_figure or style.is_bottom_panel(ax, axes) for ax in axes]
    lower_axes = _add_strips(axes, strip_height, canvas) if strip_height else list(axes)

    handles: dict[str, Artist] = {}
    for ax, panel in zip(axes, panels, strict=True):
        estimator = _make_estimator(panel, measure, theme.options.band or DEFAULT_BAND)
        handles |= _draw_lines(ax, sweep, estimator, axis, styles, theme)
        _set_titles(ax, panel, itertools.chain(*groups.values()), measure, theme)
    source_handles: dict[str, Artist] = {}
    key_title = theme.format_title(sweep.key)
    for ax, rows, has_title in zip(lower_axes, selections, is_bottom, strict=True):
        if strip_height:
            source_handles |= _draw_selections(ax, rows, axis, theme)
        axis.format_ticks(ax, theme)
        ax.set_xlabel(r"$\alpha$" if key_title == ALPHA else key_title, visible=has_title)

    source_handles = dict(sorted(source_handles.items()))
    if owns_figure and source_handles:
        style.add_shared_legend(axes, handles, canvas, side="upper")
        style.add_shared_legend(axes, source_handles, canvas)
    else:
        style.add_shared_legend(axes, handles | source_handles, canvas)
    return axes


def _set_titles(
    ax: Axes, games: Collection[str], arms: Iterable[Arm], measure: str, theme: Theme
) -> None:
    y_title = MEASURE_TITLES[measure]
    if len(games) > 1:
        ax.set_title(theme.format_title(f"IQM over {len(games)} games"))
        y_title += ",\nhuman-normalized"
    else:
        ax.set_title(
            format_game_title(min(games), (arm for arm in arms if arm.game in games), theme)
        )
    ax.set_ylabel(theme.format_title(y_title))
    ax.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))


def _select_panels(
    arms: Sequence[Arm], measure: str, games: Sequence[str] | None
) -> list[Collection[str]]:
    """Returns the games of each panel."""
    if games is not None:
        return [[game] for game in games]
    panels: list[Collection[str]] = [[game] for game in sorted({arm.game for arm in arms})]
    normalized_games = {arm.game for arm in methods.get_scores(arms, measure)}
    if len(normalized_games) < 2:
        return panels
    return [normalized_games, *(panels if len(panels) <= _MAX_DEFAULT_GAMES else [])]


def _make_estimator(games: Collection[str], measure: str, band: str) -> _Estimator:
    """Estimates the mean on one game, or the IQM on several. It needs scores on all `games`."""

    @functools.cache
    def estimate_point(arms: tuple[Arm, ...]) -> Estimate:
        panel_arms = (arm for arm in arms if arm.game in games)
        strata = list(methods.get_scores(panel_arms, measure, len(games) > 1).values())
        if len(strata) < len(games):
            return MISSING_ESTIMATE
        if len(games) == 1:
            return bands.estimate_band(strata[0], band)
        estimate = intervals.estimate_iqm(strata)
        return Estimate(estimate.value) if band == "none" else estimate

    return estimate_point


def _draw_lines(
    ax: Axes,
    sweep: Sweep,
    estimator: _Estimator,
    axis: ValueAxis,
    styles: Mapping[str, dict[str, Any]],
    theme: Theme,
) -> dict[str, Artist]:
    """Draws one panel, and returns its legend handles by label."""
    handles: dict[str, Artist] = {}
    for label, arms in sweep.references.items():
        estimate = estimator(arms)
        if np.isfinite(estimate.value):
            constant = Estimate(*np.tile(estimate, (2, 1)).T)
            handles[theme.relabel(label)] = bands.draw_line_with_band(
                ax, axis.limits, constant, **styles[label]
            )
    # A band needs two numbers. Other values get error bars, side by side.
    joined_count = len(axis.numbers) if len(axis.numbers) > 1 else 0
    marker = "o" if joined_count <= _MAX_MARKED_VALUES else None
    for index, (label, points) in enumerate(sweep.lines.items()):
        estimates = np.array([estimator(points.get(value, ())) for value in sweep.values], float)
        if np.isnan(estimates).all():
            continue
        line_style = styles[label] | {"marker": marker, "markersize": 2.5}
        joined = Estimate(*estimates[:joined_count].T)
        x = axis.positions[:joined_count]
        handles[theme.relabel(label)] = bands.draw_line_with_band(ax, x, joined, **line_style)
        x = axis.get_dodged_positions(index, len(sweep.lines))[joined_count:]
        value, low, high = estimates[joined_count:].T
        if x.size:
            ax.vlines(x, low, high, styles[label]["color"], linewidth=1, alpha=0.6)
            ax.scatter(x, value, s=10, color=line_style["color"], zorder=4)
    return handles


def _find_selections(sweep: Sweep, games: Collection[str]) -> dict[str, list[_SourceWeights]]:
    """Returns the sources' weights at each alpha, by the strategies that have those weights."""
    compute_weights = functools.cache(functools.partial(_compute_mean_weights, games=games))
    labels_by_row = collections.defaultdict(list)
    for label, points in sweep.lines.items():
        row = tuple(compute_weights(points.get(value, ())) for value in sweep.values)
        if any(row):
            labels_by_row[row].append((next(iter(points.values()))[0].strategy, label))
    strategy_counts = collections.Counter(
        strategy for pairs in labels_by_row.values() for strategy in dict(pairs)
    )
    selections = {}
    for row, pairs in labels_by_row.items():
        names = (label if strategy_counts[strategy] > 1 else strategy for strategy, label in pairs)
        selections[", ".join(dict.fromkeys(names))] = [dict(weights) for weights in row]
    return selections


def _compute_mean_weights(
    arms: tuple[Arm, ...], games: Collection[str]
) -> tuple[tuple[str, float], ...]:
    """Returns each source's mixing weight, as a mean over `games`."""
    weights: dict[str, float] = collections.defaultdict(float)
    for arm in arms:
        if arm.game in games:
            for name, weight in zip(arm.source_names, arm.mixing_weights, strict=False):
                weights[name] += weight / len(games)
    return tuple(sorted(weights.items()))


def _get_row_height(cells: Sequence[_SourceWeights]) -> float:
    """Returns a fraction of the height of the panel above. Stacked weights need more."""
    return 0.25 if any(len(weights) > 1 for weights in cells) else 0.1


def _add_strips(axes: np.ndarray, height_ratio: float, canvas: style.Canvas) -> list[Axes]:
    """Shrinks `axes`, and returns new axes beneath each, of `height_ratio` times its height."""
    specs = [ax.get_subplotspec() for ax in axes]
    if None in specs:
        raise InputError("ax must be subplots, whose space is shared with the selected sources.")
    if style.owns_figure(canvas):  # One grid for all, so that the layout aligns the panels.
        row_count, column_count, _, _ = specs[0].get_geometry()
        ratios = [1, height_ratio] * row_count
        grid = axes[0].figure.add_gridspec(len(ratios), column_count, height_ratios=ratios)
        cells = (divmod(index, column_count) for index in range(len(axes)))
        pairs = [(grid[2 * row, column], grid[2 * row + 1, column]) for row, column in cells]
    else:
        grids = (spec.subgridspec(2, 1, height_ratios=[1, height_ratio]) for spec in specs)
        pairs = [(grid[0], grid[1]) for grid in grids]
    strips = []
    for ax, (upper_spec, lower_spec) in zip(axes, pairs, strict=True):
        ax.set_subplotspec(upper_spec)
        ax.tick_params(axis="x", bottom=False, labelbottom=False)
        strips.append(ax.figure.add_subplot(lower_spec, sharex=ax))
    return strips


def _draw_selections(
    ax: Axes,
    selections: Mapping[str, Sequence[_SourceWeights]],
    axis: ValueAxis,
    theme: Theme,
) -> dict[str, Artist]:
    """Draws one row of stacked weights for each selection, and returns the sources' handles."""
    handles: dict[str, Artist] = {}
    x = axis.cells
    # A separate polygon for each name, and one for all numbers.
    segments = np.split(np.arange(len(x)), range(len(axis.numbers), len(x)))
    heights = np.array(list(map(_get_row_height, selections.values())))
    ends = heights.cumsum()
    for cells, start, height in zip(selections.values(), ends - heights, heights, strict=True):
        lower = np.full(len(cells), start)
        for name in sorted({name for weights in cells for name in weights}):
            upper = lower + (height - _ROW_GAP) * np.array([each.get(name, 0) for each in cells])
            label, patch_style = theme.get_source_patch(name)
            for indices in filter(len, segments):
                bounds = (edge[indices].repeat(2) for edge in (lower, upper))
                ax.fill_between(x[indices].ravel(), *bounds, **patch_style)
            handles[label] = Patch(**patch_style)
            lower = upper
    labels = [theme.format_title(label, _LABEL_WIDTH) for label in selections]
    ax.set_yticks(ends - (heights + _ROW_GAP) / 2, labels, fontsize="small")
    ax.set_ylim(heights.sum() - _ROW_GAP, 0)
    ax.tick_params(axis="y", length=0)
    ax.spines[:].set_visible(False)
    return handles
