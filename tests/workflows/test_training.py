import os
import shutil
import signal
import subprocess
import sys

import flax.linen as nn
import gymnasium
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.config import tables
from jaxtransfer.models.model import init_model
from jaxtransfer.storage import files
from jaxtransfer.storage.checkpoints import CheckpointStore
from tests.support import assert_trees_equal, make_tiny_config
from tests.training.invariants import read_all_files

CONFIG = make_tiny_config("per", changes={"checkpoint.every_steps": 200})


def train(config, output_directory, **options):
    return jt.train(config, output_directory, progress=False, **options)


def test_train_records_consistent_counters_on_pong(pong_run):
    summary = pong_run.summary()
    metrics = pong_run.metrics
    assert 400 <= summary["steps"] == metrics.steps.iloc[-1] == pong_run.model.card.steps < 404
    assert summary["frames"] == 4 * summary["steps"]
    assert summary["trained_samples"] == (summary["steps"] - 100) // 4 * 8
    assert summary["eval_score"] == np.mean(pong_run.status.eval_scores)
    assert len(pong_run.status.eval_scores) == 2
    assert summary["steps_per_second"] > 0
    assert metrics.steps.is_unique
    assert pong_run.config.agent.decay_steps == 400
    assert pong_run.model.hash != init_model(pong_run.config).hash


SLOW_PRESETS = ["btr", "der", "iqn", "report", "pqn", "a2c"]


