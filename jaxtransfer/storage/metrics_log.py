"""Writes a run's metrics.jsonl, and follows it from another process."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any

from jaxtransfer.storage import files
from jaxtransfer.storage.run import METRICS, Row, RunDirectory

_BUCKET_PERIOD_SECONDS = 30
"""A bucket cannot append, so a log is uploaded and downloaded whole, at most this often."""


class MetricsWriter:
    """The rows of a run's log, in the process that trains it."""

    def __init__(self, run: RunDirectory) -> None:
        self.rows = run.read_rows()
        self._run = run
        self._flush_time = -math.inf

    def add(self, row: Row, flush: bool = False) -> None:
        self.rows.append(row)
        path = self._run.path / METRICS
        if files.is_local(path) and not flush:
            with files.wrap_write_errors(path), path.open("a") as log:
                log.write(json.dumps(row, allow_nan=False) + "\n")
        elif flush or time.monotonic() - self._flush_time > _BUCKET_PERIOD_SECONDS:
            self.flush()

    def update_last_row(self, values: Mapping[str, Any]) -> None:
        self.rows[-1] |= values
        self.flush()

    def flush(self) -> None:
        """Makes the rows durable, also after a power failure."""
        self._run.rewrite_log(self.rows)
        self._flush_time = time.monotonic()


class MetricsReader:
    """Follows a live log. Each poll parses only the last known row and those after it."""

    def __init__(self, run: RunDirectory) -> None:
        self.rows: list[Row] = []
        self._run = run
        self._last_row_offset = 0
        self._download_time = -math.inf

    def poll(self) -> list[Row]:
        """Returns all complete rows so far."""
        if files.is_local(self._run.path):
            self._read_new_rows()
        elif time.monotonic() - self._download_time > _BUCKET_PERIOD_SECONDS:
            self.rows = self._run.read_rows()
            self._download_time = time.monotonic()
        return self.rows

    def _read_new_rows(self) -> None:
        try:
            with (self._run.path / METRICS).open("rb") as log:
                log.seek(self._last_row_offset)
                lines = log.read().split(b"\n")[:-1]
            rows = [json.loads(line) for line in lines]
        except (FileNotFoundError, ValueError):
            lines, rows = [], []
        if self.rows and not (rows and rows[0]["steps"] == self.rows[-1]["steps"]):
            # A resume has dropped the rows after its checkpoint, so the next poll starts over.
            self.rows = []
            self._last_row_offset = 0
            return
        # The last row is read again, since it may have received its evaluation.
        self.rows[-1:] = rows
        self._last_row_offset += sum(len(line) + 1 for line in lines[:-1])
