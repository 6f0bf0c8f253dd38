"""Plots source selection: distances, the selected source at each alpha, and gains."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.patches import Rectangle

from jaxtransfer.analysis.naming import format_alpha
from jaxtransfer.analysis.regret import PAPER_ALPHAS, RegretAnalysis, compute_rank_correlation
from jaxtransfer.errors import InputError
from jaxtransfer.plotting import style
from jaxtransfer.plotting.theme import list_measured_sources
from jaxtransfer.selection import Ranking

_MAX_HEATMAPS = 9
_MAX_ANNOTATED_CELLS = 100
_MAX_ANNOTATED_COLUMNS = 9
_MAX_LARGE_LABELS = 30
_LABEL_WIDTH = 32
_DISTANCE_LABELS = {
    "feature_distance": "Feature distance",
    "action_distance": "Action distance",
    "distance": r"Distance at $\alpha$ = actions",
}


def plot_distance_maps(selector: RegretAnalysis, canvas: style.Canvas) -> np.ndarray:
    """Plots a heatmap of sources by targets for each alpha, like Figure 18 of the paper.

    With a single target, plots one heatmap of sources by alphas.

    Args:
        selector: The distances and the alphas.
        canvas: Where to draw.

    Returns:
        The axes of each heatmap.
    """
    is_single_target = len(selector.distances) == 1
    rankings_by_title = _group_rankings(selector)
    tables = [_tabulate_distances(rankings) for rankings in rankings_by_title.values()]
    row_count, column_count = tables[0].shape
    # The margin keeps the largest distance from being white, the color of a missing pair.
    color_limit = max(table.max(axis=None) for table in tables) * 1.15 or 1
    font_size = "medium" if is_single_target or column_count <= 3 else "x-small"
    line_count = style.count_lines(
        style.escape_label(name, _LABEL_WIDTH) for name in tables[0].index
    )
    if is_single_target:
        height_inches = 0.9 + (0.17 + 0.13 * line_count) * row_count
    else:
        height_inches = 0.65 + (0.06 + 0.13 * line_count) * row_count
    axes = style.make_panels(
        len(tables), height_inches, canvas, _count_panels_per_row(column_count)
    )
    for ax, table, (title, rankings) in zip(axes, tables, rankings_by_title.items(), strict=True):
        selected_sources = [ranking.best for ranking in rankings.values()]
        mesh = _draw_heatmap(ax, table, selected_sources, color_limit, font_size)
        ax.set_title(title)
        ax.tick_params(axis="x", rotation=0 if is_single_target else 90)
        if column_count > _MAX_LARGE_LABELS:
            ax.tick_params(axis="x", labelsize="x-small")
        if style.owns_figure(canvas):
            spec = ax.get_subplotspec()
            is_bottom = style.is_bottom_panel(ax, axes)
            ax.tick_params(labelleft=spec.is_first_col(), labelbottom=is_bottom)
            for label in ax.get_xticklabels():  # Labels above an empty grid cell need no margin.
                label.set_in_layout(spec.is_last_row())
    if is_single_target:
        axes[0].set_xlabel(r"$\alpha$")
    shrink = 1 if is_single_target else 0.7
    colorbar = axes[0].figure.colorbar(mesh, ax=axes, label="Distance", shrink=shrink)
    colorbar.outline.set_visible(False)
    return axes


def plot_selection_intervals(selector: RegretAnalysis, canvas: style.Canvas) -> Axes:
    """Plots, for each target, the interval of alpha in which each source is selected.

    Args:
        selector: The distances.
        canvas: Where to draw.

    Returns:
        The axes of the plot.
    """
    table = selector.get_selection_intervals()
    targets = list(selector.distances)
    row_inches = 0.14 if len(targets) > _MAX_LARGE_LABELS else 0.24
    ax = style.make_panels(1, 0.65 + row_inches * len(targets), canvas)[0]
    handles: dict[str, Artist] = {}
    source_names = list_measured_sources(selector.distances)
    for name, rows in table.groupby("source"):
        handles[name] = ax.barh(
            rows.target.map(targets.index),
            rows["to"] - rows["from"],
            height=0.7,
            left=rows["from"],
            **style.get_source_style(source_names.index(name)),
        )[0]
    for setting, marker in (("actions", "o"), ("features", "D")):
        handles[f"alpha = {setting}"] = ax.scatter(
            [distances.rank(setting).alpha for distances in selector.distances.values()],
            range(len(targets)),
            s=18,
            c="white",
            marker=marker,
            edgecolors=style.BLACK,
            zorder=3,
            clip_on=False,
        )
    ax.set_yticks(range(len(targets)), map(style.escape_label, targets))
    ax.set(xlim=(0, 1), ylim=(len(targets) - 0.4, -0.6))
    ax.set_xlabel(r"$\alpha$, from the action distance alone (0) to the feature distance alone (1)")
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    style.add_shared_legend(np.array([ax]), handles, canvas)
    return ax


def plot_gains(selector: RegretAnalysis, canvas: style.Canvas) -> np.ndarray:
    """Plots each source's gain against its distances, in one row of panels per strategy.

    Args:
        selector: The distances and the trained arms.
        canvas: Where to draw.

    Returns:
        A flat array of the axes.
    """
    table = selector.get_gain_table().dropna(subset="gain")
    if table.empty:
        raise InputError(
            "No gain to plot: no measured source has single-source runs with a scratch baseline."
        )
    strategies = list(table.groupby("strategy"))
    colors = style.assign_colors(table.target)
    axes = style.make_panels(len(_DISTANCE_LABELS) * len(strategies), 2.2, canvas)
    unit = "normalized" if selector.is_normalized else "points"
    handles: dict[str, Artist] = {}
    for row, (strategy, gains) in zip(axes.reshape(len(strategies), -1), strategies, strict=True):
        for ax, column in zip(row, _DISTANCE_LABELS, strict=True):
            handles |= _draw_gain_panel(ax, gains, column, colors)
            ax.tick_params(labelleft=ax is row[0])
        row[0].set_ylabel(f"{style.escape_label(strategy, 28)}\nGain in area, {unit}")
    style.add_shared_legend(axes, handles, canvas)
    return axes


def _group_rankings(selector: RegretAnalysis) -> dict[str, dict[str, Ranking]]:
    """Returns the rankings of each heatmap, by escaped title and then by column label."""
    alphas = selector.alphas if len(selector.alphas) <= _MAX_HEATMAPS else PAPER_ALPHAS
    if len(selector.distances) == 1:
        ((target, distances),) = selector.distances.items()
        rankings = {format_alpha(alpha): distances.rank(alpha) for alpha in alphas}
        return {style.escape_label(target): rankings}
    return {
        rf"$\alpha$ = {format_alpha(alpha)}": {
            target: distances.rank(alpha) for target, distances in selector.distances.items()
        }
        for alpha in alphas
    }


def _tabulate_distances(rankings: Mapping[str, Ranking]) -> pd.DataFrame:
    """Returns a table with one row per source and one column per ranking."""
    columns = {
        label: pd.Series(ranking.distances, ranking.order) for label, ranking in rankings.items()
    }
    return pd.DataFrame(columns).sort_index()


def _count_panels_per_row(heatmap_column_count: int) -> int:
    if heatmap_column_count <= 6:
        return 4
    return 2 if heatmap_column_count <= 14 else 1


def _draw_heatmap(
    ax: Axes,
    table: pd.DataFrame,
    selected_sources: Sequence[str],
    color_limit: float,
    font_size: str,
) -> QuadMesh:
    """Draws the distances in `table`, and outlines the selected source of each column."""
    mesh = ax.pcolormesh(
        table, cmap="Blues_r", vmin=0, vmax=color_limit, edgecolors="white", linewidth=0.5
    )
    for column, source in enumerate(selected_sources):
        corner = (column, table.index.get_loc(source))
        outline = Rectangle(corner, 1, 1, fill=False, color=style.PALETTE[1], clip_on=False, lw=1.3)
        ax.add_patch(outline)
    if table.size <= _MAX_ANNOTATED_CELLS and table.shape[1] <= _MAX_ANNOTATED_COLUMNS:
        for (row, column), distance in np.ndenumerate(table.to_numpy()):
            if np.isfinite(distance):
                ax.text(
                    column + 0.5,
                    row + 0.5,
                    f"{distance:.2f}".removeprefix("0"),
                    ha="center",
                    va="center",
                    color="white" if distance < 0.4 * color_limit else "black",
                    fontsize=font_size,
                    in_layout=False,
                )
    ax.set_xticks(np.arange(table.shape[1]) + 0.5, map(style.escape_label, table.columns))
    labels = [style.escape_label(name, _LABEL_WIDTH) for name in table.index]
    ax.set_yticks(np.arange(len(table)) + 0.5, labels)
    ax.invert_yaxis()
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return mesh


def _draw_gain_panel(
    ax: Axes, gains: pd.DataFrame, distance_column: str, colors: Mapping[str, str]
) -> dict[str, Artist]:
    """Draws gains against `distance_column`, and returns the legend handles by target."""
    ax.axhline(0, color=style.GRAY, linewidth=0.8, linestyle=":")
    handles: dict[str, Artist] = {}
    for target, rows in gains.groupby("target"):
        distances = rows[distance_column]
        ax.vlines(distances, rows.low, rows.high, colors[target], lw=0.8, alpha=0.45)
        handles[target] = ax.scatter(distances, rows.gain, s=12, c=colors[target], zorder=3)
    ax.set_xlabel(_DISTANCE_LABELS[distance_column])
    correlation = compute_rank_correlation(gains, distance_column)
    if np.isfinite(correlation):
        ax.set_title(rf"$\rho$ = ${correlation:+.2f}$", loc="right", fontsize="medium")
    return handles