@pytest.mark.parametrize(
    "preset",
    ["dqn", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rainbow", *SLOW_PRESETS))],
)
def test_train_updates_full_size_networks_on_atari(preset, tmp_path):
    config = jt.preset(preset, {"env.num_envs": 4, "eval.episodes": 0}, game="Boxing", steps=160)
    if config.replay:
        config = config.replace({"replay.warmup_steps": 152, "agent.batch_size": 8})
    run = train(config.replace(devices=1), tmp_path)
    initial_kernel = init_model(run.config).params["column_0"]["conv_0"]["kernel"]
    assert run.summary()["trained_samples"] >= 32
    assert not np.array_equal(run.model.params["column_0"]["conv_0"]["kernel"], initial_kernel)


def test_train_leaves_a_finished_run_unchanged(pong_run):
    original_files = read_all_files(pong_run.path)
    summary = pong_run.summary()
    repeated_run = train(pong_run.config, pong_run.path)
    assert repeated_run.summary() == summary | {"resumed_from": summary["steps"]}
    current_files = read_all_files(pong_run.path)
    assert {path.name for path in current_files if current_files[path] != original_files[path]} <= {
        "state.json"
    }


@pytest.mark.slow
def test_train_is_deterministic_across_processes_and_evaluation_settings(tmp_path):
    config = make_tiny_config("rainbow", "Breakout", {"seed": 3})
    (tmp_path / "run.toml").write_text(tables.dump_toml(config.to_dict()))
    command = [
        "train",
        "Breakout",
        "--config",
        tmp_path / "run.toml",
        "--out",
        tmp_path / "subprocess",
    ]
    subprocess.run([sys.executable, "-m", "jaxtransfer", *command], check=True)
    phases = {"eval": {"episodes": 1, "every_steps": 150, "phase_steps": 50}}
    run = train(config.replace(phases | {"checkpoint.every_steps": 170}), tmp_path / "in_process")
    assert_trees_equal(run.model.params, jt.load_model(tmp_path / "subprocess").params)
    assert list(run.metrics.dropna(subset="eval_score").steps // 150) == [1, 2]
    assert train(config.replace(seed=4), tmp_path / "other").model.hash != run.model.hash


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_train_saves_on_signal_and_resumes(signal_number, tmp_path):
    handler = signal.getsignal(signal_number)
    sent_signals = []

    def send_signal_once(row):
        if row["steps"] < 104 and not sent_signals:
            os.kill(os.getpid(), signal_number)
            sent_signals.append(signal_number)

    with pytest.raises(jt.Interrupted):
        train(CONFIG, tmp_path, callback=send_signal_once)
    assert signal.getsignal(signal_number) == handler
    status = jt.load_run(tmp_path).status
    assert status.state == "interrupted"
    summary = train(CONFIG, tmp_path).summary()
    assert 100 < summary["resumed_from"] == status.steps < 110
    assert summary["trained_samples"] == (summary["steps"] - 100) // 4 * 8


def test_log_has_no_duplicate_or_missing_row_after_a_crash(tmp_path):
    def raise_error(row):
        if row["steps"] >= 300:
            raise MemoryError

    with pytest.raises(MemoryError):
        train(CONFIG, tmp_path, callback=raise_error)
    assert jt.load_run(tmp_path).status.state == "failed"
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"steps": 3')
    run = train(CONFIG, tmp_path)
    assert run.summary()["resumed_from"] // 100 == 2
    assert list(run.metrics.steps // 100) == [1, 2, 3, 4]
    assert run.metrics.episodes.is_monotonic_increasing


def test_train_does_not_restart_a_finished_run_without_checkpoint(pong_run, tmp_path):
    shutil.copytree(pong_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    run = train(pong_run.config.replace(eval={"episodes": 3}), tmp_path / "run")
    with pytest.raises(jt.InputError, match="lost the checkpoint"):
        train(pong_run.config.replace(steps=800), run.path)
    assert (run.model.hash, run.read_rows()) == (pong_run.model.hash, pong_run.read_rows())
    assert (run.status.state, len(run.status.eval_scores)) == ("done", 3)


def test_interrupted_evaluation_phase_loses_no_training_and_completes_on_resume(
    tmp_path, monkeypatch
):
    config = CONFIG.replace(eval={"episodes": 1, "every_steps": 150, "phase_steps": 20})
    q_values = jt.Model.q_values

    def interrupt_evaluation(model, states):
        signal.raise_signal(signal.SIGTERM)
        return q_values(model, states)

    with monkeypatch.context() as patch:
        patch.setattr(jt.Model, "q_values", interrupt_evaluation)
        with pytest.raises(jt.Interrupted):
            train(config, tmp_path)
    run = train(config, tmp_path)
    assert run.status.resumed_from // 10 == 15
    assert list(run.metrics.dropna(subset="eval_score").steps // 150) == [1, 2]


@pytest.mark.parametrize("preset", ["per", pytest.param("a2c", marks=pytest.mark.slow)])
def test_larger_budget_extends_run_and_schedules_on_more_devices(preset, tmp_path):
    config = make_tiny_config(preset)
    first = train(config, tmp_path).summary()
    run = train(config.replace(steps=900, devices=0, eval={"episodes": 3}), tmp_path)
    assert run.summary()["resumed_from"] == first["steps"]
    assert (run.config.steps, run.config.agent.decay_steps) == (900, 900)
    assert list(run.metrics.steps // 100) == list(range(1, 10))
    assert len(run.status.eval_scores) == 3


def test_train_rejects_other_run_or_foreign_files_without_writing(pong_run, tmp_path):
    original_files = read_all_files(pong_run.path)
    with pytest.raises(jt.InputError, match=r"seed=0 \(stored\), seed=1 \(requested\)"):
        train(pong_run.config.replace(seed=1), pong_run.path)
    with pytest.raises(jt.InputError, match=r"init=unset \(stored\)"):
        train(pong_run.config, pong_run.path, init=pong_run.model)
    with files.lock_directory(pong_run.path), pytest.raises(jt.InputError, match="Another process"):
        train(pong_run.config.replace(steps=800), pong_run.path)
    assert read_all_files(pong_run.path) == original_files
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(jt.InputError, match="holds other files"):
        train(CONFIG, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    (tmp_path / "state.json").write_text("[]")
    with pytest.raises(jt.InputError, match="not from jaxtransfer"):
        train(CONFIG, tmp_path)
    assert (tmp_path / "state.json").read_text() == "[]"


def test_init_keeps_whole_model_on_same_game_and_reinitializes_head_on_another(pong_run, tmp_path):
    source = pong_run.model
    no_updates = {"steps": 8, "eval.episodes": 0, "devices": 1}
    same = train(jt.preset("fast", no_updates, game="Pong"), tmp_path / "same", init=source).model
    assert_trees_equal(same.params, source.params)
    assert (same.card.parents, same.card.steps) == ((source.hash,), source.card.steps + 16)

    other = train(jt.preset("c51", no_updates, game="Boxing"), tmp_path / "other", init=source)
    assert_trees_equal(other.model.params["column_0"], source.params["column_0"])
    assert other.model.params["head"]["output"]["kernel"].shape == (16, 18 * 51)
    learner = CheckpointStore(other.path).load()
    for name, leaf in learner.items():
        if name.startswith("target_params"):
            np.testing.assert_array_equal(leaf, learner[name.removeprefix("target_")])
        elif name.startswith(("optimizer_state", "updates")):
            assert not leaf.any()


class ColorEnv(gymnasium.Env):
    """Shows a red or a green image, and rewards the action with the index of its color."""

    observation_space = gymnasium.spaces.Box(0, 255, (12, 12, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.color = self.np_random.integers(2)
        return np.uint8(np.full((12, 12, 1), 255) * np.eye(3)[self.color]), {}

    def step(self, action):
        return np.zeros((12, 12, 3), np.uint8), float(action == self.color), True, False, {}


class Torso(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images):
        return nn.tanh(nn.Conv(self.width, (3, 3))(images)).mean(axis=(1, 2))


def test_train_supports_custom_environment_and_torso(tmp_path):
    gymnasium.register("Color-v0", ColorEnv)
    changes = {"steps": 2000, "agent.learning_rate": 0.01, "eval.episodes": 20}
    run = train(make_tiny_config("dqn", "gym:Color-v0", changes), tmp_path, torso=Torso(5))
    assert run.summary()["eval_score"] == 1
    with pytest.raises(jt.InputError, match="custom torso"):
        jt.load_model(tmp_path)
    with pytest.raises(jt.InputError, match=r"expected \(6,\), found \(5,\)"):
        jt.load_model(tmp_path, torso=Torso(6))
    target, graft_summary = jt.graft("gym:Color-v0", tmp_path, torso=Torso(5))
    states = np.random.default_rng(0).integers(256, size=(3, 4, 12, 12, 3), dtype=np.uint8)
    np.testing.assert_array_equal(target.features(states), run.model.features(states))
    assert graft_summary.exact
