import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtransfer.agents import DEVICE_AXIS
from jaxtransfer.replay import RingBuffer, RolloutBuffer
from tests.support import EpisodeScript, ScriptedEnv, jit_on_one_device, sample_scripts

PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23)


def make_buffer(length, trace_decay=1.0, bootstrap=True, minibatches=1):
    return RolloutBuffer(
        frame_stack=1,
        length=length,
        minibatches=minibatches,
        discount=0.5,
        trace_decay=trace_decay,
        bootstrap=bootstrap,
        max_episode_steps=6,
        axis_name=DEVICE_AXIS,
    )


def fill_ring(buffer, scripts, row_count, values=PRIMES, reset_row=None):
    """Returns a ring buffer with `row_count` rows, in which row `r` has the value `values[r]`."""
    envs = ScriptedEnv(scripts)
    ring = RingBuffer.init(buffer.row_count, len(scripts), jax.ShapeDtypeStruct((1, 3), "float32"))
    append = jax.jit(RingBuffer.append)
    for row in range(row_count):
        timestep = envs.reset() if row in (0, reset_row) else envs.recv()
        ring = append(
            ring,
            frame=timestep.frame,
            reward=timestep.reward,
            elapsed_steps=timestep.elapsed_steps,
            last=timestep.last,
            terminal=timestep.terminated,
            value=np.full(len(scripts), values[row], np.float32),
        )
    return ring


def sample_batches(buffer, ring, update_count):
    sample = jit_on_one_device(buffer.sample)
    key = jax.random.key(0)
    return [sample(ring, None, key, jnp.int32(index), 0)[0] for index in range(update_count)]


@pytest.mark.parametrize(
    ("trace_decay", "terminated", "expected"),
    [
        # The values are 2, 3, 5 and, after a reset, 7, 11, 13. Each episode's rewards are 1, 10.
        (0.5, False, [1 + (1.5 + 12.5 / 2) / 2, 10 + 5 / 2, 1 + (5.5 + 16.5 / 2) / 2, 10 + 13 / 2]),
        (0.5, True, [1 + (1.5 + 10 / 2) / 2, 10, 1 + (5.5 + 10 / 2) / 2, 10]),
        (0.0, False, [1 + 3 / 2, 10 + 5 / 2, 1 + 11 / 2, 10 + 13 / 2]),  # One-step returns.
        (1.0, True, [6, 10, 6, 10]),
    ],
)
def test_lambda_returns_match_closed_form(trace_decay, terminated, expected):
    buffer = make_buffer(5, trace_decay)
    ring = fill_ring(buffer, [[EpisodeScript((1, 10), terminated)]], row_count=6)
    returns, valid = buffer.compute_returns(ring)
    assert valid[:, 0].tolist() == [True, True, False, True, True]
    assert returns[valid].tolist() == expected


def test_epoch_visits_each_step_once():
    buffer = make_buffer(4, minibatches=2)
    ring = fill_ring(buffer, [[EpisodeScript((1,) * 50)]] * 3, row_count=9)
    batches = sample_batches(buffer, ring, update_count=4)
    orders = []
    for epoch_batches in (batches[:2], batches[2:]):
        frames = np.concatenate([batch.state[:, 0, 0] for batch in epoch_batches])
        orders.append([(env, step) for env, _, step in frames.tolist()])
        assert sorted(orders[-1]) == [(env, step) for env in range(3) for step in range(4, 8)]
    assert orders[0] != orders[1]


def test_monte_carlo_returns_cover_each_complete_episode_once():
    buffer = make_buffer(4, bootstrap=False)
    scripts = sample_scripts(np.random.default_rng(0), 2)
    compute_returns = jax.jit(buffer.compute_returns)
    actual = []
    for row_count in range(5, 22, 4):
        ring = fill_ring(buffer, scripts, row_count, values=[99] * row_count)
        returns, valid = jax.device_get(compute_returns(ring))
        for offset, env in np.argwhere(valid):
            row = row_count - 1 - buffer.window_rows + offset
            frame = ring.entries.frame[row % ring.capacity, env, 0]
            actual.append((*frame.tolist(), returns[offset, env]))
    expected = []
    for env, env_scripts in enumerate(scripts):
        episodes = env_scripts * 3
        end_rows = np.cumsum([len(script.rewards) + 1 for script in episodes])
        for episode, (rewards, *_) in enumerate(episodes[: np.sum(end_rows <= 21)]):
            for step in range(len(rewards)):
                discounted_return = sum(reward / 2**k for k, reward in enumerate(rewards[step:]))
                expected.append((env, episode, step, discounted_return))
    assert len(expected) > 20
    assert sorted(actual) == expected


def test_monte_carlo_returns_exclude_episode_truncated_by_resume():
    buffer = make_buffer(8, bootstrap=False)
    ring = fill_ring(buffer, [[EpisodeScript((1, 1, 1, 1))]], row_count=9, reset_row=3)
    (batch,) = sample_batches(buffer, ring, update_count=1)
    _, valid = buffer.compute_returns(ring)
    assert np.flatnonzero(valid).tolist() == [9, 10, 11, 12]
    assert batch.weight.tolist() == [1] * 8
    steps = batch.state[:, 0, 0, 2].astype(int)
    assert batch.returns.tolist() == [[1.875, 1.75, 1.5, 1][step] for step in steps]
