"""The actions that the Atari wrappers of Stable-Baselines3 and CleanRL play for an agent."""

from collections.abc import Sequence

import numpy as np

from jaxtransfer.config import ProtocolConfig
from jaxtransfer.envs.base import TimeStep, VectorEnv, make_first_timestep
from jaxtransfer.envs.envpool_env import EnvPoolVectorEnv, get_envpool_spec

_NOOP_ACTION = 0
_FIRE_ACTIONS = (1, 2)


class LifeResetEnv(VectorEnv):
    """An Atari game that plays fixed actions at the start of an episode and after a lost life.

    They count toward the time limit, but are part of the agent step that precedes them.
    """

    def __init__(
        self, game: str, protocol: ProtocolConfig, seeds: Sequence[int], threads: int
    ) -> None:
        self.spec = get_envpool_spec(game, protocol)
        self.num_envs = len(seeds)
        should_fire = protocol.fire_on_reset and self.spec.action_names[1] == "FIRE"
        self._start_actions = _FIRE_ACTIONS if should_fire else ()
        changes = {
            "fire_on_reset": False,
            "max_episode_steps": self.spec.max_episode_steps + len(self._start_actions),
        }
        self._env = EnvPoolVectorEnv(game, protocol.model_copy(update=changes), seeds, threads)
        self._env_ids = np.arange(self.num_envs)
        self._elapsed_steps = np.zeros(self.num_envs, np.int32)

    def reset(self) -> TimeStep:
        self._env_ids = np.arange(self.num_envs)
        return make_first_timestep(self._complete_step(self._env.reset()).frame)

    def send(self, actions: np.ndarray, env_ids: np.ndarray | None = None) -> None:
        self._env_ids = np.arange(self.num_envs) if env_ids is None else env_ids
        self._env.send(actions, env_ids)

    def recv(self) -> TimeStep:
        return self._complete_step(self._env.recv())

    def render(self) -> np.ndarray | None:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _complete_step(self, timestep: TimeStep) -> TimeStep:
        env_ids = self._env_ids
        timestep = TimeStep(*map(np.array, timestep))  # Writable copies.
        is_first = timestep.elapsed_steps == 0
        # Some games, such as Qbert, run for a few frames after the last life.
        has_new_life = timestep.life_lost & (self._env.lives[env_ids] > 0)
        self._play_action(_NOOP_ACTION, has_new_life, timestep)
        for action in self._start_actions:
            self._play_action(action, is_first | has_new_life, timestep)
        timestep.reward[is_first] = 0
        self._elapsed_steps[env_ids] = np.where(is_first, 0, self._elapsed_steps[env_ids] + 1)
        return timestep._replace(elapsed_steps=self._elapsed_steps[env_ids])

    def _play_action(self, action: int, mask: np.ndarray, timestep: TimeStep) -> None:
        """Steps the unfinished episodes in `mask`, and updates their rows of `timestep`."""
        rows = np.flatnonzero(mask & ~timestep.last)
        if not rows.size:
            return
        self._env.send(np.full(rows.size, action), self._env_ids[rows])
        result = self._env.recv()
        timestep.frame[rows] = result.frame
        timestep.reward[rows] += result.reward
        timestep.last[rows] = result.last
        timestep.terminated[rows] = result.terminated
