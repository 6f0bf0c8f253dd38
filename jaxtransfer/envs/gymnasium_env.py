"""Adapts a registered Gymnasium environment to EnvPool's autoreset semantics."""

from collections.abc import Sequence

import gymnasium
import numpy as np

from jaxtransfer.config import ProtocolConfig, games
from jaxtransfer.envs.base import EnvSpec, TimeStep, VectorEnv, make_first_timestep
from jaxtransfer.envs.gymnasium_instance import GymnasiumInstance
from jaxtransfer.errors import InputError

_cached_specs: dict[tuple[str, ProtocolConfig], tuple[object, EnvSpec]] = {}
"""Each spec with its entry in the registry, which a new registration of the id replaces."""


def get_gymnasium_spec(game: str, protocol: ProtocolConfig) -> EnvSpec:
    """Returns the spec of `game`. A trial step of two instances finds most errors in advance."""
    entry = gymnasium.registry.get(game.removeprefix(games.GYMNASIUM_PREFIX))
    cached = _cached_specs.get((game, protocol))
    if entry and cached and cached[0] is entry:
        return cached[1]
    with GymnasiumVectorEnv(game, protocol, seeds=[0, 1]) as env:
        env.reset()
        env.send(np.zeros(2, int))
        env.recv()
    _cached_specs[game, protocol] = entry, env.spec
    return env.spec


class GymnasiumVectorEnv(VectorEnv):
    """Environments that step sequentially, in the calling thread."""

    def __init__(
        self, game: str, protocol: ProtocolConfig, seeds: Sequence[int], render: bool = False
    ) -> None:
        self.num_envs = len(seeds)
        self._instances = [
            GymnasiumInstance(game, protocol, render and index == 0)
            for index in range(self.num_envs)
        ]
        _check_instances(game, self._instances)
        self.spec = self._instances[0].spec
        self._seeds = seeds
        self._elapsed_steps = np.zeros(self.num_envs, np.int32)
        self._is_last = np.zeros(self.num_envs, bool)

    def reset(self) -> TimeStep:
        self._elapsed_steps[:] = 0
        self._is_last[:] = False
        pairs = zip(self._instances, self._seeds, strict=True)
        return make_first_timestep(np.stack([instance.reset(seed) for instance, seed in pairs]))

    def send(self, actions: np.ndarray, env_ids: np.ndarray | None = None) -> None:
        self._actions = actions
        self._env_ids = np.arange(self.num_envs) if env_ids is None else env_ids

    def recv(self) -> TimeStep:
        rows = map(self._step_env, self._env_ids, self._actions)
        frames, rewards, terminated = zip(*rows, strict=True)
        return TimeStep(
            frame=np.stack(frames),
            reward=np.array(rewards, np.float32),
            elapsed_steps=self._elapsed_steps[self._env_ids],
            last=self._is_last[self._env_ids],
            terminated=np.array(terminated, bool),
            life_lost=np.zeros(len(frames), bool),
        )

    def render(self) -> np.ndarray | None:
        return self._instances[0].render()

    def close(self) -> None:
        for instance in self._instances:
            instance.close()

    def _step_env(self, env_id: int, action: int) -> tuple[np.ndarray, float, bool]:
        instance = self._instances[env_id]
        if self._is_last[env_id]:
            self._elapsed_steps[env_id] = 0
            self._is_last[env_id] = False
            return instance.reset(), 0.0, False
        frame, reward, terminated, truncated = instance.step(int(action))
        self._elapsed_steps[env_id] += 1
        is_at_time_limit = self._elapsed_steps[env_id] >= self.spec.max_episode_steps
        self._is_last[env_id] = terminated or truncated or is_at_time_limit
        return frame, reward, terminated


def _check_instances(game: str, instances: Sequence[GymnasiumInstance]) -> None:
    if len({id(instance.env.unwrapped) for instance in instances}) < len(instances):
        raise InputError(
            f"{game}: the entry point returns the same environment on every call. "
            "Register a function that creates a new one."
        )
    if len({instance.spec for instance in instances}) > 1:
        raise InputError(f"{game}: the spaces or the time limit differ between its instances.")
