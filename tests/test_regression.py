import numpy as np
import pytest
from sklearn.linear_model import Ridge

from jaxtransfer.regression import L2_PENALTY, fit_ridge_regression


@pytest.mark.parametrize("shape", [(40, 5), (5, 40)])
def test_ridge_regression_matches_scikit_learn(shape):
    rng = np.random.default_rng(0)
    x = rng.normal(3, 2, shape)
    y = rng.normal(1, 1, (shape[0], 2))
    reference = Ridge(alpha=L2_PENALTY * len(x) * x.var(axis=0).mean()).fit(x, y)
    weights, intercept = fit_ridge_regression(x, y)
    np.testing.assert_allclose(weights, reference.coef_.T)
    np.testing.assert_allclose(intercept, reference.intercept_)
