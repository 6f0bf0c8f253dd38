"""Builds the spec and the seeded environments of a game."""

import enum

import numpy as np

from jaxtransfer.config import ProtocolConfig, games
from jaxtransfer.envs import envpool_env
from jaxtransfer.envs.base import EnvSpec, VectorEnv
from jaxtransfer.envs.life_reset_env import LifeResetEnv
from jaxtransfer.runtime.resources import count_usable_cores


class SeedStream(enum.IntEnum):
    """The use of a set of environments. Each stream has independent seeds."""

    TRAINING = 0
    EVALUATION = 1
    SAMPLING = 2


def make_env_seeds(count: int, seed: int, stream: SeedStream, at_steps: int = 0) -> list[int]:
    """Returns `count` distinct 31-bit seeds, independent for each `seed`, `stream` and resume.

    EnvPool's own `seed + i` would give runs 0 and 1 all but one emulator in common.
    """
    rng = np.random.default_rng([seed, stream, at_steps])
    seeds: list[int] = rng.choice(2**31, count, replace=False).tolist()
    return seeds


def get_env_spec(game: str, protocol: ProtocolConfig) -> EnvSpec:
    """Returns the spec of `game`, or raises an `InputError` if it cannot run under `protocol`."""
    if game.startswith(games.GYMNASIUM_PREFIX):
        from jaxtransfer.envs import gymnasium_env

        return gymnasium_env.get_gymnasium_spec(game, protocol)
    envpool_env.check_screen(game, protocol)
    if (protocol.mode, protocol.difficulty) != (None, None):
        # Only the emulator can validate a mode or a difficulty.
        envpool_env.EnvPoolVectorEnv(game, protocol, seeds=[0], threads=1).close()
    return envpool_env.get_envpool_spec(game, protocol)


def make_envs(
    game: str, protocol: ProtocolConfig, seeds: list[int], threads: int = 0, render: bool = False
) -> VectorEnv:
    """Returns a vector environment of `game`.

    Args:
        game: An EnvPool game, or `gym:ID`.
        protocol: The preprocessing and the time limit.
        seeds: One seed per environment.
        threads: EnvPool's thread count, or 0 for one per usable core.
        render: Whether `VectorEnv.render` will be called.
    """
    if game.startswith(games.GYMNASIUM_PREFIX):
        from jaxtransfer.envs import gymnasium_env

        return gymnasium_env.GymnasiumVectorEnv(game, protocol, seeds, render)
    envpool_env.check_screen(game, protocol)
    env_class = LifeResetEnv if protocol.life_reset else envpool_env.EnvPoolVectorEnv
    return env_class(game, protocol, seeds, threads or count_usable_cores())
