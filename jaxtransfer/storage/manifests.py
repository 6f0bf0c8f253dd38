"""An experiment's manifest, study.json or transfer.json: its spec, sources and runs."""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxtransfer.config.base import BaseConfig
from jaxtransfer.config.transfer import AUTO
from jaxtransfer.errors import InputError
from jaxtransfer.storage import files
from jaxtransfer.storage.model_file import read_model_metadata
from jaxtransfer.storage.run import RunDirectory
from jaxtransfer.storage.specs import (
    SCRATCH,
    STARTS,
    ArmSpec,
    ExperimentSpec,
    Layout,
    RunSpec,
    SourceRecord,
)

FORMAT_VERSION = 2

_RUN_LISTS = ("jobs", "shared", "earlier")
_TRANSFER_KEY = "experiment"  # The top level of transfer.json holds the result.


class Manifest(BaseConfig):
    format_version: int = FORMAT_VERSION
    first_budget_steps: int
    """In format 1, the budget at which all runs' fractions of the budget were resolved."""
    first_source_budget_steps: int | None = None
    """In format 1, the same for the runs that train sources."""
    spec: ExperimentSpec | None = None
    """The spec of the last command. Format 1 has none."""
    sources: dict[str, tuple[SourceRecord, ...]] = {}  # noqa: RUF012 (pydantic copies it)
    """The models that each name in a spec's `sources` resolves to in this directory."""
    distances: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """For each target, the fields of its `Distances`."""
    decisions: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """For each target, the fields of the `AutoDecision` of `auto`."""
    measurements: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """Every `Distances` and `AutoDecision` so far, by a hash of its settings and models."""
    jobs: tuple[RunSpec, ...] = ()
    shared: tuple[RunSpec, ...] = ()
    """Runs of `auto` that are identical to another run. They have its id and its directory."""
    earlier: tuple[RunSpec, ...] = ()
    """Runs that have started, and that only an earlier spec includes."""

    def agrees_with(self, stored: "Manifest") -> bool:
        """Returns False if another process has meanwhile stored other sources or measurements."""
        return all(
            planned.get(key, value) == value
            for planned, values in (
                (self.measurements, stored.measurements),
                (self.sources, stored.sources),
            )
            for key, value in values.items()
        )

    def to_json(self) -> dict[str, Any]:
        """Stores each arm once. A run has its arm's index, and a summary of it for other tools."""
        table = self.model_dump(mode="json", exclude=set(_RUN_LISTS))
        arms: list[dict[str, Any]] = []
        indices: dict[int, int] = {}
        for name in _RUN_LISTS:
            table[name] = []
            for run in getattr(self, name):
                if id(run.arm) not in indices:
                    indices[id(run.arm)] = len(arms)
                    arms.append(run.arm.to_dict())
                fields = run.model_dump(mode="json", exclude={"arm"})
                table[name].append(run.summarize() | fields | {"arm": indices[id(run.arm)]})
        return table | {"arms": arms}


def find_layout(directory: Path) -> Layout | None:
    """Returns the layout of the experiment in `directory`, or None if it holds none."""
    return next((layout for layout in Layout if (directory / layout.value).exists()), None)


