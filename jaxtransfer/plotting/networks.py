"""Draws a network's weights, activations and unit origins from plain arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgb
from matplotlib.patches import Patch, Rectangle
from scipy.optimize import linear_sum_assignment

from jaxtransfer.plotting import style

RANDOM_INIT_COLOR = "#e3e3e3"

_RANDOM_INIT_LABEL = "randomly initialized"
_KERNELS_PER_ROW = 16
_MAX_LABELED_UNITS = 40  # With more units, the labels would overlap.
_MAX_OUTLINED_UNITS = 64
_TILE_GAP = 0.16  # In tile widths.


class UnitOrigin(NamedTuple):
    """The origin of one unit of a grafted layer."""

    source_index: int | None = None
    """None if the unit was randomly initialized."""
    unit_index: int | None = None
    """The unit's index in the source, or None if it was distilled."""


class LayerOrigins(NamedTuple):
    """One row of `draw_origins`."""

    layer: str
    units: Sequence[UnitOrigin]
    annotation: str


def draw_kernels(
    weights: np.ndarray, channel_labels: Sequence[str], title: str, canvas: style.Canvas
) -> Axes:
    """Draws `weights` `[rows, columns, channels, units]`, one column per unit, on one scale."""
    unit_count = weights.shape[-1]
    column_count = min(unit_count, _KERNELS_PER_ROW)
    tile_stride = 1 + _TILE_GAP
    row_height = len(channel_labels) * tile_stride + 0.6
    width = _KERNELS_PER_ROW * tile_stride
    height = math.ceil(unit_count / column_count) * row_height
    ax = _make_axes(canvas, 0.45 + 5.7 * height / width, title)
    limit = float(np.abs(weights).max()) or 1.0
    scale = ScalarMappable(Normalize(-limit, limit), "RdBu_r")
    for unit in range(unit_count):
        row, column = divmod(unit, column_count)
        left = column * tile_stride
        top = row * row_height
        _label_tile(ax, str(unit), left, top)
        for channel, image in enumerate(np.moveaxis(weights[..., unit], -1, 0)):
            channel_top = top + channel * tile_stride
            _draw_tile(ax, image, left, channel_top, norm=scale.norm, cmap=scale.cmap)
    _hide_spines_and_ticks(ax)
    row_tops = np.arange(0, height - 1, row_height)
    ticks = (row_tops[:, None] + tile_stride * np.arange(len(channel_labels)) + 0.5).ravel()
    ax.set_yticks(ticks, [*channel_labels] * len(row_tops), fontsize="small")
    ax.set(xlim=(0, column_count * tile_stride - _TILE_GAP), ylim=(height - 0.6 - _TILE_GAP, -0.5))
    _add_colorbar(ax, scale, "Weight")
    return ax


def draw_feature_maps(
    frame: np.ndarray, maps: np.ndarray, entropies: np.ndarray, title: str, canvas: style.Canvas
) -> Axes:
    """Draws `frame`, then each of `maps` `[rows, columns, units]`, scaled to its own maximum."""
    tile_count = maps.shape[-1] + 1
    column_count = max(round(math.sqrt(2.2 * tile_count)), 6)
    row_count = math.ceil(tile_count / column_count)
    x_stride = 1 + _TILE_GAP / 3
    y_stride = 1 + 0.03 * column_count
    ax = _make_axes(canvas, 0.4 + 6.2 * row_count * y_stride / (column_count * x_stride), title)
    _draw_tile(ax, frame, 0, 0, cmap="gray")
    _label_tile(ax, "input", 0, 0)
    scale = ScalarMappable(Normalize(0, 1), "magma")
    for unit, image in enumerate(np.moveaxis(maps.clip(min=0), -1, 0)):
        row, column = divmod(unit + 1, column_count)
        left = column * x_stride
        top = row * y_stride
        _draw_tile(ax, image / (image.max() or 1), left, top, norm=scale.norm, cmap=scale.cmap)
        label = f"{unit}: {entropies[unit]:.1f} bits" if column_count < 11 else str(unit)
        _label_tile(ax, label, left, top)
    _hide_spines_and_ticks(ax)
    ax.set_xlim(0, column_count * x_stride - _TILE_GAP / 3)
    ax.set_ylim((row_count - 1) * y_stride + 1, 1 - y_stride)
    _add_colorbar(ax, scale, "Fraction of the map's maximum")
    return ax


