"""Measures agent steps per second of the environments, of the learner, and of both together."""

import time
from collections.abc import Iterator

import jax
import numpy as np

from jaxtransfer import envs
from jaxtransfer.agents import AgentState
from jaxtransfer.training.loop import LoopStep


class ConstantEnv(envs.VectorEnv):
    """Repeats the first frames of `env` in one endless episode, to time the learner alone."""

    def __init__(self, env: envs.VectorEnv) -> None:
        self.spec = env.spec
        self.num_envs = env.num_envs
        self._first_timestep = env.reset()
        self._elapsed_steps = 0

    def reset(self) -> envs.TimeStep:
        self._elapsed_steps = 0
        return self._first_timestep

    def send(self, actions: np.ndarray, env_ids: np.ndarray | None = None) -> None:
        self._elapsed_steps += 1

    def recv(self) -> envs.TimeStep:
        elapsed_steps = self._first_timestep.elapsed_steps + self._elapsed_steps
        return self._first_timestep._replace(elapsed_steps=elapsed_steps)

    def close(self) -> None: ...


def measure_emulator_rate(env: envs.VectorEnv, seconds: float) -> float:
    """Returns the agent steps per second of `env` under random actions, over at least `seconds`."""
    policy = envs.make_random_policy(len(env.spec.action_names), seed=0)
    timestep = env.reset()
    steps = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < seconds or not steps:
        env.send(policy(timestep.frame))
        timestep = env.recv()
        steps += int(np.count_nonzero(timestep.elapsed_steps))
    return steps / elapsed_seconds


def wait_for_update(loop: Iterator[list[LoopStep]], not_before: float = 0.0) -> list[LoopStep]:
    """Advances `loop` to a step with updates, and blocks until the devices have finished them.

    Args:
        loop: The training loop.
        not_before: The earliest `time.perf_counter()` at which to stop.

    Returns:
        That step, for each run.
    """
    previous_updates = next(loop)[0].updates
    while True:
        loop_steps = next(loop)
        if loop_steps[0].updates > previous_updates and time.perf_counter() >= not_before:
            jax.block_until_ready(loop_steps[0].stack_state)
            return loop_steps
        previous_updates = loop_steps[0].updates


def measure_loop_rates(
    loop: Iterator[list[LoopStep]], seconds: float, rounds: int
) -> tuple[list[float], AgentState]:
    """Times `loop` in rounds that consist of whole cycles of acting and learning.

    Args:
        loop: The training loop.
        seconds: The minimum duration of a round.
        rounds: The number of rounds.

    Returns:
        The agent steps per second of all runs in each round, and the last state of `loop`.
    """
    loop_steps = wait_for_update(loop)
    rates = []
    for _ in range(rounds):
        start_steps = sum(loop_step.steps for loop_step in loop_steps)
        start_time = time.perf_counter()
        loop_steps = wait_for_update(loop, start_time + seconds)
        steps = sum(loop_step.steps for loop_step in loop_steps) - start_steps
        rates.append(steps / (time.perf_counter() - start_time))
    return rates, loop_steps[0].stack_state
