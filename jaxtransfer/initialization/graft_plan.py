"""The first half of a graft: the origin of each unit, before any weight is transferred."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxtransfer import formatting, surgery
from jaxtransfer.config import Config, user_code
from jaxtransfer.initialization import unit_scoring
from jaxtransfer.initialization.graft_config import plan_hidden_units
from jaxtransfer.initialization.state_sampling import TargetStates, sample_target_states
from jaxtransfer.initialization.strategies import get_strategy
from jaxtransfer.models.model import Model, init_model
from jaxtransfer.surgery import Origin, Plan, unit_scores
from jaxtransfer.surgery.masks import get_frozen_mask
from jaxtransfer.surgery.report import format_units

if TYPE_CHECKING:
    import pandas as pd

    from jaxtransfer.initialization.pipeline import GraftResult


class _PlanRow(NamedTuple):
    """The units of one layer that have the same source."""

    layer: str
    how: str
    source: str | None
    source_units: list[int]
    units: list[int]
    frozen: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GraftPlan:
    """A graft whose sources and units are selected.

    Attributes:
        config: The target's config, with the strategy's network and options.
        random_model: The target before the transfer.
        sources: Nearest first. Empty if `auto` has selected scratch.
        mixing_weights: One for each source.
        origins: The origin of each unit of the target.
        states: The target's states, on which the units were scored and will be refitted.
    """

    config: Config
    random_model: Model
    sources: Sequence[Model] = ()
    mixing_weights: Sequence[float] = ()
    origins: Plan = dataclasses.field(default_factory=lambda: Plan({}, {}))
    states: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))

    @property
    def units(self) -> dict[str, dict[str, list[int]]]:
        """The copied hidden units by layer, source and index, as `graft.units` takes them."""
        wiring = self.random_model.wiring
        hidden_groups = wiring.list_hidden_groups(wiring.layers)
        units: dict[str, dict[str, list[int]]] = {}
        for row in self._list_rows():
            if row.source and row.source_units and row.layer in hidden_groups:
                units.setdefault(row.layer, {})[row.source] = row.source_units
        return units

    def apply(self) -> "GraftResult":
        """Transfers the weights, and returns the model and the summary of its graft."""
        from jaxtransfer.initialization.pipeline import apply_graft_plan

        return apply_graft_plan(self)

    def table(self) -> "pd.DataFrame":
        """Returns a data frame with a row for each source of each layer, and for its random units.

        `units` lists indices in the target, and `source_units` their indices in `source`.
        """
        import pandas as pd

        return pd.DataFrame(self._list_rows())

    def __repr__(self) -> str:
        return f"GraftPlan({self._format_title()})"

    def _repr_html_(self) -> str:
        header = ("layer", "how", "source", "source units", "units", "frozen")
        rows = [
            row._replace(
                source_units=format_units(row.source_units) if row.source_units else None,  # type: ignore[arg-type]
                units=format_units(row.units),  # type: ignore[arg-type]
            )
            for row in self._list_rows()
        ]
        title = f"Plan: {self._format_title()}"
        return formatting.render_block(title, formatting.render_table(header, rows))

    def _format_title(self) -> str:
        names = " + ".join(source.name for source in self.sources) or "scratch"
        return f"{self.config.game} from {names}, by {self.config.graft.strategy}"

    def _list_rows(self) -> Iterator[_PlanRow]:
        wiring = self.random_model.wiring
        frozen = {path: np.zeros(len(wiring.list_outputs(path)), bool) for path in wiring.layers}
        if self.sources:
            frozen = dict(
                get_frozen_mask(wiring, self.origins.get_masks(wiring), self.config.tuning)
            )
        for path in wiring.layers:
            outputs = wiring.list_outputs(path)
            origins = self.origins.get_origins(wiring, path)
            # A unit of an output layer has one output for each atom.
            indices = {(group, unit): index for index, (group, unit, _) in enumerate(outputs)}
            by_source: dict[tuple[str, str | None], list[int]] = {}
            for index in indices.values():
                by_source.setdefault(self._describe_origin(origins[index]), []).append(index)
            for (how, source), members in by_source.items():
                member_origins = filter(None, (origins[index] for index in members))
                yield _PlanRow(
                    layer=path,
                    how=how,
                    source=source,
                    source_units=[origin.unit for origin in member_origins if origin.group],
                    units=[outputs[index][1] for index in members],
                    frozen=int(frozen[path][members].sum()),
                )

    def _describe_origin(self, origin: Origin | None) -> tuple[str, str | None]:
        if origin is None:
            return "fresh", None
        if get_strategy(self.config.graft).distills_policy:
            return "distilled", " + ".join(source.name for source in self.sources)
        return "copied" if origin.group else "distilled", self.sources[origin.source].name


def make_graft_plan(
    config: Config,
    sources: Sequence[Model],
    mixing_weights: Sequence[float],
    target_states: TargetStates | None = None,
) -> GraftPlan:
    """Samples the target's states, and selects the units that `config.graft` specifies.

    Args:
        config: From `resolve_graft_config`.
        sources: Nearest first.
        mixing_weights: One for each source.
        target_states: States in place of those from `config.probe.target`.
    """
    torso = sources[0].torso
    states = sample_target_states(config, config.graft.states or 0, target_states, torso)
    target = init_model(config, torso if config.network.is_custom else None)
    strategy = get_strategy(config.graft)
    if strategy.distills_policy:
        origins = _mark_distilled(plan_student_units(config, target, target, sources), len(sources))
    elif strategy.keeps_teacher:
        origins = Plan({}, {})
    else:
        origins = _plan_copied_units(config, target, sources, mixing_weights, states)
    get_frozen_mask(target.wiring, origins.get_masks(target.wiring), config.tuning)
    return GraftPlan(config, target, sources, mixing_weights, origins, states)


def plan_student_units(
    config: Config, target: Model, student: Model, sources: Sequence[Model]
) -> Plan:
    """Plans to copy a student's hidden layers, and its outputs if a source has the same game."""
    plan = plan_hidden_units(config, target, [student], [1.0], lambda *_: np.zeros(0))
    if config.graft.outputs or any(source.game == target.game for source in sources):
        return surgery.add_output_units(plan, target.wiring, student.wiring)
    return plan


