from pathlib import Path

import pytest

import jaxtransfer as jt
from jaxtransfer.config import Config, tables


def test_unset_section_round_trips_through_toml(tmp_path):
    config = jt.preset("btr", tables.parse_assignments(["agent.munchausen=none"]), game="Pong")
    (tmp_path / "run.toml").write_text(tables.dump_toml(config.to_dict()))
    assert jt.load_config(tmp_path / "run.toml").agent.munchausen is None


def test_default_protocol_matches_dopamine():
    env = jt.preset(game="Pong").env
    assert (env.sticky_actions, env.frame_skip, env.frame_stack) == (0.25, 4, 4)
    assert (env.noop_max, env.fire_on_reset, env.full_action_set) == (0, False, False)


def test_every_key_has_a_description():
    descriptions = Config.get_descriptions()
    assert {"game", "env.mode", "agent.munchausen.scale"} <= descriptions.keys()
    assert all(descriptions.values())


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("dqn", {"agent.learning_rat": 1}, "Did you mean 'agent.learning_rate'"),
        ("dqn", {"agent.learning_rate": -1}, "agent.learning_rate=-1 must be greater than 0"),
        ("dqn", {"agent.learning_rate": float("nan")}, "agent.learning_rate=nan"),
        ("dqn", {"agent.learning_rate.x": 1}, "agent.learning_rate"),
        ("dqn", {"steps": 0}, "steps=0"),
        ("dqn", {"steps": 1.5}, "steps=1.5"),
        ("dqn", {"steps": True}, "must be an integer"),
        ("dqn", {"steps": "1,000"}, "such as 200000"),
        ("dqn", {"steps": 1e10}, "2000000000"),
        ("dqn", {"exploration.decay_steps": "ten"}, "exploration.decay_steps"),
        ("dqn", {"network.columns": "natur"}, "Did you mean 'nature'"),
        ("dqn", {"network.columns.0.7.units": 1}, "has no entry '7'"),
        ("dqn", {"network.columns.0.0.norm": [3, 4]}, r"norm=\[3, 4\] must sum to units=32"),
        ("dqn", {"network.head.kind": "policy"}, "kind=policy requires rollout"),
        ("dqn", {"network.head.kind": "quantile"}, "atoms=1 must be at least 2"),
        ("dqn", {"network.head.baseline": True}, "baseline=true requires kind=policy"),
        ("dqn", {"agent.entropy_weight": 0.1}, "entropy_weight=0.1 requires"),
        ("dqn", {"rollout.length": 8}, "either replay or rollout"),
        ("dqn", {"replay.capacity": 10}, "replay.capacity=10 must be at least twice"),
        ("c51", {"agent.loss": "huber"}, "agent.loss=huber requires a scalar head"),
        ("c51", {"agent.munchausen.scale": 0.9}, "not support network.head.kind=categorical"),
        ("c51", {"network.head.v_min": 10}, "v_min=10.0 must be less than v_max=10.0"),
        ("btr", {"agent.double_q": True}, "set agent.double_q=false"),
        ("pqn", {"agent.double_q": True}, "agent.double_q=True requires replay"),
        ("pqn", {"network.head": {"kind": "quantile", "atoms": 5}}, "quantile requires replay"),
        ("pqn", {"rollout.minibatches": 5}, "minibatches=5 must divide length=32"),
        ("a2c", {"network.head.dueling": True}, "dueling"),
        ("a2c", {"network.head.baseline": False}, "bootstrap=true requires a value"),
        ("a2c", {"exploration.epsilon_end": 0.1}, "epsilon_end=0.1 must be 0"),
        ("reinforce", {"rollout.trace_decay": 0.5}, "trace_decay=0.5 requires bootstrap"),
        ("dqn", {"graft.shares": [["a", 0]]}, "must not be all zero"),
        ("dqn", {"graft.shares": [["a", 1], ["a", 2]]}, "names a source twice"),
    ],
)
def test_validation_error_names_invalid_key(preset, changes, message):
    with pytest.raises(jt.InputError, match=message):
        jt.preset(preset, changes, game="Pong")


