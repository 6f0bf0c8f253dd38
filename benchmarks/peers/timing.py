"""The worker's side of speed.py: runs for one timing window per request, and sends the result.

Every peer's virtual environment imports this module, so it uses only the standard library.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

WARMUP_UPDATES = 8
"""Updates before the first window, by which time everything is compiled."""


def read_job() -> dict[str, Any]:
    """Returns the jaxtransfer `config`, the `variant` to run, and the `pipe` for messages."""
    return json.loads(sys.argv[1])


def send_message(**values: float) -> None:
    os.write(read_job()["pipe"], json.dumps(values).encode() + b"\n")


def iterate_windows(**metadata: float) -> Iterator[float]:
    """Sends `metadata` to signal readiness, then yields each requested window's seconds.

    It blocks on stdin between windows, so a waiting worker uses no CPU.
    """
    send_message(**metadata)
    yield from map(float, sys.stdin)
    os._exit(0)  # The caller is inside a library's training loop, and has nothing to save.


class _WindowStart(NamedTuple):
    seconds: float
    steps: int
    updates: int


class ThroughputTimer:
    """Measures the throughput of a training loop that calls `record_step`.

    Args:
        parameter_count: The size of the online network.
        count_updates: Blocks until queued work is done, and returns the number of updates so far.
    """

    def __init__(self, parameter_count: int, count_updates: Callable[[], int]) -> None:
        config = read_job()["config"]
        replay = config["replay"]
        self._batch_size = config["agent"]["batch_size"]
        self._warmup_steps = (
            replay["warmup_steps"] + WARMUP_UPDATES * self._batch_size / replay["ratio"]
        )
        self._count_updates = count_updates
        self._windows = iterate_windows(parameters=parameter_count)
        self._start: _WindowStart | None = None
        self._deadline = 0.0

    def record_step(self, steps: int) -> None:
        """Ends the window if its deadline has passed, and blocks until the next is requested.

        Call it at the same point in each cycle of steps and updates.
        """
        if steps <= self._warmup_steps or time.perf_counter() < self._deadline:
            return
        updates = self._count_updates()
        if self._start is not None:
            elapsed_seconds = time.perf_counter() - self._start.seconds
            step_count = steps - self._start.steps
            sample_count = (updates - self._start.updates) * self._batch_size
            send_message(
                rate=step_count / elapsed_seconds, samples_per_step=sample_count / step_count
            )
        window_seconds = next(self._windows)
        self._start = _WindowStart(time.perf_counter(), steps, updates)
        self._deadline = self._start.seconds + window_seconds
