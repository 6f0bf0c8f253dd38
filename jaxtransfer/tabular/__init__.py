"""Finite MDPs and their solvers, in NumPy. The learner tests use them as a reference."""

from jaxtransfer.tabular.env import MDPEnv
from jaxtransfer.tabular.mdp import GRID_MOVES, MDP, grid_world
from jaxtransfer.tabular.solvers import (
    evaluate_policy,
    policy_iteration,
    q_learning,
    value_iteration,
)

__all__ = [
    "GRID_MOVES",
    "MDP",
    "MDPEnv",
    "evaluate_policy",
    "grid_world",
    "policy_iteration",
    "q_learning",
    "value_iteration",
]
