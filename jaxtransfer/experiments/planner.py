"""From a request and what its directory has stored to the runs of an experiment.

Beside the workers, only this part of an experiment needs JAX. It writes nothing.
"""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxtransfer.agents.user_optimizer import describe_unused_settings
from jaxtransfer.config import Config
from jaxtransfer.config.code_identity import check_unchanged_code
from jaxtransfer.config.transfer import AUTO
from jaxtransfer.config.user_code import get_references
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.experiments import migration
from jaxtransfer.experiments.arms import (
    DECISION,
    DISTANCES,
    ArmBuilder,
    ProvisionalSelector,
    StoredSelector,
    get_measurement_keys,
)
from jaxtransfer.experiments.code_transport import pin_request, serialize_worker_code
from jaxtransfer.experiments.graft_preparation import prepare_grafts
from jaxtransfer.experiments.grid import check_run_count
from jaxtransfer.experiments.identity import (
    InputHasher,
    StoredArms,
    compute_fingerprint,
    describe_arm_changes,
    describe_superseded_runs,
)
from jaxtransfer.experiments.plan import ExperimentPlan
from jaxtransfer.experiments.request import ExperimentRequest
from jaxtransfer.experiments.resources import ResourceEstimator
from jaxtransfer.experiments.source_store import SourceStore
from jaxtransfer.experiments.status import check_finished_runs, read_statuses
from jaxtransfer.experiments.stored_spec import (
    merge_stored_spec,
    with_experiment_defaults,
    with_format_1_settings,
)
from jaxtransfer.initialization import graft_config
from jaxtransfer.initialization.source_selection import SourceSelector
from jaxtransfer.models.loading import load_model, load_sources
from jaxtransfer.models.model import Model
from jaxtransfer.storage import files
from jaxtransfer.storage.manifests import Manifest, read_manifest
from jaxtransfer.storage.specs import (
    SOURCE,
    ArmSpec,
    Layout,
    RunSpec,
    SourceRecord,
    Variant,
)
from jaxtransfer.training import trackers


def plan_experiment(
    request: ExperimentRequest,
    directory: Path,
    wait_for_sources: bool = True,
    check_plan: Callable[[ExperimentPlan], object] | None = None,
) -> ExperimentPlan:
    """Plans `request` in `directory`.

    Args:
        request: The experiment.
        directory: New, or holding an earlier version of the experiment, whose work is continued.
        wait_for_sources: False continues without the sources whose training has not finished.
        check_plan: May reject a provisional plan, before any time is spent on measuring.
    """
    request = pin_request(request)
    resources = ResourceEstimator(request)
    if check_plan:
        check_plan(_Planner(request, directory, resources).make_plan(is_provisional=True))
    planner = _Planner(request, directory, resources)
    return planner.make_plan(is_provisional=wait_for_sources and planner.has_untrained_sources)


def plan_for_workers(request: ExperimentRequest, *arguments: Any) -> ExperimentPlan:
    """Applies `plan_experiment` in a subprocess, whose parent cannot import the user's code."""
    request = pin_request(request)
    plan = plan_experiment(request, *arguments)
    return plan._replace(worker_code=serialize_worker_code(request))


def plan_dry_run(request: ExperimentRequest) -> ExperimentPlan:
    """Checks all that can be checked without playing a game."""
    request = pin_request(request)
    with tempfile.TemporaryDirectory() as empty_directory:
        planner = _Planner(request, Path(empty_directory), ResourceEstimator(request))
        return planner.make_plan(is_provisional=True)


def _map_configs(
    function: Callable[[Config], Config], variants: Iterable[Variant]
) -> tuple[Variant, ...]:
    return tuple(
        Variant(config=function(variant.config), grid=variant.grid) for variant in variants
    )


