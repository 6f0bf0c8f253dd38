"""Compares jaxtransfer's throughput with other libraries' at equal network, batch and replay ratio.

Each implementation runs in a worker process that starts once, warms up, and then blocks while the
others run. Each worker gets one timing window per round. Ratios are computed within a round,
because a machine's speed drifts.

    python -m benchmarks.peers.speed
    python -m benchmarks.peers.speed --case dqn --row sb3-tuned --row compute-bound
    python -m benchmarks.peers.speed --case dqn --no-install
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

import jaxtransfer as jt
from benchmarks.peers import environments
from jaxtransfer.config import tables

WARMUP_STEPS = 500
REPLAY_CAPACITY = 100_000

# jaxtransfer applies these glibc settings in every run, so the tuned peers get them too.
MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(256 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "1",
}


class Implementation(NamedTuple):
    """A module under `benchmarks`, and one of the variants that it implements."""

    module: str
    variant: str
    peer: environments.Peer | None = None
    package: str = "jaxtransfer"
    """The package that must be importable under --no-install."""


class BenchmarkCase(NamedTuple):
    """The overrides of a preset, and the implementations to compare it with."""

    overrides: dict[str, str]
    rows: tuple[str, ...]


REFERENCE_ROW = "jaxtransfer"
IMPLEMENTATIONS = {
    REFERENCE_ROW: Implementation("peers.jaxtransfer_loop", "train"),
    "compute-bound": Implementation("peers.jaxtransfer_loop", "compute-bound"),
    "emulators": Implementation("peers.jaxtransfer_loop", "emulators"),
    "torch-loop": Implementation("peers.torch_loop", "tuned", "torch", "torch"),
    "sb3": Implementation("peers.sb3", "default", "torch", "stable_baselines3"),
    "sb3-envpool": Implementation("peers.sb3", "envpool", "torch", "stable_baselines3"),
    "sb3-tuned": Implementation("peers.sb3", "tuned", "torch", "stable_baselines3"),
    "dopamine": Implementation("dopamine.training", "default", "dopamine", "dopamine"),
    "dopamine-tuned": Implementation("dopamine.training", "tuned", "dopamine", "dopamine"),
    "dopamine-own-net": Implementation(
        "dopamine.training", "tuned-own-net", "dopamine", "dopamine"
    ),
}
CASES_BY_PRESET = {
    "dqn": BenchmarkCase({}, ("sb3", "sb3-envpool", "sb3-tuned", "torch-loop", "compute-bound")),
    "dopamine-dqn": BenchmarkCase({}, ("dopamine", "dopamine-tuned")),
    "rainbow": BenchmarkCase(
        {"network.columns": "nature-same"}, ("dopamine", "dopamine-tuned", "dopamine-own-net")
    ),
    "fast": BenchmarkCase({}, ("sb3-envpool", "sb3-tuned", "emulators")),
}


def build_config(preset: str, options: argparse.Namespace) -> jt.Config:
    """Returns the config that all implementations share, with a short warm-up.

    Epsilon starts at its final value, because peers skip the forward pass for a random action.
    """
    overrides = CASES_BY_PRESET[preset].overrides | tables.parse_assignments(options.set)
    config = jt.preset(preset, overrides, game=options.game)
    return config.replace(
        {
            "replay.warmup_steps": WARMUP_STEPS,
            "replay.capacity": REPLAY_CAPACITY,
            "exploration.epsilon_start": config.exploration.epsilon_end,
            "devices": 1,
        }
    )


class Worker:
    """A running implementation. Its messages use a separate pipe, since libraries print."""

    def __init__(self, name: str, python: Path, config: jt.Config) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        implementation = IMPLEMENTATIONS[name]
        read_fd, write_fd = os.pipe()
        job = {"variant": implementation.variant, "config": config.to_dict(), "pipe": write_fd}
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # Workers share any GPU.
        if implementation.variant.startswith("tuned"):
            environment |= MALLOC_ENVIRONMENT
        self._process = subprocess.Popen(
            [python, "-m", f"benchmarks.{implementation.module}", json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[write_fd],
            cwd=environments.ROOT,
            env=os.environ | environment,
            text=True,
        )
        os.close(write_fd)
        self._messages = os.fdopen(read_fd)

    def read_message(self) -> dict[str, float]:
        """Returns the worker's next message, or exits with the end of its log if it has died."""
        line = self._messages.readline()
        if line:
            return json.loads(line)
        self._log.seek(0)
        log_tail = self._log.read()[-4000:]
        sys.exit(f"{log_tail}\nWorker {self.name} exited with status {self._process.wait()}.")

    def measure_window(self, seconds: float) -> dict[str, float]:
        print(seconds, file=self._process.stdin, flush=True)
        return self.read_message()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def resolve_interpreters(preset: str, options: argparse.Namespace) -> dict[str, Path]:
    """Returns the Python interpreter of each selected row, with `REFERENCE_ROW` first."""
    interpreters = {REFERENCE_ROW: Path(sys.executable)}
    for name in CASES_BY_PRESET[preset].rows:
        if options.row and name not in options.row:
            continue
        implementation = IMPLEMENTATIONS[name]
        if implementation.peer and not options.no_install:
            interpreters[name] = environments.ensure_environment(implementation.peer, options)
        elif importlib.util.find_spec(implementation.package):
            interpreters[name] = Path(sys.executable)
        else:
            print(f"Skipping {name}: {implementation.package} is not installed.", file=sys.stderr)
    return interpreters


