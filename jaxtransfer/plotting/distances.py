"""Plots Eq. 17 of the paper for one target: each source's distance is linear in alpha."""

from matplotlib.axes import Axes

from jaxtransfer.plotting import style
from jaxtransfer.selection import Distances
from jaxtransfer.selection.alpha import DEFAULT_ALPHA

_MAX_LABELED_SOURCES = 6
_UNLABELED_COLOR = "#cccccc"


def plot_distances(
    distances: Distances, alpha: float | str = DEFAULT_ALPHA, *, ax: style.Canvas = None
) -> Axes:
    """Plots each source's distance against alpha, with a thick line where it is the nearest.

    Args:
        distances: The result of `measure`. With more than six sources, those that are not the
            nearest at any alpha are gray.
        alpha: The alpha to mark, together with its nearest source.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes of the plot.
    """
    ranking = distances.rank(alpha)
    nearest_intervals = distances.winners()
    sources = {source.name: source for source in distances.sources}
    if len(sources) <= _MAX_LABELED_SOURCES:
        colors = style.assign_colors(sources)
    else:
        colors = style.assign_colors(name for name, _, _ in nearest_intervals)
    axes: Axes = style.make_panels(1, 2.8, ax)[0]
    handles = {}
    for name in sorted(sources, key=lambda name: name not in colors):
        is_labeled = name in colors
        (line,) = axes.plot(
            [0, 1],
            [sources[name].get_distance(0), sources[name].get_distance(1)],
            color=colors.get(name, _UNLABELED_COLOR),
            linewidth=1.2,
            zorder=2 if is_labeled else 1,
        )
        handles[name if is_labeled else "other sources"] = line
    for name, *endpoints in nearest_intervals:
        values = [sources[name].get_distance(endpoint) for endpoint in endpoints]
        axes.plot(endpoints, values, color=colors[name], linewidth=3.5, solid_capstyle="butt")
    axes.axvline(ranking.alpha, color=style.GRAY, linewidth=0.8, linestyle=":")
    axes.plot(ranking.alpha, ranking.distances[0], "o", color=style.BLACK, clip_on=False, zorder=3)
    title = f"Sources for {distances.game}: {ranking.best} is nearest at {ranking.alpha:.2g}"
    axes.set_title(style.escape_label(title, 80), fontsize="medium")
    axes.set(xlim=(0, 1), ylabel="Distance", xlabel=r"$\alpha$, from actions (0) to features (1)")
    style.add_legend(axes, handles, fontsize="small")
    return axes
