import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtransfer.config.network import DenseConfig, StandardizeConfig
from jaxtransfer.networks import layers
from tests.support import perturb_params

INPUTS = np.arange(12.0).reshape(2, 6)


def init_dense(noise_scale, **options):
    config = DenseConfig(relu=False, **options)
    module = layers.Dense(config, layers.make_initializer("he"), noise_scale)
    return module, perturb_params(module.init(jax.random.key(0), jnp.ones((1, 6))), seed=0)


def apply_with_noise(module, variables, x, seed):
    def apply_layer(layer):
        [noise] = layers.sample_noise([layer], [x.shape[-1]])
        return layer(x, noise)

    return module.apply(variables, rngs={"noise": jax.random.key(seed)}, method=apply_layer)


def test_dense_noise_is_outer_product_of_independent_factors():
    module, variables = init_dense(0.5, units=6)
    variables = jax.tree.map(np.zeros_like, variables)
    variables["params"]["kernel_sigma"] += 1

    def sample_noise(seed):
        return np.asarray(apply_with_noise(module, variables, np.eye(6), seed))

    noise = sample_noise(0)
    assert np.linalg.matrix_rank(noise, tol=1e-5) == 1
    assert not np.allclose(noise, noise.T, atol=0.1)
    assert not np.allclose(noise, sample_noise(1), atol=0.1)


def test_dense_is_deterministic_without_noise_key_or_with_zero_sigma():
    module, variables = init_dense(0.5, units=3)
    params = variables["params"]
    expected = INPUTS @ params["kernel"] + params["bias"]
    np.testing.assert_allclose(module.apply(variables, INPUTS), expected, rtol=1e-5)
    params["kernel_sigma"][:] = 0
    params["bias_sigma"][:] = 0
    actual = apply_with_noise(module, variables, INPUTS, seed=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_dense_normalizes_each_group_separately():
    module, variables = init_dense(0, units=5, norm=(2, 3))
    params = variables["params"]
    groups = np.split(INPUTS @ params["kernel"] + params["bias"], [2], axis=1)
    standardized = np.hstack([(y - y.mean(1)[:, None]) / y.std(1)[:, None] for y in groups])
    expected = standardized * params["norm_scale"] + params["norm_bias"]
    np.testing.assert_allclose(module.apply(variables, INPUTS), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_spectral_norm_equals_largest_singular_value(seed):
    kernel = np.random.default_rng(seed).standard_normal((3, 3, 32, 32), np.float32)
    expected = np.linalg.norm(kernel.reshape(-1, 32), 2)
    assert jax.jit(layers.spectral_norm)(kernel) == pytest.approx(expected, rel=2e-3)


def test_adaptive_max_pool_uses_overlapping_windows():
    row = np.array([1, 9, 5, 7, 0.0]).reshape(1, 1, 5, 1)
    assert layers.adaptive_max_pool(row, 3)[0, 0, :, 0].tolist() == [9, 9, 7]
    row = np.array([9, 1, 5, 2, 0.0]).reshape(1, 1, 5, 1)
    assert layers.adaptive_max_pool(row, 3)[0, 0, :, 0].tolist() == [9, 5, 2]


def test_strip_max_pool_returns_column_maxima_then_row_maxima():
    image = np.array([[1, 7, 2], [5, 0, 3.0]]).reshape(1, 2, 3, 1)
    assert layers.strip_max_pool(image)[0, :, 0].tolist() == [5, 7, 3, 7, 5]


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu", [0, 2]),
        ("tanh", [-0.761594, 0.964028]),
        ("elu", [-0.632121, 2]),
        ("gelu", [-0.158655, 1.954500]),
        ("leaky_relu", [-0.01, 2]),
        ("mish", [-0.303401, 1.943959]),
        ("selu", [-1.111331, 2.101402]),
        ("sigmoid", [0.268941, 0.880797]),
        ("silu", [-0.268941, 1.761594]),
    ],
)
def test_dense_applies_activation_and_traces_its_magnitude(activation, expected):
    module = layers.Dense(DenseConfig(units=2, activation=activation), jax.nn.initializers.zeros)
    params = {"kernel": np.eye(2, dtype=np.float32), "bias": np.zeros(2, np.float32)}
    actual, variables = module.apply({"params": params}, np.float32([[-1, 2]]), mutable="traces")
    np.testing.assert_allclose(actual[0], expected, atol=2e-6)
    [trace] = variables["traces"]["trace"]
    np.testing.assert_allclose(trace.magnitudes[0], np.abs(expected), atol=2e-6)


def test_standardize_inputs_clips_after_scaling():
    config = StandardizeConfig(mean=(1, -2, 0), std=(2, 0.5, 0.1), clip=5)
    actual = layers.standardize_inputs(jnp.array([[4.0, -3.0, -1.0]]), config)
    np.testing.assert_allclose(actual, [[1.5, -2, -5]])
