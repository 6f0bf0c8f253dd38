"""A run's directory: its config, its log, its record and its model file."""

import contextlib
import dataclasses
import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxtransfer import formatting
from jaxtransfer.config import Config, tables
from jaxtransfer.config.base import BaseConfig
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.storage import files
from jaxtransfer.storage.model_file import read_model_metadata

if TYPE_CHECKING:
    import pandas as pd


type Row = dict[str, Any]
"""One line of metrics.jsonl."""

FORMAT_VERSION = 2

CONFIG = "config.toml"
METRICS = "metrics.jsonl"
MODEL = "model.safetensors"
STATUS = "state.json"
INITIAL_MODEL = "initial_model.safetensors"
KEPT_MODELS = "models"
WANDB_ID = "wandb-id"


class RunOrigin(BaseConfig):
    """Where a run's initial weights come from. The defaults describe a run from scratch."""

    init: str | None = None
    """The hash that identifies the initial model."""
    source_name: str | None = None
    """The name or path of the model passed as `init`."""
    source_hash: str | None = None
    """That model's hash, before any graft."""
    label: str | None = None
    """The name of the run's arm in a report."""


class RunRecord(RunOrigin):
    """The contents of state.json."""

    format_version: int = FORMAT_VERSION
    state: Literal["running", "interrupted", "done", "failed", "diverged"] = "running"
    first_budget_steps: int
    schedule_budget_steps: int | None = None
    """The budget at which `budget_fractions` are resolved. In format 1 it is the first."""
    rescheduled_at: tuple[int, ...] = ()
    """The steps at which a new budget changed a schedule."""
    steps: int = 0
    resumed_from: int = 0
    trained_samples: int = 0
    steps_per_second: float | None = None
    eval_scores: tuple[float, ...] = ()
    log_rows: int = 0
    """The rows of metrics.jsonl at the last checkpoint."""
    provenance: tuple[dict[str, Any], ...] = ()
    """The software and hardware of the first start, and of each later one that differed."""
    budget_fractions: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    """The durations that were requested as fractions of the budget, by dotted key."""
    config: tables.Table | None = None
    """The resolved config, of which config.toml is a copy. Format 1 has only that file."""


def is_run(path: Path) -> bool:
    return (path / STATUS).is_file()


