"""Times reports, tables and figures on synthetic studies of the usual size and ten times that.

Run it from the repository's root:

    python -m benchmarks.report_speed [--studies paper alpha suite] [--scales 1 10] [--profile]

| Study | At scale 1 | The scale multiplies |
|---|---|---|
| paper | run directories: six games, five sources each, three strategies, 11 seeds | seeds |
| alpha | a curves.csv: five games, 21 alphas of two strategies, three seeds | alphas |
| suite | a curves.csv: Atari-57, three learning rates of two strategies, five seeds | seeds |

Times of the command include start-up. Each figure is timed up to its PDF file.
"""

import argparse
import cProfile
import pstats
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import jaxtransfer as jt
from jaxtransfer.analysis import sweeps
from jaxtransfer.config import suites
from jaxtransfer.selection import Candidate, Distances
from tests.analysis.sweep_tables import make_sweep_table
from tests.analysis.synthetic import StudyJob, denormalize_score, write_study

GAMES = ("Berzerk", "Bowling", "Boxing", "ChopperCommand", "Freeway", "Gopher")
STRATEGIES = ("finetune", "select", "refresh")
LOG_INTERVAL_STEPS = 5_000
ROW_COUNT = 200
FIGURE_FLAGS = ("--band", "ci", "--axis", "time", "--smoothing", "0.2", "--label", "scratch::Base")


def write_paper_study(directory: Path, scale: int) -> None:
    rng = np.random.default_rng(0)
    distances = [
        Distances(
            target,
            tuple(
                Candidate(f"zoo:{game}", game, rng.uniform(0.1, 0.5), rng.integers(16) / 18)
                for game in GAMES
                if game != target
            ),
            target_steps=2_000,
        )
        for target in GAMES
    ]

    def generate_scores(job: StudyJob) -> np.ndarray:
        arm_seed = zlib.crc32(f"{job.game}{job.strategy}{job.sources}".encode())
        arm_rate = np.random.default_rng(arm_seed).lognormal(0.2, 0.5) if job.sources else 1
        rate = arm_rate * rng.lognormal(0, 0.15)
        progress = np.linspace(0, 1, ROW_COUNT)
        normalized_scores = np.tanh(rate * progress**1.5 * 1.5) + rng.normal(0, 0.08, progress.size)
        return denormalize_score(job.game, normalized_scores)

    write_study(
        directory,
        distances,
        generate_scores,
        11 * scale,
        STRATEGIES,
        every_steps=LOG_INTERVAL_STEPS,
    )


def write_alpha_study(directory: Path, scale: int) -> None:
    games = suites.load_suites()["atari-5"].games
    save_table(make_sweep_table(games, np.linspace(0, 1, 20 * scale + 1)), directory)


def write_suite_study(directory: Path, scale: int) -> None:
    games = suites.load_suites()["atari-57"].games
    grid = [f"agent.learning_rate={rate}" for rate in (1e-4, 3e-4, 1e-3)]
    save_table(make_sweep_table(games, ["actions"], seed_count=5 * scale, grid=grid), directory)


def save_table(table: pd.DataFrame, directory: Path) -> None:
    results = jt.compare(table)
    results.save(directory / "curves.csv")
    results.selector().get_distance_table().to_csv(directory / "distances.csv", index=False)


STUDIES = {"paper": write_paper_study, "alpha": write_alpha_study, "suite": write_suite_study}


def list_operations(directory: Path, include_commands: bool) -> dict[str, Callable[[], object]]:
    """Returns each timed call on the study in `directory`, by name."""
    runs = jt.load_runs(directory)
    results = jt.compare(runs)
    key = sweeps.list_keys(results.methods)[-1]
    out = directory / "figure.pdf"
    command = [sys.executable, "-m", "jaxtransfer", "report", str(directory)]

    def run_command(*flags: str) -> None:
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)

    operations = {
        "load_runs": lambda: jt.load_runs(directory),
        "compare": lambda: jt.compare(runs),
        "table": results.table,
        "aggregates": results.aggregates,
        "get_score_matrices": results.get_score_matrices,
        "get_profiles": results.get_profiles,
        "get_iqm_curves": results.get_iqm_curves,
        "get_sweep_table": lambda: results.get_sweep_table(key),
        "plot": lambda: results.plot(out=out),
        "plot_alpha": lambda: results.plot_alpha(out=out),
        "plot_sweep": lambda: results.plot_sweep(key, out=out),
        "plot_aggregates": lambda: results.plot_aggregates(out=out),
        "plot_profiles": lambda: results.plot_profiles(out=out),
        "plot_iqm_curves": lambda: results.plot_iqm_curves(out=out),
        "jt.report": lambda: jt.report(directory),
    }
    if include_commands:
        operations["report command"] = run_command
        operations["report command, with figure options"] = lambda: run_command(*FIGURE_FLAGS)
    return operations


def measure_seconds(operation: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def print_profile(directory: Path) -> None:
    """Prints the package's slowest functions in a report, with their call counts."""
    with cProfile.Profile() as profile:
        jt.report(directory)
    pstats.Stats(profile).sort_stats("cumulative").print_stats("jaxtransfer/", 40)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--no-commands", action="store_true", help="time the Python calls only")
    parser.add_argument("--profile", action="store_true", help="profile `jt.report` instead")
    parser.add_argument("--out", type=Path, help="keep the studies in this new directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.studies:
            for scale in arguments.scales:
                directory = Path(arguments.out or temporary_directory, f"{name}-{scale}")
                STUDIES[name](directory, scale)
                print(f"{name}, scale {scale}: {jt.load_runs(directory).run.nunique():,} runs")
                if arguments.profile:
                    print_profile(directory)
                    continue
                for label, call in list_operations(directory, not arguments.no_commands).items():
                    print(f"  {label:<36} {measure_seconds(call):7.2f} s", flush=True)


if __name__ == "__main__":
    main()
