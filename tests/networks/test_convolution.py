import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtransfer.networks.convolution import LazyInputs, convolve
from tests.platforms import run_as_platform


@pytest.mark.parametrize(("platform", "center"), [("cpu", False), ("cpu", True), ("gpu", True)])
@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 4), (4, 2), (3, 3), (3, 2), (1, 1)])
def test_convolve_matches_lax_outputs_and_gradients(size, stride, padding, platform, center):
    rng = np.random.default_rng(0)
    states = rng.integers(256, size=(2, 3, 14, 17), dtype=np.uint8)
    kernel = rng.standard_normal((size, size, 3, 5), np.float32)
    offset = states[:, -1:].mean((2, 3), keepdims=True) if center else 0
    images = (np.float32(states - offset) * 2 / 255).transpose(0, 2, 3, 1)

    def convolve_with_lax(x, kernel):
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def compute_output_and_gradients(function):
        y, pullback = jax.vjp(function, images, kernel)
        cotangent = jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape)
        x_grad, kernel_grad = pullback(cotangent)
        return {"y": y, "x_grad": x_grad, "kernel_grad": kernel_grad}

    def compute_all_variants():
        inputs = LazyInputs(jnp.asarray(states), 2.0, center)
        functions = (
            convolve_with_lax,
            lambda x, kernel: convolve(x, kernel, stride, padding),
            lambda _, kernel: convolve(inputs, kernel, stride, padding),
        )
        return [compute_output_and_gradients(function) for function in functions]

    expected, from_float32, from_uint8 = run_as_platform(platform, compute_all_variants)
    for name in ("y", "x_grad", "kernel_grad"):
        np.testing.assert_allclose(from_float32[name], expected[name], atol=2e-4, err_msg=name)
    for name in ("y", "kernel_grad"):
        np.testing.assert_allclose(from_uint8[name], expected[name], atol=2e-4, err_msg=name)
