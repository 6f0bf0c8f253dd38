"""How far the runs in a directory are. It needs no JAX, writes nothing, and works on live runs."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from jaxtransfer.errors import InputError
from jaxtransfer.storage import files
from jaxtransfer.storage.manifests import find_layout, read_manifest
from jaxtransfer.storage.run import CONFIG, MODEL, STATUS, RunDirectory, is_run
from jaxtransfer.storage.specs import SCRATCH, ArmSpec, RunSpec

if TYPE_CHECKING:
    import pandas as pd

RunState = Literal["pending", "running", "interrupted", "done", "failed", "diverged"]


@dataclasses.dataclass(frozen=True)
class RunStatus:
    spec: RunSpec
    path: Path
    state: RunState = "pending"
    steps_done: int = 0
    eval_score: float | None = None
    error: str | None = None
    """The last line that a failed run printed, or the file of a finished one that is damaged."""

    @property
    def game(self) -> str:
        return self.spec.arm.game

    @property
    def is_final(self) -> bool:
        """Whether repeating the experiment would leave the run as it is."""
        return self.state in ("done", "diverged")

    def summary(self) -> dict[str, Any]:
        names = ("state", "steps_done", "eval_score", "error")
        fields = {name: getattr(self, name) for name in names}
        return self.spec.summarize() | fields | {"path": str(self.path)}


@dataclasses.dataclass(frozen=True, repr=False)
class ExperimentStatus:
    """The runs in a directory at one moment."""

    path: Path
    jobs: Sequence[RunStatus]

    @property
    def counts(self) -> dict[str, int]:
        """How many runs are in each state."""
        counter = collections.Counter(job.state for job in self.jobs)
        return {state: counter[state] for state in get_args(RunState) if counter[state]}

    def summary(self) -> dict[str, Any]:
        jobs = [job.summary() for job in self.jobs]
        return {"out": str(self.path), "counts": self.counts, "jobs": jobs}

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(job.summary() for job in self.jobs).set_index("id")

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {state}" for state, count in self.counts.items())

    def __repr__(self) -> str:
        return f"ExperimentStatus({str(self.path)!r}: {self})"

    def _repr_html_(self) -> str:
        shown = ["game", "seed", "strategy", "sources", "grid", "state", "steps_done", "eval_score"]
        return str(self.table()[shown].to_html(max_rows=60))


def read_directory_status(directory: Path) -> ExperimentStatus:
    """Returns the status of each run of a study, a transfer or another directory, or of one run."""
    if layout := find_layout(directory):
        return read_statuses(directory, read_manifest(directory, layout).jobs)
    for pattern in (STATUS, f"*/{STATUS}", f"*/*/{STATUS}"):
        runs = (RunDirectory(file.parent) for file in sorted(directory.glob(pattern)))
        if specs := [_infer_spec(run, directory) for run in runs if run.has_config]:
            return ExperimentStatus(directory, [read_run_status(directory, spec) for spec in specs])
    cause = "holds no study and no run" if directory.exists() else "does not exist"
    raise InputError(f"{directory} {cause}. Name a directory that was given as --out.")


def read_statuses(directory: Path, specs: Sequence[RunSpec]) -> ExperimentStatus:
    paths = [path for spec in specs for path in (spec.directory, spec.failure_file)]
    existing = files.find_existing(directory, paths)
    statuses = []
    for spec in specs:
        result = RunStatus(spec, directory / spec.directory)
        if spec.directory in existing:
            result = read_run_status(directory, spec)
        if spec.failure_file in existing and not result.is_final and result.state != "running":
            error = _read_last_line(directory / spec.failure_file)
            result = dataclasses.replace(result, state="failed", error=error)
        statuses.append(result)
    return ExperimentStatus(directory, statuses)


def read_run_status(directory: Path, spec: RunSpec) -> RunStatus:
    """Returns what the run's own directory says."""
    path = directory / spec.directory if spec.directory else directory
    run = RunDirectory(path)
    # The lock is tested first. Otherwise a run that ends in between would appear to be killed.
    is_live = run.is_live
    if not is_run(path):
        return RunStatus(spec, path, "running" if is_live else "pending")
    stored = run.status
    scores = stored.eval_scores
    is_evaluated = spec.arm.eval_episodes in (0, len(scores))
    if stored.state == "done" and stored.steps >= spec.arm.steps and is_evaluated:
        if damage := _describe_damage(run):
            return RunStatus(spec, path, "failed", stored.steps, error=damage)
        score = statistics.fmean(scores) if scores else None
        return RunStatus(spec, path, "done", stored.steps, score)
    if is_live:
        steps = max([stored.steps, *(row["steps"] for row in run.read_rows())])
        return RunStatus(spec, path, "running", steps)
    actual_states: dict[RunState, RunState] = {"done": "pending", "running": "interrupted"}
    return RunStatus(spec, path, actual_states.get(stored.state, stored.state), stored.steps)


def check_finished_runs(directory: Path, specs: Sequence[RunSpec]) -> None:
    """Raises an `InputError` if a stored run has damage that repeating it would not repair."""
    for run_status in read_statuses(directory, specs).jobs:
        if run_status.state == "failed" and is_run(run_status.path):
            RunDirectory(run_status.path).check_files()


def _describe_damage(run: RunDirectory) -> str | None:
    try:
        run.check_files()
    except InputError as error:
        return str(error)
    if not run.has_complete_model():
        return f"{run.path / MODEL} is missing or truncated. Repeat the command to rebuild it."
    if not (run.path / CONFIG).exists():
        return f"{run.path / CONFIG} is missing. Repeat the command to rebuild it."
    return None


def _infer_spec(run: RunDirectory, directory: Path) -> RunSpec:
    """Describes a run that is part of no experiment."""
    config = run.config
    relative_path = "" if run.path == directory else str(run.path.relative_to(directory))
    run_id = relative_path or directory.name
    arm = ArmSpec(
        key=run_id,
        game=config.game,
        strategy=config.graft.strategy if run.status.init else SCRATCH,
        steps=config.steps,
        eval_episodes=config.eval.episodes,
    )
    return RunSpec(id=run_id, seed=config.seed, arm=arm, directory=relative_path, initial_model="")


def _read_last_line(path: Path) -> str | None:
    try:
        return path.read_text().strip().rpartition("\n")[2].removeprefix("Error: ")
    except FileNotFoundError:  # A scheduler is just retrying the run.
        return None
