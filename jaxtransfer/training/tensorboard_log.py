"""Copies a run's log to a TensorBoard event file in the run's directory.

Each start truncates the earlier files and writes the whole log to a new one. A resume drops the
rows after its checkpoint, so appending would leave points that are no longer in the log.
"""

import contextlib
import io
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from jaxtransfer.config import Config
from jaxtransfer.storage import files
from jaxtransfer.storage.run import Row, RunDirectory
from jaxtransfer.training import distributed
from jaxtransfer.training.run_writer import RunWriter
from jaxtransfer.training.trackers import CallbackTracker, Tracker

_FILE_NAME_TEMPLATE = "events.out.tfevents.{}.jaxtransfer"
_AXIS_KEYS = ("steps", "frames", "seconds")
_UPLOAD_PERIOD_SECONDS = 30


@contextlib.contextmanager
def open_trackers(config: Config, run: RunDirectory, writer: RunWriter) -> Iterator[list[Tracker]]:
    """Yields a list with the TensorBoard tracker, or an empty one without `log.tensorboard`.

    On success, the rest of the log and the final score are written, also for a finished run.
    """
    if not config.log.tensorboard:
        yield []
        return
    event_file = _EventFile(run)
    try:
        yield [CallbackTracker(writer, event_file.write_new_rows)]
        if distributed.is_first_host():
            event_file.write_final_score()
    finally:
        with contextlib.suppress(Exception):  # Do not mask the error that stopped the run.
            event_file.flush()


class _EventFile:
    """An event file, buffered in memory. It is not created until there is a row to write."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._path = run.path / _FILE_NAME_TEMPLATE.format(time.time_ns())
        self._buffer = io.BytesIO()
        self._row_count = 0
        self._start_time = 0.0
        self._flushed_bytes = 0
        self._flush_time = -math.inf

    def write_new_rows(self, rows: list[Row]) -> None:
        """Writes those of the log's `rows` that the file does not have yet."""
        if rows and not self._row_count:
            # TensorBoard's relative time then equals the training time.
            self._start_time = time.time() - rows[-1]["seconds"]
            self._write_event(0, 0, file_version="brain.Event:2")
            # This event makes a live reader drop its earlier points.
            self._write_event(0, 0, session_log={"status": "START"})
        for row in rows[self._row_count :]:
            self._write_scalars(row, {key: row[key] for key in row if key not in _AXIS_KEYS})
        self._row_count = len(rows)
        elapsed_seconds = time.monotonic() - self._flush_time
        if files.is_local(self._path) or elapsed_seconds > _UPLOAD_PERIOD_SECONDS:
            self.flush()

    def write_final_score(self) -> None:
        rows = self._run.read_rows()
        self.write_new_rows(rows)
        if rows:
            self._write_scalars(rows[-1], {"final_score": self._run.summary()["eval_score"]})
        self.flush()

    def flush(self) -> None:
        if self._buffer.tell() == self._flushed_bytes:
            return
        if not self._flushed_bytes:
            for old_path in self._run.path.glob(_FILE_NAME_TEMPLATE.format("*")):
                old_path.write_bytes(b"")  # A live TensorBoard would hang on a deleted file.
        if files.is_local(self._path):  # TensorBoard keeps the file open, so append in place.
            with files.wrap_write_errors(self._path), self._path.open("ab") as file:
                file.write(self._buffer.getbuffer()[self._flushed_bytes :])
        else:
            files.write_atomically(self._path, self._buffer.getvalue())
        self._flushed_bytes = self._buffer.tell()
        self._flush_time = time.monotonic()

    def _write_scalars(self, row: Row, scalars: Mapping[str, float | None]) -> None:
        values = [
            {"tag": tag, "simple_value": value}
            for tag, value in scalars.items()
            if value is not None
        ]
        self._write_event(row["steps"], row["seconds"], summary={"value": values})

    def _write_event(self, steps: int, seconds: float, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(step=steps, wall_time=self._start_time + seconds, **fields)
        RecordWriter(self._buffer).write(event.SerializeToString())
