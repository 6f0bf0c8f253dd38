import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtransfer.agents.actor import ActionRepeatState, sample_epsilon_greedy


@pytest.mark.parametrize(
    ("max_repeat_steps", "expected"), [(1, [1]), (5, [1 / 2, 1 / 6, 1 / 12, 1 / 20, 1 / 5])]
)
def test_random_actions_are_uniform_with_heavy_tailed_durations(max_repeat_steps, expected):
    num_envs = 100_000
    greedy_action = jnp.full(num_envs, 7)

    def sample_actions(seed, repeat_state, epsilon):
        key = jax.random.key(seed)
        return sample_epsilon_greedy(key, repeat_state, greedy_action, epsilon, 3, max_repeat_steps)

    actions, repeat_state = sample_actions(0, ActionRepeatState.init(num_envs), epsilon=0.3)
    frequencies = np.bincount(actions)[[0, 1, 2, 7]] / num_envs
    np.testing.assert_allclose(frequencies, [0.1, 0.1, 0.1, 0.7], atol=0.005)
    remaining_steps = repeat_state.remaining_steps[actions != 7]
    duration_frequencies = np.bincount(remaining_steps) / len(remaining_steps)
    np.testing.assert_allclose(duration_frequencies, expected, atol=0.01)

    next_actions, _ = sample_actions(1, repeat_state, epsilon=0.0)
    repeating = repeat_state.remaining_steps > 0
    np.testing.assert_array_equal(next_actions, np.where(repeating, actions, 7))
