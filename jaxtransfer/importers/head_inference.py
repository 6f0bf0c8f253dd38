"""Infers the head config of an imported network from its number of outputs."""

from collections.abc import Mapping
from typing import Any

from jaxtransfer.config import games
from jaxtransfer.errors import InputError
from jaxtransfer.models.metadata import ModelMetadata

KIND_KEY = "network.head.kind"
ATOMS_KEY = "network.head.atoms"
V_MIN_KEY = "network.head.v_min"
V_MAX_KEY = "network.head.v_max"

# Dopamine's defaults. Its checkpoints store none of these values.
_DEFAULT_KIND_BY_ATOM_COUNT = {1: "scalar", 51: "categorical", 200: "quantile"}
_DEFAULT_V_MAX = 10.0
_DEFAULT_FRACTION_COUNT = 32


def infer_head_config(
    output_count: int, metadata: ModelMetadata, explicit_config: Mapping[str, Any], name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Completes the head config with defaults.

    Args:
        output_count: The number of units in the output layer.
        metadata: Provides the game and its actions.
        explicit_config: The values from the file and the user, by dotted key.
        name: The checkpoint's name in error messages.

    Returns:
        The head config by dotted key, and the subset of it that is assumed.

    Raises:
        InputError: If `output_count` or `explicit_config` is inconsistent with the game's actions.
    """
    _check_output_count(output_count, metadata, explicit_config, name)
    outputs_per_action = output_count // len(metadata.action_names)
    config = {key: value for key, value in explicit_config.items() if key.startswith("network")}
    kind = (
        config[KIND_KEY] if KIND_KEY in config else _DEFAULT_KIND_BY_ATOM_COUNT[outputs_per_action]
    )

    defaults: dict[str, Any] = {}
    if outputs_per_action > 1:
        defaults[KIND_KEY] = kind
    if kind == "categorical":
        v_max = config.get(V_MAX_KEY, _DEFAULT_V_MAX)
        # Dopamine's support is symmetric unless both bounds are set. Config validation rejects a
        # non-numeric v_max later.
        defaults[V_MIN_KEY] = -v_max if isinstance(v_max, int | float) else 0
        defaults[V_MAX_KEY] = v_max
    elif config.keys() & {V_MIN_KEY, V_MAX_KEY}:
        raise InputError(
            f"{V_MIN_KEY} and {V_MAX_KEY} require a categorical head, but {name} has "
            f"{KIND_KEY}={kind}."
        )
    assumed_config = {key: value for key, value in defaults.items() if key not in config}
    atom_count = _DEFAULT_FRACTION_COUNT if kind == "implicit" else outputs_per_action
    return config | assumed_config | {KIND_KEY: kind, ATOMS_KEY: atom_count}, assumed_config


def _check_output_count(
    output_count: int, metadata: ModelMetadata, config: Mapping[str, Any], name: str
) -> None:
    """Raises `InputError`, with the overrides that would resolve it, on an output mismatch."""
    game = metadata.game
    action_count = len(metadata.action_names)
    if _is_valid_output_count(output_count, action_count, config):
        return
    hints = ["Check --game."]
    if games.is_atari(game):
        full_action_count = len(games.get_atari_actions(game, full=True))
        if _is_valid_output_count(output_count, full_action_count, config):
            hints.append(
                "If it was trained with the full action set, add --set env.full_action_set=true."
            )
    if _is_valid_output_count(output_count, action_count, {KIND_KEY: "quantile", **config}):
        hints.append(
            f"If it has {output_count // action_count} atoms per action, "
            f"add --set {KIND_KEY}=categorical or quantile."
        )
    if ATOMS_KEY in config:
        output_size = f"{output_count // config[ATOMS_KEY]} actions"
    else:
        output_size = f"{output_count:,} outputs"
    raise InputError(
        f"{name} has {output_size}; {game} has {action_count} actions. {' '.join(hints)}"
    )


def _is_valid_output_count(output_count: int, action_count: int, config: Mapping[str, Any]) -> bool:
    """Returns whether a head consistent with `config` has this many outputs for `action_count`."""
    atom_count, remainder = divmod(output_count, action_count)
    if remainder or config.get(ATOMS_KEY, atom_count) != atom_count:
        return False
    if KIND_KEY not in config:
        return atom_count in _DEFAULT_KIND_BY_ATOM_COUNT
    return atom_count == 1 or config[KIND_KEY] not in ("scalar", "policy", "implicit")
