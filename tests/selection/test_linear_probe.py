import numpy as np
import pytest

from jaxtransfer.selection.linear_probe import (
    DISCOUNT,
    compute_discounted_returns,
    compute_probe_r2,
)


@pytest.mark.parametrize("seed", range(5))
def test_discounted_returns_match_naive_sum(seed):
    rng = np.random.default_rng(seed)
    rewards = rng.integers(-1, 2, (30, 3))
    ends = rng.random((30, 3)) < 0.15

    def compute_return(start, env):
        stop = next((t for t in range(start, 30) if ends[t, env]), 29)
        return sum(DISCOUNT**k * r for k, r in enumerate(rewards[start + 1 : stop + 1, env]))

    expected = [[compute_return(t, env) for env in range(3)] for t in range(30)]
    np.testing.assert_allclose(compute_discounted_returns(rewards, ends), expected, atol=1e-12)


def test_probe_r2_is_explained_variance_at_any_feature_scale():
    observed, unobserved, noise = np.random.default_rng(0).normal(size=(3, 2000, 4))
    features = np.stack([observed, noise], axis=-1)
    returns = observed + unobserved
    r2 = compute_probe_r2(features, returns)
    assert r2 == pytest.approx(0.5, abs=0.03)
    assert compute_probe_r2(1e3 * features + 7, returns) == pytest.approx(r2)


def test_probe_r2_is_zero_for_features_that_only_identify_time_segments():
    """A probe fitted on the same environment would memorize the return of each segment."""
    segments = np.arange(4 * 120).reshape(4, 120).T // 10
    returns = np.random.default_rng(0).normal(size=48)[segments]
    assert compute_probe_r2(np.eye(48)[segments], returns) == 0


@pytest.mark.parametrize("value", [0, np.nan])
def test_probe_r2_is_zero_for_degenerate_features_or_returns(value):
    features = np.random.default_rng(0).normal(size=(50, 4, 3))
    assert compute_probe_r2(np.full_like(features, value), features[..., 0]) == 0
    assert compute_probe_r2(features, np.zeros((50, 4))) == 0
