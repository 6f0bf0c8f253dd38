import itertools
from pathlib import Path

import ale_py
import envpool
import pytest
from envpool.registration import registry

from jaxtransfer import InputError
from jaxtransfer.config import games


@pytest.mark.parametrize(
    ("name", "game", "other_protocol"),
    [
        ("Pong", "Pong", False),
        (" pong ", "Pong", False),
        ("Pong-v5", "Pong", False),
        ("ALE/Pong-v5", "Pong", False),
        ("PongNoFrameskip-v4", "Pong", True),
        ("Pong-v0", "Pong", True),
        ("chopper_command", "ChopperCommand", False),
        ("Chopper Command", "ChopperCommand", False),
        ("Ms. Pac-Man", "MsPacman", False),
        ("Q*bert", "Qbert", False),
        ("CartPole-v1", "CartPole", False),
        ("CartPole-v0", "CartPole", True),
    ],
)
def test_resolve_game_accepts_common_spellings(name, game, other_protocol):
    assert games.resolve_game(name) == game
    assert games.suggests_other_protocol(name) == other_protocol


def test_resolve_game_suggests_closest_name():
    with pytest.raises(InputError, match="Did you mean 'Breakout'"):
        games.resolve_game("brekout")


def test_resolve_game_rejects_module_import():
    with pytest.raises(InputError, match="names a module"):
        games.resolve_game("gym:os:Env-v0")


@pytest.mark.slow
def test_tables_match_ale_for_every_envpool_game():
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env_options = {name: spec[2] for name, spec in registry.specs.items() if "atari" in spec[0]}
    assert {f"{game}-v5" for game in games.get_atari_action_sets()} == env_options.keys()
    for game in games.get_atari_action_sets():
        options = env_options[f"{game}-v5"]
        ale = ale_py.ALEInterface()
        ale.loadROM(Path(options["base_path"], "atari", "roms", f"{options['task']}.bin"))
        minimal_actions = tuple(action.name for action in ale.getMinimalActionSet())
        legal_actions = tuple(action.name for action in ale.getLegalActionSet())
        assert games.get_atari_actions(game) == minimal_actions
        assert games.get_atari_actions(game, full=True) == legal_actions
        assert games.describe_variants(game, "mode") == format_ranges(ale.getAvailableModes())
        difficulties = format_ranges(ale.getAvailableDifficulties())
        assert games.describe_variants(game, "difficulty") == difficulties
        row_count = games.TALL_SCREEN_ROWS.get(game, games.STANDARD_SCREEN_ROWS)
        assert ale.getScreenDims()[0] == row_count


@pytest.mark.parametrize("game", ["Skiing", "LostLuggage", "Pong"])
@pytest.mark.parametrize("full", [False, True])
def test_action_count_matches_envpool(game, full):
    spec = envpool.make_spec(f"{game}-v5", full_action_space=full)
    assert spec.gymnasium_action_space.n == len(games.get_atari_actions(game, full))


def format_ranges(values):
    """Returns "0, 2-4" for [0, 2, 3, 4]."""
    groups = itertools.groupby(enumerate(sorted(set(values))), lambda pair: pair[1] - pair[0])
    ranges = [[value for _, value in group] for _, group in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ranges)
