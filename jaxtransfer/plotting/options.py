"""The options that all figures of results have in common."""

import dataclasses
import numbers
from collections.abc import Mapping

from jaxtransfer.analysis import curves
from jaxtransfer.errors import InputError, make_unknown_name_error

BANDS = {
    "range": "from the lowest seed to the highest",
    "ci": "by its 95% confidence interval",
    "sem": "by one standard error on each side",
    "std": "by one standard deviation on each side",
    "none": "",
}
"""The description of each band around a mean, for a caption."""

AXIS_TITLES = {"steps": "Agent steps", "frames": "Frames", "time": "Wall time"}


@dataclasses.dataclass(frozen=True)
class PlotOptions:
    """A figure ignores the options that do not apply to it, so one set serves a whole article.

    Attributes:
        band: The spread over seeds: `range`, `ci`, `sem`, `std` or `none`. By default, `range` for
            learning curves and `ci` for sweeps. An aggregate has its interval, unless it is `none`.
        smoothing: The window of a trailing mean, as a fraction of the budget. By default, 0.1 for
            training curves, and 0 for evaluation curves.
        axis: The horizontal axis of curves: `steps`, `frames` or `time`.
        labels: Replacements for an arm's name, or for whole words of any label or axis title.
    """

    band: str | None = None
    smoothing: float | None = None
    axis: str = "steps"
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.band is not None and self.band not in list(BANDS):
            raise make_unknown_name_error("band", str(self.band), BANDS)
        if self.axis not in list(AXIS_TITLES):
            raise make_unknown_name_error("axis", str(self.axis), AXIS_TITLES)
        smoothing = 0 if self.smoothing is None else self.smoothing
        if not (isinstance(smoothing, numbers.Real) and 0 <= float(smoothing) <= 1):
            raise InputError(f"smoothing={smoothing!r} must be a fraction of the budget, 0 to 1.")
        is_mapping = isinstance(self.labels, Mapping)
        if not is_mapping or not all(
            old and isinstance(old, str) and isinstance(new, str)
            for old, new in self.labels.items()
        ):
            raise InputError(f"labels={self.labels!r} must map each old text to a new one.")

    def get_smoothing(self, kind: curves.CurveKind) -> float:
        """Returns the smoothing of learning curves of this `kind`."""
        if self.smoothing is not None:
            return self.smoothing
        return curves.WINDOW_SIZE / curves.POINT_COUNT if kind == "training" else 0


def count_smoothing_points(smoothing: float, point_count: int = curves.POINT_COUNT) -> int:
    """Returns the length of the trailing mean on a grid of `point_count` points."""
    return max(round(smoothing * point_count), 1)
