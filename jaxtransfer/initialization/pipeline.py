"""Builds a run's initial model from a graft's plan: copy, refit, adjust."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxtransfer import formatting, surgery
from jaxtransfer.config import Config
from jaxtransfer.initialization import unit_scoring
from jaxtransfer.initialization.graft_plan import GraftPlan, make_graft_plan, plan_student_units
from jaxtransfer.initialization.refitting import Refitter, replace_layer
from jaxtransfer.initialization.state_sampling import TargetStates
from jaxtransfer.initialization.strategies import get_strategy
from jaxtransfer.initialization.teachers import train_student
from jaxtransfer.models.model import Model
from jaxtransfer.pytrees import get_subtree
from jaxtransfer.surgery import Plan, adjustments
from jaxtransfer.surgery.masks import get_frozen_mask
from jaxtransfer.surgery.report import GraftSummary, LayerSummary


class GraftResult(NamedTuple):
    model: Model
    summary: GraftSummary

    def _repr_html_(self) -> str:
        return formatting.render_block(self.model.name, self.summary._repr_html_())


def build_graft(
    config: Config,
    sources: Sequence[Model],
    mixing_weights: Sequence[float],
    target_states: TargetStates | None = None,
) -> GraftResult:
    """Plans a graft and applies the plan. The arguments are those of `make_graft_plan`."""
    return apply_graft_plan(make_graft_plan(config, sources, mixing_weights, target_states))


def apply_graft_plan(plan: GraftPlan) -> GraftResult:
    """Transfers the weights, and refits, distills and adjusts them as `config.graft` specifies."""
    if not plan.sources:
        return GraftResult(plan.random_model, summarize_scratch(plan.config, plan.random_model))
    strategy = get_strategy(plan.config.graft)
    builder = _GraftBuilder(plan)
    if strategy.distills_policy:
        builder.copy_student(strategy.distills_features)
    elif strategy.keeps_teacher:
        builder.attach_teacher()
    else:
        builder.copy_sources()
    builder.adjust_weights()
    return builder.finish_model()


def summarize_scratch(config: Config, model: Model) -> GraftSummary:
    """Returns the graft summary of a `model` to which nothing was transferred."""
    layers = tuple(
        LayerSummary(
            layer=path,
            units=len(model.wiring.list_outputs(path)),
            kernels={},
            distilled=0,
            refitted=False,
            frozen=0,
            dormant=None,
            exact=True,
        )
        for path in model.wiring.layers
    )
    return GraftSummary(
        sources=(),
        shares=(),
        options=config.graft,
        probe=config.probe,
        layers=layers,
        exact=False,
        parameters=model.num_parameters,
    )


class _GraftBuilder:
    """Holds the model between the stages, and the results that its summary reports."""

    def __init__(self, plan: GraftPlan) -> None:
        self._config = plan.config
        self._options = plan.config.graft
        self._sources = plan.sources
        self._mixing_weights = plan.mixing_weights
        self._states = plan.states
        self._random_model = plan.random_model
        self._model = plan.random_model
        self._plan = plan.origins
        self._copied: dict[str, surgery.LayerCopyResult] = {}
        self._refitted_layers: set[str] = set()
        self._distillation_loss: float | None = None

    def copy_sources(self) -> None:
        self._copied = self._copy_units(self._plan, self._sources)
        self._refit_layers(is_output=False)
        if self._plan.distilled:
            self._model, self._distillation_loss = self._make_refitter().distill_units(
                self._model, self._options.distil_updates, self._config.seed
            )
        self._refit_layers(is_output=True)

    def copy_student(self, distills_features: bool) -> None:
        """Copies a student's hidden layers, and its outputs if a teacher has the same game."""
        student, self._distillation_loss = train_student(
            self._sources, self._model, self._config, distills_features
        )
        self._copy_units(
            plan_student_units(self._config, self._model, student, self._sources), [student]
        )

    def attach_teacher(self) -> None:
        """Keeps the nearest source for kickstarting (Schmitt et al. 2018)."""
        teacher = dataclasses.replace(self._sources[0], teacher=None)
        self._model = dataclasses.replace(self._model, teacher=teacher)

    def adjust_weights(self) -> None:
        if self._options.rescale:
            self._model = self._make_refitter().rescale_units(self._model, self._random_model)
        if not self._shrinks_or_perturbs:
            return
        for path, mask in self._plan.get_masks(self._model.wiring).items():
            layer = adjustments.shrink_and_perturb(
                get_subtree(self._model.params, path),
                get_subtree(self._random_model.params, path),
                mask,
                self._options.shrink,
                self._options.perturb,
            )
            self._model = replace_layer(self._model, path, layer)

    def finish_model(self) -> GraftResult:
        # A copy, so that an edit of the graft's weights never modifies a source.
        model = dataclasses.replace(self._model, params=jax.tree.map(np.array, self._model.params))
        tuning = self._config.tuning
        frozen = get_frozen_mask(model.wiring, self._plan.get_masks(model.wiring), tuning)
        dormant = unit_scoring.find_dormant_units(model, self._states)
        layers = tuple(
            self._summarize_layer(path, frozen[path], dormant.get(path))
            for path in model.wiring.layers
        )
        # The file may be shared, so it does not keep the paths by which its sources were named.
        labels = [f"{source.game}@{source.hash[:6]}" for source in self._sources]
        names = [source.name for source in self._sources]
        units = tuple(
            (layer, labels[names.index(name)], indices)
            for layer, name, indices in self._options.units
        )
        summary = GraftSummary(
            sources=tuple(labels),
            shares=tuple(self._mixing_weights),
            options=self._options.model_copy(update={"shares": (), "units": units}),
            probe=self._config.probe.model_copy(update={"target": None}),
            layers=layers,
            exact=bool(self._copied) and all(layer.exact for layer in layers),
            parameters=model.num_parameters,
            distil_loss=self._distillation_loss,
        )
        model = model.with_card(
            parents=tuple(source.hash for source in self._sources),
            plan=self._plan.to_json(),
            graft=summary,
            tuning=tuning,
        )
        model = model.with_name(f"{model.game} from {' + '.join(names)}")
        return GraftResult(model, summary.with_source_names(names))

    @property
    def _shrinks_or_perturbs(self) -> bool:
        return (self._options.shrink, self._options.perturb) != (1, 0)

    def _make_refitter(self) -> Refitter:
        return Refitter(self._sources, self._plan, self._copied, self._states)

    def _copy_units(
        self, plan: Plan, sources: Sequence[Model]
    ) -> dict[str, surgery.LayerCopyResult]:
        target = surgery.Wired(self._random_model.params, self._random_model.wiring)
        wired_sources = [surgery.Wired(source.params, source.wiring) for source in sources]
        params, results = surgery.graft(target, wired_sources, plan)
        self._model = dataclasses.replace(self._random_model, params=params)
        return results

    def _refit_layers(self, is_output: bool) -> None:
        """Refits the copied layers from the first inexact one on, since its error propagates."""
        if not self._options.repair:
            return
        refitter = self._make_refitter()
        is_inexact = False
        for path, layer in self._model.wiring.layers.items():
            is_inexact |= not self._copied[path].exact or path in self._plan.distilled
            needs_refit = is_inexact and layer.inputs and layer.is_output == is_output
            if not (needs_refit and self._copied[path].outputs):
                continue
            if refitted := refitter.refit_layer(self._model, path):
                self._model = refitted
                self._refitted_layers.add(path)

    def _summarize_layer(
        self, path: str, frozen_mask: np.ndarray, dormant_mask: np.ndarray | None
    ) -> LayerSummary:
        origins = self._plan.get_origins(self._model.wiring, path)
        outputs, is_exact = self._copied.get(path, ({}, True))
        distilled_count = sum(1 for origin in origins if origin and origin.group is None)
        is_adjusted = any(origins) and (self._shrinks_or_perturbs or self._options.rescale)
        is_refitted = path in self._refitted_layers
        return LayerSummary(
            layer=path,
            units=len(origins),
            kernels={index: tuple(units.tolist()) for index, (_, units) in outputs.items()},
            distilled=distilled_count,
            refitted=is_refitted,
            frozen=int(frozen_mask.sum()),
            dormant=None if dormant_mask is None else int(dormant_mask.sum()),
            exact=is_exact and not (distilled_count or is_adjusted or is_refitted),
        )
