import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtransfer.agents import DEVICE_AXIS
from jaxtransfer.envs.episodes import push_frames
from jaxtransfer.replay import PriorityState, ReplayBuffer, RingBuffer, SumTree, Transitions
from tests.support import (
    EpisodeScript,
    ScriptedEnv,
    jit_on_one_device,
    make_agent_and_network,
    make_tiny_config,
    sample_scripts,
)


class ReplayRecorder:
    """Steps an agent, and records its timesteps, states and actions in lists as a reference."""

    def __init__(self, scripts, overrides=None, capacity_rows=100):
        settings = {
            "env.num_envs": len(scripts),
            "env.frame_stack": 4,
            "agent.discount": 0.5,
            "replay.capacity": capacity_rows * len(scripts),
        }
        agent, network = make_agent_and_network(
            make_tiny_config("dqn", changes=settings | (overrides or {}))
        )
        self.state = jit_on_one_device(agent.init)(network.init(0), jax.random.key(0))
        self._step = jit_on_one_device(agent.step)
        self._get_transitions = jax.jit(agent.learner.buffer.get_transitions)
        self._envs = ScriptedEnv(scripts)
        self._frame_stacks = np.zeros((len(scripts), 4, 1, 3), np.float32)
        self._timesteps = []
        self._states = []
        self._actions = []

    def record_rows(self, row_count=1, reset=False):
        for _ in range(row_count):
            timestep = self._envs.reset() if reset or not self._timesteps else self._envs.recv()
            self.state, actions = self._step(self.state, timestep)
            self._frame_stacks = push_frames(self._frame_stacks, timestep)
            self._timesteps.append(timestep)
            self._states.append(self._frame_stacks)
            self._actions.append(np.asarray(actions))
        return self

    def get_sampleable_transitions(self):
        """Returns every transition with a nonzero priority, by row number and environment."""
        ring = self.state.ring
        indices, envs = np.indices((ring.capacity, ring.num_envs)).reshape(2, -1)
        batch = jax.device_get(self._get_transitions(ring, indices, envs))
        priorities = np.asarray(self.state.priorities.tree.get_priorities(ring.capacity)).ravel()
        last_row = len(self._timesteps) - 1
        rows = last_row - (last_row - indices) % ring.capacity
        return {
            (rows[i], envs[i]): Transitions(*(field[i] for field in batch))
            for i in np.flatnonzero(priorities)
        }

    def compute_reference_transition(self, row, env, n_step):
        """Returns the transition that starts at `row`, or None if the next row is a reset."""
        reward = 0.0
        discount = 1.0
        end = row
        while end < row + n_step and discount and self._timesteps[end + 1].elapsed_steps[env] > 0:
            end += 1
            reward += discount * self._timesteps[end].reward[env]
            discount *= 0 if self._timesteps[end].terminated[env] else 0.5
        if end == row:
            return None
        action = self._actions[row][env]
        return self._states[row][env], action, reward, discount, self._states[end][env], 1


@pytest.mark.parametrize("n_step", [1, 3, 5])
def test_transitions_match_reference_across_wraparound_and_resume(n_step):
    scripts = sample_scripts(np.random.default_rng(n_step), num_envs=3)
    recorder = ReplayRecorder(scripts, {"replay.n_step": n_step}, capacity_rows=7)
    for last_row in range(4 * recorder.state.ring.capacity):
        recorder.record_rows(reset=last_row == 20)
        completed_rows = range(max(last_row - n_step - 6, 0), last_row - n_step + 1)
        reference = {
            (row, env): recorder.compute_reference_transition(row, env, n_step)
            for row in completed_rows
            for env in range(3)
        }
        expected = {index: transition for index, transition in reference.items() if transition}
        transitions = recorder.get_sampleable_transitions()
        assert transitions.keys() == expected.keys()
        for index, transition in transitions.items():
            np.testing.assert_equal(tuple(transition), expected[index])


def test_transitions_exclude_resets_and_stay_within_one_episode():
    recorder = ReplayRecorder([[EpisodeScript((0, 0, 1))]]).record_rows(40)
    transitions = recorder.get_sampleable_transitions().values()
    assert len(transitions) == recorder.state.learner.steps == 30
    for transition in transitions:
        assert len({*transition.state[:, 0, 1], *transition.next_state[:, 0, 1]}) == 1


