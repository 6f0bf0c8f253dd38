"""Gymnasium environments that return whatever a test specifies."""

import itertools

import gymnasium
from gymnasium import spaces

_ids = itertools.count()


class ReplayingEnv(gymnasium.Env):
    """Cycles through `observations`, and records the actions that it receives."""

    def __init__(self, space=None, observations=(0,), action_space=None, reward=1.0):
        self.observation_space = spaces.Discrete(1) if space is None else space
        self.action_space = action_space or spaces.Discrete(2)
        self.actions = []
        self._observations = itertools.cycle(observations)
        self._reward = reward

    def reset(self, *, seed=None, options=None):
        return next(self._observations), {}

    def step(self, action):
        self.actions.append(action)
        return next(self._observations), self._reward, False, False, {}


def register_game(entry_point, **options):
    """Registers `entry_point` under a new id, and returns the name of the game."""
    env_id = f"tests/Env{next(_ids)}-v0"
    gymnasium.register(env_id, entry_point, **options)
    return f"gym:{env_id}"


def register_space(space):
    """Registers an environment whose observations are samples of `space`."""
    space.seed(0)
    observations = [space.sample() for _ in range(3)]
    return register_game(lambda: ReplayingEnv(space, observations), max_episode_steps=5)
