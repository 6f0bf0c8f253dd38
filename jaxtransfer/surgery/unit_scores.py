"""Measures the importance and the activity of a layer's units on the target's states."""

from collections.abc import Callable

import numpy as np
from scipy import special

BIN_COUNT = 100
DORMANCY_THRESHOLD = 0.025

type UnitImportanceFn = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps a layer's activations `[states, ..., units]` and its kernel to each unit's importance."""


def entropy(activations: np.ndarray) -> np.ndarray:
    """Computes the published measure of kernel importance: the entropy of the feature maps.

    Each feature map is divided by its own maximum, and counted in a histogram of 100 bins. A dense
    unit has no feature map, so its activations over all states are treated as one.

    >>> entropy(np.array([[0.0, 1.0], [2.0, 1.0]])).tolist()
    [1.0, 0.0]

    Args:
        activations: `[states, ..., units]`. Negative values count as zero.

    Returns:
        `[units]`: the mean entropy of each unit's feature maps, in bits.
    """
    unit_count = activations.shape[-1]
    map_count = len(activations) if activations.ndim > 2 else 1
    maps = np.maximum(activations.reshape(map_count, -1, unit_count), 0)
    map_size = maps.shape[1]
    maxima = maps.max(axis=1, keepdims=True)
    divisors = np.where(maxima > 0, maxima, 1)
    bins = np.minimum((maps / divisors * BIN_COUNT).astype(np.intp), BIN_COUNT - 1)
    # Offset the bins of each feature map, so that one `bincount` computes all histograms.
    bins += BIN_COUNT * np.arange(maxima.size).reshape(maxima.shape)
    counts = np.bincount(bins.ravel(), minlength=BIN_COUNT * maxima.size)
    counts = counts.reshape(map_count, unit_count, BIN_COUNT)
    bits_by_count = special.entr(np.arange(map_size + 1) / map_size) / np.log(2)
    return bits_by_count[counts].sum(axis=-1).mean(axis=0)


def compute_activity(activations: np.ndarray) -> np.ndarray:
    """Computes each unit's mean rectified activation.

    Args:
        activations: `[states, ..., units]`.

    Returns:
        `[units]`, in float64.
    """
    rectified = np.maximum(activations, 0).reshape(-1, activations.shape[-1])
    return rectified.mean(axis=0, dtype=np.float64)


def find_dormant_units(activities: np.ndarray) -> np.ndarray:
    """Finds the dormant units of a layer (Sokar et al. 2023).

    Args:
        activities: `[units]`, from `compute_activity`.

    Returns:
        A mask of the units whose activity is at most 2.5% of the layer's mean.
    """
    return activities <= DORMANCY_THRESHOLD * activities.mean()


def get_importance_fn(name: str, seed: int) -> UnitImportanceFn:
    """Looks up an importance function.

    Args:
        name: `entropy`, or one of the controls `lowest_entropy`, `weight_norm` and `random`.
        seed: The seed of `random`.

    Returns:
        A function of a layer's activations and its kernel.
    """
    rng = np.random.default_rng(seed)
    functions: dict[str, UnitImportanceFn] = {
        "entropy": lambda activations, _: entropy(activations),
        "lowest_entropy": lambda activations, _: -entropy(activations),
        "weight_norm": lambda _, kernel: _compute_weight_norms(kernel),
        "random": lambda _, kernel: rng.random(kernel.shape[-1]),
    }
    return functions[name]


def _compute_weight_norms(kernel: np.ndarray) -> np.ndarray:
    return np.linalg.norm(kernel.reshape(-1, kernel.shape[-1]), axis=0)
