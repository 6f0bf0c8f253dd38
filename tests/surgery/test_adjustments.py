import numpy as np
import pytest

from jaxtransfer.surgery import adjustments


@pytest.mark.parametrize("sample_count", [4, 4000])
def test_refit_linear_layer_fits_residuals_with_unmasked_inputs_only(sample_count):
    inputs = np.random.default_rng(0).normal(1, size=(sample_count, 2 * 6))
    layer = {"kernel": np.zeros((2, 1, 6, 3)), "bias": np.zeros(3)}
    input_mask = np.arange(6) > 0
    residuals = (2 * inputs[:, 1] - inputs[:, 8] + 3)[:, None]
    refitted = adjustments.refit_linear_layer(layer, np.array([1]), input_mask, inputs, residuals)
    outputs = inputs @ refitted["kernel"].reshape(12, 3) + refitted["bias"]
    assert np.mean((outputs[:, 1:2] - residuals) ** 2) < 0.02 * residuals.var()
    for unchanged in (outputs[:, [0, 2]], refitted["kernel"][:, :, 0], layer["bias"]):
        assert not unchanged.any()


def test_shrink_and_perturb_changes_only_transferred_weights():
    layer = {"kernel": np.array([[2.0, 2.0]]), "bias": np.array([4.0, 4.0]), "norm_scale": 1}
    random_layer = {"kernel": np.array([[10.0, 10.0]]), "bias": np.zeros(2)}
    transferred_mask = np.array([True, False])
    result = adjustments.shrink_and_perturb(layer, random_layer, transferred_mask, 0.5, 0.25)
    assert result["kernel"].tolist() == [[3.5, 2]]
    assert result["bias"].tolist() == [2, 4]
    assert result["norm_scale"] == 1
