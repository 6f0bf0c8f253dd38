"""A finite MDP as a Gymnasium environment, to compare deep agents with exact solutions."""

from typing import Any

import gymnasium

from jaxtransfer.tabular.mdp import MDP


class MDPEnv(gymnasium.Env[int, int]):
    """An environment whose observation is the state index. It never truncates an episode.

    Args:
        mdp: The dynamics and rewards.
    """

    def __init__(self, mdp: MDP) -> None:
        state_count, action_count = mdp.rewards.shape
        self.mdp = mdp
        self.observation_space = gymnasium.spaces.Discrete(state_count)
        self.action_space = gymnasium.spaces.Discrete(action_count)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed, options=options)
        self._state = self.mdp.sample_initial_state(self.np_random)
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self._state, reward = self.mdp.step(self._state, action, self.np_random)
        terminated = bool(self.mdp.terminal[self._state])
        return self._state, reward, terminated, False, {}
