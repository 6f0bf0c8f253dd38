import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxtransfer.agents import optimizers
from jaxtransfer.config.run import AgentConfig


def run_first_update(params, grads, **settings):
    """Returns the updates and `opt_state` after one step at a learning rate of 1."""
    optimizer = optimizers.make_optimizer(AgentConfig(**settings), lambda steps: 1.0)
    return optimizer.update(grads, optimizer.init(params), params, steps=0)


@pytest.mark.parametrize(("scale", "clipped_scale"), [(0, 0), (0.1, 0.1), (10, 0.2)])
def test_gradients_are_clipped_to_global_norm(scale, clipped_scale):
    """The gradient is `scale` times (3, 4). Adam's first moment is a tenth of the clipped one."""
    grads = {"a": jnp.float32(3 * scale), "b": jnp.float32(4 * scale)}
    _, opt_state = run_first_update(grads, grads, max_grad_norm=1)
    mu = optax.tree.get(opt_state, "mu")
    expected = [0.3 * clipped_scale, 0.4 * clipped_scale]
    np.testing.assert_allclose([mu["a"], mu["b"]], expected, rtol=1e-5)


def test_centered_rmsprop_matches_tensorflow():
    update, _ = run_first_update(
        jnp.zeros(()), jnp.float32(2), optimizer="centered_rmsprop", optimizer_eps=0.01
    )
    assert update == pytest.approx(-2 / (0.95 + 0.05 * 4 - 0.1**2 + 0.01) ** 0.5)


def test_weight_decay_excludes_biases():
    params = {"layer": {"kernel": jnp.float32(2), "bias": jnp.float32(2)}}
    updates, _ = run_first_update(params, optax.tree.zeros_like(params), weight_decay=0.25)
    assert updates == {"layer": {"kernel": -0.5, "bias": 0}}


def test_learning_rate_follows_agent_steps():
    transform = optimizers.scale_by_learning_rate(lambda steps: steps / 100)
    update, _ = transform.update(jnp.float32(2), transform.init(None), steps=50)
    assert update == -1


@pytest.mark.parametrize(("steps", "expected"), [(9, [1, 0.25, 0]), (10, [1, 0.25, 0.25])])
def test_mask_updates_scales_transferred_and_zeroes_frozen_until_thaw(steps, expected):
    masks = optimizers.UpdateMasks(
        transferred_mask=np.array([False, True, True]),
        frozen_mask=np.array([False, False, True]),
        transferred_scale=0.25,
        thaw_steps=10,
    )
    transform = optimizers.mask_updates(masks)
    updates, _ = transform.update(jnp.ones(3), transform.init(None), steps=jnp.int32(steps))
    assert updates.tolist() == expected
