"""Measures the time, disk and memory that saving and resuming a checkpoint take.

A run plays one default checkpoint interval of a real game and saves it. To finish quickly, it
updates only in the last steps, which give the training throughput. A second process resumes it.

    python benchmarks/saving.py
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jaxtransfer as jt


class Measurement(NamedTuple):
    """Time and peak memory after a metrics row was logged, and any due checkpoint was saved."""

    row: dict[str, Any]
    elapsed_seconds: float
    peak_bytes: int


def measure_training(config: jt.Config, output_directory: str) -> list[Measurement]:
    """Trains `config`, and returns one measurement per metrics row."""
    measurements: list[Measurement] = []
    start = time.perf_counter()

    def record_measurement(row: dict[str, Any]) -> None:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        measurements.append(Measurement(row, time.perf_counter() - start, peak_bytes))

    jt.train(config, output_directory, progress=False, callback=record_measurement)
    return measurements


def measure_in_subprocess(config: jt.Config, output_directory: str) -> list[Measurement]:
    """Runs `measure_training` in a new process, so that its peak memory is measured alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_training, config, output_directory).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Breakout")
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--interval", type=int, help="default: the preset's checkpoint.every_steps")
    parser.add_argument("--learning-steps", type=int, default=20_000)
    options = parser.parse_args()

    config = jt.preset(options.preset, {"eval.episodes": 0}, game=options.game)
    interval = options.interval or config.checkpoint.every_steps
    config = config.replace(
        {
            "steps": interval,
            "log.every_steps": 500,
            "replay.warmup_steps": interval - options.learning_steps,
        }
    )
    with tempfile.TemporaryDirectory() as directory:
        *_, before_save, after_save = measure_in_subprocess(config, directory)
        replay_bytes = sum(path.stat().st_size for path in Path(directory, "replay").iterdir())
        resumed, *_ = measure_in_subprocess(config.replace(steps=interval + 1000), directory)

    # A row's `seconds` is read just before its checkpoint is saved, so it excludes the save.
    training_seconds = after_save.row["seconds"] - before_save.row["seconds"]
    save_seconds = after_save.elapsed_seconds - before_save.elapsed_seconds - training_seconds
    rate = after_save.row["steps_per_second"]
    print(f"{interval:,} steps at {rate:,.0f} steps/s take {interval / rate:.0f} s")
    print(
        f"saving them takes {save_seconds:.2f} s, or {save_seconds * rate / interval:.2%} of that"
    )
    print(f"the replay buffer takes {replay_bytes / 1e6:,.0f} MB on disk")
    phases = {"training": before_save, "saving": after_save, "resuming": resumed}
    for phase, measurement in phases.items():
        print(f"peak memory after {phase}: {measurement.peak_bytes / 1e9:.2f} GB")
    print(f"a resumed run logs its first row after {resumed.elapsed_seconds:.1f} s")


if __name__ == "__main__":
    main()
