"""What makes two arms the same: everything that determines their results."""

import collections
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtransfer.config import Config, tables, user_code
from jaxtransfer.config.run import TRANSFER_SECTIONS
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.experiments.request import ExperimentRequest
from jaxtransfer.initialization.strategies import resolve_options
from jaxtransfer.models.model import Model
from jaxtransfer.models.run import Run
from jaxtransfer.storage import files
from jaxtransfer.storage.locations import locate_model
from jaxtransfer.storage.run import RunDirectory, is_run
from jaxtransfer.storage.specs import SOURCE, ArmSpec, Layout, RunSpec

_OPTIONAL_KEYS = ("graft.units", "probe.feature_distance", "probe.action_distance")
"""Omitted while they are unset, so that the ids of other runs do not depend on them."""


def get_arm_identity(arm: ArmSpec) -> dict[str, Any]:
    """Returns the values that determine the arm's results, by name.

    A stored arm is recognized by computing this again from its stored config. So its key, and the
    ids of its runs, do not depend on the defaults or the fields of a later release.
    """
    config = arm.config
    assert config
    identity = config.get_identity()
    # A swept key separates arms even if it is not otherwise part of a run's identity.
    swept = {
        key: value
        for key, value in arm.grid.items()
        if key not in ("preset", "network", *identity) and not key.startswith(TRANSFER_SECTIONS)
    }
    identity |= swept | {"seed": None, "is_source": arm.strategy == SOURCE}
    if not arm.source_hashes:
        return identity
    identity |= tables.flatten_table(resolve_options(config).to_dict(), "graft.")
    identity |= tables.flatten_table(config.probe.to_dict(), "probe.")
    identity |= {"graft.shares": list(arm.mixing_weights), "probe.target": None}
    identity["graft.units"] = [
        [layer, arm.sources.index(name), list(indices)]
        for layer, name, indices in config.graft.units
    ]
    for key in _OPTIONAL_KEYS:
        if not identity[key]:
            del identity[key]
    return identity | {"source_hashes": list(arm.source_hashes)} | arm.input_hashes


def compute_fingerprint(arm: ArmSpec) -> str:
    return tables.compute_digest(get_arm_identity(arm))


def describe_arm_changes(stored: ArmSpec, requested: ArmSpec) -> list[str]:
    """Returns one phrase for each difference, those in the sources first."""
    sides: list[Mapping[str, Any]] = []
    for arm in (stored, requested):
        sources = zip(arm.sources, arm.source_hashes, strict=True)
        names = " + ".join(f"{name}@{model_hash[:6]}" for name, model_hash in sources)
        is_same = stored.source_hashes == requested.source_hashes
        sides.append(
            {"source": None if is_same else names or None}
            | get_arm_identity(arm)
            | {"source_hashes": None}
        )
    return tables.describe_differences(sides[0], sides[1], ("stored", "requested"))


def describe_superseded_runs(started: Sequence[RunSpec], planned: Sequence[RunSpec]) -> list[str]:
    """Names what has changed for each started arm that a planned one of its kind replaces."""

    def get_kind(arm: ArmSpec) -> str:
        return tables.compute_digest([arm.game, arm.strategy, arm.sources, arm.grid])

    planned_arms = {run.arm.key: run.arm for run in planned}
    superseded = [run for run in started if run.arm.key not in planned_arms]
    if not superseded:
        return []
    replacements = {get_kind(arm): arm for arm in planned_arms.values()}
    changes: dict[str, None] = {}
    for arm in {run.arm.key: run.arm for run in superseded}.values():
        if replacement := replacements.get(get_kind(arm)):
            budgets = f"steps={arm.steps} (stored), steps={replacement.steps} (requested)"
            changes |= dict.fromkeys(describe_arm_changes(arm, replacement) or [budgets])
    cause = f": {join_phrases(list(changes))}" if changes else ""
    return [
        f"{len(superseded):,} stored runs differ from those now requested{cause}. They stay on "
        "disk and are excluded from the report. The earlier command restores them."
    ]


