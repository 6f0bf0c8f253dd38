"""Checks `dopamine-dqn` and `dopamine-rainbow` against the dopamine-rl package.

Both learners get the same parameters and the same batches of real frames, and run three updates.
Dopamine runs in its own virtual environment, which this script creates on first use.

    python -m benchmarks.dopamine.parity
"""

import argparse
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxtransfer as jt
from benchmarks.peers import environments
from jaxtransfer.agents.sharding import BY_ENV, REPLICATED
from jaxtransfer.initialization.state_sampling import sample_target_states
from jaxtransfer.models.model import Model, init_model
from jaxtransfer.pytrees import Params, flatten_params
from jaxtransfer.replay import Transitions
from jaxtransfer.training.builder import compile_agent, init_state

type Arrays = dict[str, np.ndarray]

UPDATE_COUNT = 3
BATCH_SIZE = 32
DOPAMINE_LAYER_NAMES = {
    "column_0/conv_0": "Conv_0",
    "column_0/conv_1": "Conv_1",
    "column_0/conv_2": "Conv_2",
    "head/hidden": "Dense_0",
    "head/output": "Dense_1",
}
LOSS_RTOL = 1e-5
UPDATE_RTOL = 1e-3
"""Relative to the norm of each leaf's change over all updates."""


def to_dopamine_arrays(params: Params, prefix: str) -> Arrays:
    """Returns the leaves of `params` under Dopamine's names. The layouts are the same."""
    arrays = {}
    for path, leaf in flatten_params(params).items():
        layer, name = path.rsplit("/", 1)
        arrays[f"{prefix}/{DOPAMINE_LAYER_NAMES[layer]}/{name}"] = np.array(leaf)
    return arrays


def sample_batches(config: jt.Config, num_actions: int) -> Arrays:
    """Returns arrays `[updates, batch, ...]` with terminal steps and out-of-support returns."""
    rng = np.random.default_rng(0)
    shape = (UPDATE_COUNT, BATCH_SIZE)
    states = sample_target_states(config, 1000)
    state, next_state = states[rng.integers(len(states), size=(2, *shape))]
    batches = {
        "state": state,
        "next_state": next_state,
        "action": rng.integers(num_actions, size=shape),
        "reward": rng.choice(np.float32([-1, 0, 1, 2.9701]), shape),
        "terminal": rng.random(shape) < 0.2,
        "weight": np.ones(shape, np.float32),
    }
    if config.replay.priority_exponent:
        batches["weight"] = np.float32(rng.uniform(0.2, 1, shape))
    return batches


def run_dopamine_updates(preset: str, inputs: Arrays, options: argparse.Namespace) -> Arrays:
    """Returns Dopamine's `losses` and final parameters."""
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "inputs.npz")
        output_path = Path(directory, "outputs.npz")
        np.savez(input_path, **inputs)
        environments.run_peer_module(
            "dopamine", options, "benchmarks.dopamine.updates", preset, input_path, output_path
        )
        return dict(np.load(output_path))


def run_updates(
    config: jt.Config, model: Model, target_params: Params, batches: Arrays
) -> tuple[list[float], Params]:
    """Returns this package's losses and final parameters."""
    sharded_agent = compile_agent(config, model)
    learner = sharded_agent.agent.learner
    state = init_state(sharded_agent, model).learner._replace(target_params=target_params)
    specs = (REPLICATED, BY_ENV)
    update_fn = jax.jit(sharded_agent.shard_map(learner.update, specs, specs))
    grad_fn = jax.jit(
        sharded_agent.shard_map(learner.compute_gradients, specs, (REPLICATED, REPLICATED, BY_ENV))
    )
    discount = np.float32(~batches["terminal"] * config.agent.discount**config.replay.n_step)
    fields = batches | {"discount": discount}
    losses = []
    for index in range(UPDATE_COUNT):
        batch = Transitions(*(fields[name][index] for name in Transitions._fields))
        _, loss, _ = grad_fn(state, batch)
        losses.append(float(loss))
        state, _ = update_fn(state, batch)
    return losses, state.params


def check_parity(preset: str, options: argparse.Namespace) -> bool:
    """Prints the differences from Dopamine, and returns whether they are within tolerance."""
    config = jt.preset(preset, game="Boxing", steps=100, devices=1)
    model = init_model(config)
    target_params = init_model(config.replace(seed=1)).params
    batches = sample_batches(config, len(model.action_names))
    initial = to_dopamine_arrays(model.params, "online")
    inputs = batches | initial | to_dopamine_arrays(target_params, "target")
    expected = run_dopamine_updates(preset, inputs, options)
    losses, params = run_updates(config, model, target_params, batches)
    actual = to_dopamine_arrays(params, "online")

    loss_error = np.max(np.abs(losses / expected["losses"] - 1))
    update_error = max(
        np.linalg.norm(actual[key] - expected[key]) / np.linalg.norm(expected[key] - initial[key])
        for key in actual
    )
    max_abs_error = max(np.abs(actual[key] - expected[key]).max() for key in actual)
    passed = bool(loss_error < LOSS_RTOL and update_error < UPDATE_RTOL)
    print(
        f"{preset}: {'matches' if passed else 'DIFFERS'}. Relative error: loss {loss_error:.1e}, "
        f"parameter update {update_error:.1e}. Maximum parameter error: {max_abs_error:.1e}."
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    environments.add_options(parser)
    options = parser.parse_args()
    results = [check_parity(preset, options) for preset in ("dopamine-dqn", "dopamine-rainbow")]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