def format_median_and_range(values: Sequence[float], digits: int) -> str:
    summary = (statistics.median(values), min(values), max(values))
    return "{} ({} to {})".format(*(f"{value:,.{digits}f}" for value in summary))


def compare_throughput(
    preset: str, interpreters: Mapping[str, Path], options: argparse.Namespace
) -> Table:
    """Times the rows of `interpreters` in rounds of alternating order, and returns their table."""
    config = build_config(preset, options)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(Worker(name, python, config)))
            for name, python in interpreters.items()
        ]
        parameter_counts = {
            worker.name: worker.read_message().get("parameters") for worker in workers
        }
        windows: dict[str, list[dict[str, float]]] = {name: [] for name in interpreters}
        for round_index in range(options.rounds):
            for worker in reversed(workers) if round_index % 2 else workers:
                windows[worker.name].append(worker.measure_window(options.seconds))

    columns = ("", "parameters", "samples/step", "steps/s", "jaxtransfer's speed-up")
    title = f"{preset} on {config.game}: median (range) of {options.rounds} rounds"
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD)
    reference_rates = [window["rate"] for window in windows[REFERENCE_ROW]]
    for name in interpreters:
        rates = [window["rate"] for window in windows[name]]
        ratios = [reference / rate for reference, rate in zip(reference_rates, rates, strict=True)]
        samples = statistics.mean(window.get("samples_per_step", 0) for window in windows[name])
        table.add_row(
            name,
            f"{parameter_counts[name]:,}" if parameter_counts[name] else "",
            f"{samples:.2f}" if samples else "",
            format_median_and_range(rates, 0),
            "" if name == REFERENCE_ROW else format_median_and_range(ratios, 2),
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES_BY_PRESET, action="append", help="default: all")
    parser.add_argument(
        "--row",
        choices=IMPLEMENTATIONS,
        action="append",
        help="an implementation to compare with; default: all",
    )
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="the length of a timing window")
    parser.add_argument(
        "--no-install",
        action="store_true",
        help="run only the peers that this interpreter can import",
    )
    environments.add_options(parser)
    options = parser.parse_args()
    for preset in options.case or CASES_BY_PRESET:
        interpreters = resolve_interpreters(preset, options)
        if len(interpreters) > 1 or options.case:
            table = compare_throughput(preset, interpreters, options)
            Console(width=100, highlight=False).print(table)


if __name__ == "__main__":
    main()
