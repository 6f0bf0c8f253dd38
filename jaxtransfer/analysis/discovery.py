"""Finds the runs under a directory, and describes them from their manifest or their config."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxtransfer.analysis.curves import RunLog
from jaxtransfer.config import Config, tables
from jaxtransfer.errors import InputError
from jaxtransfer.storage.manifests import Manifest, find_layout, read_manifest
from jaxtransfer.storage.model_file import read_model_metadata
from jaxtransfer.storage.run import METRICS, MODEL, RunDirectory, RunRecord, is_run
from jaxtransfer.storage.specs import SCRATCH, SOURCE, RunSpec

INIT = "init"
"""The strategy of a run that starts from a model which is not a new graft."""

AUTO_RUN_SUFFIX = " as auto"
"""The suffix of a run's name in the arm `auto`, if it is also a run of the selected arm."""

_MAX_DEPTH = 8


class StoredRun(NamedTuple):
    """The config and the status in a run directory."""

    config: Config
    record: RunRecord


@dataclasses.dataclass(frozen=True)
class RunEntry:
    """One run, which may not have started."""

    path: Path
    name: str
    game: str
    seed: int
    strategy: str
    sources: tuple[str, ...] = ()
    mixing_weights: tuple[float, ...] = ()
    alphas: tuple[float | str, ...] = ()
    grid: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    graft_options: Mapping[str, Any] | None = None
    """The options of its graft by dotted key, if they are not those of its own config."""
    selection_steps: int = 0
    baseline_path: Path | None = None
    """The directory of a run in its baseline arm."""
    origin: str = ""
    """The name of its study, its transfer or its parent directory."""
    candidates: tuple[Mapping[str, Any], ...] = ()
    """The fields of each `selection.Candidate` that was measured for its game."""
    label: str | None = None
    """The name that the user has given to its arm."""

    @functools.cached_property
    def stored_run(self) -> StoredRun | None:
        """None if the run has not started."""
        return _read_stored_run(self.path)

    def read_log(self) -> RunLog:
        try:
            log = RunLog.from_rows(RunDirectory(self.path).read_rows())
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.path / METRICS} is damaged. Move that run to another directory."
            ) from None
        if not self.stored_run:
            return log
        return log.add_final_evaluation(self.stored_run.record.eval_scores)


def _read_stored_run(path: Path) -> StoredRun | None:
    run = RunDirectory(path)
    try:
        if not run.has_config:
            return None
        config = run.config
        record = run.status
    except InputError as error:
        raise InputError(f"Cannot read the run {path}. {error}") from None
    run.check_log()
    if record.state == "running" and not run.is_live:  # Its process was killed.
        record = record.model_copy(update={"state": "interrupted"})
    return StoredRun(config, record)


def find_runs(directory: Path, name: str = "", max_depth: int = _MAX_DEPTH) -> Iterator[RunEntry]:
    """Yields the runs in or under `directory`, with names that start with `name`."""
    layout = find_layout(directory)
    if layout:
        yield from list_experiment_entries(directory, read_manifest(directory, layout), name)
    elif is_run(directory):
        yield from _list_single_run(directory, name or directory.resolve().name)
    elif max_depth:
        for child in sorted(directory.iterdir(), key=str):
            if child.is_dir() and not child.name.startswith("."):
                yield from find_runs(child, _join_names(name, child.name), max_depth - 1)


def list_experiment_entries(
    directory: Path, manifest: Manifest, name: str = ""
) -> Iterator[RunEntry]:
    """Yields the runs of a study or a transfer, each as its `RunSpec` describes it."""
    paths = {spec.id: directory / spec.directory for spec in manifest.jobs}
    for suffix, specs in (("", manifest.jobs), (AUTO_RUN_SUFFIX, manifest.shared)):
        for spec in specs:
            arm = spec.arm
            if arm.strategy == SOURCE:
                continue
            graft_options = None
            if arm.config:
                graft_options = tables.flatten_table(arm.config.graft.to_dict(), "graft.")
            yield RunEntry(
                path=directory / spec.directory,
                name=_join_names(name, spec.directory + suffix),
                game=arm.game,
                seed=spec.seed,
                strategy=arm.strategy,
                sources=arm.sources,
                mixing_weights=arm.mixing_weights or _read_mixing_weights(directory, spec),
                alphas=arm.alphas,
                grid=arm.grid,
                graft_options=graft_options,
                selection_steps=arm.selection_steps,
                baseline_path=paths.get(spec.baseline or ""),
                origin=name,
                candidates=tuple(manifest.distances.get(arm.game, {}).get("sources", ())),
            )


def _read_mixing_weights(directory: Path, spec: RunSpec) -> tuple[float, ...]:
    """Reads the weights from a run's initial model, since a study of format 1 omits them."""
    if len(spec.arm.sources) < 2:
        return ()
    metadata = read_model_metadata(directory / spec.initial_model) or {}
    return tuple((metadata.get("graft") or {}).get("shares", ()))


def _join_names(prefix: str, name: str) -> str:
    return f"{prefix}/{name}" if prefix else name


def _list_single_run(directory: Path, name: str) -> Iterator[RunEntry]:
    """Yields the entry of a run that belongs to no experiment, if it has started."""
    stored_run = _read_stored_run(directory)
    if not stored_run:
        return
    config, record = stored_run
    strategy = SCRATCH
    sources: tuple[str, ...] = ()
    graft_options = {}
    if record.init:
        strategy = INIT
        sources = (record.init[:8],)
        metadata = read_model_metadata(directory / MODEL) or {}
        # A model with more steps than its run was trained between its graft and this run.
        if metadata.get("graft") and metadata["steps"] <= record.steps:
            # Each seed has its own graft, so the options identify the arm.
            graft_options = tables.flatten_table(metadata["graft"]["options"], "graft.")
            strategy = graft_options.pop("graft.strategy")
            sources = tuple(metadata["graft"]["sources"])
    yield RunEntry(
        path=directory,
        name=name,
        game=config.game,
        seed=config.seed,
        strategy=strategy,
        sources=() if record.label else sources,
        graft_options=graft_options,
        origin=name.rpartition("/")[0] or name,
        label=record.label,
    )
