import jax
import numpy as np

from tests.networks.factories import VECTOR_SPEC, build_network
from tests.support import perturb_params

STATES = np.random.default_rng(0).standard_normal((5, 1, 3), np.float32)


def apply_dense(x, layer):
    return x @ layer["kernel"] + layer["bias"]


def test_dueling_head_adds_centered_advantages_to_value():
    network = build_network(VECTOR_SPEC, kind="quantile", atoms=2, hidden=0, dueling=True)
    params = perturb_params(network.init(0), seed=0)
    advantages = apply_dense(STATES, params["head"]["output"]).reshape(5, 6, 2)
    value = apply_dense(STATES, params["head"]["value_output"])
    expected = value + advantages - advantages.mean(axis=1, keepdims=True)
    output = network.predict(params, STATES)
    np.testing.assert_allclose(output.atoms, expected, atol=1e-5)
    np.testing.assert_allclose(output.action_values, expected.mean(axis=-1), atol=1e-5)
    assert output.fractions[0].tolist() == [0.25, 0.75]


def test_implicit_head_multiplies_features_by_cosine_embedding():
    network = build_network(VECTOR_SPEC, kind="implicit", atoms=4, hidden=0, cosines=3)
    params = perturb_params(network.init(0), seed=0)
    output = network.predict(params, STATES, fractions=jax.random.key(0))
    cosines = np.cos(np.pi * np.asarray(output.fractions)[..., None] * [1, 2, 3])
    embeddings = np.maximum(apply_dense(cosines, params["head"]["embedding"]), 0)
    expected = apply_dense(STATES * embeddings, params["head"]["output"]).swapaxes(1, 2)
    np.testing.assert_allclose(output.atoms, expected, atol=1e-5)
    assert len(np.unique(output.fractions)) == 20
