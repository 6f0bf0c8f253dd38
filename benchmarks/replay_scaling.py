"""Measures replay memory and time per step, by capacity and with or without prioritization.

Each ring buffer is filled with real frames before it is timed, so sampling spans all its memory.

    python benchmarks/replay_scaling.py
"""

import argparse
import functools
import itertools
import statistics
import time

import jax
import psutil

import jaxtransfer as jt
from jaxtransfer.agents import AgentState, ShardedAgent
from jaxtransfer.agents.sharding import BY_ENV, get_state_specs
from jaxtransfer.models.model import init_model
from jaxtransfer.runtime.process_setup import configure_process
from jaxtransfer.training.builder import compile_agent, init_state
from jaxtransfer.training.environments import RunStart, make_training_envs
from jaxtransfer.training.loop import run_training_loop

CASES = {
    "10,000, priorities": (10_000, 0.5),
    "1,000,000, priorities": (1_000_000, 0.5),
    "1,000,000, uniform": (1_000_000, 0.0),
}
"""The capacity and the priority exponent of each case. The second is compared with the others."""

ROUND_COUNT = 9
VECTOR_STEPS_PER_ROUND = 100


def fill_replay(config: jt.Config) -> tuple[ShardedAgent, AgentState]:
    """Returns an agent and a state whose ring buffer is filled by repeating 100 real timesteps."""
    model = init_model(config)
    sharded_agent = compile_agent(config, model)
    state = init_state(sharded_agent, model)
    timesteps = []
    with make_training_envs([RunStart(config)]) as envs:
        timestep = envs.reset()
        for _ in range(100):
            timesteps.append(timestep)
            state, actions = sharded_agent.step_fns[0](state, timestep)
            envs.send(jax.device_get(actions))
            timestep = envs.recv()
    specs = get_state_specs(sharded_agent.agent)
    observe = functools.partial(sharded_agent.agent.observe, envs=slice(0, config.env.num_envs))
    observe = jax.jit(sharded_agent.shard_map(observe, (specs, BY_ENV), specs), donate_argnums=0)
    for timestep in itertools.islice(itertools.cycle(timesteps), state.ring.capacity):
        state = observe(state, timestep)
    # Resets the step count, so that no updates are due for these steps.
    learner_state = state.learner._replace(steps=state.learner.steps * 0)
    return sharded_agent, state._replace(learner=learner_state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="fast")
    preset = parser.parse_args().preset
    configure_process()

    loops = {}
    for case, (capacity, exponent) in CASES.items():
        replay = {"capacity": capacity, "priority_exponent": exponent, "warmup_steps": 0}
        config = jt.preset(preset, {"replay": replay}, game="Pong", steps=10**7)
        initial_rss_bytes = psutil.Process().memory_info().rss
        sharded_agent, state = fill_replay(config)
        array_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((state.ring, state.priorities)))
        added_rss_bytes = psutil.Process().memory_info().rss - initial_rss_bytes
        print(f"{case}: arrays {array_bytes / 1e9:.2f} GB, RSS +{added_rss_bytes / 1e9:.2f} GB")
        loops[case] = run_training_loop(
            sharded_agent, state, make_training_envs([RunStart(config)])
        )

    # Cases are interleaved, because machine speed drifts. The first round includes compilation.
    seconds = {case: [] for case in CASES}
    for _ in range(ROUND_COUNT + 1):
        for case, loop in loops.items():
            start_time = time.perf_counter()
            *_, [loop_step] = itertools.islice(loop, VECTOR_STEPS_PER_ROUND)
            jax.block_until_ready(loop_step.state)
            seconds[case].append(time.perf_counter() - start_time)
    small, large, uniform = CASES
    for baseline in (small, uniform):
        ratios = [a / b for a, b in zip(seconds[large], seconds[baseline], strict=True)][1:]
        print(
            f"time per step at {large}, over {baseline}: median {statistics.median(ratios):.2f}, "
            f"from {min(ratios):.2f} to {max(ratios):.2f} in {ROUND_COUNT} rounds"
        )


if __name__ == "__main__":
    main()
