"""Measures sweeps that train many runs at once.

    python -m benchmarks.stacking small|atari|long [--baseline CHECKOUT]
    python -m benchmarks.stacking start-up|host-loop
    python -m benchmarks.stacking accelerator

`small`, `atari` and `long` time a whole `sweep` command on the CPU, from an empty cache.
With `--baseline`, they also time it in a checkout of another release. `start-up` is the time from
the end of one run to the first update of the next in one worker. `host-loop` steps 16 runs with
Atari-sized frames, constant environments and a trivial network. `accelerator` times 16 runs of
`dqn` and `rainbow` stacked, only interleaved, and one at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxtransfer.config import presets, tables

RUN_COUNT = 16
ROOT = Path(__file__).parents[1]
STUDIES: dict[str, tables.Table] = {
    # The preset is spelled out, so that another release trains with the same settings.
    "small": tables.flatten_table(presets.load_preset("dqn", False, is_builtin_task=True))
    | {"targets": ["CartPole"], "seeds": list(range(32)), "steps": 20_000},
    "atari": {"targets": ["Pong"], "seeds": list(range(RUN_COUNT)), "steps": 20_000},
    "long": {"targets": ["Pong"], "seeds": [0, 1], "steps": 60_000},
}
WITHOUT_CURVES = {"eval.initial": False, "eval.curve_steps": 0}
"""Releases before 0.4.0 evaluate only at the end, so the same work has no evaluation curve."""


def time_sweep(study: tables.Table, checkout: Path, platform: str | None = "cpu") -> float:
    """Returns the seconds that the `sweep` command of `checkout` takes in a new directory."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "study.toml").write_text(tables.dump_toml(study))
        environment = os.environ | {"XDG_CACHE_HOME": f"{directory}/cache"}
        if platform:
            environment["JAX_PLATFORMS"] = platform
        arguments = ["sweep", f"{directory}/study.toml", f"--out={directory}/out", "--json"]
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "jaxtransfer", *arguments],
            cwd=checkout,
            env=environment,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - start_time


def measure_start_up() -> dict[str, Any]:
    """Trains short runs one after another, and times each up to its first row with an update."""
    import jaxtransfer as jt

    changes = {"replay.warmup_steps": 64, "log.every_steps": 16, "eval.episodes": 0, "devices": 1}
    seconds = []
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(6):
            row_times: list[float] = []
            start_time = time.perf_counter()
            jt.train(
                jt.preset("fast", changes, game="Pong", steps=160, seed=seed),
                f"{directory}/{seed}",
                progress=False,
                callback=lambda row, times=row_times: (
                    row["updates"] and times.append(time.perf_counter())
                ),
            )
            seconds.append(round(row_times[0] - start_time, 2))
    return {"first_run_seconds": seconds[0], "further_run_seconds": seconds[1:]}


def measure_stack_rates(
    preset: str, changes: dict[str, Any], seconds: float, has_constant_envs: bool = False
) -> dict[str, list[int]]:
    """Returns the rates of a stack of `RUN_COUNT` runs on Pong, in five rounds.

    The second rate counts only the CPU time of the loop's thread. On a CPU, the first also includes
    the device's work, such as copying frames into the replay buffer.
    """
    import jaxtransfer as jt
    from jaxtransfer.models.model import init_model
    from jaxtransfer.runtime.process_setup import configure_process
    from jaxtransfer.training import builder, environments, throughput
    from jaxtransfer.training.loop import run_training_loop

    configure_process()
    configs = [jt.preset(preset, changes, game="Pong", seed=seed) for seed in range(RUN_COUNT)]
    runs = [(config, init_model(config)) for config in configs]
    stack = builder.compile_stack([builder.AgentBlueprint(*run) for run in runs])
    state = None
    for index, (config, model) in enumerate(runs):
        run_state = builder.init_state(builder.compile_agent(config, model), model)
        state = stack.set_run_state(state, index, run_state)
    starts = [environments.RunStart(config) for config in configs]
    with environments.open_env_groups(stack, starts) as env_groups:
        if has_constant_envs:
            env_groups = [throughput.ConstantEnv(group) for group in env_groups]
        loop = run_training_loop(stack, state, *env_groups)
        throughput.wait_for_update(loop)
        wall_rates = []
        thread_rates = []
        for _ in range(5):
            start_time = time.perf_counter()
            start_thread_time = time.thread_time()
            [rate], _ = throughput.measure_loop_rates(loop, seconds, rounds=1)
            busy_fraction = (time.thread_time() - start_thread_time) / (
                time.perf_counter() - start_time
            )
            wall_rates.append(round(rate))
            thread_rates.append(round(rate / busy_fraction))
    return {"steps_per_second": sorted(wall_rates), "steps_per_thread_second": sorted(thread_rates)}


def measure_host_loop() -> dict[str, Any]:
    """The network reads one pixel of each frame, and each vector step has one update."""
    changes = {
        "network.columns": [[{"kind": "pool", "kernel": 1, "stride": 84}]],
        "network.head.hidden": 0,
        "env.frame_stack": 1,
        "agent.batch_size": 1,
        "replay": {"ratio": 1 / 16, "capacity": 1_600, "warmup_steps": 0},
        "devices": 1,
    }
    return measure_stack_rates("dqn", changes, 1, has_constant_envs=True)


def measure_accelerator() -> dict[str, Any]:
    """Times whole sweeps, and the steady rate of one stack, at batch 32 and replay ratio 8."""
    settings = {"replay.capacity": 100_000, "replay.warmup_steps": 1_600, "eval.episodes": 0}
    modes = {
        "stacked": {"hardware.runs_per_process": RUN_COUNT},
        "interleaved": {"hardware.runs_per_process": RUN_COUNT, "hardware.stack_size": 1},
        "one at a time": {"hardware.runs_per_process": 1},
    }
    results: dict[str, Any] = {}
    for preset in ("dqn", "rainbow"):
        study = STUDIES["atari"] | settings | {"preset": preset}
        for mode, changes in modes.items():
            seconds = time_sweep(study | changes, ROOT, platform=None)
            results[f"{preset}, {mode}: seconds"] = round(seconds, 1)
            print(results, file=sys.stderr, flush=True)
    # Last, because this process keeps the accelerator once it has used it.
    for preset in ("dqn", "rainbow"):
        results[preset] = measure_stack_rates(preset, settings, 2)
    return results


def main() -> None:
    measurements = {
        "start-up": measure_start_up,
        "host-loop": measure_host_loop,
        "accelerator": measure_accelerator,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=[*STUDIES, *measurements])
    parser.add_argument("--baseline", type=Path, help="a checkout of a release before 0.4.0")
    options = parser.parse_args()
    if options.case in measurements:
        print(json.dumps(measurements[options.case]()))
        return
    study = STUDIES[options.case]
    result = {"seconds": round(time_sweep(study | WITHOUT_CURVES, ROOT), 1)}
    if options.baseline:
        result["baseline_seconds"] = round(time_sweep(study, options.baseline), 1)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
