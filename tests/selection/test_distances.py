import numpy as np
import pytest
from scipy import stats

from jaxtransfer.selection import feature_distance


@pytest.mark.parametrize("seed", range(5))
def test_feature_distance_matches_scipy_wasserstein(seed):
    rng = np.random.default_rng(seed)
    source = np.maximum(rng.normal(0, 1, (rng.integers(5, 50), 4)), 0)
    target = np.maximum(rng.normal(1, 1, (rng.integers(5, 50), 4)), 0)
    unit_distances = [
        stats.wasserstein_distance(a, b) / np.ptp([*a, *b])
        for a, b in zip(source.T, target.T, strict=True)
    ]
    expected = pytest.approx(np.mean(unit_distances))
    assert feature_distance(source, target) == expected
    # Rescaling units and adding a constant one have no effect.
    rescaled = (np.c_[x * [1, 10, 1e-3, 7], np.ones(len(x))] for x in (source, target))
    assert feature_distance(*rescaled) == expected


def test_feature_distance_attains_its_bounds():
    assert feature_distance(np.zeros((3, 2)), np.ones((3, 2))) == 1
    assert feature_distance(np.eye(3), np.eye(3)[::-1]) == 0


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_feature_distance_is_none_for_constant_features(value):
    features = np.full((3, 2), value)
    assert feature_distance(features, features) is None