def test_validation_rejects_atari_keys_on_other_tasks():
    with pytest.raises(jt.InputError, match=r"env\.mode=1 applies only to Atari"):
        jt.preset("dqn", {"env.mode": 1}, game="CartPole")


@pytest.mark.parametrize("text", ["1e6", "1_000_000", " 1000000 ", "1000000.0", '"1e6"'])
def test_count_accepts_common_notations(text):
    config = jt.preset("dqn", tables.parse_assignments([f"steps={text}"]), game="Pong")
    assert config.steps == 1_000_000


def test_override_indexes_into_layer_list():
    config = jt.preset("dqn", {"network.columns.0.1.units": 7}, game="Pong")
    assert [layer.units for layer in config.network.columns[0]] == [32, 7, 64]


def test_explicit_keys_round_trip_through_toml(tmp_path):
    config = jt.preset("dqn", {"network.columns.0.1.units": 7, "seed": 1}, game="Pong")
    (tmp_path / "run.toml").write_text(tables.dump_toml(config.to_dict()))
    loaded = jt.load_config(tmp_path / "run.toml", {"network": {"head": {"hidden": 512}}})
    assert config.explicit_keys == ("game", "network.columns", "seed")
    assert loaded.explicit_keys == ("game", "network.columns", "network.head.hidden", "seed")


def test_explicit_key_is_recorded_even_at_its_default_value():
    config = jt.preset(game="Pong", graft={"shrink": 1})
    defaults = {"graft.shrink": 0.5, "graft.perturb": 0.5}
    derived = config.with_defaults(defaults)
    assert (derived.graft.shrink, derived.graft.perturb) == (1, 0.5)
    assert (derived.is_explicit("graft"), derived.is_explicit("graft.perturb")) == (True, False)


def test_resolve_durations_converts_budget_fractions_to_steps():
    assert jt.preset("pqn", game="Pong").resolve_durations(5000).exploration.decay_steps == 500


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_load_config_accepts_bom_and_crlf(tmp_path, encoding, newline):
    text = 'preset = "c51"\ngame = "pong"\nsteps = 1e5\n[agent]\ndiscount = 0.9  # é\n'
    (tmp_path / "run.toml").write_text(text, encoding=encoding, newline=newline)
    expected = jt.preset("c51", {"agent.discount": 0.9}, game="Pong", steps=100_000)
    assert jt.load_config(tmp_path / "run.toml") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps = 1".encode("utf-16"), "UTF-8"),
        (b"steps: 1", "line 1"),
        (b"#" * 2**20, "over 1 MB"),
        (b"", "holds no settings"),
    ],
    ids=["utf-16", "yaml", "oversized", "empty"],
)
def test_load_config_rejects_unreadable_file(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(jt.InputError, match=message):
        jt.load_config(tmp_path / "run.toml", game="Pong")


def test_example_configs_load():
    files = sorted(Path(__file__).parents[2].glob("configs/*.toml"))
    assert files
    assert all(jt.load_config(file, game="Pong").game == "Pong" for file in files)


@pytest.mark.parametrize(
    ("game", "key", "expected"),
    [("gym:CartPole-v1", "transpose_images", False), ("Klax", "screen", "any")],
)
def test_config_file_of_format_1_keeps_its_behavior(game, key, expected, tmp_path):
    table = jt.preset("btr", {f"env.{key}": expected}, game=game).to_dict() | {"pinned": []}
    del table["explicit_keys"], table["env"][key]
    del table["exploration"]["decay"], table["agent"]["munchausen"]["online_bonus"]
    (tmp_path / "config.toml").write_text(tables.dump_toml(table))
    config = jt.load_config(tmp_path / "config.toml")
    assert (config.exploration.decay, config.agent.munchausen.online_bonus) == ("linear", False)
    assert getattr(config.env, key) == expected
