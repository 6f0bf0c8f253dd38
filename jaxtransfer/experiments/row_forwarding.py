"""Calls the user's callback with the rows that workers log, in the process that was given it."""

import itertools
from collections.abc import Callable
from pathlib import Path

from jaxtransfer.config import user_code
from jaxtransfer.errors import InputError
from jaxtransfer.storage.metrics_log import MetricsReader
from jaxtransfer.storage.run import Row, RunDirectory
from jaxtransfer.storage.specs import RunSpec

type RowCallback = Callable[[Row], object]


def resolve_callback(callback: RowCallback | str | None) -> RowCallback | None:
    """Returns the function for the user's argument `callback`, which may be `module:function`."""
    if callback is None or callable(callback):
        return callback
    if not user_code.is_reference(callback):
        raise InputError(f"callback={callback!r} must be a function or module:function.")
    return user_code.import_object("callback", callback)


class RowForwarder:
    """Follows the logs of the running runs, so it works with every executor.

    Args:
        directory: The experiment's directory.
        callback: Receives each new row once, with the keys `run`, `game`, `strategy` and `seed`.
    """

    def __init__(self, directory: Path, callback: RowCallback) -> None:
        self._directory = directory
        self._callback = callback
        self._runs: dict[str, tuple[RunSpec, MetricsReader]] = {}
        self._known_rows: dict[str, dict[int, Row]] = {}
        self._error: Exception | None = None

    def add_run(self, spec: RunSpec) -> None:
        """Starts to follow a run before its worker starts. Its present rows are skipped."""
        reader = self._make_reader(spec)
        self._runs[spec.id] = spec, reader
        self._known_rows[spec.id] = {row["steps"]: row for row in reader.poll()}

    def poll(self) -> None:
        for spec, reader in self._runs.values():
            self._forward_rows(spec, reader.poll())

    def remove_run(self, spec: RunSpec) -> None:
        """Forwards the last rows of a run that has ended."""
        self._forward_rows(spec, self._make_reader(spec).poll())  # A bucket's reader has a cache.
        del self._runs[spec.id], self._known_rows[spec.id]

    def _make_reader(self, spec: RunSpec) -> MetricsReader:
        return MetricsReader(RunDirectory(self._directory / spec.directory))

    def _forward_rows(self, spec: RunSpec, rows: list[Row]) -> None:
        if self._error:  # An in-process worker has caught it, as the failure of one run.
            raise self._error
        known_rows = self._known_rows[spec.id]
        arm = spec.arm
        keys = {"run": spec.id, "game": arm.game, "strategy": arm.strategy, "seed": spec.seed}
        new_rows = itertools.takewhile(
            lambda row: row != known_rows.get(row["steps"]), reversed(rows)
        )
        for row in reversed(list(new_rows)):
            if row is rows[-1] and row.get("eval_score", 0) is None:
                return  # Its evaluation is pending.
            known_rows[row["steps"]] = row
            try:
                self._callback(keys | row)
            except Exception as error:
                self._error = error
                raise
