"""Converts the sources' distances to the mixing weights of the `mix` strategy."""

from collections.abc import Sequence

RESOLUTION = 32
"""Weights are rounded to multiples of its inverse, so that close alphas give the same graft."""

_EPSILON = 0.01  # Keeps the inverse of a zero distance finite.


def compute_mixing_weights(distances: Sequence[float]) -> list[float]:
    """Computes mixing weights that are inversely proportional to `distances`.

    >>> compute_mixing_weights([0.09, 0.29])
    [0.75, 0.25]

    Args:
        distances: The distance of each source, nearest first.

    Returns:
        Weights that sum to 1. A distant source's weight may round to 0.
    """
    inverses = [1 / (max(distance, 0) + _EPSILON) for distance in distances]
    total = sum(inverses)
    counts = [round(RESOLUTION * inverse / total) for inverse in inverses]
    if not any(counts):
        # With very many sources every weight rounds to 0, so weight the nearest ones equally.
        counts = [int(index < RESOLUTION) for index in range(len(counts))]
    return [count / sum(counts) for count in counts]
