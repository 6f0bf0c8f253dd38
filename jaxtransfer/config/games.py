"""Game names, and the action names of each game."""

import functools
import re
import tomllib
from importlib import resources
from typing import Any

from jaxtransfer.errors import InputError, make_unknown_name_error

GYMNASIUM_PREFIX = "gym:"
"""The prefix of an environment id in Gymnasium's registry."""

ATARI_EPISODE_STEPS = 27_000
"""The default time limit of an Atari episode, in agent steps."""

SMALL_TASKS = {
    "Acrobot": ("Acrobot-v1", ("LEFT", "NOOP", "RIGHT")),
    "CartPole": ("CartPole-v1", ("LEFT", "RIGHT")),
    "Catch": ("Catch-v0", ("LEFT", "NOOP", "RIGHT")),
    "MountainCar": ("MountainCar-v0", ("LEFT", "NOOP", "RIGHT")),
}
"""The EnvPool id and the action names of each task that is not an Atari game."""

STANDARD_SCREEN_ROWS = 210

TALL_SCREEN_ROWS = {
    "Adventure": 250,
    "AirRaid": 250,
    "Carnival": 214,
    "JourneyEscape": 230,
    "KeystoneKapers": 250,
    "KingKong": 250,
    "Klax": 250,
    "LaserGates": 250,
    "MrDo": 250,
    "Pacman": 250,
    "Pooyan": 220,
    "SirLancelot": 250,
    "SpaceWar": 250,
}
"""The screen height of each Atari game that exceeds `STANDARD_SCREEN_ROWS`."""

_GAMES_WITHOUT_FIRE = ("LostLuggage", "Skiing")  # FIRE restarts these, so it is never legal.
_VERSION_SUFFIX = re.compile(r"(noframeskip|deterministic)?-v\d+$", re.IGNORECASE)


@functools.cache
def _load_game_table() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("games.toml").read_text())


@functools.cache
def get_atari_action_sets() -> dict[str, tuple[str, ...]]:
    """Returns the minimal action set of each Atari game."""
    rows = _load_game_table()["sets"]
    return {game: tuple(row["actions"]) for row in rows for game in row["games"]}


def is_atari(game: str) -> bool:
    return game in get_atari_action_sets()


def get_atari_actions(game: str, full: bool = False) -> tuple[str, ...]:
    """Returns the minimal action set, or all legal actions if `full`, in the emulator's order."""
    if not full:
        return get_atari_action_sets()[game]
    all_actions = max(get_atari_action_sets().values(), key=len)
    if game in _GAMES_WITHOUT_FIRE:
        return tuple(action for action in all_actions if "FIRE" not in action)
    return all_actions


def describe_variants(game: str, key: str) -> str:
    """Returns the valid values of an Atari game's `key`, which is "mode" or "difficulty".

    >>> describe_variants("Pong", "difficulty")
    '0-3'
    """
    return _load_game_table()["variants"][game][key]


def resolve_game(name: str) -> str:
    """Returns the canonical name of a game, or raises `InputError` if it is unknown.

    >>> resolve_game("ALE/Pong-v5"), resolve_game("chopper_command")
    ('Pong', 'ChopperCommand')
    """
    name = name.strip()
    if name.startswith(GYMNASIUM_PREFIX):
        # Gymnasium imports the module in "module:Id", and a model file must never run code.
        if name.count(":") > 1:
            raise InputError(
                f"game={name!r} names a module. Import it yourself and give only the id."
            )
        return name
    by_lowercase = {game.lower(): game for game in (*get_atari_action_sets(), *SMALL_TASKS)}
    stem = _VERSION_SUFFIX.sub("", re.sub(r"^ale/", "", name, flags=re.IGNORECASE))
    normalized = re.sub(r"[\s_.'*-]", "", stem).lower()
    if normalized not in by_lowercase:
        hint = f"Name an Atari game, one of {', '.join(SMALL_TASKS)}, or {GYMNASIUM_PREFIX}ID."
        raise make_unknown_name_error("game", stem, by_lowercase.values(), hint)
    return by_lowercase[normalized]


def suggests_other_protocol(name: str) -> bool:
    """Returns whether `name` has a suffix, such as `NoFrameskip-v4`, of a non-default protocol.

    Other libraries select a protocol by such a suffix. `resolve_game` ignores it.
    """
    game = resolve_game(name)
    suffix = _VERSION_SUFFIX.search(name.strip())
    if suffix is None or game.startswith(GYMNASIUM_PREFIX):
        return False
    default_suffix = "-v5" if is_atari(game) else SMALL_TASKS[game][0].removeprefix(game)
    return suffix[0].lower() != default_suffix
