"""Compiles each preset for an H100 without a GPU, and counts its kernels. Nothing is executed.

pip install --target /tmp/cuda-plugin "jax-cuda13-plugin[with-cuda]==JAX_VERSION"  # 3.6 GB
PYTHONPATH=/tmp/cuda-plugin python benchmarks/compile_for_gpu.py
PYTHONPATH=/tmp/cuda-plugin python benchmarks/compile_for_gpu.py --preset rainbow --runs 1

The runs of a stack hold at most 8 million frames together, so 16 runs have a replay capacity of
500,000 each. The exit status is 1 unless every program updates the replay buffer in place. XLA
cannot autotune without a device, so it may choose other kernels for the products on a real H100.
"""

import argparse
import functools
import math
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

# The plugin otherwise refuses to load without a driver.
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
import numpy as np
from jax.experimental import topologies

import jaxtransfer as jt
from jaxtransfer.config import Config, presets
from jaxtransfer.envs import TimeStep
from jaxtransfer.models.model import Model, ModelMetadata
from jaxtransfer.training import builder

GAME = "Pong"
STEPS = 50_000_000  # Enough to fill every preset's replay buffer.
MAX_STORED_FRAMES = 8_000_000  # 56 GB, of the 64 GB that JAX allocates on an H100 by default.
H100_PROPERTIES = {
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "cuda_compute_capability": "{ major: 9 }",
    "device_memory_size": 84_929_347_584,
    "fpus_per_core": 128,
    "l2_cache_size": 50 << 20,
    "memory_bandwidth": 3_352_320_000_000,
    "registers_per_block_limit": 64 << 10,
    "registers_per_core_limit": 64 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
}
KERNEL_PATTERN = r" (?:fusion|custom-call|copy|sort)\("
CALL_PATTERN = r" (?:call|async-start)\(.* (?:to_apply|calls)=%([\w.-]+)"
COLUMNS = (
    "Preset",
    "Runs",
    "Updates per call",
    "Kernels per update",
    "In the update loop",
    "Kernels per acting step",
    "Arrays per update call",
    "Arrays per acting call",
    "State, GB",
    "Scratch, GB",
    "Replay in place",
)


class Programs(NamedTuple):
    """The compiled programs of a stack of runs."""

    step: jax.stages.Compiled
    learn: jax.stages.Compiled
    updates_per_call: int
    frames: jax.ShapeDtypeStruct
    """The stored frames of all runs."""


class KernelCount(NamedTuple):
    launches: int
    """In one call, with each loop body multiplied by its trip count."""
    largest_loop: int
    """In one iteration of the loop with the most launches, or 0 without a loop."""


def make_h100_device() -> Any:
    """Returns a device that supports compilation only."""
    properties = " ".join(f"{name}: {value}" for name, value in H100_PROPERTIES.items())
    target_config = (
        f'gpu_device_info {{ {properties} }} platform_name: "CUDA" '
        'device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 30 } runtime_version { major: 13 }"
    )
    topology = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=target_config
    )
    return topology.devices[0]


def make_config(preset: str, run_count: int) -> Config:
    """Returns the preset, with a lower `replay.capacity` if the stack would not fit in memory."""
    config = jt.preset(preset, game=GAME, steps=STEPS)
    max_capacity = MAX_STORED_FRAMES // run_count
    if config.replay and config.replay.capacity > max_capacity:
        return config.replace({"replay.capacity": max_capacity})
    return config


def compile_programs(config: Config, run_count: int, device: Any) -> Programs:
    """Compiles the acting step and the update of `run_count` stacked runs, from shapes alone."""
    metadata = ModelMetadata.from_config(config)
    shapes = metadata.build_network().param_shapes
    model = Model(metadata, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), "scratch")
    with mock.patch.object(builder, "select_devices", return_value=[device]):
        agent = builder.compile_stack([builder.AgentBlueprint(config, model)] * run_count)
    sharding = jax.NamedSharding(agent.mesh, jax.P())

    def compile_function(function: Any, *arguments: Any) -> jax.stages.Compiled:
        specs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
        )
        return function.lower(*specs).compile()

    state = jax.eval_shape(lambda: agent.set_run_state(None, 0, builder.init_state(agent, model)))
    spec = agent.agent.spec
    env_count = run_count * config.env.num_envs // agent.options.groups
    timestep = TimeStep(
        np.zeros((env_count, *spec.frame_shape), spec.frame_dtype),
        *(np.zeros(env_count, dtype) for dtype in ("float32", "int32", bool, bool, bool)),
    )
    # The last group's step is the largest. A stub records the arguments that it would receive.
    group = agent.options.groups - 1
    step_stub = mock.Mock(return_value=(state, None))
    with mock.patch.object(agent, "step_fns", {group: step_stub}):
        agent.step(state, timestep, False, group)
    return Programs(
        step=compile_function(agent.step_fns[group], *step_stub.call_args.args),
        learn=compile_function(agent.learn, state, np.ones(run_count, bool)),
        updates_per_call=agent.options.updates_per_call,
        frames=state.ring.entries.frame,
    )


