import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxtransfer.agents import Objective, losses
from jaxtransfer.agents.gradient_norm import compute_global_norm
from jaxtransfer.agents.optimizers import UpdateMasks
from jaxtransfer.replay import Transitions
from tests.agents.problems import compute_reference_losses, make_problem
from tests.platforms import run_as_platform
from tests.support import (
    EpisodeScript,
    ScriptedEnv,
    assert_trees_equal,
    jit_on_one_device,
    make_agent_and_network,
    make_tiny_config,
    sample_params,
)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("dqn", {}),
        ("report", {}),
        ("dueling", {}),
        ("rainbow", {"network.head.noise": 0, "network.head.atoms": 5}),
        ("qr", {"network.head.atoms": 4}),
        ("pqn", {}),
        ("a2c", {}),
    ],
)
def test_gradients_match_finite_differences_of_float64_reference(preset, overrides):
    agent, state, batch = make_problem(preset, overrides)
    grads, loss, _ = jit_on_one_device(agent.learner.compute_gradients)(state, batch)
    params = jax.tree.map(np.float64, state.params)

    def compute_mean_loss():
        return np.mean(batch.weight * compute_reference_losses(agent.config, params, state, batch))

    assert loss == pytest.approx(compute_mean_loss(), rel=1e-4)
    rng = np.random.default_rng(0)
    step_size = 1e-7
    for leaf, grad in zip(jax.tree.leaves(params), jax.tree.leaves(grads), strict=True):
        for _ in range(3):
            direction = rng.standard_normal(leaf.shape)
            leaf += step_size * direction
            upper_loss = compute_mean_loss()
            leaf -= 2 * step_size * direction
            slope = (upper_loss - compute_mean_loss()) / (2 * step_size)
            leaf += step_size * direction
            assert np.vdot(grad, direction) == pytest.approx(slope, rel=1e-3, abs=2e-5)


def test_double_q_equals_dqn_only_if_online_and_target_networks_are_equal():
    errors = {}
    for preset in ("double", "dqn"):
        agent, state, batch = make_problem(preset)
        grad_fn = jit_on_one_device(agent.learner.compute_gradients)
        errors[preset] = [
            grad_fn(state._replace(target_params=target_params), batch)[2]
            for target_params in (state.params, jax.tree.map(np.negative, state.target_params))
        ]
    np.testing.assert_allclose(errors["double"][0], errors["dqn"][0], rtol=1e-6)
    assert not np.allclose(errors["double"][1], errors["dqn"][1])


def test_importance_weights_scale_loss_but_not_errors():
    agent, state, batch = make_problem("per")
    grad_fn = jit_on_one_device(agent.learner.compute_gradients)
    _, loss, error = grad_fn(state, batch)
    _, scaled_loss, scaled_error = grad_fn(state, batch._replace(weight=batch.weight / 2))
    assert scaled_loss == pytest.approx(loss / 2)
    np.testing.assert_array_equal(scaled_error, error)


def test_parameter_noise_differs_between_networks_and_between_updates():
    agent, state, batch = make_problem("noisy")
    state = state._replace(target_params=state.params)
    # One self-transition per action. With equal noise, the greedy action's error would be 0.
    states = np.repeat(batch.state[:1], 3, axis=0)
    batch = Transitions(states, np.arange(3), np.zeros(3), np.ones(3), states, np.ones(3))
    grad_fn = jit_on_one_device(agent.learner.compute_gradients)
    *_, first_error = grad_fn(state, batch)
    *_, second_error = grad_fn(state._replace(updates=1), batch)
    assert first_error.min() > 1e-4
    assert not np.allclose(first_error, second_error)


def compute_reward_losses(network_fn, params, target_outputs, batch, keys):
    """Regresses Q-values on the immediate reward."""
    assert target_outputs is None
    q_tm1 = network_fn(params, batch.state, keys.online).action_values
    error = batch.reward - losses.index_actions(q_tm1, batch.action)
    return losses.LossOutput(error**2, jnp.abs(error))


def test_injected_optimizer_descends_injected_objective():
    agent, state, batch = make_problem(
        "dqn", optimizer=optax.adam(1e-3), objective=Objective(compute_reward_losses)
    )
    initial_state = agent.learner.init(state.params, state.key)
    assert agent.learner.copy_target(initial_state).target_params is None
    update_fn = jit_on_one_device(agent.learner.update)
    state, error = update_fn(initial_state, batch)
    assert state.loss == pytest.approx(np.mean(batch.weight * error**2))
    # Adam's first step has the size of its learning rate, which is not the config's.
    changes = jax.tree.map(lambda x, y: np.abs(x - y).max(), state.params, initial_state.params)
    assert max(jax.tree.leaves(changes)) == pytest.approx(1e-3, rel=1e-3)

    mean_losses = [float(state.loss)]
    for _ in range(5):
        state, error = update_fn(state, batch)
        mean_losses.append(np.mean(batch.weight * error**2))
    assert (np.diff(mean_losses) < 0).all()


def test_injected_optimizer_respects_frozen_mask():
    _, state, _ = make_problem("dqn")
    frozen = jax.tree.map_with_path(lambda path, _: np.array(path[0].key != "head"), state.params)
    masks = UpdateMasks(frozen, frozen, transferred_scale=1, thaw_steps=0)
    agent, state, batch = make_problem("dqn", optimizer=optax.adamw(0.1), update_masks=masks)
    state = agent.learner.init(state.params, state.key)
    new_state, _ = jit_on_one_device(agent.learner.update)(state, batch)
    assert_trees_equal(new_state.params["column_0"], state.params["column_0"])
    assert (
        new_state.params["head"]["output"]["bias"] != state.params["head"]["output"]["bias"]
    ).all()


def test_accelerator_forms_give_cpu_gradients():
    """Covers the convolutions, the jointly sampled noise and the masked selection of actions."""
    agent, state, batch = make_problem("rainbow", {"network.head.atoms": 5})

    def compute_gradients(state, batch):
        return jit_on_one_device(agent.learner.compute_gradients)(state, batch)

    expected, actual = (run_as_platform(x, compute_gradients, state, batch) for x in ("cpu", "gpu"))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), actual, expected)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_global_norm_covers_small_and_large_leaves(platform):
    grads = {"scalar": np.float32(300), "bias": np.full(7, 100.0), "kernel": np.ones((600, 800))}
    assert run_as_platform(platform, compute_global_norm, grads) == pytest.approx(800)


@pytest.mark.parametrize(("preset", "update_count"), [("dqn", 2), ("per", 1), ("per", 2)])
def test_learn_changes_state_only_if_due(preset, update_count):
    agent, network = make_agent_and_network(make_tiny_config(preset))
    state = jit_on_one_device(agent.init)(sample_params(network, 0), jax.random.PRNGKey(0))
    env = ScriptedEnv([[EpisodeScript((1, 0, 1))]] * 4)
    step_fn = jit_on_one_device(agent.step)
    for row in range(4):
        state, _ = step_fn(state, env.recv() if row else env.reset())

    def learn(is_due):
        return agent.learner.learn(
            state.learner, state.ring, state.priorities, update_count, is_due
        )

    learn_fn = jit_on_one_device(learn)
    assert_trees_equal(learn_fn(False), (state.learner, state.priorities))
    expected = learn_fn(None)
    assert_trees_equal(agent.learner.copy_target(expected[0], is_due=False), expected[0])
    assert expected[0].updates == update_count
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), learn_fn(True), expected)
