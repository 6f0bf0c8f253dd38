import json

import jax
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from tests import support


def make_constant_model(game, *preferred_actions, changes=None):
    """Returns a model whose Q-values rank `preferred_actions` first, in every state."""
    config = support.make_tiny_config("dqn", game, {"env.max_episode_steps": 150} | (changes or {}))
    model = support.make_random_model(config)
    params = jax.tree.map(np.zeros_like, model.params)
    for rank, name in enumerate(reversed(preferred_actions), 1):
        params["head"]["output"]["bias"][model.action_names.index(name)] = rank
    return jt.Model(model.card, params)


def get_scores(model, *changes, **options):
    return jt.evaluate(model, *changes, episodes=1, epsilon=0, **options).scores


def test_zero_shot_policy_selects_the_best_action_that_both_games_have():
    # Freeway has no FIRE, and its UP has the index of Boxing's FIRE.
    expected = get_scores(make_constant_model("Freeway", "UP"))
    assert expected > (0,)
    assert get_scores(make_constant_model("Boxing", "FIRE", "UP"), game="freeway") == expected
    assert get_scores(make_constant_model("Boxing", "FIRE", "DOWN"), game="Freeway") == (0,)


def test_changed_protocol_equals_a_model_that_stores_it():
    changes = {"env.mode": 3, "env.difficulty": 1, "env.max_episode_steps": 500}
    model = make_constant_model("Freeway", "UP")
    scores = get_scores(model, changes)
    assert scores == get_scores(make_constant_model("Freeway", "UP", changes=changes))
    assert scores != get_scores(model, {"env.max_episode_steps": 500})


def test_command_plays_another_game_under_another_protocol(tmp_path, capsys):
    make_constant_model("Freeway", "UP", changes={"env.mode": 7}).save(tmp_path / "m.safetensors")
    options = "--game Pong --set env.max_episode_steps=5 --episodes 2 --json"
    assert cli.run(["evaluate", str(tmp_path / "m.safetensors"), *options.split()]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["game"], summary["scores"], summary["truncated"]) == ("Pong", [0, 0], 2)


@pytest.mark.parametrize(
    ("changes", "game", "message"),
    [
        ({"env.dificulty": 1}, None, "Did you mean 'env.difficulty'"),
        ({"agent.discount": 0.5}, None, "Unknown key of the protocol 'agent.discount'"),
        ({"env.sticky_actions": 2}, None, "env.sticky_actions=2 must be"),
        ({"env.frame_stack": 2}, None, "game=Pong with env.frame_stack=2 has"),
        ({"env.mode": 99}, None, "mode=99"),
        (["env.mode=1"], None, "must be a mapping"),
        ({}, "CartPole", "game=CartPole"),
    ],
)
def test_evaluate_rejects_an_incompatible_game_or_protocol(changes, game, message):
    with pytest.raises(jt.InputError, match=message):
        jt.evaluate("zoo:Pong", changes, game=game)


def test_own_gymnasium_game_matches_actions_by_index_and_requires_their_count():
    model = make_constant_model("gym:CartPole-v1", "ACTION_1")
    assert get_scores(model.with_card(action_names=("LEFT", "RIGHT"))) == get_scores(model)
    with pytest.raises(jt.InputError, match="has 1 actions, but gym:CartPole-v1 has 2"):
        get_scores(model.with_card(action_names=("ACTION_0",)))
