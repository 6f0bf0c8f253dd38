"""Resolves and checks the configs of a graft and of its baseline. It steps no environment."""

import functools
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxtransfer import surgery
from jaxtransfer.config import Config, user_code
from jaxtransfer.config.transfer import GraftConfig, ProbeConfig, TuningConfig
from jaxtransfer.errors import InputError
from jaxtransfer.initialization import unit_scoring
from jaxtransfer.initialization.architecture import SHAPE_KEYS, get_network_values, with_network
from jaxtransfer.initialization.explicit_units import assign_units
from jaxtransfer.initialization.strategies import (
    PlannerInputs,
    get_strategy,
    plan_no_transfer,
    resolve_options,
)
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.models.model import Model
from jaxtransfer.networks import Torso
from jaxtransfer.surgery import masks
from jaxtransfer.surgery.planners import GroupImportanceFn


def with_independent_stream(config: Config, sources: Iterable[Model]) -> Config:
    """Returns `config` with an `init_stream` that no source's weights descend from.

    With an equal seed and stream, the target's random weights would be those that a source was
    trained from, and so correlated with that source.
    """
    stream = 1 + max((source.card.init_stream for source in sources), default=0)
    return config.with_defaults({"init_stream": max(stream, config.init_stream)})


def resolve_graft_config(config: Config, sources: Sequence[Model]) -> Config:
    """Returns `config` with the network, the options and the frozen units of its strategy.

    Args:
        config: Its `graft.strategy` is not `auto`. Its explicit keys are kept.
        sources: Nearest first.
    """
    strategy = get_strategy(config.graft)
    options = resolve_options(config)
    _check_sources(config, sources)
    if strategy.reshapes_network:
        config = _clear_explicit_shape_keys(config, sources[0])
    config = with_network(config, strategy.build_network(sources, options.keep or 1.0))
    config = config.model_copy(update={"graft": options})
    if strategy.freezes_transferred_units:
        layers = make_zero_model(config).wiring.layers
        hidden_layers = [path for path, layer in layers.items() if not layer.is_output]
        config = config.with_defaults({"tuning.freeze_units": hidden_layers})
    return config


def get_scratch_config(config: Config, nearest: Model | None = None) -> Config:
    """Returns `config` without its transfer settings, and with the network of `nearest` if any."""
    if nearest:
        config = with_network(config, nearest.card.network)
    return config.model_copy(
        update={"probe": ProbeConfig(), "graft": GraftConfig(), "tuning": TuningConfig()}
    )


def plan_hidden_units(
    config: Config,
    target: Model,
    sources: Sequence[Model],
    mixing_weights: Sequence[float],
    scores: GroupImportanceFn,
) -> surgery.Plan:
    """Returns the plan of the strategy in a resolved `config`, without the output units."""
    planner = get_strategy(config.graft).planner
    layers = target.wiring.match_layers(config.graft.layers, "graft.layers")
    keep = config.graft.keep or 1.0
    plan = planner(PlannerInputs(target.wiring, sources, mixing_weights, scores, keep, layers))
    if not (plan.layers or plan.distilled or planner is plan_no_transfer):
        patterns = ",".join(config.graft.layers)
        raise InputError(f"graft.layers={patterns} matches no hidden layer of {sources[0].name}.")
    return assign_units(plan, target.wiring, sources, config.graft.units)


def check_graft(config: Config, sources: Sequence[Model], mixing_weights: Sequence[float]) -> None:
    """Raises the `InputError` that the graft of a resolved `config` would, from shapes alone."""
    strategy = get_strategy(config.graft)
    target = make_zero_model(config, sources[0].torso)
    if strategy.distills_policy:
        sources, mixing_weights = [target], [1.0]

    def get_equal_scores(index: int, group: str) -> np.ndarray:
        return np.zeros(sources[index].wiring.groups[group])

    plan = plan_hidden_units(config, target, sources, mixing_weights, get_equal_scores)
    if config.graft.outputs and not strategy.keeps_teacher:
        plan = surgery.add_output_units(plan, target.wiring, sources[0].wiring)
    if user_code.is_reference(config.graft.score):
        unit_scoring.check_user_score(sources[0], config.graft.score)
    masks.get_frozen_mask(target.wiring, plan.get_masks(target.wiring), config.tuning)


def make_zero_model(config: Config, torso: Torso | None = None) -> Model:
    """Returns a model with the shapes of `config` and weights of zero. It compiles nothing."""
    metadata = ModelMetadata.from_config(config)
    if config.network.is_custom:
        return _make_zero_model.__wrapped__(metadata, torso)  # A module need not be hashable.
    return _make_zero_model(metadata, None)


@functools.lru_cache(maxsize=64)
def _make_zero_model(metadata: ModelMetadata, torso: Torso | None) -> Model:
    params = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), metadata.build_network(torso).param_shapes
    )
    return Model(metadata, params, metadata.game, torso)


def _check_sources(config: Config, sources: Sequence[Model]) -> None:
    strategy = get_strategy(config.graft)
    name = config.graft.strategy
    if config.graft.units and not strategy.uses_mixing_weights:
        setting = "graft.wide=true" if name == "mix" else f"graft.strategy={name}"
        raise InputError(f"graft.units requires graft.strategy=mix without wide, but {setting}.")
    target = ModelMetadata.from_config(config)
    for source in sources:
        if source.card.state_spec != target.state_spec:
            raise InputError(
                f"{source.name} takes {source.card.state_description}, but {target.game} has "
                f"{target.state_description}."
            )
        if source.card.network.is_custom and not strategy.accepts_custom_torso:
            raise InputError(
                f"{source.name} has a custom torso, which graft.strategy={name} does not support. "
                "Use finetune or kickstart."
            )
    shared_actions = set(target.action_names) & set(sources[0].action_names)
    if strategy.keeps_teacher and len(shared_actions) < 2:
        raise InputError(
            f"graft.strategy={name} requires at least two actions in common, but "
            f"{sources[0].name} and {target.game} have {len(shared_actions)}."
        )


def _clear_explicit_shape_keys(config: Config, nearest: Model) -> Config:
    """Makes the `SHAPE_KEYS` that equal the nearest source's non-explicit.

    Such a key describes that source, so the strategy may still change it for the target.
    """
    requested = get_network_values(config.network)
    source_values = get_network_values(nearest.card.network)
    equal_keys = [key for key in SHAPE_KEYS if requested[key] == source_values[key]]
    config = config.without_explicit_keys(equal_keys)
    explicit_keys = list(filter(config.is_explicit, SHAPE_KEYS))
    if explicit_keys and get_strategy(config.graft).side_by_side:
        raise InputError(
            f"graft.strategy={config.graft.strategy} concatenates its sources, which determines "
            f"the shape of the network. Unset {explicit_keys[0]}."
        )
    return config
