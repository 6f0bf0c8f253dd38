import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxtransfer as jt
from jaxtransfer.agents import DEVICE_AXIS, ShardedAgent, select_devices
from jaxtransfer.agents.sharding import BY_ENV, REPLICATED
from tests.agents.problems import make_problem
from tests.support import ScriptedEnv, make_agent_and_network, make_tiny_config, sample_scripts


def add_device_axis(tree):
    """Splits a leading axis of size 8 over four devices, as `jax.pmap` requires."""
    return jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), tree)


@pytest.mark.parametrize("preset", ["dqn", pytest.param("rainbow", marks=pytest.mark.slow), "a2c"])
def test_gradients_on_four_devices_equal_gradients_on_one(preset):
    agent, state, batch = make_problem(preset)
    grad_fn = agent.learner.compute_gradients

    def compute_sharded_outputs(device_count):
        sharded_agent = ShardedAgent(agent, jax.devices()[:device_count])
        out_specs = (REPLICATED, REPLICATED, BY_ENV)
        sharded_fn = jax.jit(sharded_agent.shard_map(grad_fn, (REPLICATED, BY_ENV), out_specs))
        return ravel_pytree(jax.device_get(sharded_fn(state, batch)))[0]

    pmap_fn = jax.pmap(grad_fn, DEVICE_AXIS, in_axes=(None, 0))
    grads, loss, errors = jax.device_get(pmap_fn(state, add_device_axis(batch)))
    pmap_outputs, _ = ravel_pytree((jax.tree.map(lambda x: x[3], (grads, loss)), errors))
    expected = compute_sharded_outputs(1)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(compute_sharded_outputs(4), expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(pmap_outputs, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("preset", ["per", pytest.param("rainbow", marks=pytest.mark.slow)])
def test_agent_gives_same_results_under_pmap(preset):
    agent, network = make_agent_and_network(make_tiny_config(preset, changes={"env.num_envs": 8}))
    sharded_agent = ShardedAgent(agent, jax.devices())
    params = network.init(0)
    key = jax.random.PRNGKey(0)
    state = sharded_agent.init(params, key)
    pmap_state = jax.pmap(lambda _: agent.init(params, key), DEVICE_AXIS)(jnp.arange(4))
    pmap_step = jax.pmap(agent.step, DEVICE_AXIS)
    pmap_learn = jax.pmap(agent.learn, DEVICE_AXIS)
    envs = ScriptedEnv(sample_scripts(np.random.default_rng(0), 8))
    for row in range(12):
        timestep = envs.recv() if row else envs.reset()
        state, actions = sharded_agent.step_fns[0](state, timestep)
        pmap_state, pmap_actions = pmap_step(pmap_state, add_device_axis(timestep))
        np.testing.assert_array_equal(actions, np.ravel(pmap_actions))
        if row > 5:
            state = sharded_agent.learn(state)
            pmap_state = pmap_learn(pmap_state)
    assert state.learner.updates == 6
    leaves = jax.device_get(jax.tree.leaves(state.learner))
    pmap_leaves = jax.device_get(jax.tree.leaves(pmap_state.learner))
    for leaf, pmap_leaf in zip(leaves, pmap_leaves, strict=True):
        np.testing.assert_allclose(pmap_leaf, np.stack([leaf] * 4), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("num_envs", "batch_size", "expected"), [(8, 32, 4), (6, 32, 2), (7, 32, 1), (6, 9, 3)]
)
def test_select_devices_defaults_to_largest_common_divisor(num_envs, batch_size, expected):
    overrides = {"env.num_envs": num_envs, "agent.batch_size": batch_size, "devices": 0}
    assert len(select_devices(make_tiny_config("dqn", changes=overrides))) == expected


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (8, "devices=8, but JAX finds only 4"),
        (3, "devices=3 must divide env.num_envs=4 and agent.batch_size=8"),
    ],
)
def test_select_devices_rejects_unusable_count(devices, message):
    with pytest.raises(jt.InputError, match=message):
        select_devices(make_tiny_config("dqn", changes={"devices": devices}))
