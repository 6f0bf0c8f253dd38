"""Builds an initial model for a game from source models."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from jaxtransfer.config import Config
from jaxtransfer.config.code_identity import pin_config
from jaxtransfer.config.transfer import AUTO, GraftConfig, TuningConfig
from jaxtransfer.errors import make_unknown_name_error
from jaxtransfer.initialization import graft_config
from jaxtransfer.initialization.graft_plan import GraftPlan, make_graft_plan
from jaxtransfer.initialization.pipeline import GraftResult
from jaxtransfer.initialization.source_selection import SourceSelector
from jaxtransfer.initialization.state_sampling import TargetStates
from jaxtransfer.initialization.strategies import check_strategy_name
from jaxtransfer.models.loading import Source, list_sources, load_sources
from jaxtransfer.models.model import init_model
from jaxtransfer.models.torsos import get_torso, with_torso
from jaxtransfer.networks import Torso
from jaxtransfer.selection import parse_alpha
from jaxtransfer.selection.alpha import DEFAULT_ALPHA
from jaxtransfer.training.configuration import as_config

_logger = logging.getLogger(__name__)


def graft(
    game: str | Config,
    sources: Source | Iterable[Source],
    *,
    alpha: float | str = DEFAULT_ALPHA,
    target_states: TargetStates | None = None,
    torso: Torso | str | None = None,
    **options: Any,
) -> GraftResult:
    """Returns a model for `game` with weights from the nearest sources, and a summary by layer.

    Args:
        game: The target, or a config that also gives the head, the protocol and the seed.
        sources: Models, model files, runs, directories of those, `zoo:GAME` or `zoo`.
        alpha: The weight of the feature distance, if there are several sources.
        target_states: The origin of the target's states, as in `measure`.
        torso: The Flax module of sources that have a custom torso.
        **options: Any key of the `graft` and `tuning` settings, such as `strategy="mix"`
            or `freeze_layers="conv_*"`. `shares` may be a dictionary. `units` selects units by
            layer, source and index. `score`, `feature_distance` and `action_distance` take a
            function, or `module:function`.

    Returns:
        The model, and the summary of its graft.
    """
    return plan_graft(
        game, sources, alpha=alpha, target_states=target_states, torso=torso, **options
    ).apply()


def plan_graft(
    game: str | Config,
    sources: Source | Iterable[Source],
    *,
    alpha: float | str = DEFAULT_ALPHA,
    target_states: TargetStates | None = None,
    torso: Torso | str | None = None,
    **options: Any,
) -> GraftPlan:
    """Selects the sources and the units that `graft` would, without transferring any weights.

    The arguments are those of `graft`.

    Returns:
        The origin of each unit. Its method `apply` returns the result of `graft`.
    """
    parsed_alpha = parse_alpha(alpha)
    listed_sources = list_sources(sources)
    config = apply_options(as_config(game), options)
    config = pin_config(with_torso(config, torso, listed_sources))
    candidates = load_sources(listed_sources, config.game, get_torso(config.torso))
    config = graft_config.with_independent_stream(config, candidates)
    selector = SourceSelector(config, candidates, target_states)
    selection = selector.select_sources(config.graft, parsed_alpha)
    if config.graft.strategy == AUTO:
        _logger.warning(selector.decision.reason)
    if not selection.names:
        nearest = selector.get_nearest(selection)
        scratch_config = graft_config.get_scratch_config(config, nearest)
        return GraftPlan(config, init_model(scratch_config, nearest.torso))
    selected = selector.get_sources(selection)
    config = selector.resolve_strategy(config, selection)
    config = graft_config.resolve_graft_config(config, selected)
    return make_graft_plan(config, selected, selection.mixing_weights, target_states)


def apply_options(config: Config, options: Mapping[str, Any]) -> Config:
    """Returns `config` with the keyword `options` of `graft`."""
    sections = dict.fromkeys(GraftConfig.model_fields, "graft")
    sections |= dict.fromkeys(TuningConfig.model_fields, "tuning")
    sections |= dict.fromkeys(("feature_distance", "action_distance"), "probe")
    overrides = {name: value for name, value in options.items() if value is not None}
    if isinstance(overrides.get("shares"), Mapping):
        overrides["shares"] = [(str(name), share) for name, share in overrides["shares"].items()]
    for name in overrides.keys() - sections.keys():
        raise make_unknown_name_error("option", name, sections)
    config = config.replace({f"{sections[name]}.{name}": overrides[name] for name in overrides})
    check_strategy_name(config.graft.strategy)
    return config
