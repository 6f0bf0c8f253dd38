"""The spread of a mean over seeds, and lines that are drawn with it."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from jaxtransfer.analysis import intervals
from jaxtransfer.analysis.intervals import Estimate

BAND_OPACITY = 0.14
LINE_WIDTH = 1.4


def estimate_band(scores: np.ndarray, band: str) -> Estimate:
    """Returns the mean of `scores` `[seeds, ...]`, with the bounds of one of `options.BANDS`.

    >>> tuple(map(float, estimate_band(np.array([1.0, 3.0, 5.0]), "std")))
    (3.0, 1.0, 5.0)
    """
    mean = scores.mean(axis=0)
    if band == "none" or len(scores) < 2:
        return Estimate(mean)
    if band == "range":
        return Estimate(mean, scores.min(axis=0), scores.max(axis=0))
    if band == "ci":
        return intervals.estimate_mean([scores])
    margin = scores.std(axis=0, ddof=1)
    if band == "sem":
        margin = margin / np.sqrt(len(scores))
    return Estimate(mean, mean - margin, mean + margin)


def draw_line_with_band(ax: Axes, x: np.ndarray, estimate: Estimate, **line_style: Any) -> Artist:
    """Draws the values of a pointwise `estimate`, and shades between its bounds if it has any."""
    if not np.isnan(estimate.low).all():
        color = line_style["color"]
        ax.fill_between(x, estimate.low, estimate.high, color=color, alpha=BAND_OPACITY, lw=0)
    return ax.plot(x, estimate.value, linewidth=LINE_WIDTH, **line_style)[0]
