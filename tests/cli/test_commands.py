import json
import os
import shlex
import subprocess
import sys

import pytest

import jaxtransfer as jt
from jaxtransfer import cli

SMALL_OPTIONS = "--set devices=1 --set eval.episodes=1 --set env.max_episode_steps=20"


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(capsys):
    def run_command(command, status=0):
        assert cli.run(shlex.split(command)) == status
        out, err = capsys.readouterr()
        return (json.loads(out) if "--json" in command else out), err

    return run_command


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train Pnog --out o", "Did you mean 'Pong'"),
        ("train Pong --preset rainbo --out o", "Did you mean 'rainbow'"),
        ("train Pong --set agent.lr=1 --out o", "Unknown key 'agent.lr'"),
        ("train Pong --set agent.discount=2 --out o", "agent.discount=2"),
        ("train Pong --set agent.discount --out o", "KEY=VALUE"),
        ("train Pong --set game=Boxing --out o", "its own argument"),
        ("train Pong --set env.mode=9 --out o", "no such mode"),
        ("train Pong --set env.difficulty=9 --out o --dry-run", "no such difficulty"),
        ("inspect ~nobody-here/x", "does not exist"),
        ("train Pong --steps 2e9 --set replay.capacity=1e9 --out o", "GB of memory"),
        ("train Pong --steps -5 --out o", "steps=-5"),
        ("train Pong --seed x --out o", "--seed"),
        ("train Pong --config no.toml --out o", "no.toml"),
        ("train Pong --config a --preset b --out o", "not both"),
        ("train Pong --init no --out o", "no does not exist"),
        ("train Pong --out s3://bucket/run", "not a local path"),
        (f"train Pong --out {__file__}/run", "is a file"),
        ("train Pong", "--out"),
        ("train CartPole --set network.columns=nature --out o", "needs an image"),
        (f"evaluate {__file__}", "is not a model"),
        ("evaluate zoo:Alien", "The zoo has no model of Alien"),
        ("evaluate zoo:Pong --episodes 0", "episodes=0 must"),
        ("rank Pong --source zoo --alpha 2", "alpha='2' must"),
        ("rank Pong --source .", "contains no trained model"),
        ("graft Pong --source zoo --strategy fintune --out o", "Did you mean 'finetune'"),
        ("graft Pong --source zoo --alpha 0:1:0.5 --out o", "must be a single value"),
        ("transfer Pong --source zoo --seeds 0 --out o", "seeds=0 must"),
        ("inspect rainbo", "Did you mean 'rainbow'"),
        ("tarin", "tarin"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(run_command, command, cause, tmp_path):
    output, messages = run_command(f"{command} --json", status=2)
    assert cause in output["error"]
    assert messages == f"Error: {output['error']}\n"
    assert "\n" not in output["error"]
    assert not list(tmp_path.iterdir())


def test_graft_train_evaluate_and_inspect(run_command):
    grafted, _ = run_command("graft Boxing --source zoo:Gopher --out '[b]x.safetensors' --json")
    assert (grafted["model"], grafted["exact"]) == ("[b]x.safetensors", True)
    assert grafted["parameters"] == jt.load_model(grafted["model"]).num_parameters
    random_layers = [layer["layer"] for layer in grafted["layers"] if not layer["copied"]]
    assert (random_layers, len(grafted["layers"])) == (["head/output", "head/value_output"], 6)
    assert (
        "[b]x.safetensors"
        in run_command("graft Boxing --source zoo:Gopher --out '[b]x.safetensors'")[0]
    )
    assert (
        "exists"
        in run_command("graft Pong --source zoo:Gopher --out '[b]x.safetensors'", status=2)[1]
    )

    command = "train BoxingNoFrameskip-v4 --init '[b]x.safetensors' --steps 64 --out r --json"
    command += f" {SMALL_OPTIONS}"
    trained, messages = run_command(command)
    assert "The protocol comes from the env settings" in messages
    expected = {
        "game": "Boxing",
        "steps": 64,
        "frames": 256,
        "trained_samples": 0,
        "resumed_from": 0,
    }
    assert trained.items() >= (expected | {"model": "r/model.safetensors"}).items()
    assert run_command(command)[0] == trained | {"resumed_from": 64}

    evaluation, _ = run_command("evaluate r --episodes 3 --json")
    assert (len(evaluation["scores"]), evaluation["truncated"]) == (3, 3)
    assert evaluation["mean"] == pytest.approx(sum(evaluation["scores"]) / 3)
    assert run_command("inspect r --json")[0]["config"]["env"]["max_episode_steps"] == 20
    assert "column_0/conv_0/kernel" in run_command("inspect r/model.safetensors")[0]


def test_rank(run_command):
    ranked, _ = run_command(
        "rank pong --source zoo:Breakout --source zoo:Gopher --source zoo:Pong --json"
        " --alpha 0:1:0.5 --alpha actions --set probe.states=400"
    )
    # Of eight actions in all, Breakout lacks two of Pong's six, and Gopher has two more.
    actions = {source["game"]: source["action_distance"] for source in ranked["sources"]}
    assert actions == {"Breakout": 2 / 8, "Gopher": 2 / 8, "Pong": 0}
    assert [ranking["alpha"] for ranking in ranked["rankings"]] == pytest.approx([0, 0.5, 1, 1 / 6])
    assert all(ranking["order"][0] == "zoo:Pong" for ranking in ranked["rankings"])
    assert sorted(ranked["rankings"][0]["ties"][0]) == ["zoo:Breakout", "zoo:Gopher"]


def test_rank_needs_no_cache(run_command, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    ranked, _ = run_command("rank Pong --source zoo:Gopher --set probe.states=20 --json")
    assert ranked["rankings"][0]["order"] == ["zoo:Gopher"]


@pytest.mark.parametrize(
    "command",
    [
        "train Pong --preset dqn --out o",
        "graft Pong --source zoo:Gopher --out o",
        "transfer Pong --source zoo:Gopher --set probe.steps=200 --set probe.states=100 --out o",
    ],
)
def test_dry_run_prints_resources_and_writes_nothing(run_command, command, tmp_path):
    plan, _ = run_command(f"{command} --dry-run --json")
    assert min(plan["memory_bytes"], plan["disk_bytes"]) > 0
    assert "train" not in command or 7.056e9 < plan["replay_bytes"] < 7.5e9
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("preset", "has_replay"), [("rainbow", True), ("pqn", False)])
def test_inspect_lists_a_presets_keys(run_command, preset, has_replay):
    keys = run_command(f"inspect {preset} --json")[0]["keys"]
    assert {"env.num_envs", "agent.learning_rate", "eval.episodes", "checkpoint.every_steps"} < {
        *keys
    }
    assert ("replay.capacity" in keys) == has_replay
    assert "agent.learning_rate" in run_command(f"inspect {preset}")[0]


@pytest.mark.slow
def test_demo(run_command, tmp_path):
    result, messages = run_command("demo --steps 200 --out d --json")
    assert (result["verdict"], result["curve"]) == ("inconclusive", "evaluation")
    assert (tmp_path / result["report"]).exists()
    assert result["evaluation"]["scratch"] == result["runs"]["scratch"][0]["eval_score"]
    assert result["jumpstart"]["difference"] > 500
    assert "zoo:Gopher, has trained on this same game" in messages
    assert "One seed is an illustration" in messages
    assert "zoo:Gopher is nearest for alpha from 0 to 1" in messages
    assert result["source"] == result["auto"]["source"] == "zoo:Gopher"
    assert len(result["rank"]["sources"]) == 8


def test_closed_pipe_ends_the_command_quietly(pong_run):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "jaxtransfer", "status", str(pong_run.path), "--json"]
    with os.fdopen(write_end, "w") as closed_pipe:
        completed = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE, check=False)
    assert (completed.returncode, completed.stderr) == (141, b"")


def test_help_and_bad_settings_do_not_import_jax():
    code = "import sys; from jaxtransfer.cli import run; "
    code += "run(['--help']); run(['train', 'Pnog', '--out', 'o']); exit('jax' in sys.modules)"
    completed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "transfer" in completed.stdout