@dataclasses.dataclass(frozen=True, repr=False)
class RunDirectory:
    """A view of a run's files. It reads them on each access, so it works on a live run."""

    path: Path

    @property
    def config(self) -> Config:
        return Config.parse(self.status.config or tables.read_toml(self.path / CONFIG))

    @property
    def has_config(self) -> bool:
        """False for a run that has not started."""
        if not is_run(self.path):
            return False
        status = self.status
        return bool(status.config or status.steps) or (self.path / CONFIG).exists()

    @property
    def status(self) -> RunRecord:
        stored = files.read_json_marker(self.path / STATUS)
        if stored.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(
                f"The run {self.path} has a newer format_version. Upgrade jaxtransfer."
            )
        return RunRecord.parse(stored)

    @property
    def is_live(self) -> bool:
        """Whether a live process owns the run. A killed one leaves the state at `running`."""
        return files.is_locked(self.path)

    @property
    def metrics(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.read_rows())

    def read_rows(self) -> list[Row]:
        """Returns the rows of metrics.jsonl, except one that is still being written."""
        try:
            return [json.loads(line) for line in self._read_log_lines()]
        except ValueError as error:
            raise self._make_log_error(f"a row is not JSON ({error})") from None

    def summary(self) -> dict[str, Any]:
        config = self.config
        status = self.status
        scores = status.eval_scores
        return {
            "game": config.game,
            "state": status.state,
            "steps": status.steps,
            "frames": config.count_frames(status.steps),
            "trained_samples": status.trained_samples,
            "steps_per_second": status.steps_per_second,
            "eval_score": statistics.fmean(scores) if scores else None,
            "model": str(self.path / MODEL),
            "resumed_from": status.resumed_from,
        }

    def __repr__(self) -> str:
        if not is_run(self.path):
            return f"Run({str(self.path)!r}: not started)"
        summary = self.summary()
        fields = ", ".join(f"{key}={summary[key]}" for key in ("game", "state", "steps"))
        return f"Run({str(self.path)!r}: {fields})"

    def _repr_html_(self) -> str:
        summary = self.summary() if is_run(self.path) else {"state": "not started"}
        keys = ("game", "state", "steps", "steps_per_second", "eval_score")
        fields = formatting.render_fields({key: summary.get(key) for key in keys})
        return formatting.render_block(str(self.path), fields)

    def has_complete_model(self) -> bool:
        path = self.path / MODEL
        if not files.is_local(path):  # An object is never partial, and reading it takes a download.
            return path.exists()
        return read_model_metadata(path) is not None

    def check_log(self) -> None:
        """Raises an `InputError` if metrics.jsonl has lost rows that the last checkpoint covers."""
        status = self.status  # Read first: a live run writes its log before its status.
        lines = self._read_log_lines()
        logged_steps = 0
        with contextlib.suppress(IndexError, ValueError, KeyError, TypeError):
            logged_steps = json.loads(lines[-1])["steps"]
        if logged_steps < status.steps:
            raise self._make_log_error(f"it ends before the saved steps={status.steps:,}")
        if len(lines) < status.log_rows:
            raise self._make_log_error(f"it has {len(lines):,} of {status.log_rows:,} rows")

    def check_files(self) -> None:
        """Raises an `InputError` if config.toml was edited, or metrics.jsonl has lost rows."""
        self._check_config_file()
        self.check_log()

    def check_request(self, config: Config, init: str | None) -> int:
        """Raises an `InputError` unless the directory is new or holds this same run.

        Args:
            config: The requested config, whose durations may be fractions of the budget.
            init: The hash that identifies the initial model.

        Returns:
            The budget at which to resolve those fractions. A run that continues to another budget
            gets the schedules of that budget.
        """
        files.check_output_directory(self.path, STATUS, "run")
        if not self.has_config:
            return config.steps
        status = self.status
        stored = self.config
        self.check_files()
        budget_steps = status.schedule_budget_steps or status.first_budget_steps
        differences = tables.describe_differences(
            stored.get_identity() | {"init": status.init},
            config.resolve_durations(budget_steps).get_identity() | {"init": init},
            ("stored", "requested"),
        )
        if differences:
            raise InputError(
                f"Config mismatch in {self.path}: {join_phrases(differences)}. "
                "Use the stored config, or another output directory."
            )
        if config.steps == stored.steps or config.steps <= status.steps:
            return budget_steps
        return config.steps

    def record_start(
        self,
        config: Config,
        schedule_budget_steps: int,
        origin: RunOrigin,
        provenance: dict[str, Any],
        at_steps: int,
    ) -> None:
        """Records a start or a resume, and drops the rows that the checkpoint does not cover."""
        resolved = config.resolve_durations(schedule_budget_steps)
        status = self.status if at_steps else RunRecord(first_budget_steps=config.steps)
        changes = origin.model_dump(exclude_none=True)
        if at_steps and resolved.get_identity() != self.config.get_identity():
            changes["rescheduled_at"] = [*status.rescheduled_at, at_steps]
        if status.provenance[-1:] != (provenance,):
            changes["provenance"] = [*status.provenance, provenance]
        self._write_status(
            status,
            **changes,
            state="running",
            steps=at_steps,
            resumed_from=at_steps,
            schedule_budget_steps=schedule_budget_steps,
            budget_fractions=config.get_budget_fractions(),
            config=resolved.to_dict(),
        )
        self.write_config_file()
        self.rewrite_log([row for row in self.read_rows() if row["steps"] <= at_steps])

    def write_config_file(self) -> None:
        files.write_atomically(self.path / CONFIG, tables.dump_toml(self.config.to_dict()))

    def rewrite_log(self, rows: list[Row]) -> None:
        files.write_atomically(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows))

    def update_record(self, **changes: Any) -> None:
        self._write_status(self.status, **changes)

    def _write_status(self, status: RunRecord, **changes: Any) -> None:
        table = status.to_dict() | changes | {"format_version": FORMAT_VERSION}
        files.write_json(self.path / STATUS, table)

    def _check_config_file(self) -> None:
        path = self.path / CONFIG
        if not path.exists():
            return
        in_file = Config.parse(tables.read_toml(path))
        labels = ("trained", "in the file")
        if differences := tables.describe_differences(
            self.config.get_identity(), in_file.get_identity(), labels
        ):
            raise InputError(
                f"{path} was edited: {join_phrases(differences)}. Delete the file to have it "
                "rebuilt. To train with other settings, use another output directory."
            )

    def _read_log_lines(self) -> list[bytes]:
        path = self.path / METRICS
        return path.read_bytes().split(b"\n")[:-1] if path.exists() else []

    def _make_log_error(self, cause: str) -> InputError:
        return InputError(
            f"{self.path / METRICS} is damaged: {cause}. Restore the file, or exclude the run."
        )
