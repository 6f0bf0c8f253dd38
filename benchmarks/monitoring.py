"""Measures the log's diagnostics and zero-shot evaluation, at two sizes.

python benchmarks/monitoring.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import jax

import jaxtransfer as jt
from jaxtransfer.storage.run import Row
from jaxtransfer.training.trackers import LogTracker, StepEvent

ROW_COUNT = 4


def measure_diagnostics(preset: str, game: str, changes: dict[str, Any]) -> str:
    """Trains for `ROW_COUNT` periods of the log, and times the diagnostics of each row."""
    compute_diagnostics = LogTracker._compute_diagnostics
    call_seconds = []

    def time_diagnostics(tracker: LogTracker, event: StepEvent) -> Row:
        jax.block_until_ready(event.loop_step.stack_state)
        start_time = time.perf_counter()
        row = compute_diagnostics(tracker, event)
        if row:
            call_seconds.append(time.perf_counter() - start_time)
        return row

    config = jt.preset(
        preset, {"replay.warmup_steps": 200, "eval.episodes": 0} | changes, game=game
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(LogTracker, "_compute_diagnostics", time_diagnostics),
    ):
        config = config.replace(steps=ROW_COUNT * config.log.every_steps)
        period_seconds = jt.train(config, directory, progress=False).metrics.seconds.diff().median()
    first_seconds, *later_seconds = call_seconds
    seconds = statistics.median(later_seconds)
    return (
        f"{1000 * seconds:.1f} ms a row, {seconds / period_seconds:.2%} of training; "
        f"the first, with compilation, {first_seconds:.1f} s"
    )


def measure_evaluation(episodes: int) -> str:
    """Times zero-shot play at another difficulty, in episodes of 200 steps."""
    changes = {"env.difficulty": 1, "env.max_episode_steps": 200}
    start_time = time.perf_counter()
    jt.evaluate("zoo:Boxing", changes, game="Freeway", episodes=episodes)
    python_seconds = time.perf_counter() - start_time
    options = [f"--set={key}={value}" for key, value in changes.items()]
    command = ["evaluate", "zoo:Boxing", "--game=Freeway", f"--episodes={episodes}", *options]
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jaxtransfer", *command], capture_output=True, check=True)
    return (
        f"{python_seconds:.1f} s from Python, {time.perf_counter() - start_time:.1f} s as a command"
    )


def main() -> None:
    print("dqn on CartPole:", measure_diagnostics("dqn", "CartPole", {}), flush=True)
    print("fast on Pong:", measure_diagnostics("fast", "Pong", {}), flush=True)
    # A tenth of the default period, to finish sooner. The default's fraction is a tenth of this.
    changes = {"log.every_steps": 500}
    print(
        "dqn on Pong, ten times the rows:", measure_diagnostics("dqn", "Pong", changes), flush=True
    )
    for episodes in (16, 160):
        print(f"evaluate, {episodes} episodes:", measure_evaluation(episodes), flush=True)


if __name__ == "__main__":
    main()
