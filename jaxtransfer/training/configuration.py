"""Builds a run's config from a preset, a file, overrides, and what an earlier start has stored."""

from collections.abc import Mapping
from typing import Any

from jaxtransfer import envs
from jaxtransfer.config import (
    Config,
    games,
    presets,
    tables,
    user_code,
)
from jaxtransfer.config.base import count_steps
from jaxtransfer.config.env import get_legacy_protocol
from jaxtransfer.config.run import OPERATIONAL_KEYS, TRANSFER_SECTIONS
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.storage import files
from jaxtransfer.storage.run import RunDirectory

_MISSING = object()

_OPTION_KEYS = ("eval.initial", "eval.curve_steps", *TRANSFER_SECTIONS)
_DERIVED_KEYS = ("init_stream", *_OPTION_KEYS)
"""Experiments and initial models set these, so they differ from the preset without any change."""


def preset(
    name: str = presets.DEFAULT_PRESET,
    changes: Mapping[str, Any] | None = None,
    /,
    *,
    game: str,
    **top_level: Any,
) -> Config:
    """Returns the config of a named algorithm on `game`.

    >>> config = preset("rainbow", {"replay.n_step": 5}, game="boxing", steps=100_000)
    >>> config.game, config.replay.n_step, config.network.head.atoms
    ('Boxing', 5, 51)

    Args:
        name: The preset. On a game without images it takes an MLP and short schedules.
        changes: Other values, by dotted key or as nested tables.
        game: In any usual spelling, or `gym:ID` for a registered Gymnasium environment.
        **top_level: Other values by name, such as `steps=` or `agent={"discount": 0.9}`.
    """
    game = games.resolve_game(game)
    table = envs.load_adapted_preset(name, game)
    config = Config.from_overrides(table, {**(changes or {}), **top_level, "game": game})
    envs.warn_about_cropping(game, config.env.protocol, config.network)
    return config


def load_config(
    path: files.PathLike, changes: Mapping[str, Any] | None = None, *, game: str | None = None
) -> Config:
    """Returns the config in a TOML file: that of its `preset`, or of the default, with its keys."""
    table = tables.read_toml(files.as_path(path))
    if not table:
        raise InputError(f"{path} holds no settings.")
    stored_game = table.pop("game", None)
    game = game or stored_game
    if not game:
        raise InputError(f"{path} names no game. Add the key, or pass `game=`.")
    name = str(table.pop("preset", presets.DEFAULT_PRESET))
    recorded_keys = {key: table.pop(key) for key in ("explicit_keys", "pinned") if key in table}
    values = tables.flatten_table(table)
    if "pinned" in recorded_keys:
        is_same_game = games.resolve_game(str(game)) == stored_game
        values = _get_format_1_values(values, stored_game if is_same_game else None) | values
    config = preset(name, values | dict(changes or {}), game=str(game))
    if not recorded_keys:
        return config

    # A run's own file has every key, and lists the explicit ones. An option that differs
    # from the preset counts too, since the user may have edited it there.
    recorded = Config.parse(config.to_dict() | recorded_keys)
    defaults = tables.flatten_table(preset(name, game=config.game).to_dict())
    options = {
        key: value
        for key, value in tables.flatten_table(table).items()
        if key.startswith(_OPTION_KEYS) and value != defaults.get(key)
    }
    return recorded.replace(options | dict(changes or {}))


def _get_format_1_values(values: Mapping[str, Any], game: str | None) -> dict[str, Any]:
    """Returns how a run of format 1 with `values` behaved, under the keys that it did not have."""
    implied = tables.flatten_table(get_legacy_protocol(game), "env.") if game else {}
    implied["exploration.decay"] = "linear"
    if "agent.munchausen.scale" in values:
        implied["agent.munchausen.online_bonus"] = False
    return implied


def as_config(game: str | Config) -> Config:
    """Returns a config unchanged, and for the name of a game the default preset on it."""
    return game if isinstance(game, Config) else preset(game=game)


def merge_stored_config(
    requested: Config, stored: Config, has_sources: bool = False
) -> tuple[Config, list[str]]:
    """Takes from `stored` each value that neither config has set explicitly.

    So stored work continues unchanged when a release changes a preset or a default.

    Args:
        requested: The config of the present command.
        stored: The config that the work was started with.
        has_sources: `stored.network` comes from a source model, and not from the preset.

    Returns:
        The merged config, and a message if it differs from the present preset.
    """
    if requested.torso and stored.network.is_custom:
        layers = stored.network.model_dump(mode="json", include={"columns", "join"})
        requested = requested.with_defaults(tables.flatten_table(layers, "network."))
        if not stored.torso:  # Format 1 did not record the torso's code.
            requested = requested.derive({"torso": None})
    if (requested.preset, requested.game) != (stored.preset, stored.game):
        return requested, []
    defaults = _get_preset_values(requested.preset, requested.game)
    values = tables.flatten_table(requested.to_dict())
    inherited = {
        key: stored_value
        for key, stored_value in tables.flatten_table(stored.to_dict()).items()
        if values.get(key, _MISSING) == defaults.get(key, _MISSING) != stored_value
        and key not in ("explicit_keys", *user_code.get_references(stored))
        and not (requested.is_explicit(key) or stored.is_explicit(key))
    }
    derived_keys = (*_DERIVED_KEYS, "network.") if has_sources else _DERIVED_KEYS
    changed = {key: inherited[key] for key in inherited if not key.startswith(derived_keys)}
    present = {key: defaults.get(key) for key in changed}
    differences = tables.describe_differences(changed, present, ("stored", "preset"))
    notices = (
        [f"Continuing with the stored settings: {join_phrases(differences)}."] if changed else []
    )
    return requested.derive(inherited), notices


def read_requested_config(run: RunDirectory, budget_steps: int | None = None) -> Config:
    """Returns a run's config as it was requested, with its fractions of the budget.

    Args:
        run: A run that has started.
        budget_steps: For format 1, the budget at which the fractions were resolved, if it is not
            the run's own first budget.
    """
    config = run.config
    status = run.status
    if status.config:
        return config.derive(status.budget_fractions)
    # Format 1 recorded neither the fractions nor most explicit keys.
    values = tables.flatten_table(config.to_dict())
    fractions = {
        key: fraction
        for key, fraction in preset(config.preset, game=config.game).get_budget_fractions().items()
        if values.get(key) == count_steps(fraction, budget_steps or status.first_budget_steps)
    }
    return config.derive(fractions | {"explicit_keys": ["seed", "steps", *OPERATIONAL_KEYS]})


def _get_preset_values(name: str, game: str) -> tables.Table:
    return tables.flatten_table(preset(name, game=game).to_dict())