class StoredArms:
    """Finds the stored arm whose runs a requested arm continues."""

    def __init__(self, directory: Path, runs: Iterable[RunSpec]) -> None:
        self._directory = directory
        self._runs: dict[str, list[RunSpec]] = collections.defaultdict(list)
        for run in runs:
            self._runs[run.arm.key].append(run)
        self._arms_by_fingerprint: dict[str, list[ArmSpec]] = collections.defaultdict(list)
        for *_, run in self._runs.values():
            if run.arm.config:
                self._arms_by_fingerprint[compute_fingerprint(run.arm)].append(run.arm)

    def __contains__(self, arm: ArmSpec) -> bool:
        return arm.key in self._runs

    def find_key(self, arm: ArmSpec) -> str:
        """Returns the key of the longest equal arm that is within `arm.steps`, or an unused key.

        A run that has passed the budget no longer has its weights and its evaluation at that step.
        """
        key = compute_fingerprint(arm)
        equal_arms = self._arms_by_fingerprint.get(key, [])
        for stored in sorted(equal_arms, key=lambda stored: stored.steps, reverse=True):
            if stored.steps <= arm.steps or self._count_trained_steps(stored) <= arm.steps:
                return stored.key
        while equal_arms and key in self._runs:
            key = tables.compute_digest(key)
        return key

    def _count_trained_steps(self, arm: ArmSpec) -> int:
        paths = [self._directory / run.directory for run in self._runs[arm.key]]
        return max((RunDirectory(path).status.steps for path in paths if is_run(path)), default=0)


class InputHasher:
    """Hashes the target states of a request, reading each file once."""

    def __init__(self, request: ExperimentRequest) -> None:
        self._request = request
        self._file_hashes: dict[str, str] = {}
        self._stored_hashes: dict[str, str] = {}

    @property
    def score_reference(self) -> str | None:
        """The function that a transfer requests as `graft.score`, if any."""
        if self._request.layout is not Layout.TRANSFER:
            return None
        return user_code.get_references(self._request.spec.variants[0].config).get("graft.score")

    def add_stored_hashes(self, arms: Iterable[ArmSpec]) -> None:
        """Lets finished `arms` be recognized after their `probe.target` has been deleted."""
        for arm in arms:
            if arm.config and arm.config.probe.target and "target_states" in arm.input_hashes:
                self._stored_hashes[arm.config.probe.target] = arm.input_hashes["target_states"]

    def check_inputs_exist(self, config: Config) -> None:
        if config.probe.target and self._request.target_states is None:
            _locate_states(config.probe.target)

    def hash_inputs(self, config: Config) -> dict[str, str]:
        hashes = {}
        states = self._request.target_states
        if states is None:
            states = config.probe.target
        if isinstance(states, np.ndarray):
            hashes["target_states"] = hashlib.sha256(np.ascontiguousarray(states)).hexdigest()
        elif isinstance(states, Model):
            hashes["target_states"] = states.hash
        elif states is not None:
            source = states.path if isinstance(states, Run) else states
            hashes["target_states"] = self._hash_file(str(source))
        return hashes

    def _hash_file(self, source: str) -> str:
        if source not in self._file_hashes:
            try:
                path = _locate_states(source)
            except InputError:
                if source not in self._stored_hashes:
                    raise
                return self._stored_hashes[source]
            with path.open("rb") as file:
                self._file_hashes[source] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._file_hashes[source]


def _locate_states(source: str) -> Path:
    """Returns the recording, or the file of the model that plays the target."""
    if files.is_recording(source) and files.as_path(source).exists():
        return files.as_path(source)
    try:
        return locate_model(source).path
    except InputError as error:
        raise InputError(f"Cannot read probe.target={source}: {error}") from None
