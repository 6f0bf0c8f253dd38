"""Vector environments, and rollouts of a fixed policy. Everything here is NumPy on the host."""

from jaxtransfer.envs.base import EnvSpec, TimeStep, VectorEnv
from jaxtransfer.envs.concatenated_env import ConcatenatedEnv
from jaxtransfer.envs.episodes import (
    Episode,
    EpisodeTracker,
    Policy,
    collect_states,
    make_random_policy,
    play_episodes,
    record_trajectory,
)
from jaxtransfer.envs.factory import SeedStream, get_env_spec, make_env_seeds, make_envs
from jaxtransfer.envs.preset_adaptation import load_adapted_preset, warn_about_cropping

__all__ = [
    "ConcatenatedEnv",
    "EnvSpec",
    "Episode",
    "EpisodeTracker",
    "Policy",
    "SeedStream",
    "TimeStep",
    "VectorEnv",
    "collect_states",
    "get_env_spec",
    "load_adapted_preset",
    "make_env_seeds",
    "make_envs",
    "make_random_policy",
    "play_episodes",
    "record_trajectory",
    "warn_about_cropping",
]
