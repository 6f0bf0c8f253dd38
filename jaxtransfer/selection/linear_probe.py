"""A linear probe, which measures how well a network's features predict discounted returns."""

import numpy as np

from jaxtransfer.regression import fit_ridge_regression

DISCOUNT = 0.95

TAIL_STEPS = 20
"""The final steps of a trajectory that the probe omits, because their returns are truncated."""


def compute_discounted_returns(rewards: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Computes the discounted return of each state, up to the end of its life or episode.

    >>> rewards = np.array([7.0, 0.0, 1.0, 5.0])
    >>> compute_discounted_returns(rewards, ends=np.array([0, 0, 1, 0], bool)).tolist()
    [0.95, 1.0, 0.0, 0.0]

    Args:
        rewards: `[time, ...]`: the reward of the transition into each state.
        ends: `[time, ...]`: whether that transition ended a life or an episode.

    Returns:
        `[time, ...]`: the discounted sum of the rewards after each state.
    """
    returns = np.zeros(rewards.shape)
    for t in reversed(range(len(rewards) - 1)):
        returns[t] = ~ends[t] * (rewards[t + 1] + DISCOUNT * returns[t + 1])
    return returns


def compute_probe_r2(features: np.ndarray, returns: np.ndarray) -> float:
    """Computes the cross-validated R² of a ridge regression from `features` to `returns`.

    Consecutive states are strongly correlated, so each fold holds out one entire environment.

    Args:
        features: `[time, environments, units]`.
        returns: `[time, environments]`.

    Returns:
        The R², clipped below at 0. It is 0 if `returns` are constant or a feature is not finite.
    """
    features = features[:-TAIL_STEPS]
    returns = returns[:-TAIL_STEPS]
    if not (np.ptp(returns) and np.isfinite(features).all()):
        return 0.0
    residuals = []
    for held_out in range(returns.shape[1]):
        train_returns = np.delete(returns, held_out, axis=1).ravel()
        train_features = np.delete(features, held_out, axis=1).reshape(train_returns.size, -1)
        weights, intercept = fit_ridge_regression(train_features, train_returns)
        predictions = features[:, held_out] @ weights + intercept
        residuals.append(predictions - returns[:, held_out])
    r2 = 1 - np.mean(np.square(residuals)) / returns.var()
    return max(float(r2), 0.0)
