"""Measures the training throughput of a config on this machine, and finds its bottleneck."""

import math
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from jaxtransfer.config import Config
from jaxtransfer.errors import InputError
from jaxtransfer.runtime import resources
from jaxtransfer.runtime.process_setup import configure_process
from jaxtransfer.training import throughput
from jaxtransfer.training.builder import init_state
from jaxtransfer.training.configuration import as_config
from jaxtransfer.training.environments import RunStart, make_training_envs, open_env_groups
from jaxtransfer.training.loop import run_training_loop
from jaxtransfer.training.resources import check_memory, estimate_resources
from jaxtransfer.workflows import training

_ROUND_COUNT = 3
_MAX_SECONDS = 3_600
_MAX_WARMUP_STEPS = 1_000


def bench(game: str | Config = "Pong", *, seconds: float = 6.0) -> dict[str, Any]:
    """Times the training loop, then the learner alone and the emulators alone. It saves no run.

    The replay buffer has its full capacity, and its warm-up is limited to 1,000 steps.

    Args:
        game: A game for the default preset, or a config from `preset`.
        seconds: The minimum duration of each of the three measurements.

    Returns:
        The hardware, the peak memory, and the rates in agent steps per second. Each rate is the
        median of three rounds, and `ranges` has their minimum and maximum.
    """
    if not 0 < seconds <= _MAX_SECONDS:
        raise InputError(f"seconds={seconds} must be above 0 and at most {_MAX_SECONDS:,}.")
    config = as_config(game)
    start_time = time.perf_counter()
    if config.replay and config.replay.warmup_steps > _MAX_WARMUP_STEPS:
        config = config.replace({"replay.warmup_steps": _MAX_WARMUP_STEPS})
    configure_process()
    with tempfile.TemporaryDirectory() as unused_directory:
        trainer = training.build_trainer(config, unused_directory)
        check_memory(estimate_resources(trainer.compiled, trainer.initial_model))
    compiled = trainer.compiled
    round_seconds = seconds / _ROUND_COUNT

    with open_env_groups(compiled, [RunStart(config)]) as env_groups:
        loop = run_training_loop(compiled, init_state(compiled, trainer.initial_model), *env_groups)
        throughput.wait_for_update(loop)
        first_update_seconds = time.perf_counter() - start_time
        training_rates, state = throughput.measure_loop_rates(loop, round_seconds, _ROUND_COUNT)
    with open_env_groups(compiled, [RunStart(config)]) as env_groups:
        constant_envs = map(throughput.ConstantEnv, env_groups)
        loop = run_training_loop(compiled, state, *constant_envs)
        learner_rates, _ = throughput.measure_loop_rates(loop, round_seconds, _ROUND_COUNT)
    with make_training_envs([RunStart(config)]) as env:
        emulator_rates = [
            throughput.measure_emulator_rate(env, round_seconds) for _ in range(_ROUND_COUNT)
        ]

    devices = compiled.mesh.local_devices
    summary = {
        "game": config.game,
        "preset": config.preset,
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "cores": resources.count_usable_cores(),
        "precision": "bfloat16" if compiled.options.bfloat16 else "float32",
        "groups": compiled.options.groups,
        **summarize_rates(
            training_rates=training_rates,
            emulator_rates=emulator_rates,
            learner_rates=learner_rates,
            samples_per_step=_get_samples_per_step(config),
            platform=devices[0].platform,
        ),
        "first_update_seconds": round(first_update_seconds, 1),
        "peak_memory_bytes": _get_peak_memory_bytes(),
    }
    peak_device_bytes = max(
        (device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices
    )
    if peak_device_bytes:
        summary["peak_device_bytes"] = peak_device_bytes
    return summary


def summarize_rates(
    *,
    training_rates: Sequence[float],
    emulator_rates: Sequence[float],
    learner_rates: Sequence[float],
    samples_per_step: float,
    platform: str,
) -> dict[str, Any]:
    """Returns the rate fields of `bench`, from the agent steps per second of each round."""
    training_rate = statistics.median(training_rates)
    emulator_rate = statistics.median(emulator_rates)
    learner_rate = statistics.median(learner_rates)
    if platform == "cpu":  # The emulators and the learner compete for the cores, so times add up.
        max_rate = 1 / (1 / emulator_rate + 1 / learner_rate)
    else:  # An accelerator runs concurrently with the emulators.
        max_rate = min(emulator_rate, learner_rate)
    rates_by_name = {
        "training": training_rates,
        "emulators": emulator_rates,
        "learner": learner_rates,
    }
    return {
        "steps_per_second": _round_rate(training_rate),
        "samples_per_second": _round_rate(training_rate * samples_per_step),
        "bare_emulators": _round_rate(emulator_rate),
        "bare_learner": _round_rate(learner_rate),
        "ranges": {
            name: [_round_rate(min(rates)), _round_rate(max(rates))]
            for name, rates in rates_by_name.items()
        },
        "limit": "emulators" if emulator_rate <= learner_rate else "learner",
        "share_of_ceiling": round(training_rate / max_rate, 2),
    }


def _get_samples_per_step(config: Config) -> float:
    if config.replay:
        return config.replay.ratio
    return config.rollout.epochs if config.rollout else 0


def _round_rate(rate: float) -> float:
    """Rounds to four significant digits, or to an integer if `rate` has more digits."""
    return round(rate, max(3 - math.floor(math.log10(rate)), 0))


def _get_peak_memory_bytes() -> int:
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss if sys.platform == "darwin" else max_rss * 1024  # Linux counts in KiB.