def count_kernels(hlo_text: str) -> KernelCount:
    """Counts the operations of an optimized HLO module that launch at least one kernel."""
    computations: dict[str, list[str]] = {}
    instructions: list[str] = []
    for line in hlo_text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            instructions = computations["ENTRY" if header[1] else header[2]] = []
        else:
            instructions.append(line)
    loop_launches = [0]

    @functools.cache
    def count_launches(name: str) -> int:
        total = 0
        for instruction in computations[name]:
            if body := re.search(r" while\(.* body=%([\w.-]+)", instruction):
                trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction)
                loop_launches.append(count_launches(body[1]))
                total += loop_launches[-1] * (int(trip_count[1]) if trip_count else 1)
            elif callee := re.search(CALL_PATTERN, instruction):
                total += count_launches(callee[1])
            elif re.search(KERNEL_PATTERN, instruction):
                total += 1
        return total

    launches = count_launches("ENTRY")
    return KernelCount(launches, max(loop_launches))


def is_updated_in_place(program: jax.stages.Compiled, frames: jax.ShapeDtypeStruct) -> bool:
    """Returns whether the frames are neither returned in a new buffer nor copied on the way."""
    memory = program.memory_analysis()
    frame_bytes = frames.size * frames.dtype.itemsize
    if memory.output_size_in_bytes - memory.alias_size_in_bytes >= frame_bytes:
        return False
    if memory.temp_size_in_bytes < frame_bytes:
        return True
    # A rollout's frames are smaller than an update's activations, so look for the copy itself.
    copies = re.findall(r"= u8\[([\d,]+)\]\S* (?:copy|transpose)\(", program.as_text())
    return all(math.prod(map(int, shape.split(","))) != frames.size for shape in copies)


def print_row(cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report_programs(preset: str, run_count: int, programs: Programs) -> bool:
    """Prints one row of the table, and returns whether both programs update replay in place."""
    both_programs = (programs.learn, programs.step)
    update_kernels = count_kernels(programs.learn.as_text())
    step_kernels = count_kernels(programs.step.as_text())
    memories = [program.memory_analysis() for program in both_programs]
    is_in_place = all(is_updated_in_place(program, programs.frames) for program in both_programs)
    print_row(
        [
            f"`{preset}`",
            run_count,
            programs.updates_per_call,
            f"{update_kernels.launches / programs.updates_per_call:.0f}",
            update_kernels.largest_loop if programs.updates_per_call > 1 else "",
            step_kernels.launches,
            *(len(jax.tree.leaves(program.args_info)) for program in both_programs),
            f"{max(memory.argument_size_in_bytes for memory in memories) / 1e9:.2f}",
            f"{max(memory.temp_size_in_bytes for memory in memories) / 1e9:.2f}",
            "yes" if is_in_place else "NO",
        ]
    )
    return is_in_place


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = presets.list_presets()
    parser.add_argument("--preset", action="append", choices=names, help="default: all")
    parser.add_argument("--runs", action="append", type=int, help="stack sizes; default: 1 and 16")
    parser.add_argument("--hlo-directory", type=Path, help="saves the optimized HLO there")
    arguments = parser.parse_args()
    try:
        device = make_h100_device()
    except RuntimeError as error:
        parser.error(f"JAX's CUDA plugin is unavailable. See --help for its installation. {error}")

    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    results = []
    for preset in arguments.preset or names:
        for run_count in arguments.runs or (1, 16):
            programs = compile_programs(make_config(preset, run_count), run_count, device)
            results.append(report_programs(preset, run_count, programs))
            if directory := arguments.hlo_directory:
                directory.mkdir(parents=True, exist_ok=True)
                (directory / f"{preset}-{run_count}-step.txt").write_text(programs.step.as_text())
                (directory / f"{preset}-{run_count}-learn.txt").write_text(programs.learn.as_text())
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
