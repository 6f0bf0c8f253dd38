"""Completes a manifest of format 1 from its runs' files, so that the experiment can continue."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from jaxtransfer.config import Config, tables
from jaxtransfer.config.transfer import AUTO, GraftConfig
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.experiments.identity import InputHasher, compute_fingerprint
from jaxtransfer.initialization.graft_config import get_scratch_config
from jaxtransfer.initialization.strategies import resolve_options
from jaxtransfer.storage.manifests import Manifest
from jaxtransfer.storage.model_file import read_model_metadata
from jaxtransfer.storage.run import RunDirectory
from jaxtransfer.storage.specs import (
    SOURCE,
    ArmSpec,
    ExperimentSpec,
    RunSpec,
    SourceRecord,
    Variant,
)
from jaxtransfer.training.configuration import read_requested_config


class MigratedManifest(NamedTuple):
    manifest: Manifest
    """Its spec has the stored configs, but format 1 did not record the rest of the request."""
    used_sources: list[SourceRecord]


def migrate_manifest(manifest: Manifest, directory: Path, hasher: InputHasher) -> MigratedManifest:
    """Gives each started run's arm its config, its sources' hashes and its fingerprint as key."""
    migrator = _Migrator(manifest, directory, hasher)
    jobs = migrator.restore_runs(manifest.jobs)
    earlier = migrator.restore_runs(manifest.earlier)
    shared = migrator.restore_runs(manifest.shared)
    started = [run for run in jobs if RunDirectory(directory / run.directory).has_config]
    variants = {
        tables.compute_digest([run.arm.game, run.arm.grid]): run
        for run in reversed(started)
        if run.arm.strategy != SOURCE
    }
    spec = ExperimentSpec(
        variants=tuple(map(migrator.restore_variant, reversed(variants.values()))),
        sources=tuple(manifest.distances),  # Only whether there were any is known.
        trained_sources=tuple(
            read_requested_config(
                RunDirectory(directory / run.directory), manifest.first_source_budget_steps
            )
            for run in started
            if run.arm.strategy == SOURCE
        ),
    )
    games = {
        source["name"]: source["game"]
        for distances in manifest.distances.values()
        for source in distances["sources"]
    }
    used_sources = {
        name: SourceRecord(name=name, game=games[name], hash=model_hash)
        for run in jobs
        for name, model_hash in zip(run.arm.sources, run.arm.source_hashes, strict=False)
        if name in games
    }
    changes = {"spec": spec, "jobs": jobs, "shared": shared, "earlier": earlier}
    return MigratedManifest(manifest.model_copy(update=changes), list(used_sources.values()))


def requests_stored_transfer(stored: Manifest, spec: ExperimentSpec) -> bool:
    """Returns whether `spec` asks for the arms of a migrated transfer, its sources aside.

    Format 1 kept no copy of a transfer's sources. So this has to be told without selecting again.
    """
    arms = {(run.arm.key, run.arm.strategy): run.arm for run in (*stored.jobs, *stored.shared)}
    treatments = [arm for arm in arms.values() if arm.baseline]
    if not (stored.spec and stored.spec.variants and len(treatments) == 1 and len(arms) == 2):
        return False
    [treatment] = treatments
    if not (treatment.config and all(arm.config for arm in arms.values())):
        return False
    requested = spec.variants[0].config
    trained = stored.spec.variants[0].config.model_copy(
        update={name: getattr(treatment.config, name) for name in ("probe", "graft", "tuning")}
    )
    requested_values = tables.flatten_table(requested.to_dict())
    trained_values = tables.flatten_table(trained.to_dict())
    keys = [
        key
        for key in requested_values.keys() - {"explicit_keys", "seed"}
        if requested.is_explicit(key) or not key.startswith(("graft.", "tuning.", "network."))
    ]
    return (
        all(requested_values[key] == trained_values.get(key) for key in keys)
        and spec.strategies == (treatment.strategy,)
        and treatment.alphas in ((), spec.alphas)
    )


def describe_inherited_options(stored: Manifest, requested: Config) -> list[str]:
    """Names the options of a migrated transfer that `requested` leaves out.

    Format 1 did not record whether the user had set them, so they cannot be refused.
    """
    arm = next(run.arm for run in (*stored.jobs, *stored.shared) if run.arm.baseline)
    if arm.strategy == AUTO or not arm.config:
        return []
    resolved = requested.resolve_durations(requested.steps)
    stored_values, default_values = (
        tables.flatten_table({"graft": options.to_dict(), "tuning": tuning.to_dict()})
        for options, tuning in (
            (arm.config.graft, arm.config.tuning),
            (resolve_options(resolved), resolved.tuning),
        )
    )
    differences = tables.describe_differences(stored_values, default_values, ("stored", "default"))
    if not differences:
        return []
    return [f"Continuing with the stored settings: {join_phrases(differences)}."]


class _Migrator:
    def __init__(self, manifest: Manifest, directory: Path, hasher: InputHasher) -> None:
        self._manifest = manifest
        self._directory = directory
        self._hasher = hasher
        self._arms: dict[str, ArmSpec] = {}
        """By their keys in format 1."""

    def restore_runs(self, runs: tuple[RunSpec, ...]) -> tuple[RunSpec, ...]:
        for run in runs:
            if (
                run.arm.key not in self._arms
                and RunDirectory(self._directory / run.directory).has_config
            ):
                self._arms[run.arm.key] = self._restore_arm(run)
        return tuple(run.model_copy(update={"arm": self._get_arm(run.arm)}) for run in runs)

    def restore_variant(self, run: RunSpec) -> Variant:
        """A key that is marked explicit is taken from the request, and not from the run."""
        grid = {key: value for key, value in run.arm.grid.items() if key != "network"}
        budget_steps = run.arm.steps if "steps" in grid else self._manifest.first_budget_steps
        config = read_requested_config(RunDirectory(self._directory / run.directory), budget_steps)
        explicit_keys = [*config.explicit_keys, *grid]
        if self._manifest.distances:
            explicit_keys.append("network")  # The run has its source's network.
        changes = {"steps": budget_steps, "seed": 0, "explicit_keys": explicit_keys}
        return Variant(config=get_scratch_config(config).derive(changes), grid=grid)

    def _restore_arm(self, run: RunSpec) -> ArmSpec:
        config = RunDirectory(self._directory / run.directory).config
        arm = run.arm.model_copy(update={"config": config})
        metadata = read_model_metadata(self._directory / run.initial_model) if arm.sources else None
        if metadata:
            inputs: dict[str, str] = {}
            with contextlib.suppress(InputError):  # The target states may have been deleted.
                inputs = self._hasher.hash_inputs(config)
            options = GraftConfig.parse(metadata["graft"]["options"])
            if self._hasher.score_reference and options.score == GraftConfig().score:
                # Format 1 did not record a function. The planner compares the selected units.
                options = options.model_copy(update={"score": self._hasher.score_reference})
            arm = arm.model_copy(
                update={
                    "config": config.model_copy(update={"graft": options}),
                    "source_hashes": tuple(metadata["parents"]),
                    "mixing_weights": tuple(metadata["graft"]["shares"]),
                    "input_hashes": inputs,
                }
            )
        return arm.model_copy(update={"key": compute_fingerprint(arm)})

    def _get_arm(self, arm: ArmSpec) -> ArmSpec:
        """An arm of `auto` keeps its own description, although it shares another arm's key."""
        restored = self._arms.get(arm.key)
        if restored is None:
            return arm
        baseline = self._arms.get(arm.baseline or "")
        fields = {name: getattr(arm, name) for name in ("strategy", "alphas", "selection_steps")}
        return restored.model_copy(update=fields | {"baseline": baseline and baseline.key})
