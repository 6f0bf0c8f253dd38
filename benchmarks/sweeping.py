"""Measures a study's speed-up from a second worker, and the planning time of a large study.

One worker is pinned to one core, and two workers to two. Times cover the whole command, including
planning. It requires Linux and two idle cores.

    python benchmarks/sweeping.py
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

from jaxtransfer.config import tables
from jaxtransfer.runtime import resources

SMALL_STUDY = {"targets": ["Pong"], "sources": ["zoo:Breakout"], "seeds": [0], "eval.episodes": 0}
LARGE_STUDY = {
    "targets": ["Boxing", "Freeway"],
    "sources": ["zoo"],
    "alphas": ["0:1:0.05"],
    "every_source": True,
    "seeds": [0, 1, 2, 3, 4],
    "steps": 200_000,
    "grid": {
        "agent.learning_rate": [number / 10_000 for number in range(1, 26)],
        "replay.n_step": [1, 2, 3, 5, 10],
    },
}


def time_sweep(
    study: dict[str, Any], cores: list[int], *flags: str
) -> tuple[float, dict[str, Any]]:
    """Runs `sweep` on `cores` in a new directory, and returns its seconds and its JSON output."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "study.toml").write_text(tables.dump_toml(study))
        arguments = ["sweep", f"{directory}/study.toml", f"--out={directory}/out", "--json", *flags]
        start = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-m", "jaxtransfer", *arguments],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            stdout=subprocess.PIPE,
            check=True,
        )
        return time.perf_counter() - start, json.loads(process.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000, help="the budget of each of two runs")
    study = SMALL_STUDY | {"steps": parser.parse_args().steps}
    cores = resources.get_usable_cores()[:2]

    planning_seconds, plan = time_sweep(LARGE_STUDY, cores, "--dry-run")
    print(f"planning {plan['runs']:,} runs, including distances: {planning_seconds:.1f} s")
    serial_seconds, _ = time_sweep(study, cores[:1], "--workers=1")
    parallel_seconds, _ = time_sweep(study, cores, "--workers=2")
    print(f"one worker on one core: {serial_seconds:.1f} s")
    print(f"two workers on two cores: {parallel_seconds:.1f} s")
    print(f"speed-up: {serial_seconds / parallel_seconds:.2f}")


if __name__ == "__main__":
    main()
