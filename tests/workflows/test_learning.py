"""Every preset against value iteration, and the classic tasks."""

import gymnasium
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import tabular
from jaxtransfer.config import presets

pytestmark = pytest.mark.usefixtures("xla_optimizations")

GRID = tabular.grid_world(2, 3, goals=((0, 0),), discount=0.8)
OPTIMAL = tabular.value_iteration(GRID)[1:]

gymnasium.register("Grid-v0", lambda: tabular.MDPEnv(GRID), max_episode_steps=6)


def mark_slow(names, quick_names):
    """Leaves the presets other than `quick_names` to `make learning`."""
    return [
        name if name in quick_names else pytest.param(name, marks=pytest.mark.slow)
        for name in names
    ]


def train_q_values(name, out, changes=None):
    """Trains the preset at a small size on the grid world, and returns its Q-values."""
    config = jt.preset(name, game="gym:Grid-v0")
    small = {"devices": 1, "eval.episodes": 0, "agent.discount": 0.8, "network.head.hidden": 32}
    small |= {"steps": 8000 if config.replay else 40_000, "agent.learning_rate": 0.005}
    if config.replay:
        small |= {"replay.warmup_steps": 1500, "replay.ratio": 16, "agent.batch_size": 64}
        small |= {"agent.target_period_steps": 200, "exploration.decay_steps": 1000}
    if config.network.head.kind == "categorical":
        small |= {"network.head": {"v_min": -6, "v_max": 0, "atoms": 31}}
    run = jt.train(config.replace(small | (changes or {})), out, progress=False)
    return run.model.q_values(np.eye(6)[1:])


def assert_optimal_actions(q_values):
    np.testing.assert_allclose(OPTIMAL[np.arange(5), q_values.argmax(axis=1)], OPTIMAL.max(axis=1))


@pytest.mark.parametrize("name", mark_slow(presets.list_presets(), ("dqn",)))
def test_every_preset_learns_the_grid_world(name, tmp_path):
    config = jt.preset(name, game="gym:Grid-v0")
    q_values = train_q_values(name, tmp_path)
    assert_optimal_actions(q_values)
    if config.replay and config.replay.n_step == 1:
        np.testing.assert_allclose(q_values, OPTIMAL, atol=0.05)


@pytest.mark.slow
def test_reinforce_learns_without_a_baseline(tmp_path):
    assert_optimal_actions(train_q_values("reinforce", tmp_path, {"network.head.baseline": False}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fast", "rainbow", "dopamine-rainbow", "der", "pqn"])
def test_multi_step_learners_reach_the_optimal_values_at_one_step(name, tmp_path):
    """Longer returns include exploratory actions, so they have another fixed point."""
    one_step = {"rollout.trace_decay": 0, "exploration.epsilon_end": 0.5}
    q_values = train_q_values(name, tmp_path, one_step if name == "pqn" else {"replay.n_step": 1})
    np.testing.assert_allclose(q_values, OPTIMAL, atol=0.05)


@pytest.mark.slow
def test_munchausen_reaches_the_optimal_values_with_its_wider_action_gaps(tmp_path):
    """The values of the worse actions converge only if exploration keeps sampling them."""
    q_values = train_q_values("btr", tmp_path, {"replay.n_step": 1, "exploration.epsilon_end": 0.5})
    worse = OPTIMAL.max(axis=1, keepdims=True) > OPTIMAL + 1e-6
    np.testing.assert_allclose(q_values, OPTIMAL - 0.9 * worse, atol=0.1)  # Scale times floor.


def train_on_cartpole(name, seed, out):
    config = jt.preset(name, {"eval.episodes": 100}, game="CartPole", seed=seed, devices=1)
    score = jt.train(config, out, progress=False).summary()["eval_score"]
    print(f"{name}, seed {seed}: {score} after {config.steps:,} steps")
    return score


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["a2c", "reinforce"])
def test_cartpole_is_solved(name, seed, tmp_path):
    assert train_on_cartpole(name, seed, tmp_path) >= 475


@pytest.mark.slow
def test_dqn_solves_cartpole_on_nine_of_ten_seeds(tmp_path):
    scores = [train_on_cartpole("dqn", seed, tmp_path / str(seed)) for seed in range(10)]
    assert sum(score >= 475 for score in scores) >= 9


@pytest.mark.slow
@pytest.mark.parametrize(("game", "threshold"), [("Catch", 0.95), ("Acrobot", -120)])
def test_dqn_learns_other_small_tasks(game, threshold, tmp_path):
    run = jt.train(jt.preset("dqn", game=game, devices=1), tmp_path, progress=False)
    print(f"{game}: {run.summary()['eval_score']}")
    assert run.summary()["eval_score"] >= threshold
