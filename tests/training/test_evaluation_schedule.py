import signal

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import envs
from jaxtransfer.training.evaluation_schedule import EvaluationSchedule
from tests.support import EpisodeScript, ScriptedEnv, make_tiny_config

CONFIG = make_tiny_config(
    "fast", changes={"eval": {"episodes": 2, "initial": True, "curve_steps": 20}}
)


def get_points(run):
    return [row for row in run.read_rows() if "eval_score" in row]


def test_curve_points_are_quadratic_after_warmup_and_change_no_weight(tmp_path):
    run = jt.train(CONFIG, tmp_path / "curve", progress=False)
    reference = jt.train(make_tiny_config("fast"), tmp_path / "reference", progress=False)
    assert [row["steps"] // 10 for row in get_points(run)] == [0, 12, 18, 28]
    assert (run.model.hash, run.status.steps) == (reference.model.hash, reference.status.steps)
    assert {row["eval_episodes"] for row in get_points(run)} == {16}


def test_interrupted_evaluation_saves_the_run_and_completes_on_resume(tmp_path, monkeypatch):
    q_values = jt.Model.q_values

    def interrupt_trained_model(model, states):
        if model.card.steps:
            signal.raise_signal(signal.SIGTERM)
        return q_values(model, states)

    with monkeypatch.context() as patch:
        patch.setattr(jt.Model, "q_values", interrupt_trained_model)
        with pytest.raises(jt.Interrupted, match="Saved at 12"):
            jt.train(CONFIG, tmp_path, progress=False)
    run = jt.train(CONFIG, tmp_path, progress=False)
    assert run.status.resumed_from // 10 == 12
    assert [row["eval_score"] > 0 for row in get_points(run)] == [True] * 4


@pytest.mark.parametrize("seed", range(5))
def test_schedule_bounds_evaluation_steps(seed):
    schedule = EvaluationSchedule(jt.preset(game="Pong", eval={"curve_steps": 1000}))
    episode_steps = int(np.random.default_rng(seed).integers(100, 5000))
    rows = [{"eval_episodes": 4, "eval_steps": 4 * episode_steps}]
    for steps in range(16, 1_000_000, 16):
        if not schedule.is_due(steps - 16, steps):
            continue
        episode_count = schedule.get_episode_count(rows, steps)
        if episode_count:
            rows.append(
                {"eval_episodes": episode_count, "eval_steps": episode_count * episode_steps}
            )
            assert sum(row["eval_steps"] for row in rows) <= 0.45 * steps + 30_000
    assert len(rows) > 25


def test_idle_timeout_truncates_episode_with_its_partial_score():
    scripts = [[EpisodeScript((0, 2, 0, 0, 0, 9))], [EpisodeScript((0, 0, 1, 0, 0, 4))]]
    episodes = envs.play_episodes(
        ScriptedEnv(scripts), lambda states: np.zeros(len(states), int), 1, 2, idle_timeout_steps=3
    )
    assert episodes == [(2, 5, True), (5, 6, False)]


def test_transfer_compares_evaluation_curves_by_default(tmp_path, workers):
    """The budget ends within the random warm-up, so training episodes show no gain."""
    changes = {"env.num_envs": 4, "env.max_episode_steps": 250, "eval.episodes": 2, "devices": 1}
    config = jt.preset("fast", changes | {"probe.states": 16}, game="Pong", steps=1_100)
    result = jt.transfer(config, "zoo:Pong", tmp_path, seeds=1, outputs=True, progress=False)
    summary = result.summary()
    assert summary["curve"] == "evaluation"
    assert min(summary["jumpstart"]["difference"], summary["area"]["difference"]) > 4
    training = jt.compare(jt.load_runs(tmp_path), curve="training").table()
    assert training.gain.iloc[1] == 0
