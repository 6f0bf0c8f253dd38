"""The two terms of Eq. 17 of the paper. Both lie in [0, 1], and lower means more similar."""

from collections.abc import Set

import numpy as np


def feature_distance(source: np.ndarray, target: np.ndarray) -> float | None:
    """Computes the feature distance, a reconstruction of Eq. 18.

    A unit's distance is the 1-D Wasserstein distance between its two samples, divided by its range
    over both.

    >>> feature_distance(np.array([[0.0], [2.0]]), np.array([[1.0], [4.0]]))
    0.375

    Args:
        source: `[states, units]`: the source network's features on its own game.
        target: `[states, units]`: its features on the target. The number of states may differ.

    Returns:
        The mean distance of the units that are not constant, or None if all are constant.
    """
    features = np.concatenate([source, target]).astype(np.float64)
    ranges = np.ptp(features, axis=0)
    is_varying = ranges > 1e-6 * np.abs(features).max(axis=0)  # Above float32's rounding error.
    if not is_varying.any():
        return None
    # The distance is the area between the two quantile functions, which step at `edges`.
    edges = np.union1d(*(np.arange(len(sample) + 1) / len(sample) for sample in (source, target)))
    midpoints = (edges[1:] + edges[:-1]) / 2
    differences = _compute_quantiles(source, midpoints) - _compute_quantiles(target, midpoints)
    wasserstein = np.diff(edges) @ np.abs(differences)
    return float(np.mean(wasserstein[is_varying] / ranges[is_varying]))


def action_distance(source: Set[str], target: Set[str], union: Set[str]) -> float:
    """Computes the action distance, a reconstruction of Eq. 19.

    >>> action_distance({"NOOP", "FIRE"}, {"NOOP", "UP"}, {"NOOP", "FIRE", "UP", "DOWN"})
    0.5

    Args:
        source: The names of the source's actions.
        target: The names of the target's actions.
        union: The actions of the target and of all candidate sources.

    Returns:
        The size of the symmetric difference of `source` and `target`, over that of `union`.
    """
    return len(source ^ target) / len(union)


def _compute_quantiles(sample: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.sort(sample, axis=0)[(probabilities * len(sample)).astype(int)]