def draw_entropies(
    entropies: np.ndarray, kept_count: int | None, unit_name: str, title: str, canvas: style.Canvas
) -> Axes:
    """Draws one bar per unit in descending order, and highlights the first `kept_count`."""
    ax = _make_axes(canvas, 2.6, title)
    unit_count = len(entropies)
    order = np.argsort(-entropies, kind="stable")
    ranks = np.arange(1, unit_count + 1)
    has_labels = unit_count <= _MAX_LABELED_UNITS
    colors = {"kept": style.PALETTE[0], "dropped": "#bbbbbb"}
    bar_colors = np.where(ranks <= (kept_count or unit_count), colors["kept"], colors["dropped"])
    ax.bar(ranks, entropies[order], width=0.8 if has_labels else 1, color=bar_colors, linewidth=0)
    if has_labels:
        ax.set_xticks(ranks, map(str, order), fontsize="small")
        ax.tick_params(axis="x", length=0)
    xlabel = f"{unit_name}, highest entropy first" if has_labels else f"{unit_name}'s rank"
    ax.set(xlabel=xlabel, ylabel="Entropy (bits)", xlim=(0.3, unit_count + 0.7), ylim=(0, None))
    if kept_count:
        _add_color_legend(ax, colors, loc="upper right")
    return ax


