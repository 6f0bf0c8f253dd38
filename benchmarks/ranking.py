"""Times `rank` on zoo-sized sources: as a command, again with another alpha, and in Python.

python benchmarks/ranking.py
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxtransfer as jt

GAMES = ("Breakout", "Gopher", "Pong")


def write_sources(directory: Path, count: int) -> None:
    """Saves `count` copies of zoo models, each perturbed with noise so that their hashes differ."""
    rng = np.random.default_rng(0)
    for index in range(count):
        model = jt.load_model(f"zoo:{GAMES[index % len(GAMES)]}")
        params = jax.tree.map(lambda x: np.float32(rng.normal(x, 1e-3)), model.params)
        dataclasses.replace(model, params=params).save(directory / f"{index}.safetensors")


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Returns the duration of `function(*arguments)` in seconds."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def run_rank_command(directory: Path, alpha: float) -> None:
    """Ranks the sources in `directory`, with a cache that is empty on the first call."""
    command = ["-m", "jaxtransfer", "rank", "Boxing", f"--source={directory}", f"--alpha={alpha}"]
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / "cache")}
    subprocess.run([sys.executable, *command], env=environment, check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, nargs="+", default=[8, 8, 8, 80])
    for count in parser.parse_args().sources:
        with tempfile.TemporaryDirectory() as directory:
            write_sources(Path(directory), count)
            cold = time_call(run_rank_command, Path(directory), 0.5)
            cached = time_call(run_rank_command, Path(directory), 0.25)
        print(f"{count} sources: {cold:.1f} s, {cold / count:.2f} s each; cached {cached:.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        write_sources(Path(directory), 8)
        print(f"8 sources through jt.measure: {time_call(jt.measure, 'Boxing', directory):.1f} s")


if __name__ == "__main__":
    main()
