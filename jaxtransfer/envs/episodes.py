"""Rolls out a fixed policy, for the scores of its episodes or for the states that it visits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxtransfer.envs.base import EnvSpec, TimeStep, VectorEnv

type Policy = Callable[[np.ndarray], np.ndarray]
"""Maps states `[batch, frame_stack, ...]` to actions `[batch]`."""


class Episode(NamedTuple):
    score: float
    """The raw, undiscounted return, over all lives."""
    steps: int
    truncated: bool
    """Whether it reached a time limit before it terminated."""


class EpisodeTracker:
    """Accumulates the raw return of the current episode in each environment."""

    def __init__(self, num_envs: int) -> None:
        self._scores = np.zeros(num_envs)
        self._all_env_ids = np.arange(num_envs)

    def record_timestep(
        self, timestep: TimeStep, env_ids: np.ndarray | None = None
    ) -> list[Episode]:
        """Adds the rewards of `env_ids`, or of all, and returns the episodes that ended."""
        if env_ids is None:
            env_ids = self._all_env_ids
        self._scores[env_ids] += timestep.reward
        episodes = [
            Episode(
                score=float(self._scores[env_ids[row]]),
                steps=int(timestep.elapsed_steps[row]),
                truncated=not timestep.terminated[row],
            )
            for row in np.flatnonzero(timestep.last)
        ]
        self._scores[env_ids[timestep.last]] = 0
        return episodes


def push_frames(states: np.ndarray, timestep: TimeStep, spec: EnvSpec | None = None) -> np.ndarray:
    """Appends the newest frames. By default, a new episode's first frame fills its stack."""
    states = np.concatenate([states[:, 1:], timestep.frame[:, None]], axis=1)
    is_first = timestep.elapsed_steps == 0
    if spec and spec.stack_per_life:
        is_first |= timestep.life_lost
    pads_with_zeros = spec and spec.stack_padding == "zeros"
    states[is_first, :-1] = 0 if pads_with_zeros else timestep.frame[is_first, None]
    return states


def _reset_states(env: VectorEnv, frame_stack: int) -> np.ndarray:
    timestep = env.reset()
    return push_frames(np.repeat(timestep.frame[:, None], frame_stack, axis=1), timestep, env.spec)


def play_episodes(
    env: VectorEnv,
    policy: Policy,
    frame_stack: int,
    episodes: int = 0,
    min_steps: int = 0,
    *,
    idle_timeout_steps: float = math.inf,
    on_step: Callable[[int, int], object] = lambda episode_count, step_count: None,
) -> list[Episode]:
    """Runs `episodes` complete episodes, and more until `min_steps` steps have passed.

    Each environment gets its quota in advance. Taking the first episodes to finish instead would
    bias the result toward short episodes.

    Args:
        env: The environments, which are reset first.
        policy: Selects the actions.
        frame_stack: The number of frames in a state.
        episodes: The number of episodes, over all environments.
        min_steps: The minimum number of agent steps, over all environments.
        idle_timeout_steps: After this many steps without a reward, an episode counts as truncated
            and its environment stops.
        on_step: Called before each vector step, with the episode and agent step counts so far.

    Returns:
        The episodes, in the order in which they ended.
    """
    env_ids = np.arange(env.num_envs)  # Of the environments that are still active.
    remaining_episodes = (episodes - env_ids - 1) // env.num_envs + 1
    remaining_steps = np.full(env.num_envs, min_steps / env.num_envs)
    idle_steps = np.zeros(env.num_envs)
    states = _reset_states(env, frame_stack)
    is_last = np.ones(env.num_envs, bool)
    tracker = EpisodeTracker(env.num_envs)
    completed_episodes: list[Episode] = []
    step_count = 0
    while True:
        is_active = ~is_last | (remaining_episodes[env_ids] > 0) | (remaining_steps[env_ids] > 0)
        if not is_active.any():
            return completed_episodes
        on_step(len(completed_episodes), step_count)
        env_ids = env_ids[is_active]
        states = states[is_active]
        env.send(policy(states), env_ids)
        timestep = env.recv()

        is_idle = (timestep.reward == 0) & ~timestep.last
        idle_steps[env_ids] = np.where(is_idle, idle_steps[env_ids] + 1, 0)
        is_timed_out = idle_steps[env_ids] >= idle_timeout_steps
        is_last = timestep.last | is_timed_out
        completed_episodes += tracker.record_timestep(timestep._replace(last=is_last), env_ids)
        step_count += np.count_nonzero(timestep.elapsed_steps)
        remaining_episodes[env_ids] -= is_last
        remaining_steps[env_ids] -= timestep.elapsed_steps > 0
        remaining_episodes[env_ids[is_timed_out]] = 0
        remaining_steps[env_ids[is_timed_out]] = 0
        states = push_frames(states, timestep, env.spec)


def record_trajectory(
    env: VectorEnv, policy: Policy, frame_stack: int, count: int
) -> tuple[np.ndarray, TimeStep]:
    """Resets `env` and records at least `count` states, in whole vector steps.

    Returns:
        The state after each step, and the timesteps. Both have the leading axes `[time, envs]`.
    """
    states = _reset_states(env, frame_stack)
    vector_step_count = math.ceil(count / env.num_envs)
    trajectory = np.empty((vector_step_count, *states.shape), states.dtype)
    timesteps = []
    for index in range(vector_step_count):
        env.send(policy(states))
        timesteps.append(env.recv())
        states = push_frames(states, timesteps[-1], env.spec)
        trajectory[index] = states
    return trajectory, TimeStep(*map(np.stack, zip(*timesteps, strict=True)))


def collect_states(env: VectorEnv, policy: Policy, frame_stack: int, count: int) -> np.ndarray:
    """Returns the first `count` states that `policy` visits, as `[count, frame_stack, ...]`."""
    trajectory, _ = record_trajectory(env, policy, frame_stack, count)
    return trajectory.reshape(-1, *trajectory.shape[2:])[:count]


def make_random_policy(num_actions: int, seed: int) -> Policy:
    """Returns a policy that samples actions uniformly."""
    rng = np.random.default_rng(seed)
    return lambda states: rng.integers(num_actions, size=len(states))
