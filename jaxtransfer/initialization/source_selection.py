"""Selects the sources of a graft. `graft`, `transfer` and `sweep` all select here."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxtransfer.config import Config
from jaxtransfer.config.transfer import AUTO, GraftConfig
from jaxtransfer.errors import InputError, make_unknown_name_error
from jaxtransfer.initialization import auto
from jaxtransfer.initialization.architecture import check_torso_is_used
from jaxtransfer.initialization.distances import measure_distances
from jaxtransfer.initialization.explicit_units import count_units_by_source
from jaxtransfer.initialization.state_sampling import TargetStates
from jaxtransfer.initialization.strategies import get_strategy, resolve_options
from jaxtransfer.models.model import Model
from jaxtransfer.selection import Distances
from jaxtransfer.selection.alpha import Alpha
from jaxtransfer.selection.decision import AutoDecision
from jaxtransfer.selection.mixing_weights import compute_mixing_weights


class Selection(NamedTuple):
    """Equal selections give equal grafts. One without sources stands for a run from scratch."""

    names: tuple[str, ...] = ()
    """Nearest first."""
    mixing_weights: tuple[float, ...] = ()


class SourceSelector:
    """The candidates for one target. Each measurement is made once, when it is first needed.

    Args:
        config: Gives the target, its protocol, the seed and the `probe` settings.
        candidates: Models with distinct names.
        target_states: States in place of those from `config.probe.target`.
    """

    def __init__(
        self, config: Config, candidates: Sequence[Model], target_states: TargetStates | None = None
    ) -> None:
        check_torso_is_used(config, candidates)
        self.candidates = {model.name: model for model in candidates}
        self._config = config
        self._target_states = target_states

    @functools.cached_property
    def distances(self) -> Distances:
        return self._measure_distances()

    @functools.cached_property
    def decision(self) -> AutoDecision:
        """The probe results of `auto` for the candidates that `distances` does not exclude."""
        return self._probe_sources()

    def select_sources(self, options: GraftConfig, alpha: Alpha) -> Selection:
        if options.strategy == AUTO and options.units:
            raise InputError("graft.units requires graft.strategy=mix, but graft.strategy=auto.")
        if options.strategy == AUTO:
            name = self.decision.source
            return Selection((name,), (1.0,)) if name else Selection()
        strategy = get_strategy(options)
        if strategy.uses_mixing_weights and options.shares:
            return self._select_by_shares(options.shares, options.nearest)
        if options.units:
            return self._select_by_shares(count_units_by_source(options.units), options.nearest)
        if len(self.candidates) == 1:
            return Selection(tuple(self.candidates), (1.0,))
        ranking = self.distances.rank(alpha)
        count = (options.nearest or None) if strategy.uses_several_sources else 1
        names = ranking.order[:count]
        if not strategy.uses_mixing_weights:
            return Selection(tuple(names), (1 / len(names),) * len(names))
        weights = compute_mixing_weights(ranking.distances[:count])
        return _drop_zero_weights(list(zip(names, weights, strict=True)))

    def get_sources(self, selection: Selection) -> list[Model]:
        return [self.candidates[name] for name in selection.names]

    def get_nearest(self, selection: Selection) -> Model:
        """Returns the model whose network the baseline uses, also if `auto` selected none."""
        names = selection.names or [self.decision.ranked_results[0].name]
        return self.candidates[names[0]]

    def resolve_strategy(self, config: Config, selection: Selection) -> Config:
        """Returns `config`, in which `auto` has become the strategy for the selected source."""
        if config.graft.strategy != AUTO:
            return config
        return auto.resolve_auto_config(config, self.get_nearest(selection))

    def count_selection_steps(self, config: Config) -> int:
        """Returns the agent steps of the target that selecting and grafting take.

        All share one seeded trajectory, except that `auto` cannot use states which were given.
        """
        probe_steps = 0
        if config.graft.strategy == AUTO:
            probe_steps = config.probe.steps
            config = config.derive({"graft.strategy": "finetune"})
        options = resolve_options(config)
        sampled_steps = max(self.distances.target_steps, options.states or 0)
        if self._target_states is not None or config.probe.target:
            steps = sampled_steps + probe_steps
        else:
            steps = max(sampled_steps, probe_steps)
        has_target_teacher = any(source.game == config.game for source in self.distances.sources)
        if has_target_teacher and get_strategy(options).distills_policy:
            steps += options.teacher_states
        return steps

    def _measure_distances(self) -> Distances:
        models = list(self.candidates.values())
        torso = next((model.torso for model in models if model.torso), None)
        return measure_distances(self._config, models, self._target_states, torso)

    def _probe_sources(self) -> AutoDecision:
        models = [self.candidates[source.name] for source in self.distances.sources]
        return auto.probe_sources(self._config, models)

    def _select_by_shares(self, shares: Sequence[tuple[str, float]], max_count: int) -> Selection:
        for name, _ in shares:
            if name not in self.candidates:
                raise make_unknown_name_error("source", name, self.candidates)
        ordered = sorted(shares, key=lambda pair: (-pair[1], pair[0]))
        ordered = ordered[: max_count or None]
        total = sum(share for _, share in ordered)
        return _drop_zero_weights([(name, share / total) for name, share in ordered])


def _drop_zero_weights(pairs: Sequence[tuple[str, float]]) -> Selection:
    names, weights = zip(*(pair for pair in pairs if pair[1]), strict=True)
    return Selection(names, weights)
