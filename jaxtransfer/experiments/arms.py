"""Selects the sources of each variant, and turns each distinct selection into an arm."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pydantic

from jaxtransfer.config import Config, tables
from jaxtransfer.config.run import TRANSFER_SECTIONS
from jaxtransfer.config.transfer import AUTO
from jaxtransfer.experiments.identity import InputHasher, StoredArms
from jaxtransfer.experiments.request import ExperimentRequest
from jaxtransfer.initialization import graft_config
from jaxtransfer.initialization.architecture import with_custom_torso
from jaxtransfer.initialization.distances import check_user_distances
from jaxtransfer.initialization.source_selection import Selection, SourceSelector
from jaxtransfer.initialization.strategies import get_strategy
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.models.model import Model
from jaxtransfer.selection import Candidate, Distances
from jaxtransfer.selection.alpha import DEFAULT_ALPHA, Alpha
from jaxtransfer.selection.decision import AutoDecision, ProbeResult
from jaxtransfer.storage.specs import SCRATCH, ArmSpec, Layout, Variant

DISTANCES = pydantic.TypeAdapter(Distances)
DECISION = pydantic.TypeAdapter(AutoDecision)

type Measurements = dict[str, dict[str, Any]]


def get_measurement_keys(
    config: Config, source_hashes: Mapping[str, str], input_hashes: Mapping[str, str]
) -> tuple[str, str]:
    """Returns the keys of a target's `Distances` and `AutoDecision` in `Manifest.measurements`."""
    protocol = config.env.protocol.model_dump(exclude_defaults=True)
    probe = config.probe.model_dump(exclude_defaults=True)
    if "target_states" in input_hashes:
        probe["target"] = input_hashes["target_states"]
    fields = [config.game, protocol, probe, source_hashes]
    decision_fields = [*fields, AUTO, config.agent.clip_rewards]
    return tables.compute_digest(fields), tables.compute_digest(decision_fields)


class StoredSelector(SourceSelector):
    """Takes from `measurements` what was measured before, and adds to it what was not.

    Other hardware may round differently, and must not change an experiment's sources.
    """

    def __init__(
        self,
        config: Config,
        candidates: Sequence[Model],
        request: ExperimentRequest,
        measurements: Measurements,
        keys: tuple[str, str],
    ) -> None:
        super().__init__(config, candidates, request.target_states)
        self._measurements = measurements
        self._distances_key, self._decision_key = keys

    def _measure_distances(self) -> Distances:
        return self._get_or_measure(DISTANCES, self._distances_key, super()._measure_distances)

    def _probe_sources(self) -> AutoDecision:
        return self._get_or_measure(DECISION, self._decision_key, super()._probe_sources)

    def _get_or_measure[T](
        self, adapter: pydantic.TypeAdapter[T], key: str, measure: Callable[[], T]
    ) -> T:
        if key not in self._measurements:
            self._measurements[key] = adapter.dump_python(measure(), mode="json")
        return adapter.validate_python(self._measurements[key])


class ProvisionalSelector(SourceSelector):
    """Runs no environment. Each source is assumed to be the nearest for an equal range of alpha."""

    def _measure_distances(self) -> Distances:
        state = ModelMetadata.from_config(self._config).state_spec
        models = [model for model in self.candidates.values() if model.card.state_spec == state]
        if not models:
            return super()._measure_distances()  # It raises the error that gives the reasons.
        check_user_distances(self._config.probe, models[0])
        positions = [(index + 0.5) / len(models) for index in range(len(models))]
        candidates = tuple(
            Candidate(model.name, model.game, position**2, (1 - position) ** 2)
            for model, position in zip(models, positions, strict=True)
        )
        return Distances(self._config.game, candidates)

    def _probe_sources(self) -> AutoDecision:
        result = ProbeResult(self.distances.sources[0].name, self._config.game, 0.0, 0.0)
        return AutoDecision(self._config.game, (result,), rewards=0, target_steps=0)


