import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxtransfer.agents import ShardedAgent, backend_options
from jaxtransfer.training.loop import run_training_loop
from jaxtransfer.training.metrics import MetricsTracker
from tests.support import (
    EpisodeScript,
    ScriptedEnv,
    assert_trees_equal,
    make_agent_and_network,
    make_tiny_config,
    sample_params,
    sample_scripts,
)


def init_agent(config):
    """Returns the compiled agent of `config`, and its initial state."""
    agent, network = make_agent_and_network(config)
    sharded_agent = ShardedAgent(agent, jax.devices()[: config.devices])
    return sharded_agent, sharded_agent.init(network.init(0), jax.random.PRNGKey(0))


def advance_to_row(loop, row):
    return next(itertools.islice(loop, row, None))[0]


def assert_trees_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), actual, expected)


@pytest.mark.parametrize(("num_envs", "devices"), [(1, 1), (7, 1), (64, 4)])
def test_update_counts_follow_agent_steps_across_resumes(num_envs, devices):
    overrides = {"env.num_envs": num_envs, "devices": devices, "agent.target_period_steps": 501}
    sharded_agent, state = init_agent(make_tiny_config("dqn", changes=overrides | {"steps": 2100}))
    copy_target = sharded_agent.copy_target
    copy_steps = []

    def record_copy(state, is_due):
        copy_steps.append(int(state.learner.steps))
        state = copy_target(state, is_due)
        assert_trees_equal(*jax.tree.map(np.array, state.learner[:2]))
        return state

    sharded_agent.copy_target = record_copy
    scripts = sample_scripts(np.random.default_rng(0), num_envs)
    for stop_steps in (400, 1003, 1500, 2100):
        for [loop_step] in run_training_loop(sharded_agent, state, ScriptedEnv(scripts)):
            assert loop_step.updates == max(loop_step.steps - 100, 0) // 4
            if loop_step.steps >= stop_steps:
                break
        state = loop_step.state
        assert state.learner.steps == loop_step.steps
        assert state.learner.updates == loop_step.updates
    assert len(copy_steps) == 4
    assert all(0 <= steps - 501 * count < num_envs for count, steps in enumerate(copy_steps, 1))


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [("per", {"replay.warmup_steps": 96}), ("noisy", {"replay.warmup_steps": 96}), ("pqn", {})],
)
def test_fused_updates_equal_single_updates(preset, overrides, monkeypatch):
    """On an accelerator, the updates of a vector step are one call."""

    def train_agent():
        sharded_agent, state = init_agent(
            make_tiny_config(preset, changes=overrides | {"env.num_envs": 16})
        )
        loop = run_training_loop(
            sharded_agent, state, ScriptedEnv([[EpisodeScript((1, 0, 2) * 99)]] * 16)
        )
        loop_step = advance_to_row(loop, 33)
        return SimpleNamespace(
            updates_per_call=sharded_agent.options.updates_per_call,
            updates=loop_step.updates,
            params=jax.device_get(loop_step.state.learner.params),
        )

    single = train_agent()
    resolve_options = backend_options.resolve_backend_options
    monkeypatch.setattr(
        backend_options,
        "resolve_backend_options",
        lambda config, _, count: resolve_options(config, SimpleNamespace(platform="tpu"), count),
    )
    fused = train_agent()
    assert single.updates_per_call == 1 < fused.updates_per_call
    assert single.updates == fused.updates > 0
    assert_trees_close(fused.params, single.params)


class ActionRewardEnv(ScriptedEnv):
    """Rewards each environment with its action, so that a misrouted action changes the run."""

    def __init__(self, scripts, env_indices):
        super().__init__([scripts[index] for index in env_indices])
        self._env_indices = np.float32(env_indices)

    def send(self, actions, env_ids=None):
        super().send(actions)
        self._actions = np.zeros(self.num_envs) if actions is None else actions

    def recv(self):
        timestep = super().recv()
        timestep.frame[:, 0, 0] = self._env_indices - 4
        return timestep._replace(reward=np.float32(self._actions * (timestep.elapsed_steps > 0)))