def read_manifest(directory: Path, layout: Layout) -> Manifest:
    """Reads a manifest of any format. In one of format 1, no arm has a config."""
    path = directory / layout.value
    table = files.read_json_marker(path)
    version = table.get("format_version", 1)
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has the newer format_version={version}. Upgrade jaxtransfer.")
    try:
        if version > 1:
            return _parse_manifest(table if layout is Layout.STUDY else table[_TRANSFER_KEY])
        if layout is Layout.STUDY:
            return _parse_study_format_1(table)
        return _parse_transfer_format_1(table, directory)
    except (LookupError, TypeError, InputError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def write_manifest(
    directory: Path, layout: Layout, manifest: Manifest, result: Mapping[str, Any] | None = None
) -> None:
    """Writes the manifest. A transfer's file also holds its `result`, once there is one."""
    table = manifest.to_json()
    if layout is Layout.TRANSFER:
        header = {key: table[key] for key in ("format_version", "first_budget_steps")}
        table = header | dict(result or {}) | {_TRANSFER_KEY: table}
    files.write_json(directory / layout.value, table)


def _parse_manifest(table: dict[str, Any]) -> Manifest:
    arms = [ArmSpec.parse(arm) for arm in table.pop("arms")]
    for name in _RUN_LISTS:
        table[name] = [
            {key: run[key] for key in RunSpec.model_fields} | {"arm": arms[run["arm"]]}
            for run in table[name]
        ]
    return Manifest.parse(table)


def _parse_study_format_1(table: dict[str, Any]) -> Manifest:
    """Format 1 has no arms, so each run gets one of its own."""
    for name in _RUN_LISTS:
        runs = []
        for job in table.get(name, ()):
            run_id = job.pop("id")
            seed = job.pop("seed")
            arm = ArmSpec.parse(job | {"key": run_id})
            run = Layout.STUDY.make_run_spec(arm, seed, run_id)
            runs.append(run.model_copy(update={"baseline": arm.baseline}))
        table[name] = runs
    return Manifest.parse(table)


def _parse_transfer_format_1(summary: Mapping[str, Any], directory: Path) -> Manifest:
    """Format 1 lists no runs, and describes only the sources of the last command."""
    rank = summary["rank"]
    game = rank["game"]
    auto = summary.get("auto")
    treatment = {
        "game": game,
        "strategy": AUTO if auto else summary["graft"]["options"]["strategy"],
        "alphas": () if auto else [ranking["setting"] for ranking in rank["rankings"]],
        "baseline": SCRATCH,
        "selection_steps": summary["selection_steps"],
    }
    scratch = {"key": SCRATCH, "game": game, "strategy": SCRATCH}
    jobs = list(_make_transfer_runs(directory, scratch, _list_seeds(directory / SCRATCH)))
    shared = []
    if auto and auto["source"] is None:
        seeds = [run.seed for run in jobs]
        shared = list(_make_transfer_runs(directory, treatment | {"key": SCRATCH}, seeds))
    groups = _group_seeds_by_sources(directory)
    for (hashes, stored_names, weights), seeds in groups.items():
        # If the seeds have different sources, only their own files can name them.
        names = summary["graft"]["sources"] if len(groups) == 1 or not hashes else stored_names
        arm = {"key": f"transfer-{'-'.join(hashes)}", "sources": names}
        arm |= {"source_hashes": hashes, "mixing_weights": weights}
        jobs += _make_transfer_runs(directory, treatment | arm, seeds)
    distance_keys = ("game", "sources", "excluded", "target_steps")
    return Manifest(
        format_version=1,
        first_budget_steps=summary["first_budget_steps"],
        distances={game: {key: rank[key] for key in distance_keys}},
        decisions={game: auto} if auto else {},
        jobs=tuple(jobs),
        shared=tuple(shared),
    )


def _group_seeds_by_sources(directory: Path) -> dict[tuple[tuple[Any, ...], ...], list[int]]:
    """Returns the seeds by the hashes, the names and the weights of their grafts' sources."""
    groups = collections.defaultdict(list)
    for seed in sorted({*_list_seeds(directory / "transfer"), *_list_seeds(directory / STARTS)}):
        metadata = read_model_metadata(directory / STARTS / f"seed-{seed}.safetensors") or {}
        graft = metadata.get("graft") or {}
        fields = (metadata.get("parents", ()), graft.get("sources", ()), graft.get("shares", ()))
        groups[tuple(map(tuple, fields))].append(seed)
    return groups


def _list_seeds(directory: Path) -> list[int]:
    names = (name.removesuffix(".safetensors") for name in files.list_names(directory))
    numbers = (name.removeprefix("seed-") for name in names if name.startswith("seed-"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def _make_transfer_runs(
    directory: Path, fields: Mapping[str, Any], seeds: list[int]
) -> Iterator[RunSpec]:
    for seed in seeds:
        run = Layout.TRANSFER.make_run_spec(ArmSpec.parse(fields), seed)
        stored = RunDirectory(directory / run.directory)
        arm = run.arm
        if stored.has_config:
            config = stored.config
            budget = {"steps": config.steps, "eval_episodes": config.eval.episodes}
            arm = arm.model_copy(update=budget)
        baseline = f"{SCRATCH}/seed-{seed}" if arm.baseline else None
        yield run.model_copy(update={"arm": arm, "baseline": baseline})
