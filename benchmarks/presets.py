"""Times every preset with `jaxtransfer bench`, and the start-up of the command line.

python benchmarks/presets.py
python benchmarks/presets.py --preset dqn --preset pqn --seconds 6
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from jaxtransfer.config import presets

COLUMNS = ("bare_learner", "bare_emulators", "share_of_ceiling", "first_update_seconds")


def time_command(*arguments: str, **environment: str) -> tuple[float, str]:
    """Runs `jaxtransfer` in a subprocess, and returns its duration in seconds and its stdout."""
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-m", "jaxtransfer", *arguments],
        env=os.environ | environment,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    return time.perf_counter() - start, output


def print_startup_times() -> None:
    """Times `--help`, and a short run with a cold and a warm compilation cache.

    The short run has every phase of a long one, so its duration bounds the time to the first step.
    """
    seconds = [time_command("--help")[0] for _ in range(5)]
    print(f"--help: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    arguments = ["Pong", "--steps=200", "--set=replay.warmup_steps=100", "--set=eval.episodes=0"]
    run_seconds = []
    with tempfile.TemporaryDirectory() as directory:
        for run_index in range(4):
            output_flag = f"--out={directory}/{run_index}"
            elapsed, _ = time_command("train", *arguments, output_flag, XDG_CACHE_HOME=directory)
            run_seconds.append(elapsed)
    cold, *warm = run_seconds
    print(f"200 steps, saved: {cold:.1f} s cold, then {min(warm):.1f} to {max(warm):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", action="append", help="default: all, and the start-up times")
    parser.add_argument("--seconds", default="3")
    options = parser.parse_args()
    if not options.preset:
        print_startup_times()
    print("preset", "steps_per_second", *COLUMNS, sep=" | ")
    for preset in options.preset or presets.list_presets():
        arguments = [f"--preset={preset}", f"--seconds={options.seconds}", "--json"]
        _, output = time_command("bench", *arguments)
        row = json.loads(output)
        rate = "{:g} ({:g} to {:g})".format(row["steps_per_second"], *row["ranges"]["training"])
        print(preset, rate, *(row[column] for column in COLUMNS), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
