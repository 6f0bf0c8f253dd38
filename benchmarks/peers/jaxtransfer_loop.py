"""jaxtransfer's workers for speed.py: the training loop, the emulators, and the compute bound."""

import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import jaxtransfer as jt
from benchmarks.peers import timing
from jaxtransfer import envs
from jaxtransfer.models.model import init_model
from jaxtransfer.pytrees import flatten_params
from jaxtransfer.runtime.process_setup import configure_process
from jaxtransfer.training.builder import compile_agent, init_state
from jaxtransfer.training.environments import RunStart, make_training_envs, open_env_groups
from jaxtransfer.training.loop import run_training_loop

MATRIX_SIZE = 1536  # Large enough to reach the machine's peak FLOP rate.

type Workload = Callable[[], float]
"""Runs one blocking iteration, and returns its number of steps, FLOPs or updates."""


def measure_rate(workload: Workload, seconds: float) -> float:
    """Repeats `workload` for `seconds`, and returns its units per second."""
    total = 0.0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        total += workload()
    return total / elapsed


def time_training(config: jt.Config) -> None:
    model = init_model(config)
    agent = compile_agent(config, model)
    # Compiles the target network update here, so that no timing window includes its compilation.
    state = agent.copy_target(init_state(agent, model))

    def count_updates() -> int:
        return int(jax.block_until_ready(loop_step.state).learner.updates)

    timer = timing.ThroughputTimer(model.num_parameters, count_updates)
    previous_updates = 0
    with open_env_groups(agent, [RunStart(config)]) as env_groups:
        for [loop_step] in run_training_loop(agent, state, *env_groups):
            if loop_step.updates > previous_updates:
                timer.record_step(loop_step.steps)
            previous_updates = loop_step.updates


def make_emulator_workload(config: jt.Config) -> Workload:
    """Returns a workload that takes one vector step of a random policy."""
    env = make_training_envs([RunStart(config)])
    policy = envs.make_random_policy(len(env.spec.action_names), seed=0)
    frames = env.reset().frame

    def step() -> float:
        env.send(policy(frames))
        return int((env.recv().elapsed_steps > 0).sum())

    return step


def time_emulators(config: jt.Config) -> None:
    workload = make_emulator_workload(config)
    for seconds in timing.iterate_windows():
        timing.send_message(rate=measure_rate(workload, seconds))


def make_matmul_workload() -> Workload:
    """Returns a workload that computes one large matrix product, and counts its FLOPs."""
    matrix = jnp.ones((MATRIX_SIZE, MATRIX_SIZE))
    matmul = jax.jit(jnp.matmul)

    def multiply_matrices() -> float:
        matmul(matrix, matrix).block_until_ready()
        return 2 * MATRIX_SIZE**3

    return multiply_matrices


def make_adam_workload(params: optax.Params) -> Workload:
    """Returns a workload that applies one Adam update to a copy of `params`."""
    optimizer = optax.adam(1e-4)
    grads = jax.tree.map(jnp.array, params)
    state = jax.tree.map(jnp.array, (params, optimizer.init(params)))

    def apply_gradients(
        state: tuple[optax.Params, optax.OptState], grads: optax.Updates
    ) -> tuple[optax.Params, optax.OptState]:
        params, opt_state = state
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    jitted_apply = jax.jit(apply_gradients, donate_argnums=0)

    def update() -> float:
        nonlocal state
        state = jax.block_until_ready(jitted_apply(state, grads))
        return 1

    return update


def count_layer_flops(model: jt.Model) -> dict[str, int]:
    """Returns the FLOPs of each layer's matrix product in a forward pass on one state."""
    network = model.network
    state_spec = model.card.state_spec
    states = jax.ShapeDtypeStruct((1, *state_spec.shape), state_spec.dtype)
    outputs = jax.eval_shape(network.get_activations, network.param_shapes, states)
    position_counts = {layer: math.prod(output.shape[1:-1]) for layer, output in outputs.items()}
    flops = {}
    for path, leaf in flatten_params(model.params).items():
        layer, name = path.rsplit("/", 1)
        if name == "kernel":
            flops[layer] = 2 * leaf.size * position_counts.get(layer, 1)
    return flops


def time_compute_bound(config: jt.Config) -> None:
    """Projects DQN's CPU throughput if only matrix products, Adam and emulation took time."""
    model = init_model(config)
    replay_ratio = config.replay.ratio
    layer_flops = count_layer_flops(model)
    forward_flops = sum(layer_flops.values())
    # Four passes: target network, online network, weight gradients and input gradients. The first
    # layer needs no input gradient.
    flops_per_sample = 4 * forward_flops - layer_flops["column_0/conv_0"]
    units_per_step = {
        make_matmul_workload(): replay_ratio * flops_per_sample + forward_flops,
        make_adam_workload(model.params): replay_ratio / config.agent.batch_size,
        make_emulator_workload(config): 1,
    }
    for workload in units_per_step:
        workload()  # Compiles it.
    for seconds in timing.iterate_windows(parameters=model.num_parameters):
        seconds_per_step = sum(
            units / measure_rate(workload, seconds / len(units_per_step))
            for workload, units in units_per_step.items()
        )
        timing.send_message(rate=1 / seconds_per_step, samples_per_step=replay_ratio)


VARIANTS: dict[str, Callable[[jt.Config], None]] = {
    "train": time_training,
    "emulators": time_emulators,
    "compute-bound": time_compute_bound,
}

if __name__ == "__main__":
    configure_process()  # The same process settings as in every training run.
    job = timing.read_job()
    VARIANTS[job["variant"]](jt.Config.parse(job["config"]))
