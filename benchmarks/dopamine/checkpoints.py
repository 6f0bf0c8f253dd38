"""Writes Dopamine checkpoints with its own runner, and their Q-values, for peers/imports.py."""

import functools
import json
import os
import sys
from pathlib import Path
from unittest import mock

# Dopamine's TensorFlow agents predate Keras 3. TensorFlow reads this variable at import.
os.environ["TF_USE_LEGACY_KERAS"] = "1"

import gin
import jax
import numpy as np
import tensorflow as tf
from dopamine.discrete_domains import atari_lib, run_experiment

AGENT_NAMES = {
    "dopamine-jax": (
        "jax_dqn",
        "jax_rainbow",
        "jax_quantile",
        "full_rainbow",
        "jax_implicit_quantile",
    ),
    "dopamine-tf": ("dqn", "rainbow", "implicit_quantile"),
}
GIN_CONFIG = """
ReplayBuffer.max_capacity = 100
ReplayBuffer.batch_size = 32
PrioritizedSamplingDistribution.max_capacity = 100
WrappedReplayBuffer.replay_capacity = 100
WrappedPrioritizedReplayBuffer.replay_capacity = 100
"""
RNG = np.random.default_rng(0)


def add_noise(values: np.ndarray) -> np.ndarray:
    """Simulates training, so that biases are nonzero and online and target parameters differ."""
    return values + RNG.normal(0, 0.03, values.shape).astype(np.float32)


def make_fraction_grid(count: int) -> np.ndarray:
    """Returns the evenly spaced fractions that an imported IQN uses instead of random ones."""
    return np.float32(np.arange(count)[:, None] + 0.5) / count


def compute_jax_q_values(agent: object, name: str, states: np.ndarray) -> list:
    """Adds noise to the agent's online parameters, and returns its Q-values on `states`."""
    agent.online_params = jax.tree.map(add_noise, agent.online_params)
    options = {}
    if "rainbow" in name:
        options["support"] = agent._support
    if name == "full_rainbow":
        options["eval_mode"] = True
    apply_fn = functools.partial(agent.network_def.apply, agent.online_params, **options)
    if "implicit" not in name:
        return jax.jit(jax.vmap(apply_fn))(states).q_values.tolist()
    apply_fn = functools.partial(apply_fn, num_quantiles=agent.num_quantile_samples, rng=None)
    with mock.patch("jax.random.uniform", lambda _, shape: make_fraction_grid(shape[0])):
        return jax.jit(jax.vmap(apply_fn))(states).quantile_values.mean(axis=1).tolist()


def compute_tensorflow_q_values(agent: object, name: str, states: np.ndarray) -> list:
    """Adds noise to the agent's online variables, and returns its Q-values on `states`."""
    session = agent._sess
    outputs = agent._net_outputs
    for variable in agent.online_convnet.weights:
        session.run(variable.assign(add_noise(session.run(variable))))
    feed_dict = {}
    if "implicit" in name:
        q_values = agent._q_values
        feed_dict[outputs.quantiles] = make_fraction_grid(agent.num_quantile_samples)
    else:
        q_values = outputs.q_values[0]
    return [
        session.run(q_values, feed_dict | {agent.state_ph: [state]}).tolist() for state in states
    ]


def main(library: str, game: str, directory: Path) -> None:
    gin.parse_config(GIN_CONFIG)
    uses_jax = library == "dopamine-jax"
    compute_q_values = compute_jax_q_values if uses_jax else compute_tensorflow_q_values
    checkpoint_name = "ckpt.0" if uses_jax else "tf_ckpt-0"
    states = np.moveaxis(np.load(directory / "states.npy"), 1, -1)
    q_values_by_path = {}
    for name in AGENT_NAMES[library]:
        if not uses_jax:
            tf.compat.v1.disable_v2_behavior()
            tf.compat.v1.reset_default_graph()
        runner = run_experiment.TrainRunner(
            str(directory / name),
            functools.partial(run_experiment.create_agent, agent_name=name),
            functools.partial(atari_lib.create_atari_environment, game),
        )
        # One episode of ten steps, which is too few for an update.
        runner._num_iterations = 1
        runner._training_steps = 1
        runner._max_steps_per_episode = 10
        path = f"{name}/checkpoints/{checkpoint_name}"
        q_values_by_path[path] = compute_q_values(runner._agent, name, states)
        runner.run_experiment()
    (directory / "answers.json").write_text(json.dumps(q_values_by_path))


if __name__ == "__main__":
    main(*sys.argv[1:3], Path(sys.argv[3]))
