"""Checks each target and loss against closed-form values."""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtransfer.agents import losses, objectives
from jaxtransfer.config.network import HeadConfig
from jaxtransfer.config.run import AgentConfig, MunchausenConfig
from jaxtransfer.networks import NetworkOutput, get_support

SCALAR = HeadConfig()
QUANTILE = HeadConfig(kind="quantile", atoms=2)
CATEGORICAL = HeadConfig(kind="categorical", atoms=3, v_min=-1, v_max=1)
HISTOGRAM = HeadConfig(kind="histogram", atoms=51, v_min=-34, v_max=34)
ACTION_0 = np.array([0])
ACTION_1 = np.array([1])


def make_output(*atoms, value=0.0, fractions=(0.25, 0.75)):
    """Returns the output for one state, given one list of atoms per action."""
    atoms = jnp.array([atoms], jnp.float32)
    return NetworkOutput(atoms, atoms.mean(-1), jnp.array([value]), jnp.array([fractions]), None)


def compute_target(head, reward, discount, target_t, selector_t=None):
    r_t = jnp.float32([reward])
    discount_t = jnp.float32([discount])
    return losses.q_learning_target(head, r_t, discount_t, target_t, selector_t or target_t)


def test_q_learning_target_evaluates_action_of_selector():
    target_t = make_output([10], [4])
    online_t = make_output([0], [1])
    assert compute_target(SCALAR, 1, 0.5, target_t).tolist() == [[6]]
    assert compute_target(SCALAR, 1, 0.5, target_t, online_t).tolist() == [[3]]
    assert compute_target(SCALAR, 1, 0, target_t).tolist() == [[1]]


def test_q_learning_target_rejects_rewards_that_would_broadcast():
    target_t = make_output([10], [4])
    with pytest.raises(AssertionError, match="rank"):
        losses.q_learning_target(SCALAR, jnp.ones((1, 1)), jnp.ones(1), target_t, target_t)


@pytest.mark.parametrize(
    ("kind", "target", "expected"), [("squared", 5, 9), ("huber", 5, 2.5), ("huber", 1.5, 0.125)]
)
def test_scalar_loss_is_squared_or_huber(kind, target, expected):
    loss, error = losses.value_loss(
        AgentConfig(loss=kind), SCALAR, make_output([7], [2]), ACTION_1, jnp.float32([[target]])
    )
    assert loss.item() == expected
    assert error.item() == abs(target - 2)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.2, 0.3, 0.5]),  # Every atom maps exactly to an atom.
        (1, 1, [0, 0.2, 0.8]),  # The last atom maps outside the support.
        (-7, 1, [1, 0, 0]),
        (0.25, 0, [0, 0.75, 0.25]),
        (0, 0.5, [0.1, 0.65, 0.25]),
    ],
)
def test_categorical_target_is_projected_onto_support(reward, discount, expected):
    target = compute_target(CATEGORICAL, reward, discount, make_output(np.log([0.2, 0.3, 0.5])))
    np.testing.assert_allclose(target, [expected], atol=1e-6)


def test_categorical_loss_is_cross_entropy():
    online_tm1 = make_output(np.log([0.25, 0.25, 0.5]))
    target = jnp.array([[0.5, 0, 0.5]])
    loss, error = losses.value_loss(AgentConfig(), CATEGORICAL, online_tm1, ACTION_0, target)
    assert loss.item() == error.item() == pytest.approx(1.5 * math.log(2))


@pytest.mark.parametrize(
    ("fractions", "expected"),
    [
        # The quantile at 0 has errors 0.5 and 3, with Huber losses 0.125 and 2.5.
        # The quantile at 2 has errors -1.5 and 1, with Huber losses 1 and 0.5.
        ((0.25, 0.75), (0.25 * 0.125 + 0.25 * 2.5) / 2 + (0.25 * 1 + 0.75 * 0.5) / 2),
        ((0.9, 0.4), (0.9 * 0.125 + 0.9 * 2.5) / 2 + (0.6 * 1 + 0.4 * 0.5) / 2),
    ],
)
def test_quantile_loss_weights_errors_by_fractions(fractions, expected):
    target = compute_target(QUANTILE, 1, 0.5, make_output([-1, 4], [0, 2]))
    assert target.tolist() == [[0.5, 3]]
    online_tm1 = make_output([0, 2], fractions=fractions)
    loss, _ = losses.value_loss(AgentConfig(), QUANTILE, online_tm1, ACTION_0, target)
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize(("floor", "bonus"), [(-9, 2 * math.log(0.25)), (-1, -1)])
def test_munchausen_target_adds_clipped_bonus_to_soft_return(floor, bonus):
    # At temperature 2 the policy is (1/4, 3/4), and the soft value is 2 log(1 + 3).
    output = make_output([0], [2 * math.log(3)])
    config = MunchausenConfig(scale=0.9, temperature=2, floor=floor)
    r_t = jnp.float32([1])
    discount_t = jnp.float32([0.5])
    target = losses.munchausen_target(config, ACTION_0, r_t, discount_t, output, output)
    assert target.item() == pytest.approx(1 + 0.9 * bonus + 0.5 * 2 * math.log(4), abs=1e-6)


