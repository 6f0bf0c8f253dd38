"""Progress lines on standard error for a long phase outside the training loop."""

import contextlib
import contextvars
import datetime
import sys
import time
from collections.abc import Iterator

_FIRST_LINE_SECONDS = 5
_LINE_PERIOD_SECONDS = 15

_enabled = contextvars.ContextVar("phase_progress_enabled", default=True)


@contextlib.contextmanager
def enable_phase_progress(enabled: bool) -> Iterator[None]:
    """Enables or disables the output of every `PhaseProgress` within the block."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


class PhaseProgress:
    """Prints the progress of a phase. One that ends within a few seconds prints nothing.

    Args:
        name: The phase, such as `Distilling`.
        total: The count at which it ends, or 0 if that is unknown.
        unit: What is counted, in the plural.
    """

    def __init__(self, name: str, total: int = 0, unit: str = "") -> None:
        self._name = name
        self._total = total
        self._unit = unit
        self._start_time = time.monotonic()
        self._next_line_seconds = _FIRST_LINE_SECONDS

    def update(self, count: int = 0) -> None:
        elapsed_seconds = time.monotonic() - self._start_time
        if elapsed_seconds < self._next_line_seconds or not _enabled.get():
            return
        self._next_line_seconds = int(elapsed_seconds) + _LINE_PERIOD_SECONDS
        text = f"{format_duration(elapsed_seconds)} elapsed"
        if self._total:
            text = f"{count:,} of {self._total:,} {self._unit}, {text}"
        print(f"{self._name}: {text}", file=sys.stderr, flush=True)
