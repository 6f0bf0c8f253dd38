"""The horizontal axis of a sweep, whose values may be numbers, names, or both."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from jaxtransfer.analysis import naming
from jaxtransfer.analysis.labels import ALPHA
from jaxtransfer.plotting.theme import Theme

_MIN_LOG_RATIO = 10
_MAX_NUMBER_TICKS = 5
_CHARACTERS_PER_INCH = 8
_NAME_WIDTH = 16


class ValueAxis:
    """Positions numbers on a linear or a logarithmic scale, and names to their right.

    Attributes:
        numbers: The numeric values, in increasing order.
        names: The other values.
        positions: The coordinate of each number, and then of each name.
        cells: The left and right edge of each value's interval, `[values, 2]`. Those of numbers
            extend halfway to their neighbors.
    """

    def __init__(self, key: str, sorted_values: Sequence[str]) -> None:
        numbers = map(naming.parse_number, sorted_values)
        self.numbers = [number for number in numbers if number is not None]
        self.names = sorted_values[len(self.numbers) :]
        self._is_alpha = key == ALPHA
        self._is_log = not self._is_alpha and _is_geometric(self.numbers)
        x = np.log10(self.numbers) if self._is_log else np.array(self.numbers)
        if len(x) > 1:
            self._name_spacing = np.ptp(x) / 5
            margin = np.ptp(x) / 40
        else:
            self._name_spacing = 1.0
            margin = 0.4
        name_x = x[-1:].sum() + self._name_spacing * np.arange(1, len(self.names) + 1)
        edges = np.concatenate([x[:1] - margin, (x[1:] + x[:-1]) / 2, x[-1:] + margin])
        number_cells = np.column_stack([edges[:-1], edges[1:]])
        name_cells = np.add.outer(name_x, self._name_spacing * np.array([-0.4, 0.4]))
        self._linear_positions = np.concatenate([x, name_x])
        self.positions = np.concatenate([self.numbers, self._to_coordinates(name_x)])
        self.cells = self._to_coordinates(np.concatenate([number_cells, name_cells]))

    @property
    def limits(self) -> np.ndarray:
        return np.array([self.cells[0, 0], self.cells[-1, 1]])

    def get_dodged_positions(self, index: int, count: int) -> np.ndarray:
        """Returns `positions`, shifted for the `index`-th of `count` adjacent error bars."""
        shift = 0.6 * self._name_spacing * ((index + 0.5) / count - 0.5)
        return self._to_coordinates(self._linear_positions + shift)

    def format_ticks(self, ax: Axes, theme: Theme) -> None:
        """Sets the scale, the limits and the ticks of `ax`."""
        if self._is_log:
            ax.set_xscale("log")
            ax.xaxis.set_minor_locator(ticker.NullLocator())
        numbers = self._select_number_ticks()
        labels = [f"{number:g}" for number in numbers]
        labels += [theme.format_title(name, _NAME_WIDTH) for name in self.names]
        ax.set_xticks([*numbers, *self.positions[len(self.numbers) :]], labels)
        ax.set_xlim(*self.limits)
        width_inches = ax.bbox.width / ax.figure.dpi
        if sum(map(len, labels)) > _CHARACTERS_PER_INCH * width_inches:
            for label in ax.get_xticklabels()[len(numbers) if self._is_alpha else 0 :]:
                label.set(rotation=35, ha="right", rotation_mode="anchor")

    def _select_number_ticks(self) -> list[float]:
        if self._is_alpha and len(self.numbers) > 2:
            return [self.numbers[0], (self.numbers[0] + self.numbers[-1]) / 2, self.numbers[-1]]
        return self.numbers[:: math.ceil(len(self.numbers) / _MAX_NUMBER_TICKS) or 1]

    def _to_coordinates(self, x: np.ndarray) -> np.ndarray:
        return 10**x if self._is_log else x


def _is_geometric(numbers: Sequence[float]) -> bool:
    """Returns whether increasing `numbers` are more evenly spaced on a logarithmic scale.

    >>> _is_geometric([1e-4, 3e-4, 1e-3]), _is_geometric([0.1, 0.5, 1.0])
    (True, False)
    """
    if len(numbers) < 3 or not 0 < numbers[0] <= numbers[-1] / _MIN_LOG_RATIO:
        return False
    log_gaps = np.diff(np.log(numbers))
    gaps = np.diff(numbers)
    return bool(log_gaps.std() / log_gaps.mean() < gaps.std() / gaps.mean())
