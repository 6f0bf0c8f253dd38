"""Adjusts transferred units after a graft. Each function returns new parameters for one layer."""

import numpy as np

from jaxtransfer.pytrees import Params
from jaxtransfer.regression import fit_ridge_regression


def refit_linear_layer(
    layer: Params,
    units: np.ndarray,
    input_mask: np.ndarray,
    inputs: np.ndarray,
    residuals: np.ndarray,
) -> Params:
    """Adds a ridge regression fit of `residuals` to the weights and biases of `units`.

    Args:
        layer: The parameters, with a `kernel` and a `bias`.
        units: The indices of the units to refit.
        input_mask: True for the indices of the kernel's input axis whose weights may change.
        inputs: `[samples, fan_in]`: the value that each weight of a unit multiplies.
        residuals: `[samples, len(units)]`: the expected outputs minus the current ones.

    Returns:
        The layer's new parameters.
    """
    kernel = np.array(layer["kernel"])
    bias = np.array(layer["bias"])
    flat_kernel = kernel.reshape(-1, kernel.shape[-1])  # A view: writes reach `kernel`.
    rows = np.flatnonzero(np.tile(input_mask, len(flat_kernel) // len(input_mask)))
    kernel_update, bias_update = fit_ridge_regression(inputs[:, rows], residuals)
    flat_kernel[rows[:, None], units] += kernel_update
    bias[units] += bias_update
    return layer | {"kernel": kernel, "bias": bias}


def refit_norm(
    layer: Params, units: np.ndarray, outputs: np.ndarray, expected_outputs: np.ndarray
) -> Params:
    """Refits the LayerNorm scale and bias of `units` by linear regression, unit by unit.

    Args:
        layer: The parameters, with a `norm_scale` and a `norm_bias`.
        units: The indices of the units to refit.
        outputs: `[samples, len(units)]`: their current outputs.
        expected_outputs: The regression targets, of the same shape.

    Returns:
        The layer's new parameters.
    """
    scale = np.array(layer["norm_scale"])
    bias = np.array(layer["norm_bias"])
    mean = outputs.mean(axis=0)
    expected_mean = expected_outputs.mean(axis=0)
    x = outputs - mean
    y = expected_outputs - expected_mean
    damping = 1e-6 * len(x)  # Gives a unit with constant output a slope of one.
    slope = ((x * y).sum(axis=0) + damping) / ((x * x).sum(axis=0) + damping)
    scale[units] *= slope
    bias[units] = slope * (bias[units] - mean) + expected_mean
    return layer | {"norm_scale": scale, "norm_bias": bias}


def shrink_and_perturb(
    layer: Params,
    random_layer: Params,
    transferred_mask: np.ndarray,
    shrink: float,
    perturb: float = 0.0,
) -> Params:
    """Applies shrink-and-perturb (Ash and Adams 2020) to the transferred units.

    Args:
        layer: The parameters. Only `kernel` and `bias` change.
        random_layer: Randomly initialized parameters of the same shapes.
        transferred_mask: `[outputs]`: true for the transferred units.
        shrink: The factor on `layer`.
        perturb: The factor on `random_layer`.

    Returns:
        The layer's new parameters.
    """
    new_layer = dict(layer)
    for name in layer.keys() & {"kernel", "bias"}:
        perturbed = shrink * layer[name] + perturb * random_layer[name]
        new_layer[name] = np.where(transferred_mask, perturbed, layer[name])
    return new_layer