def draw_origins(
    layers: Sequence[LayerOrigins], source_names: Sequence[str], title: str, canvas: style.Canvas
) -> Axes:
    """Draws one row of cells per layer, colored by source. Distilled units are lighter."""
    ax = _make_axes(canvas, 0.9 + 0.36 * len(layers), title)
    source_colors = style.assign_colors(source_names)
    legend_colors: dict[str, tuple[float, ...]] = {}
    for row, layer in enumerate(layers):
        unit_count = len(layer.units)
        entries = [_get_legend_entry(unit, source_names, source_colors) for unit in layer.units]
        legend_colors.update(entries)
        edges = np.linspace(0, 1, unit_count + 1)
        has_outlines = unit_count <= _MAX_OUTLINED_UNITS
        ax.pcolormesh(
            edges,
            [row - 0.4, row + 0.4],
            np.array([[color for _, color in entries]]),
            edgecolors="white" if has_outlines else "face",
            linewidth=0.8 if has_outlines else 0,
        )
        for unit, x in zip(layer.units, (edges[1:] + edges[:-1]) / 2, strict=True):
            if unit_count <= _MAX_LABELED_UNITS and unit.unit_index is not None:
                label = str(unit.unit_index)
                ax.text(x, row, label, fontsize="xx-small", ha="center", va="center", color="white")
        ax.text(1.012, row, layer.annotation, va="center", fontsize="small", color=style.GRAY)
    _hide_spines_and_ticks(ax)
    labels = [f"{layer.layer} ({len(layer.units):,})" for layer in layers]
    ax.set_yticks(range(len(layers)), labels, fontsize="small")
    ax.set(xlim=(0, 1), ylim=(len(layers) - 0.5, -0.5))
    if _RANDOM_INIT_LABEL in legend_colors:  # Moves it to the end.
        legend_colors[_RANDOM_INIT_LABEL] = legend_colors.pop(_RANDOM_INIT_LABEL)
    column_count = max(80 // (max(map(len, legend_colors)) + 5), 1)
    _add_color_legend(
        ax, legend_colors, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=column_count
    )
    return ax


def draw_state_embedding(
    points: np.ndarray,
    values: np.ndarray,
    frames: Mapping[int, np.ndarray],
    value_label: str,
    title: str,
    canvas: style.Canvas,
) -> Axes:
    """Draws `points` `[states, 2]` colored by `values`, beside `frames`, keyed by state index."""
    ax = _make_axes(canvas, 4.3, title)
    points = points - (points.max(axis=0) + points.min(axis=0)) / 2
    points /= np.abs(points).max() or 1
    scatter = ax.scatter(
        points[:, 0],
        points[:, 1],
        s=np.clip(12_000 / len(points), 1, 25),
        c=values,
        cmap="viridis",
        linewidths=0,
        rasterized=True,
    )
    x_limit = _draw_example_frames(ax, points, values, frames) if frames else 1.04
    _hide_spines_and_ticks(ax)
    ax.set(xlim=(-x_limit, x_limit), ylim=(-1.04, 1.04), aspect="equal")
    _add_colorbar(ax, scatter, value_label)
    return ax


def _draw_example_frames(
    ax: Axes, points: np.ndarray, values: np.ndarray, frames: Mapping[int, np.ndarray]
) -> float:
    """Draws `frames` on both sides of `points`, and returns the x limit that contains them."""
    row_count = math.ceil(len(frames) / 2)
    frame_size = min(2 / row_count - 0.14, 0.56)
    row_centers = 1 - (np.arange(row_count) + 0.5) * 2 / row_count
    anchors = np.array([(x, y - 0.04) for x in (-1.1, 1.1) for y in row_centers])
    state_indices = list(frames)
    decimals = max(2 - math.floor(math.log10(np.ptp(values) or 1)), 0)
    lengths = np.linalg.norm(points[state_indices, None] - anchors[None], axis=-1)
    # No two connecting lines cross in the assignment of minimum total length.
    for frame_index, anchor_index in zip(*linear_sum_assignment(lengths), strict=True):
        state_index = state_indices[frame_index]
        anchor_x, y = anchors[anchor_index]
        x = anchor_x + math.copysign(frame_size / 2, anchor_x)
        top = y + frame_size / 2
        extent = (x - frame_size / 2, x + frame_size / 2, y - frame_size / 2, top)
        ax.imshow(frames[state_index], "gray", extent=extent, interpolation="none")
        label = f"{values[state_index]:.{decimals}f}".replace("-", "\N{MINUS SIGN}")
        ax.text(x, top + 0.01, label, ha="center", va="bottom", fontsize="small")
        ax.plot(
            *np.array([points[state_index], anchors[anchor_index]]).T,
            color=style.BLACK,
            linewidth=0.5,
            marker="o",
            markevery=[0],
            fillstyle="none",
            markersize=6,
        )
    return 1.1 + frame_size


def _get_legend_entry(
    unit: UnitOrigin, source_names: Sequence[str], source_colors: Mapping[str, str]
) -> tuple[str, tuple[float, ...]]:
    """Returns the label and the RGB color of `unit`."""
    if unit.source_index is None:
        return _RANDOM_INIT_LABEL, to_rgb(RANDOM_INIT_COLOR)
    name = source_names[unit.source_index]
    color = to_rgb(source_colors[name])
    if unit.unit_index is None:
        return f"distilled from {name}", tuple(0.55 + 0.45 * channel for channel in color)
    return name, color


def _make_axes(canvas: style.Canvas, height_inches: float, title: str) -> Axes:
    ax: Axes = style.make_panels(1, height_inches, canvas)[0]
    if style.owns_figure(canvas):
        ax.figure.set_figheight(height_inches)  # type: ignore[union-attr]
    ax.set_title(style.escape_label(title, 80), fontsize="medium")
    return ax


def _hide_spines_and_ticks(ax: Axes) -> None:
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.set(xticks=[], yticks=[])


def _draw_tile(ax: Axes, image: np.ndarray, left: float, top: float, **options: Any) -> None:
    """Draws `image` as an outlined unit square."""
    ax.imshow(image, extent=(left, left + 1, top + 1, top), interpolation="none", **options)
    ax.add_patch(Rectangle((left, top), 1, 1, fill=False, color=style.GRAY, lw=0.4, clip_on=False))


def _label_tile(ax: Axes, label: str, left: float, top: float) -> None:
    ax.text(left + 0.5, top - 0.03, label, ha="center", va="bottom", fontsize="x-small")


def _add_colorbar(ax: Axes, scale: ScalarMappable, label: str) -> None:
    colorbar = ax.figure.colorbar(scale, cax=ax.inset_axes((1.015, 0, 0.016, 1)), label=label)
    colorbar.ax.tick_params(labelsize="small")
    colorbar.ax.spines[:].set_visible(False)


def _add_color_legend(ax: Axes, colors: Mapping[str, Any], **options: Any) -> None:
    handles = {label: Patch(color=color) for label, color in colors.items()}
    style.add_legend(ax, handles, fontsize="small", **options)
