import jax.numpy as jnp
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.agents import Schedules


def make_schedules(preset, overrides=None):
    return Schedules(jt.preset(preset, overrides, game="Pong").resolve_durations(1_000_000))


def test_dopamine_preset_matches_published_schedules():
    schedules = make_schedules("dopamine-dqn")
    steps = np.array([0, 20_000, 145_000, 270_000, 10**7])
    np.testing.assert_allclose(schedules.get_epsilon(steps), [1, 1, 0.505, 0.01, 0.01])
    assert [schedules.count_updates(step, rows=0) for step in steps[:3]] == [0, 0, 31_250]
    assert schedules.count_target_updates(24_001) == 3


def test_reduced_exploration_preserves_warmup_and_final_epsilon():
    schedules = make_schedules("dopamine-dqn", {"tuning.explore": 0.1})
    steps = np.array([19_999, 20_000, 145_000, 270_000])
    np.testing.assert_allclose(schedules.get_epsilon(steps), [1, 0.109, 0.0595, 0.01])


def test_btr_epsilon_follows_the_exponential_decay_of_its_authors():
    schedules = make_schedules("btr")
    steps = np.array([199_999, 200_000, 2_200_000, 25_000_000])
    expected = [1, 0.9058, 0.3395, 0.01]
    np.testing.assert_allclose(schedules.get_epsilon(steps), expected, atol=1e-4)
    np.testing.assert_allclose(schedules.get_epsilon(jnp.array(steps)), expected, atol=1e-4)


def test_epsilon_is_one_during_warmup_with_noisy_networks():
    assert make_schedules("rainbow").get_epsilon(np.array([19_999, 20_000])).tolist() == [1, 0]


def test_importance_exponent_anneals_after_warmup():
    exponents = make_schedules("per").get_importance_exponent(jnp.array([0, 520_000, 10**7]))
    np.testing.assert_allclose(exponents, [0.4, 0.7, 1], rtol=1e-6)


def test_learning_rate_decays_over_fraction_of_budget():
    schedules = make_schedules("dqn", {"agent.decay_to": 0.2, "agent.decay_steps": "50%"})
    learning_rates = schedules.get_learning_rate(jnp.array([0, 250_000, 10**7]))
    np.testing.assert_allclose(learning_rates / 6.25e-5, [1, 0.6, 0.2], rtol=1e-6)


def test_durations_default_to_budget():
    schedules = make_schedules("dqn", {"agent.decay_to": 0.1, "replay.priority_exponent": 0.6})
    assert schedules.get_learning_rate(jnp.int32(500_000)) == pytest.approx(0.55 * 6.25e-5)
    assert schedules.get_importance_exponent(jnp.int32(520_000)) == pytest.approx(0.7)


def test_rollout_updates_are_due_after_last_transition():
    schedules = make_schedules("pqn")
    update_counts = [schedules.count_updates(0, rows) for rows in (1, 32, 33, 64, 65)]
    assert update_counts == [0, 0, 64, 64, 128]
    assert schedules.batch_size == 128
