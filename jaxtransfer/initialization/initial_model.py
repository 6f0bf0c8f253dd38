"""The weights that `train` starts from: random ones, a given model, or a graft of that model."""

import dataclasses
import logging
import operator
from typing import NamedTuple

from jaxtransfer.config import Config, tables
from jaxtransfer.config.transfer import GraftConfig
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.initialization import graft_config
from jaxtransfer.initialization.architecture import SHAPE_KEYS, with_custom_torso, with_network
from jaxtransfer.initialization.strategies import check_strategy_name, get_strategy
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.models.model import Model, init_model
from jaxtransfer.networks import Torso

_logger = logging.getLogger(__name__)

_get_model_signature = operator.attrgetter(
    "game", "action_names", "state_spec", "network.forward_signature"
)


class InitialModel(NamedTuple):
    config: Config
    """With the model's network and tuning."""
    model: Model
    hash: str | None
    """Identifies the weights, unless they come from the seed."""


def initialize_randomly(config: Config, torso: Torso | None) -> InitialModel:
    check_strategy_name(config.graft.strategy)
    if torso is not None:
        config = with_custom_torso(config)
    return InitialModel(config, init_model(config, torso), None)


def initialize_from_model(config: Config, source: Model, is_resume: bool = False) -> InitialModel:
    """Grafts `source` if that is requested or it is incompatible, and otherwise uses it as is.

    Args:
        config: The run's config.
        source: The model passed as `init`.
        is_resume: `config` has the `init_stream` of the run's first start.
    """
    is_graft_requested = config.graft != GraftConfig() or config.is_explicit("graft")
    if source.card.is_new_graft:
        is_graft_requested = False
    base_config = config
    if get_strategy(config.graft).reshapes_network:
        base_config = config.without_explicit_keys(SHAPE_KEYS)
    merged_config = with_network(base_config, source.card.network)
    is_compatible = _get_model_signature(
        ModelMetadata.from_config(merged_config)
    ) == _get_model_signature(source.card)
    if is_graft_requested or not is_compatible:
        if not is_resume:
            config = graft_config.with_independent_stream(config, [source])
        config, model = _graft_source(config, source)
        return InitialModel(config, model, model.hash if is_graft_requested else source.hash)

    if source.card.tuning and not source.card.steps:
        merged_config = merged_config.with_defaults(
            tables.flatten_table(source.card.tuning.to_dict(), "tuning.")
        )
    _check_graft_options(merged_config, source)
    _check_transferred_units(merged_config, source)
    changes = {"protocol": merged_config.env.protocol, "network": merged_config.network}
    card = source.card.model_copy(update=changes | {"parents": (source.hash,)})
    return InitialModel(
        merged_config, dataclasses.replace(source, card=card).with_card(), source.hash
    )


def _graft_source(config: Config, source: Model) -> tuple[Config, Model]:
    from jaxtransfer.initialization.pipeline import build_graft

    resolved = graft_config.resolve_graft_config(config, [source])
    model, summary = build_graft(resolved, [source], [1.0])
    outcomes = ", ".join(f"{layer.layer} {layer.how}" for layer in summary.layers)
    _logger.warning("Grafted %s: %s.", model.name, outcomes)
    # The run's config keeps the options as they were requested, so that it requests the same graft.
    return resolved.model_copy(update={"graft": config.graft}), model


def _check_graft_options(config: Config, source: Model) -> None:
    """An existing graft is used as it is, so no explicit option may differ from its own."""
    if not (source.card.is_new_graft and source.card.graft):
        return
    requested = tables.flatten_table(config.graft.to_dict(), "graft.")
    applied = tables.flatten_table(source.card.graft.options.to_dict(), "graft.")
    named_keys = ("graft.shares", "graft.units")  # The model does not keep its sources' names.
    keys = [
        key
        for key, value in requested.items()
        if config.is_explicit(key) and value is not None and key not in named_keys
    ]
    differences = tables.describe_differences(
        {key: applied[key] for key in keys},
        {key: requested[key] for key in keys},
        ("in the model", "requested"),
    )
    if differences:
        raise InputError(
            f"{source.name} is a graft with other options: {join_phrases(differences)}. "
            "Graft its sources again with those options."
        )


def _check_transferred_units(config: Config, source: Model) -> None:
    """Every unit of a trained model is transferred. Any other model needs a plan to mark them."""
    card = source.card
    if card.is_new_graft or (card.is_trained and not card.edited):
        return
    tuning = config.tuning
    if tuning.freeze_units:
        setting = f"tuning.freeze_units={','.join(tuning.freeze_units)}"
    elif tuning.moved_rate != 1:
        setting = f"tuning.moved_rate={tuning.moved_rate}"
    else:
        return
    raise InputError(
        f"{setting} applies to transferred units, and no plan is attached to {source.name} to "
        "identify them. Build the model with `graft`, or use tuning.freeze_layers or "
        "tuning.freeze_indices."
    )