class ArmBuilder:
    """Makes arms. One that equals an arm of `stored_arms` gets that arm's key, and so its runs."""

    def __init__(
        self, request: ExperimentRequest, hasher: InputHasher, stored_arms: StoredArms
    ) -> None:
        self._request = request
        self._hasher = hasher
        self._stored_arms = stored_arms
        self._selections: dict[Any, dict[Selection, list[Alpha]]] = {}
        self._get_hash = functools.cache(lambda model: model.hash)

    def make_arm(self, config: Config, strategy: str, **fields: Any) -> ArmSpec:
        if config.torso:
            config = with_custom_torso(config)
        arm = ArmSpec(
            key="",
            game=config.game,
            strategy=strategy,
            steps=config.steps,
            eval_episodes=config.eval.episodes,
            config=config,
            **fields,
        )
        return arm.model_copy(update={"key": self._stored_arms.find_key(arm)})

    def build_arms(self, variant: Variant, selector: SourceSelector | None) -> Iterator[ArmSpec]:
        """Yields the variant's arms, each after its baseline. A baseline may recur."""
        config = variant.config.resolve_durations(variant.config.steps)
        grid = {
            key: value
            for key, value in variant.grid.items()
            if not key.startswith(TRANSFER_SECTIONS)
        }
        if selector is None:
            yield self.make_arm(graft_config.get_scratch_config(config), SCRATCH, grid=grid)
            return
        for strategy in self._request.spec.strategies:
            requested = config.derive({"graft.strategy": strategy})
            selection_steps = selector.count_selection_steps(requested)
            for selection, alphas in self._select_for_alphas(requested, selector).items():
                nearest = selector.get_nearest(selection)
                scratch_config = graft_config.get_scratch_config(config, nearest)
                baseline = self.make_arm(scratch_config, SCRATCH, grid=grid)
                fields = {"alphas": tuple(alphas), "selection_steps": selection_steps}
                if not selection.names:
                    yield baseline
                    fields |= {"strategy": strategy, "baseline": baseline.key}
                    yield baseline.model_copy(update=fields)
                    continue
                arm = self._make_graft_arm(requested, variant, selector, selection)
                *references, baseline = self._get_baselines(arm, baseline)
                yield from (*references, baseline)
                yield arm.model_copy(update=fields | {"baseline": baseline.key})

    def _make_graft_arm(
        self, requested: Config, variant: Variant, selector: SourceSelector, selection: Selection
    ) -> ArmSpec:
        sources = selector.get_sources(selection)
        config = selector.resolve_strategy(requested, selection)
        config = graft_config.resolve_graft_config(config, sources)
        graft_config.check_graft(config, sources, selection.mixing_weights)
        make_arm = functools.partial(
            self.make_arm,
            strategy=requested.graft.strategy,
            grid=variant.grid,
            sources=selection.names,
            source_hashes=tuple(map(self._get_hash, sources)),
            mixing_weights=selection.mixing_weights,
            input_hashes=self._hasher.hash_inputs(config),
        )
        if not config.init_stream and make_arm(config) in self._stored_arms:
            return make_arm(config)  # Format 1 had a single stream.
        return make_arm(graft_config.with_independent_stream(config, sources))

    def _get_baselines(self, arm: ArmSpec, scratch: ArmSpec) -> list[ArmSpec]:
        """Returns the scratch arms that `arm` needs. It is compared with the last.

        Sources side by side make a wider or deeper network, which may learn better whatever its
        weights. So the baseline gets that network, and a study also keeps the usual `scratch`.
        """
        assert arm.config
        assert scratch.config
        has_own_network = arm.config.network != scratch.config.network
        if not (has_own_network and get_strategy(arm.config.graft).side_by_side):
            return [scratch]
        config = graft_config.get_scratch_config(arm.config)
        config = config.model_copy(update={"init_stream": scratch.config.init_stream})
        if self._request.layout is Layout.TRANSFER:
            return [self.make_arm(config, SCRATCH)]
        grid = scratch.grid | {"network": arm.strategy}
        return [scratch, self.make_arm(config, SCRATCH, grid=grid)]

    def _select_for_alphas(
        self, config: Config, selector: SourceSelector
    ) -> dict[Selection, list[Alpha]]:
        """Returns each distinct selection, with the alphas that lead to it."""
        if config.graft.strategy == AUTO:
            return {selector.select_sources(config.graft, DEFAULT_ALPHA): []}
        spec = self._request.spec
        key = (config.graft, selector.distances.sources)
        if key not in self._selections:
            selections: dict[Selection, list[Alpha]] = {}
            for alpha in spec.alphas:
                selection = selector.select_sources(config.graft, alpha)
                selections.setdefault(selection, []).append(alpha)
            if spec.every_source:
                for source in selector.distances.sources:
                    selections.setdefault(Selection((source.name,), (1.0,)), [])
            self._selections[key] = selections
        return self._selections[key]