@pytest.mark.parametrize(("online_bonus", "probability"), [(False, 0.25), (True, 0.5)])
def test_munchausen_bonus_comes_from_the_configured_network(online_bonus, probability):
    munchausen = MunchausenConfig(scale=0.9, temperature=2, floor=-9, online_bonus=online_bonus)
    objective = objectives.make_q_learning_objective(
        AgentConfig(munchausen=munchausen), HeadConfig()
    )
    outputs = {"online": make_output([0], [0]), "target": make_output([0], [2 * math.log(3)])}

    def network_fn(params, states, key):
        return outputs[params]

    batch = types.SimpleNamespace(
        state=None, next_state=None, action=ACTION_0, reward=jnp.zeros(1), discount=jnp.zeros(1)
    )
    keys = objectives.ForwardKeys(None, None, None)
    target_outputs = objective.target_fn(network_fn, "target", batch, keys)
    _, error = objective.loss_fn(network_fn, "online", target_outputs, batch, keys)
    assert error.item() == pytest.approx(-0.9 * 2 * math.log(probability))


@pytest.mark.parametrize(("baseline", "advantage", "value_loss"), [(0, 5, 0), (2, 3, 0.5 * 9)])
def test_policy_gradient_loss_includes_entropy_and_baseline(baseline, advantage, value_loss):
    online_tm1 = make_output([0], [math.log(3)], value=baseline)
    head = HeadConfig(kind="policy", baseline=baseline > 0)
    entropy = math.log(4) - 0.75 * math.log(3)
    loss, _ = losses.policy_gradient_loss(
        AgentConfig(entropy_weight=0.1), head, online_tm1, ACTION_0, jnp.array([5.0])
    )
    assert loss.item() == pytest.approx(advantage * math.log(4) - 0.1 * entropy + value_loss)


def test_histogram_target_is_binned_gaussian():
    """At a return of 0, the nearest bin edges are 0.5 / 0.75 and 2 standard deviations away."""
    target = losses.histogram_target(HISTOGRAM, jnp.zeros(1))[0]
    np.testing.assert_allclose(target[24:27], [0.22974, 0.49501, 0.22974], atol=1e-4)


def test_histogram_target_preserves_mean_inside_support():
    returns = jnp.float32(np.sinh(np.random.default_rng(0).uniform(-3.6, 3.6, 200)))
    means = losses.histogram_target(HISTOGRAM, returns) @ get_support(HISTOGRAM)
    np.testing.assert_allclose(means, returns, rtol=3e-4, atol=1e-5)


def test_histogram_target_assigns_outliers_to_outer_bins():
    target = losses.histogram_target(HISTOGRAM, jnp.float32([-1e6, 1e6]))
    assert target.tolist() == [[1] + [0] * 50, [0] * 50 + [1]]


def test_histogram_loss_is_cross_entropy_and_error_is_td_error():
    output = NetworkOutput(jnp.zeros((1, 2, 51)), jnp.float32([[10, 4]]), None, None, None)
    target = compute_target(HISTOGRAM, 1, 0.5, output)
    loss, error = losses.value_loss(AgentConfig(), HISTOGRAM, output, ACTION_1, target)
    assert loss.item() == pytest.approx(math.log(51), rel=1e-3)
    assert error.item() == pytest.approx(6 - 4, rel=1e-3)


def test_imitation_loss_ignores_actions_that_teacher_lacks():
    # Without the last action, the policies are (1/2, 1/2) and (1/4, 3/4).
    student_logits = jnp.float32([[0, 0, 9]])
    teacher_logits = jnp.float32([[0, math.log(3), -np.inf]])
    loss_fn = jax.value_and_grad(lambda logits: losses.imitation_loss(logits, teacher_logits)[0])
    loss, grads = jax.jit(loss_fn)(student_logits)
    assert loss == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5), rel=1e-5)
    np.testing.assert_allclose(grads, [[0.25, -0.25, 0]], atol=1e-6)