def _mark_distilled(student_plan: Plan, source_count: int) -> Plan:
    """The stored plan refers to the sources, from all of which the student is distilled."""
    units = {
        group: tuple(origin and Origin(0) for origin in origins)
        for group, origins in student_plan.units.items()
    }
    return Plan(units, {}, dict.fromkeys(student_plan.layers, tuple(range(source_count))))


def _plan_copied_units(
    config: Config,
    target: Model,
    sources: Sequence[Model],
    mixing_weights: Sequence[float],
    states: np.ndarray,
) -> Plan:
    options = config.graft
    if user_code.is_reference(options.score):
        score_model = functools.partial(unit_scoring.compute_user_scores, reference=options.score)
    else:
        score = unit_scores.get_importance_fn(options.score, config.seed)
        score_model = functools.partial(unit_scoring.compute_mean_scores, score=score)
    score_source = functools.cache(lambda index: score_model(sources[index], states))
    plan = plan_hidden_units(
        config, target, sources, mixing_weights, lambda index, group: score_source(index)[group]
    )
    if options.redraw_dormant:
        masks = [unit_scoring.find_dormant_units(source, states) for source in sources]

        def is_dormant(origin: Origin) -> bool:
            mask = masks[origin.source].get(origin.group or "")
            return mask is not None and bool(mask[origin.unit])

        plan = plan.drop_units(is_dormant)
    if options.outputs:
        plan = surgery.add_output_units(plan, target.wiring, sources[0].wiring)
    return plan
