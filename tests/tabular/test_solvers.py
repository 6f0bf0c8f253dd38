import numpy as np
import pytest

from jaxtransfer import InputError, tabular

GRID = tabular.grid_world()
GOAL_DISTANCES = np.array([[0, 1, 2, 3], [1, 2, 3, 2], [2, 3, 2, 1], [3, 2, 1, 0]])


def make_random_mdp(seed):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(4), (4, 2))
    rewards = rng.random((4, 2))
    return tabular.MDP(transitions, rewards, terminal=np.arange(4) == 3, discount=0.7)


def test_evaluate_policy_matches_sutton_and_barto():
    values = tabular.evaluate_policy(GRID, np.full((16, 4), 0.25))
    np.testing.assert_allclose(values[:8], [0, -14, -20, -22, -14, -18, -20, -20], atol=1e-9)


def test_value_and_policy_iteration_find_shortest_paths():
    assert (tabular.value_iteration(GRID).max(axis=1) == -GOAL_DISTANCES.ravel()).all()
    policy = tabular.policy_iteration(GRID)
    assert policy[[1, 3, 6]].tolist() == [[0, 0, 1, 0], [0, 0.5, 0.5, 0], [0.25] * 4]


@pytest.mark.parametrize("seed", range(3))
def test_solvers_agree_on_random_mdp(seed):
    mdp = make_random_mdp(seed)
    optimal_q_values = tabular.value_iteration(mdp)
    values = tabular.evaluate_policy(mdp, tabular.policy_iteration(mdp))
    np.testing.assert_allclose(values, optimal_q_values.max(axis=1), atol=1e-8)
    q_values = tabular.q_learning(mdp, 20_000, rate_exponent=0.8)
    np.testing.assert_allclose(q_values, optimal_q_values, atol=0.06)


def test_q_learning_solves_grid_world():
    q_values = tabular.q_learning(GRID, 20_000)
    np.testing.assert_allclose(q_values, tabular.value_iteration(GRID), atol=0.01)


def test_solvers_reject_undiscounted_mdp_without_terminal_state():
    mdp = tabular.MDP(np.ones((1, 1, 1)), np.ones((1, 1)), np.array([False]), discount=1)
    with pytest.raises(InputError, match=r"did not converge.*max_sweeps=10"):
        tabular.value_iteration(mdp, max_sweeps=10)
    with pytest.raises(InputError, match="no finite value"):
        tabular.policy_iteration(mdp)
