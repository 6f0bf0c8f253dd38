import numpy as np
import pytest

from jaxtransfer.surgery import unit_scores


def compute_reference_entropy(maps):
    total = np.zeros(maps.shape[-1])
    for state_maps in np.maximum(maps, 0):
        for unit in range(maps.shape[-1]):
            feature_map = state_maps[..., unit]
            counts, _ = np.histogram(feature_map / (feature_map.max() or 1), 100, (0, 1))
            probabilities = counts[counts > 0] / feature_map.size
            total[unit] -= np.sum(probabilities * np.log2(probabilities))
    return total / len(maps)


@pytest.mark.parametrize("seed", range(3))
def test_entropy_matches_naive_histogram(seed):
    maps = np.random.default_rng(seed).normal(size=(7, 9, 11, 5))
    maps[..., 0] = -1  # Inactive on all states.
    maps[:3, ..., 1] = 0  # Inactive on some states.
    entropies = unit_scores.entropy(maps)
    np.testing.assert_allclose(entropies, compute_reference_entropy(maps), atol=1e-12)
    np.testing.assert_allclose(unit_scores.entropy(8 * maps), entropies)
    assert entropies[0] == 0


def test_control_scores_match_known_values():
    activations = np.array([[0.0, 1.0], [2.0, 1.0]])
    kernel = np.array([[3.0, 0.0], [4.0, 6.0]])

    def compute_importance(name, seed=0):
        return unit_scores.get_importance_fn(name, seed)(activations, kernel).tolist()

    assert compute_importance("lowest_entropy") == [-1, 0]
    assert compute_importance("weight_norm") == [5, 6]
    assert compute_importance("random", seed=0) == compute_importance("random", seed=0)
    assert compute_importance("random", seed=0) != compute_importance("random", seed=1)


@pytest.mark.parametrize("scale", [1, 100])
def test_find_dormant_is_relative_to_layer_mean(scale):
    activities = scale * np.array([0, 0.02, 0.03, 3.95])
    assert unit_scores.find_dormant_units(activities).tolist() == [True, True, False, False]
