import numpy as np
import pytest

from jaxtransfer.selection.mixing_weights import compute_mixing_weights
from jaxtransfer.surgery.planners import apportion_units


@pytest.mark.parametrize("seed", range(20))
def test_apportion_units_preserves_total_and_order_of_mixing_weights(seed):
    rng = np.random.default_rng(seed)
    distances = np.sort(rng.choice([0, 0.2, 0.2, 0.7, 1], rng.integers(1, 90)))
    weights = compute_mixing_weights(distances.tolist())
    assert sum(weights) == pytest.approx(1)
    assert weights == sorted(weights, reverse=True)
    total = int(rng.integers(1, 70))
    counts = apportion_units(total, weights, limits=[99] * len(weights))
    assert sum(counts) == total
    assert counts == sorted(counts, reverse=True)
