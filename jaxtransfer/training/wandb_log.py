"""Sends a run's log to Weights & Biases. Its own `WANDB_` variables select the account and mode."""

import bisect
import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from jaxtransfer.config import Config
from jaxtransfer.errors import RunError
from jaxtransfer.storage import files
from jaxtransfer.storage.run import WANDB_ID, Row, RunDirectory
from jaxtransfer.training import distributed
from jaxtransfer.training.run_writer import RunWriter
from jaxtransfer.training.trackers import CallbackTracker, Tracker


@contextlib.contextmanager
def open_trackers(config: Config, run: RunDirectory, writer: RunWriter) -> Iterator[list[Tracker]]:
    """Yields a list with the tracker, or an empty one without `log.wandb`.

    On success, the rest of the log and the final score are sent, also for a finished run.
    """
    if not config.log.wandb:
        yield []
        return
    log = _WandbLog(config, run)
    exit_code = 1
    try:
        yield [CallbackTracker(writer, log.send_new_rows)]
        if distributed.is_first_host():
            log.send_final_score()
        exit_code = 0
    finally:
        log.close(exit_code)


class _WandbLog:
    """One W&B run for each run directory. It is not opened until there is a row to send."""

    def __init__(self, config: Config, run: RunDirectory) -> None:
        self._config = config
        self._run = run
        self._wandb_run: Any = None
        self._next_steps = 0

    def send_new_rows(self, rows: list[Row]) -> None:
        """Sends the rows after the last step that W&B has, since its history is append-only."""
        if self._wandb_run is None:
            self._wandb_run = self._open_wandb_run()
            self._next_steps = self._wandb_run.step
        start = bisect.bisect_left(rows, self._next_steps, key=lambda row: row["steps"])
        for row in rows[start:]:
            values = {key: value for key, value in row.items() if value is not None}
            self._wandb_run.log(values, step=row["steps"], commit=True)
            self._next_steps = row["steps"] + 1

    def send_final_score(self) -> None:
        self.send_new_rows(self._run.read_rows())
        self._wandb_run.summary["final_score"] = self._run.summary()["eval_score"]

    def close(self, exit_code: int) -> None:
        if self._wandb_run is not None:
            self._wandb_run.finish(exit_code)

    def _open_wandb_run(self) -> Any:
        import wandb

        path = self._run.path
        if not (path / WANDB_ID).exists():
            files.write_atomically(path / WANDB_ID, uuid.uuid4().hex.encode())
        try:
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT", "jaxtransfer"),
                id=(path / WANDB_ID).read_text(),
                name="/".join(path.parts[-2:]),
                config=self._config.to_dict(),
                dir=path if files.is_local(path) else tempfile.gettempdir(),
                resume="allow",
                reinit="create_new",  # A worker trains several runs at once.
                # The default redirects the standard streams, which carry JSON and progress.
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise RunError(f"log.wandb=true, but Weights & Biases failed: {error}") from error
