import numpy as np
import pytest

import jaxtransfer as jt
from tests.importers.reference import (
    apply_flax_network,
    apply_torch_network,
    assert_outputs_close,
    compute_categorical_q_values,
    make_flax_params,
    make_state_dict,
)
from tests.importers.serializers import CLEANRL_LAYERS, serialize_cleanrl_jax

C51_ARGS = {"n_atoms": 11, "v_min": -2, "v_max": 8}


def test_torch_dqn_import_matches_reference(import_bytes, serialize_torch, pong_states):
    state_dict = make_state_dict(CLEANRL_LAYERS)
    model = import_bytes(serialize_torch(state_dict))
    assert_outputs_close(model.q_values(pong_states), apply_torch_network(state_dict, pong_states))


@pytest.mark.parametrize("has_args", [False, True])
def test_torch_c51_import_preserves_support(import_bytes, serialize_torch, pong_states, has_args):
    state_dict = make_state_dict(CLEANRL_LAYERS, 6 * 11)
    payload = {"atoms": np.linspace(-2, 8, 11, dtype=np.float32)} | state_dict
    if has_args:
        payload = {"model_weights": payload, "args": C51_ARGS}
    expected = compute_categorical_q_values(apply_torch_network(state_dict, pong_states), -2, 8)
    assert_outputs_close(import_bytes(serialize_torch(payload)).q_values(pong_states), expected)


def test_jax_dqn_import_matches_reference(import_bytes, pong_states):
    params = make_flax_params(padding="valid")
    model = import_bytes(serialize_cleanrl_jax(params))
    expected = apply_flax_network(params, pong_states, "valid")
    assert_outputs_close(model.q_values(pong_states), expected)
    # The units count as trained although the file stores no step count.
    assert model.transferred_masks
    assert all(mask.all() for mask in model.transferred_masks.values())


def test_jax_c51_import_preserves_args(import_bytes, pong_states):
    params = make_flax_params(6 * 11, "valid")
    args = C51_ARGS | {"env_id": "PongNoFrameskip-v0", "total_timesteps": 99, "wandb_entity": None}
    model = import_bytes(serialize_cleanrl_jax(params, **args))
    expected = compute_categorical_q_values(apply_flax_network(params, pong_states, "valid"), -2, 8)
    assert_outputs_close(model.q_values(pong_states), expected)
    assert (model.card.steps, model.card.protocol.sticky_actions) == (99, 0.25)


def test_imported_agent_that_never_fires_loses_all_lives(import_bytes):
    params = make_flax_params(4, "valid")
    params["Dense_1"]["bias"][0] = 1000  # NOOP is always greedy.
    model = import_bytes(serialize_cleanrl_jax(params), "Breakout", {"env.max_episode_steps": 600})
    assert jt.evaluate(model, episodes=1, epsilon=0).truncated == 0