class _Planner:
    """Makes one plan."""

    def __init__(
        self, request: ExperimentRequest, directory: Path, resources: ResourceEstimator
    ) -> None:
        self._request = request
        self._directory = directory
        self._resources = resources
        self._hasher = InputHasher(request)
        self._stored, used_sources = self._read_stored_manifest()
        self._stored_runs = (*self._stored.earlier, *self._stored.jobs)
        self._hasher.add_stored_hashes(run.arm for run in self._stored_runs)
        self._spec, self._notices = merge_stored_spec(request.spec, self._stored.spec)
        self._sources = SourceStore(request, directory, self._stored.sources, used_sources)
        self._stored_arms = StoredArms(directory, self._stored_runs)
        self._builder = ArmBuilder(request, self._hasher, self._stored_arms)
        self._stored_ids = {(run.arm.key, run.seed): run.id for run in self._stored_runs}
        self._source_runs = [self._make_source_run(config) for config in self._spec.trained_sources]
        self._source_statuses = read_statuses(directory, self._source_runs).jobs
        self._trained_sources: list[Model] = []
        self._missing_sources: dict[str, str] = {}
        self._candidates: dict[str, tuple[list[Model], dict[str, str]]] = {}
        self._measurements = dict(self._stored.measurements)
        self._distances: dict[str, dict[str, Any]] = {}
        self._decisions: dict[str, dict[str, Any]] = {}

    @property
    def has_untrained_sources(self) -> bool:
        return not all(status.is_final for status in self._source_statuses)

    def make_plan(self, is_provisional: bool) -> ExperimentPlan:
        if any(map(get_references, self._spec.configs)):
            stored_configs = [run.config for run in self._list_started_runs()]
            check_unchanged_code(self._directory, stored_configs, self._spec.configs)
        self._load_trained_sources(is_provisional)
        self._spec = self._spec.model_copy(update={"input_hashes": self._hash_inputs()})
        if not is_provisional and self._requests_stored_arms():
            arms = self._reuse_stored_arms()
        else:
            arms = self._select_arms(is_provisional)
        target_runs, shared_runs = self._make_target_runs(arms)
        planned_runs = [*self._source_runs, *target_runs]
        new_files = self._sources.serialize_new_copies()
        if not is_provisional:
            new_files |= prepare_grafts(
                self._directory,
                target_runs,
                self._is_stored,
                self._sources,
                self._hasher,
                self._request.target_states,
                self._hasher.score_reference if self._stored.format_version == 1 else None,
            )
            self._notices += describe_superseded_runs(self._list_started_runs(), planned_runs)
            check_finished_runs(
                self._directory, [run for run in planned_runs if self._is_stored(run)]
            )
        manifest = Manifest(
            first_budget_steps=self._stored.first_budget_steps,
            spec=self._spec,
            sources=self._sources.records,
            distances=self._distances,
            decisions=self._decisions,
            measurements=self._measurements,
            jobs=tuple(self._source_runs if is_provisional else planned_runs),
            shared=() if is_provisional else tuple(shared_runs),
            earlier=self._stored_runs,  # The runner keeps those that are superseded and started.
        )
        planned_arms = {run.arm.key: run.arm for run in planned_runs}
        for config in self._spec.configs:
            self._notices += describe_unused_settings(config)
            trackers.check_installed(config)
        resources = {key: self._resources.estimate_arm(arm) for key, arm in planned_arms.items()}
        notices = list(dict.fromkeys([*self._sources.notices, *self._notices]))
        return ExperimentPlan(
            manifest, self._source_runs, target_runs, resources, new_files, notices, is_provisional
        )

    def _read_stored_manifest(self) -> tuple[Manifest, list[SourceRecord]]:
        layout = self._request.layout
        if not (self._directory / layout.value).exists():
            return Manifest(first_budget_steps=self._request.spec.variants[0].config.steps), []
        manifest = read_manifest(self._directory, layout)
        if manifest.format_version == 1:
            return migration.migrate_manifest(manifest, self._directory, self._hasher)
        return manifest, []

    def _make_run(self, arm: ArmSpec, seed: int) -> RunSpec:
        stored_id = self._stored_ids.get((arm.key, seed))
        return self._request.layout.make_run_spec(arm, seed, stored_id)

    def _is_stored(self, run: RunSpec) -> bool:
        """False also for a run of a transfer whose directory now holds that of another arm."""
        return self._stored_ids.get((run.arm.key, run.seed)) == run.id

    def _make_source_run(self, config: Config) -> RunSpec:
        arm = self._builder.make_arm(config.resolve_durations(config.steps), SOURCE)
        return self._make_run(arm, config.seed)

    def _load_trained_sources(self, is_provisional: bool) -> None:
        torso = self._request.torso
        for status in self._source_statuses:
            if is_provisional:  # The rest is checked now, and not after days of training.
                model = graft_config.make_zero_model(status.spec.config, torso)
                self._trained_sources.append(model)
            elif status.state == "done":
                self._trained_sources.append(load_model(status.path, torso).with_name(status.game))
                self._sources.add_model(self._trained_sources[-1])
            else:
                self._missing_sources[status.game] = f"its training has the state {status.state}"

    def _hash_inputs(self) -> dict[str, str]:
        hashes = {f"source {model.name}": model.hash for model in self._trained_sources}
        for variant in self._spec.variants:
            inputs = self._hasher.hash_inputs(variant.config)
            hashes |= {f"{name} {value}": value for name, value in inputs.items()}
        return hashes

    def _requests_stored_arms(self) -> bool:
        stored = self._stored
        if stored.format_version > 1:
            return stored.spec is not None and stored.spec.has_same_arms(self._spec)
        if self._request.layout is not Layout.TRANSFER:
            return False
        game = self._spec.variants[0].config.game
        records = self._sources.get_records(game)
        measured = stored.distances.get(game, {"sources": (), "excluded": ()})
        measured_names = {
            *(source["name"] for source in measured["sources"]),
            *measured["excluded"],
        }
        used_hashes = {value for run in stored.jobs for value in run.arm.source_hashes}
        hashes = {record.name: record.hash for record in records}
        if not (hashes.keys() == measured_names and used_hashes <= set(hashes.values())):
            return False
        # Format 1 stored a transfer's measurements without their keys.
        config = self._spec.variants[0].config
        keys = get_measurement_keys(config, hashes, self._hasher.hash_inputs(config))
        for key, values in zip(keys, (stored.distances, stored.decisions), strict=True):
            if game in values:
                self._measurements[key] = values[game]
        if not migration.requests_stored_transfer(stored, self._spec):
            return False
        self._notices += migration.describe_inherited_options(stored, config)
        return True

    def _reuse_stored_arms(self) -> list[ArmSpec]:
        """Nothing is selected again, so a later release's rules do not change stored work."""
        self._distances = self._stored.distances
        self._decisions = self._stored.decisions
        runs = (*self._stored.jobs, *self._stored.shared)
        return [run.arm for run in runs if run.arm.strategy != SOURCE]

    def _select_arms(self, is_provisional: bool) -> list[ArmSpec]:
        """Keeps an inherited stream and evaluation schedule only if that reuses a stored arm."""
        inherited = self._spec.variants
        if self._request.layout is Layout.TRANSFER and not is_provisional:
            self._check_stored_transfer(inherited[0])
        candidates = [inherited] if self._stored_runs else []
        if any(run.arm.config and not run.arm.config.init_stream for run in self._stored_runs):
            candidates.append(_map_configs(with_format_1_settings, inherited))
        candidates.append(_map_configs(with_experiment_defaults, inherited))
        for variants in candidates:
            arms = self._build_arms(variants, is_provisional)
            if any(arm in self._stored_arms for arm in arms):
                break
        self._spec = self._spec.model_copy(update={"variants": variants})
        return arms

    def _build_arms(self, variants: Iterable[Variant], is_provisional: bool) -> list[ArmSpec]:
        arms: dict[tuple[str, str], ArmSpec] = {}
        for variant in variants:
            selector = self._make_selector(variant.config, is_provisional)
            for arm in self._builder.build_arms(variant, selector):
                arms.setdefault((arm.key, arm.strategy), arm)
                check_run_count(len(arms) * len(self._spec.seeds))
            if selector and not is_provisional:
                self._record_selection(selector)
        return list(arms.values())

    def _get_candidates(self, game: str) -> tuple[list[Model], dict[str, str]]:
        """Returns the distinct sources for the target `game`, and their hashes by name."""
        if game not in self._candidates:
            models = self._load_candidates(game)
            self._candidates[game] = models, {model.name: model.hash for model in models}
        return self._candidates[game]

    def _load_candidates(self, game: str) -> list[Model]:
        spec = self._spec
        records = self._sources.get_records(game)
        models = [self._sources.load_model(record.name, record.hash) for record in records]
        models += [model for model in self._trained_sources if model.game != game]
        if not models and spec.trained_sources and not self._missing_sources.keys() - {game}:
            raise InputError(
                f"A target excludes the source that is trained on it, so {game} has none. "
                "Add a game to train_sources."
            )
        if models and not spec.same_game:
            models = [model for model in models if model.game != game]
            if not models:
                raise InputError(f"With same_game=false, {game} has no source. Add another.")
        return load_sources(models, game) if models else []

    def _make_selector(self, config: Config, is_provisional: bool) -> SourceSelector | None:
        candidates, hashes = self._get_candidates(config.game)
        if not (candidates and self._spec.strategies):
            return None
        if is_provisional:
            return ProvisionalSelector(config, candidates, self._request.target_states)
        keys = get_measurement_keys(config, hashes, self._hasher.hash_inputs(config))
        return StoredSelector(config, candidates, self._request, self._measurements, keys)

    def _record_selection(self, selector: SourceSelector) -> None:
        game = selector.distances.game
        fields = DISTANCES.dump_python(selector.distances, mode="json")
        missing = {name: cause for name, cause in self._missing_sources.items() if name != game}
        self._distances.setdefault(game, fields | {"excluded": fields["excluded"] | missing})
        if AUTO in self._spec.strategies:
            self._decisions.setdefault(game, DECISION.dump_python(selector.decision, mode="json"))

    def _make_target_runs(self, arms: Iterable[ArmSpec]) -> tuple[list[RunSpec], list[RunSpec]]:
        """Returns the runs to train, and those of `auto` that are identical to one of them."""
        distinct_arms: dict[str, ArmSpec] = {}
        shared_arms: dict[str, ArmSpec] = {}
        for arm in arms:
            if distinct_arms.setdefault(arm.key, arm).strategy != arm.strategy:
                shared_arms.setdefault(arm.key, arm)
        check_run_count(len(distinct_arms) * len(self._spec.seeds))

        def make_runs(selected_arms: Iterable[ArmSpec], seed: int) -> Iterable[RunSpec]:
            for arm in selected_arms:
                baseline = arm.baseline and self._make_run(distinct_arms[arm.baseline], seed).id
                yield self._make_run(arm, seed).model_copy(update={"baseline": baseline})

        # Seed by seed, so that an experiment that is stopped early has complete comparisons.
        seeds = self._spec.seeds
        return (
            [run for seed in seeds for run in make_runs(distinct_arms.values(), seed)],
            [run for seed in seeds for run in make_runs(shared_arms.values(), seed)],
        )

    def _list_started_runs(self) -> list[RunSpec]:
        """Returns the runs of the stored spec that have a directory and a known config."""
        runs = [run for run in self._stored.jobs if run.arm.config]
        existing = files.find_existing(self._directory, [run.directory for run in runs])
        return [run for run in runs if run.directory in existing]

    def _check_stored_transfer(self, variant: Variant) -> None:
        """A transfer holds one comparison. Only its budget and its seeds may change."""
        started_runs = self._list_started_runs()
        if not (started_runs and self._stored.spec):
            return
        selector = self._make_selector(variant.config, is_provisional=False)
        fingerprints = {compute_fingerprint(run.arm) for run in started_runs}
        if fingerprints <= set(
            map(compute_fingerprint, self._builder.build_arms(variant, selector))
        ):
            return
        budget_steps = self._stored.spec.variants[0].config.steps
        config = variant.config.derive({"steps": budget_steps})
        baseline, treatment = self._builder.build_arms(Variant(config=config), selector)
        for run in sorted(started_runs, key=lambda run: not run.arm.sources):
            requested = treatment if run.arm.sources else baseline
            if compute_fingerprint(run.arm) == compute_fingerprint(requested):
                continue
            if run.arm.sources and not requested.sources:
                raise InputError(
                    f"{self._directory} holds runs that start from a source, and auto selects "
                    "scratch. Name their strategy, such as finetune, or another output directory."
                )
            raise InputError(
                f"Config mismatch in {self._directory}: "
                f"{join_phrases(describe_arm_changes(run.arm, requested))}. "
                "Use the stored sources and config, or another output directory."
            )
