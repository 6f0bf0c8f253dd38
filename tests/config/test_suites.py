import pytest

from jaxtransfer import InputError
from jaxtransfer.analysis import normalization
from jaxtransfer.config import games, suites
from jaxtransfer.config.study import StudyConfig
from jaxtransfer.experiments.grid import read_study

ATARI_5 = ("BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert")


@pytest.mark.parametrize(
    ("name", "game_count", "weight_count"),
    [("atari-5", 5, 5), ("atari-10", 10, 10), ("atari-57", 57, 0), ("atari-100k", 26, 0)],
)
def test_suite_has_distinct_playable_games_with_reference_scores(name, game_count, weight_count):
    suite = suites.load_suites()[name]
    assert len(set(suite.games)) == len(suite.games) == game_count
    assert len(suite.weights) == weight_count
    assert all(map(games.is_atari, suite.games))
    assert set(suite.games) <= normalization.load_reference_scores().keys()


@pytest.mark.parametrize("name", ["atari-5", "Atari-5", "atari5", "ATARI_5", " atari 5"])
def test_study_expands_suite_in_any_spelling(name):
    assert StudyConfig.from_dict({"targets": name}).targets == ATARI_5


def test_study_combines_suites_and_games_without_duplicates():
    study = StudyConfig.from_dict(
        {
            "targets": ["pong", "atari-5", "qbert", "atari-10"],
            "train_sources": {"games": ["atari-5"], "steps": 1000},
        }
    )
    assert study.targets[:6] == ("Pong", *ATARI_5)
    assert len(study.targets) == 11
    assert study.train_sources.games == ATARI_5
    assert study.settings == {}


def test_atari_100k_sets_its_protocol():
    variants = read_study({"targets": ["atari-100k"]}).spec.variants
    assert len(variants) == 26
    assert {
        (config.count_frames(config.steps), config.env.sticky_actions, config.env.noop_max)
        for config in (variant.config for variant in variants)
    } == {(400_000, 0, 30)}
    assert variants[0].config.eval.episodes == 100


def test_explicit_settings_override_suite_protocol():
    table = {"targets": ["atari-100k"], "eval": {"episodes": 3}, "grid": {"env.noop_max": [0, 5]}}
    study = StudyConfig.from_dict(table, {"steps": 500})
    assert study.settings == {
        "steps": 500,
        "env.sticky_actions": 0,
        "eval.episodes": 3,
        "eval.epsilon": 0.001,
    }


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["atari-6"], "Unknown suite 'atari-6'. Choose from: atari-5, atari-10"),
        (["atari-5", "atari-100k"], "combines atari-100k, which has its own protocol"),
        (["atari-100k", "Pooyan"], "combines atari-100k"),
        ([5], "targets.0=5"),
    ],
)
def test_study_rejects_invalid_suite(targets, message):
    with pytest.raises(InputError, match=message):
        StudyConfig.from_dict({"targets": targets})
