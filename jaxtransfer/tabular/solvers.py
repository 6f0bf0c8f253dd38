"""Dynamic programming and Q-learning for finite MDPs (Sutton and Barto 2018, chapters 4 and 6)."""

import numpy as np

from jaxtransfer.errors import InputError
from jaxtransfer.tabular.mdp import MDP

_TERMINATION_HINT = "With discount=1, every state must lead to a terminal state."


def value_iteration(mdp: MDP, tolerance: float = 1e-10, max_sweeps: int = 100_000) -> np.ndarray:
    """Computes the optimal Q-values by repeated Bellman backups.

    >>> from jaxtransfer.tabular import grid_world
    >>> value_iteration(grid_world()).max(axis=1)[:4].tolist()
    [0.0, -1.0, -2.0, -3.0]

    Args:
        mdp: The MDP to solve.
        tolerance: Iteration stops when no Q-value changes by more than this in one sweep.
        max_sweeps: The maximum number of sweeps over the states.

    Returns:
        Q-values, `[states, actions]`.

    Raises:
        InputError: If the Q-values do not converge within `max_sweeps`.
    """
    q_values = np.zeros(mdp.rewards.shape)
    for _ in range(max_sweeps):
        previous_q_values = q_values
        q_values = mdp.backup(q_values.max(axis=1))
        if np.abs(q_values - previous_q_values).max() <= tolerance:
            return q_values
    raise InputError(
        f"Value iteration did not converge to tolerance={tolerance} in max_sweeps={max_sweeps}. "
        f"{_TERMINATION_HINT}"
    )


def evaluate_policy(mdp: MDP, policy: np.ndarray) -> np.ndarray:
    """Computes the state values of a policy by solving the Bellman equation exactly.

    Args:
        mdp: The MDP in which the policy acts.
        policy: Action probabilities, `[states, actions]`.

    Returns:
        State values, `[states]`.

    Raises:
        InputError: If the Bellman equation is singular.
    """
    policy = policy * ~mdp.terminal[:, None]
    state_transitions = np.einsum("sa,san->sn", policy, mdp.transitions)
    coefficients = np.eye(len(policy)) - mdp.discount * state_transitions
    if np.linalg.matrix_rank(coefficients) < len(coefficients):
        raise InputError(f"The policy has no finite value. {_TERMINATION_HINT}")
    expected_rewards = (policy * mdp.rewards).sum(axis=1)
    return np.linalg.solve(coefficients, expected_rewards)


def policy_iteration(mdp: MDP) -> np.ndarray:
    """Computes an optimal policy by policy iteration from the uniform policy.

    Args:
        mdp: The MDP to solve.

    Returns:
        Action probabilities, `[states, actions]`, uniform over each state's optimal actions.
    """
    policy = np.full(mdp.rewards.shape, 1 / mdp.rewards.shape[1])
    previous_values = np.full(len(policy), -np.inf)
    while True:
        values = evaluate_policy(mdp, policy)
        q_values = mdp.backup(values)
        max_q_values = q_values.max(axis=1, keepdims=True)
        is_greedy = np.isclose(q_values, max_q_values, rtol=1e-12, atol=1e-12)
        policy = is_greedy / is_greedy.sum(axis=1, keepdims=True)
        if np.allclose(values, previous_values, rtol=1e-10, atol=1e-10):
            return policy
        previous_values = values


def q_learning(
    mdp: MDP, steps: int, epsilon: float = 0.5, rate_exponent: float = 0.6, seed: int = 0
) -> np.ndarray:
    """Estimates the optimal Q-values by Q-learning with an epsilon-greedy behavior policy.

    Args:
        mdp: The MDP from which transitions are sampled.
        steps: The number of transitions.
        epsilon: The probability of a uniformly random action.
        rate_exponent: The n-th update of a state-action pair has step size `n ** -rate_exponent`.
        seed: The random seed.

    Returns:
        Q-values, `[states, actions]`.
    """
    rng = np.random.default_rng(seed)
    q_values = np.zeros(mdp.rewards.shape)
    visit_counts = np.zeros(mdp.rewards.shape)
    state = mdp.sample_initial_state(rng)
    for _ in range(steps):
        if rng.random() < epsilon:
            action = int(rng.integers(q_values.shape[1]))
        else:
            action = int(q_values[state].argmax())
        next_state, reward = mdp.step(state, action, rng)
        visit_counts[state, action] += 1
        td_error = reward + mdp.discount * q_values[next_state].max() - q_values[state, action]
        q_values[state, action] += td_error * visit_counts[state, action] ** -rate_exponent
        state = mdp.sample_initial_state(rng) if mdp.terminal[next_state] else next_state
    return q_values
