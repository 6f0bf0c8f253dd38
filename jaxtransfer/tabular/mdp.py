"""A finite Markov decision process, and the grid world of Sutton and Barto 2018."""

import dataclasses

import numpy as np

from jaxtransfer.errors import InputError

GRID_MOVES = {"UP": (-1, 0), "DOWN": (1, 0), "LEFT": (0, -1), "RIGHT": (0, 1)}
"""The row and column offsets of the actions of `grid_world`, in action order."""


@dataclasses.dataclass(frozen=True, eq=False)
class MDP:
    """A finite MDP whose initial state is uniform over the non-terminal states."""

    transitions: np.ndarray
    """`[states, actions, states]`: the probability of each next state."""
    rewards: np.ndarray
    """`[states, actions]`."""
    terminal: np.ndarray
    """`[states]`: true for the states that end an episode. Their value is 0."""
    discount: float
    """The discount factor, in [0, 1]."""

    def __post_init__(self) -> None:
        if self.rewards.ndim != 2:
            raise InputError(f"rewards.shape={self.rewards.shape} must be [states, actions].")
        state_count = len(self.terminal)
        expected_shape = (state_count, self.rewards.shape[1], state_count)
        if self.transitions.shape != expected_shape:
            raise InputError(
                f"transitions.shape={self.transitions.shape} must be "
                f"[states, actions, states] = {expected_shape}."
            )
        if (self.transitions < 0).any() or not np.allclose(self.transitions.sum(axis=-1), 1):
            raise InputError(
                "Each transitions[state, action] must be a probability distribution: "
                "non-negative, with sum 1."
            )
        if not 0 <= self.discount <= 1:
            raise InputError(f"discount={self.discount} must be in [0, 1].")

    def backup(self, values: np.ndarray) -> np.ndarray:
        """Computes the one-step Bellman backup.

        Args:
            values: The values of the next states, `[states]`. Those of terminal states are ignored.

        Returns:
            Q-values, `[states, actions]`, which are 0 in terminal states.
        """
        next_values = np.where(self.terminal, 0, values)
        q_values = self.rewards + self.discount * self.transitions @ next_values
        return np.where(self.terminal[:, None], 0, q_values)

    def sample_initial_state(self, rng: np.random.Generator) -> int:
        """Samples a non-terminal state uniformly."""
        return int(rng.choice(np.flatnonzero(~self.terminal)))

    def step(self, state: int, action: int, rng: np.random.Generator) -> tuple[int, float]:
        """Samples one transition.

        Args:
            state: The index of the current state.
            action: The index of the action.
            rng: The random number generator.

        Returns:
            The next state and the reward.
        """
        next_state = rng.choice(len(self.terminal), p=self.transitions[state, action])
        return int(next_state), float(self.rewards[state, action])


def grid_world(
    rows: int = 4,
    columns: int = 4,
    goals: tuple[tuple[int, int], ...] = ((0, 0), (-1, -1)),
    discount: float = 1.0,
) -> MDP:
    """Builds a deterministic grid world with a reward of -1 per step.

    A move off the grid leaves the state unchanged. The defaults give Figure 11 of
    García-Ramírez et al. 2019.

    Args:
        rows: The height of the grid.
        columns: The width of the grid.
        goals: The `(row, column)` of each terminal state. Negative indices count from the end.
        discount: The discount factor.

    Returns:
        An MDP with states in row-major order and the actions of `GRID_MOVES`.
    """
    transitions = np.zeros((rows, columns, len(GRID_MOVES), rows, columns))
    for row, column in np.ndindex(rows, columns):
        for action, (row_offset, column_offset) in enumerate(GRID_MOVES.values()):
            next_row = np.clip(row + row_offset, 0, rows - 1)
            next_column = np.clip(column + column_offset, 0, columns - 1)
            transitions[row, column, action, next_row, next_column] = 1
    terminal = np.zeros((rows, columns), bool)
    terminal[tuple(zip(*goals, strict=True))] = True
    state_count = terminal.size
    transitions = transitions.reshape(state_count, -1, state_count)
    rewards = np.full((state_count, len(GRID_MOVES)), -1.0)
    return MDP(transitions, rewards, terminal.ravel(), discount)
