"""Ridge regression, for refitting transferred layers and for the linear probe."""

import numpy as np
import scipy.linalg

L2_PENALTY = 0.1
"""A fraction of the inputs' mean variance, so the fit is invariant to the inputs' scale."""


def fit_ridge_regression(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fits `x @ weights + intercept` to `y` by least squares with an L2 penalty on `weights`.

    Args:
        x: Inputs, `[samples, features]`.
        y: Targets, `[samples]` or `[samples, outputs]`.

    Returns:
        `weights` and `intercept`. The weights are zero if `x` is constant.
    """
    sample_count, feature_count = x.shape
    x_mean = x.mean(axis=0)
    y_mean = y.mean(axis=0)
    x = x - x_mean
    y = y - y_mean
    use_primal = sample_count >= feature_count  # Solve with the smaller Gram matrix.
    gram = (x.T @ x if use_primal else x @ x.T).astype(np.float64)
    trace = np.trace(gram)
    if not trace:
        return np.zeros((feature_count, *y.shape[1:])), y_mean
    gram[np.diag_indices_from(gram)] += L2_PENALTY * trace / feature_count
    if use_primal:
        weights = scipy.linalg.solve(gram, x.T @ y, assume_a="pos")
    else:
        weights = x.T @ scipy.linalg.solve(gram, y, assume_a="pos")
    return weights, y_mean - x_mean @ weights
