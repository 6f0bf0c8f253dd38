import pytest

import jaxtransfer as jt
from jaxtransfer.config import presets, tables

DOCUMENTED_PRESETS = """fast dqn double dueling per c51 qr iqn noisy rainbow dopamine-dqn
dopamine-rainbow report der btr pqn a2c reinforce"""


def test_list_presets_returns_documented_names():
    assert presets.list_presets() == sorted(DOCUMENTED_PRESETS.split())


@pytest.mark.parametrize("name", presets.list_presets())
@pytest.mark.parametrize("game", ["Pong", "CartPole"])
def test_preset_round_trips_through_toml(name, game, tmp_path):
    config = jt.preset(name, game=game)
    (tmp_path / "run.toml").write_text(tables.dump_toml(config.to_dict()))
    assert jt.load_config(tmp_path / "run.toml") == config
    assert config.preset == name


@pytest.mark.parametrize("name", ["dopamine-dqn", "dopamine-rainbow", "report"])
def test_dopamine_presets_use_one_environment(name):
    """With eight, the policy changes within episodes, halving Rainbow's early losses on Boxing."""
    assert jt.preset(name, game="Boxing").env.num_envs == 1


def test_life_loss_is_terminal_only_in_the_documented_presets():
    configs = [jt.preset(name, game="Breakout") for name in presets.list_presets()]
    assert [config.preset for config in configs if config.agent.life_loss_terminal] == [
        "der",
        "fast",
    ]


def test_builtin_task_tuning_applies_only_to_its_preset_and_those_tasks():
    cases = [
        ("dqn", "CartPole"),
        ("dqn", "gym:CartPole-v1"),
        ("dqn", "Pong"),
        ("double", "CartPole"),
    ]
    assert [jt.preset(name, game=game).replay.n_step for name, game in cases] == [5, 1, 1, 1]
