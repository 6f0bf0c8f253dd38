"""Colors, panel layout, legends and text escaping for all figures."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxtransfer.errors import InputError

type Canvas = Axes | Sequence[Axes] | Figure | None
"""Existing axes, an empty figure, or None for a new pyplot figure."""

PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6a3d9a", "#8c510a", "#999933", "#b2182b"),
)
"""The first six colors are colorblind-safe."""
SOURCE_PALETTE = (
    *("#77aadd", "#ee8866", "#eedd88", "#44bb99", "#ffaabb"),
    *("#99ddff", "#aaaa00", "#c2a5cf", "#bbcc33", "#cccccc"),
)
"""Lighter colors for areas, so that a source is not mistaken for a line."""
BLACK = "#222222"
GRAY = "#777777"
LINE_STYLES = ("-", "--", "-.", ":")
_HATCHES = (None, "/////", ".....", "xxxxx", "|||||", "-----")

FIGURE_WIDTH_INCHES = 7.0
"""The text width of a two-column article."""

LEGEND_WIDTH = 48
"""The characters in one line of a label, in the legend of one panel."""

PUBLICATION_RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3 fonts.
    "svg.hashsalt": "jaxtransfer",  # Makes SVG element ids deterministic.
}


def escape_label(text: str, width: int = 0) -> str:
    """Escapes `text` so that it is not parsed as mathtext, and wraps it at a nonzero `width`."""
    if width:
        text = textwrap.fill(text, width)
    return text.replace("$", r"\$")


def count_lines(labels: Iterable[str]) -> int:
    """Returns the largest line count among `labels`."""
    return max(label.count("\n") for label in labels) + 1


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """Maps each distinct name to a color, cycling through `PALETTE`."""
    return dict(zip(dict.fromkeys(names), itertools.cycle(PALETTE), strict=False))


def get_source_style(index: int) -> dict[str, Any]:
    """Returns the keyword arguments of a source's patches. Repeated colors are hatched."""
    cycle, color_index = divmod(index, len(SOURCE_PALETTE))
    hatch = _HATCHES[cycle % len(_HATCHES)]
    color = SOURCE_PALETTE[color_index]
    return {"facecolor": color, "hatch": hatch, "edgecolor": GRAY, "linewidth": 0}


def owns_figure(canvas: Canvas) -> bool:
    """Returns whether the figure may be resized and laid out: not if the caller passed axes."""
    return canvas is None or isinstance(canvas, Figure)


def make_panels(
    panel_count: int, height_inches: float, canvas: Canvas, max_columns: int = 3
) -> np.ndarray:
    """Returns a flat array of `panel_count` axes: those in `canvas`, or a new grid.

    Args:
        panel_count: The number of axes.
        height_inches: The height of one row of a new grid.
        canvas: Where to draw.
        max_columns: The largest number of columns in a new grid.
    """
    row_count = math.ceil(panel_count / max_columns)
    column_count = math.ceil(panel_count / row_count)
    if canvas is None:
        from matplotlib import pyplot

        width_inches = min(5 + 2 * column_count, 11)
        canvas = pyplot.figure(figsize=(width_inches, 1.3 * height_inches * row_count))
    elif isinstance(canvas, Figure):
        canvas.set_size_inches(FIGURE_WIDTH_INCHES, height_inches * row_count)
    if isinstance(canvas, Figure):
        canvas.set_layout_engine("constrained", w_pad=0.06, h_pad=0.05)
        canvas = [
            canvas.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
        ]
    axes = np.ravel(np.array(canvas, object))[:panel_count]
    if len(axes) < panel_count:
        raise InputError(
            f"This figure has {panel_count} panels, but ax has {len(axes)} axes. "
            "Pass one for each panel, or omit ax."
        )
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def is_bottom_panel(ax: Axes, axes: np.ndarray) -> bool:
    """Returns whether no panel lies below `ax` in `axes`, a grid from `make_panels`."""
    _, column_count, index, _ = ax.get_subplotspec().get_geometry()  # type: ignore[union-attr]
    return index + column_count >= len(axes)


def format_curve_axes(ax: Axes, x_title: str, y_title: str) -> None:
    """Formats axes whose curves are drawn. Both titles are escaped."""
    ax.set(xlabel=x_title, ylabel=y_title, xlim=(0, ax.dataLim.x1 if ax.dataLim.x1 > 0 else 1))
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10]))
    if ax.dataLim.x1 >= 1000:
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))


def add_legend(ax: Axes, handles: Mapping[str, Artist], **options: Any) -> None:
    """Adds a legend of `handles`, which are keyed by unescaped label."""
    labels = [escape_label(name, LEGEND_WIDTH) for name in handles]
    ax.legend(list(handles.values()), labels, frameon=False, **options)


def add_shared_legend(
    axes: np.ndarray, handles: Mapping[str, Artist], canvas: Canvas, side: str = "lower"
) -> None:
    """Adds one legend on a `side` of all panels, or inside the last if the caller passed axes."""
    if not handles:
        return
    if not owns_figure(canvas):
        add_legend(axes[-1], handles)
        return
    figure = axes[0].figure
    labels = [escape_label(name, 90) for name in handles]
    max_columns = max(118 // (max(map(len, labels)) + 7), 1)
    row_count = math.ceil(len(labels) / max_columns)
    column_count = math.ceil(len(labels) / row_count)  # Balances the rows.
    figure.legend(
        handles.values(),
        labels,
        loc=f"outside {side} center",
        ncols=column_count,
        frameon=False,
        columnspacing=1.2,
        handletextpad=0.5,
    )
    line_count = len(labels) + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.17 * math.ceil(line_count / column_count))