@pytest.mark.parametrize(("terminated", "target"), [(False, 6), (True, 1)])
def test_truncated_episode_bootstraps_from_its_last_frame(terminated, target):
    recorder = ReplayRecorder([[EpisodeScript((0, 1), terminated)]]).record_rows(5)
    transition = recorder.get_sampleable_transitions()[1, 0]
    assert transition.reward + transition.discount * 10 == target
    assert transition.next_state[-1, 0].tolist() == [0, 0, 2]


def test_discount_counts_only_steps_before_truncation():
    recorder = ReplayRecorder([[EpisodeScript((1, 1, 1), terminated=False)]], {"replay.n_step": 5})
    transition = recorder.record_rows(9).get_sampleable_transitions()[1, 0]
    assert (transition.reward, transition.discount) == (1.5, 0.25)


@pytest.mark.parametrize(("terminal", "discounts"), [(False, [0.5, 0.5, 0]), (True, [0, 0, 0])])
def test_transitions_apply_reward_clipping_and_life_loss(terminal, discounts):
    overrides = {"agent.clip_rewards": True, "agent.life_loss_terminal": terminal}
    recorder = ReplayRecorder([[EpisodeScript((100, 200, -50), lives_lost=(1, 2, 3))]], overrides)
    transitions = recorder.record_rows(4).get_sampleable_transitions().values()
    assert [transition.reward for transition in transitions] == [1, 1, -1]
    assert [transition.discount for transition in transitions] == discounts


def test_n_step_returns_stop_at_terminal_life_loss():
    overrides = {"agent.life_loss_terminal": True, "replay.n_step": 3}
    recorder = ReplayRecorder([[EpisodeScript((1, 1, 1, 1, 1), lives_lost=(2,))]], overrides)
    transitions = recorder.record_rows(6).get_sampleable_transitions().values()
    assert [(x.reward, x.discount) for x in transitions] == [(1.5, 0), (1, 0), (1.75, 0)]


def sample_and_update_priorities(priorities_by_device, priority_exponent):
    """Samples 64 transitions on each device, and sets the errors of rows 0 and 1 to 4 and 9.

    Returns the rows, the weights, the new priorities and the maximum priority of each device.
    """
    buffer = ReplayBuffer(
        capacity_rows=len(priorities_by_device[0]) - 1,
        frame_stack=1,
        batch_size=64 * len(priorities_by_device),
        n_step=1,
        discount=1,
        priority_exponent=priority_exponent,
        importance_schedule=lambda steps: 1.0,
        axis_name=DEVICE_AXIS,
    )

    def device_fn(leaves):
        ring = RingBuffer.init(buffer.row_count, 1, jax.ShapeDtypeStruct((), "uint8"))
        priorities = PriorityState(SumTree.from_priorities(leaves[:, None]), jnp.float32(1))
        batch, (rows, envs) = buffer.sample(ring, priorities, jax.random.key(0), 0, 0)
        tree, max_priority = buffer.update_priorities(
            priorities, (rows, envs), error=4.0 + 5 * rows, valid=batch.weight > 0
        )
        return rows, batch.weight, tree.get_priorities(buffer.row_count)[:, 0], max_priority

    return jax.device_get(jax.pmap(device_fn, DEVICE_AXIS)(jnp.float32(priorities_by_device)))


@pytest.mark.parametrize("device_count", [1, 4])
def test_importance_weights_and_new_priorities_match_closed_form(device_count):
    rows, weights, priorities, max_priority = sample_and_update_priorities(
        [[0.2, 0.8]] * device_count, priority_exponent=0.5
    )
    np.testing.assert_allclose(weights, np.where(rows == 0, 1, 0.25), rtol=1e-6)
    np.testing.assert_allclose(priorities, [[2, 3]] * device_count)
    np.testing.assert_allclose(max_priority, 3)


def test_importance_weights_are_normalized_over_devices_and_zero_for_empty_shard():
    rows, weights, priorities, _ = sample_and_update_priorities(
        [[1, 4], [1, 0], [0, 0], [1, 1]], priority_exponent=0.5
    )
    np.testing.assert_allclose(weights[0], np.where(rows[0] == 0, 1, 0.25), rtol=1e-6)
    np.testing.assert_allclose(weights[1:], np.repeat([[0.2], [0], [0.4]], 64, 1), rtol=1e-6)
    assert not priorities[2].any()


def test_zero_priority_exponent_samples_uniformly():
    _, weights, priorities, _ = sample_and_update_priorities([[1, 1, 0]], priority_exponent=0)
    assert (weights == 1).all()
    assert priorities.tolist() == [[1, 1, 0]]