@pytest.mark.parametrize(
    ("preset", "overrides"), [("per", {"replay.warmup_steps": 0}), ("pqn", {"rollout.length": 8})]
)
def test_two_env_groups_give_same_run_as_one(preset, overrides):
    greedy = {"exploration.epsilon_start": 0, "exploration.epsilon_end": 0}
    config = make_tiny_config(
        preset, changes=overrides | greedy | {"env.num_envs": 8, "devices": 2}
    )
    agent, network = make_agent_and_network(config)
    sharded_agent = ShardedAgent(agent, jax.devices()[:2])
    scripts = sample_scripts(np.random.default_rng(0), 8)
    results = []
    for groups in ([range(8)], [(0, 1, 4, 5), (2, 3, 6, 7)]):  # Each device has half of each group.
        state = sharded_agent.init(sample_params(network, 0), jax.random.PRNGKey(0))
        env_groups = [ActionRewardEnv(scripts, env_indices) for env_indices in groups]
        loop = run_training_loop(sharded_agent, state, *env_groups)
        loop_steps = [loop_step for [loop_step] in itertools.islice(loop, 30)]
        episodes = sorted(episode for loop_step in loop_steps for episode in loop_step.episodes)
        last_step = loop_steps[-1]
        results.append((last_step.steps, episodes, jax.device_get(last_step.state)))
    assert last_step.updates > 0
    assert last_step.state.ring.entries.action.std() > 0
    assert_trees_close(*results)


def test_two_env_groups_explore_independently():
    sharded_agent, state = init_agent(make_tiny_config("dqn"))
    env_groups = [ScriptedEnv([[EpisodeScript((0,) * 99)]] * 2) for _ in range(2)]
    loop_step = advance_to_row(run_training_loop(sharded_agent, state, *env_groups), 20)
    actions = np.array(loop_step.state.ring.entries.action[:20])
    assert 0.2 < np.mean(actions[:, :2] == actions[:, 2:]) < 0.8


def test_rollout_starts_with_updated_params():
    config = make_tiny_config("pqn", changes={"rollout.length": 8})
    sharded_agent, state = init_agent(config)
    _, network = make_agent_and_network(config)
    loop = run_training_loop(sharded_agent, state, ScriptedEnv([[EpisodeScript((1,) * 99)]] * 4))
    loop_step = advance_to_row(loop, 8)
    entries = loop_step.state.ring.entries
    assert loop_step.updates > 0
    expected = network.predict(loop_step.state.learner.params, entries.frame[8][:, None]).value
    np.testing.assert_allclose(entries.value[8], expected, rtol=1e-5)


@pytest.mark.parametrize("preset", ["dqn", "rainbow"])
def test_compiled_calls_update_ring_buffer_in_place(preset):
    config = make_tiny_config(preset, "Pong", {"steps": 10**6, "replay.capacity": 10**6})
    spec = ScriptedEnv.spec._replace(frame_shape=(84, 84), frame_dtype="uint8")
    agent, network = make_agent_and_network(config, spec)
    sharded_agent = ShardedAgent(agent, jax.devices()[:1])
    state = jax.eval_shape(sharded_agent.init, network.param_shapes, jax.random.PRNGKey(0))
    timestep = ScriptedEnv([[EpisodeScript((1,))]] * 4).reset()
    timestep = timestep._replace(frame=np.zeros((4, 84, 84), np.uint8))
    group_timestep = jax.tree.map(lambda field: field[:2], timestep)
    for lowered in (
        sharded_agent.step_fns[0].lower(state, timestep),
        sharded_agent.step_fns[1].lower(state, group_timestep),
        sharded_agent.learn.lower(state),
    ):
        memory = lowered.compile().memory_analysis()
        assert 7.05e9 < memory.alias_size_in_bytes <= memory.argument_size_in_bytes < 7.5e9
        assert memory.temp_size_in_bytes < 4e6  # Less than the priorities alone.


def test_metrics_have_no_score_in_interval_without_episode():
    sharded_agent, state = init_agent(make_tiny_config("dqn"))
    tracker = MetricsTracker(sharded_agent.agent.schedules, None)
    envs = ScriptedEnv([[EpisodeScript((100, 200, -50), lives_lost=(1, 2, 3))]] * 4)
    rows = []
    for [loop_step] in itertools.islice(run_training_loop(sharded_agent, state, envs), 5):
        tracker.record_step(loop_step)
        rows.append(tracker.make_row(loop_step))
    assert [row["score"] for row in rows] == [None, None, None, 250, None]
    assert [row["episodes"] for row in rows] == [0, 0, 0, 4, 4]
    assert [row["steps"] for row in rows] == [0, 4, 8, 12, 12]


def test_updates_are_not_queued_on_multiple_cpu_devices():
    """A long queue can deadlock XLA's all-reduce."""
    sharded_agent, state = init_agent(
        make_tiny_config("dqn", changes={"replay.ratio": 64, "devices": 4})
    )
    learn = sharded_agent.learn
    ready_flags = []

    def record_readiness(state, is_due):
        ready_flags.append(state.learner.updates.is_ready())
        return learn(state, is_due)

    sharded_agent.learn = record_readiness
    envs = ScriptedEnv(sample_scripts(np.random.default_rng(0), 4))
    loop = run_training_loop(sharded_agent, state, envs)
    last_step = next(loop_step for [loop_step] in loop if loop_step.updates >= 64)
    assert ready_flags == [True] * last_step.updates
