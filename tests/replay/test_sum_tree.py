import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxtransfer.replay import SumTree

sample_tree = jax.jit(SumTree.sample, static_argnums=2)


def test_samples_follow_priorities_after_many_updates():
    """Priorities span 1e-6 to 1e3, indices repeat, and half of the leaves are never written."""
    rng = np.random.default_rng(0)
    shape = (1000, 100)
    rows = rng.integers(300, size=shape)
    envs = rng.integers(3, size=shape)
    priorities = np.float32(10 ** rng.uniform(-6, 3, shape) * (rng.random(shape) > 0.1))
    tree, _ = jax.lax.scan(
        lambda tree, batch: (tree.set_priorities(*batch), None),
        SumTree.from_priorities(jnp.zeros((600, 3))),
        (rows, envs, priorities),
    )

    # Each leaf holds one of the priorities from the last batch that wrote it.
    leaves = np.asarray(tree.get_priorities(600), np.float64)
    candidates = {}
    for batch in zip(rows, envs, priorities, strict=True):
        batch_candidates = {}
        for row, env, priority in zip(*batch, strict=True):
            batch_candidates.setdefault((row, env), []).append(priority)
        candidates |= batch_candidates
    assert all(leaves[index] in values for index, values in candidates.items())
    rebuilt_tree = SumTree.from_priorities(tree.get_priorities(600))
    for level, rebuilt_level in zip(tree.levels, rebuilt_tree.levels, strict=True):
        np.testing.assert_allclose(level, rebuilt_level, rtol=1e-6)

    sample_count = 200_000
    rows, envs, probabilities = jax.device_get(sample_tree(tree, jax.random.key(0), sample_count))
    counts = np.zeros_like(leaves)
    np.add.at(counts, (rows, envs), 1)
    assert not counts[leaves == 0].any()
    expected = leaves / leaves.sum()
    np.testing.assert_allclose(probabilities, expected[rows, envs], rtol=1e-5)

    def merge_rare_bins(values):
        rare = expected <= 1e-4
        return [*values[~rare], values[rare].sum()]

    result = stats.chisquare(merge_rare_bins(counts), merge_rare_bins(sample_count * expected))
    assert result.pvalue > 0.001


@pytest.mark.parametrize("row_count", [1, 16, 17, 257])
def test_sample_always_returns_only_nonzero_leaf(row_count):
    tree = SumTree.from_priorities(jnp.zeros((row_count, 2)).at[row_count - 1, 1].set(1e-6))
    samples = np.stack(sample_tree(tree, jax.random.key(0), 50), axis=1)
    assert (samples == [row_count - 1, 1, 1]).all()
