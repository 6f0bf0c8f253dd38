import re

import numpy as np
import pytest

import jaxtransfer as jt
from tests.importers.reference import make_flax_params
from tests.importers.serializers import serialize_cleanrl_jax, serialize_dopamine

PARAMS = make_flax_params()


def serialize_with_output_bias(value):
    output_layer = PARAMS["Dense_1"] | {"bias": np.full(6, value)}
    return serialize_dopamine(PARAMS | {"Dense_1": output_layer})


CONTENT_BY_ERROR_MESSAGE = {
    "do not match Pong's": serialize_dopamine(make_flax_params(padding="valid")),
    "does not store their strides": serialize_cleanrl_jax(
        {"Conv_0": PARAMS["Conv_0"], "Dense_0": PARAMS["Dense_1"]}
    ),
    "has 4 outputs; Pong has 6 actions. Check --game.": serialize_dopamine(make_flax_params(4)),
    "env.full_action_set=true": serialize_cleanrl_jax(make_flax_params(18, "valid")),
    "If it has 5 atoms per action": serialize_dopamine(make_flax_params(30)),
    "trained on Qbert, not Pong": serialize_cleanrl_jax(
        PARAMS, env_id="QbertNoFrameskip-v4", n_atoms=11, v_min=-1, v_max=1
    ),
}


@pytest.mark.parametrize("message", CONTENT_BY_ERROR_MESSAGE)
def test_conversion_rejects_incompatible_network(import_bytes, message):
    with pytest.raises(jt.InputError, match=re.escape(message)):
        import_bytes(CONTENT_BY_ERROR_MESSAGE[message])


@pytest.mark.parametrize("value", [np.nan, 1e300])
def test_conversion_rejects_weights_not_finite_in_float32(import_bytes, value):
    with pytest.raises(jt.InputError, match=r"finite.*head/output/bias"):
        import_bytes(serialize_with_output_bias(value))


@pytest.mark.parametrize(
    ("game", "overrides", "pattern"),
    [
        ("CartPole", {}, "expects images, but CartPole has"),
        ("Pnog", {}, "Did you mean 'Pong'"),
        ("Pong", {"env.sticky_action": 0}, "Did you mean 'env.sticky_actions'"),
        ("Pong", {"env.sticky_actions": 2}, "sticky_actions ?= ?2"),
        ("Pong", {"env.frame_stack": 2}, r"env.frame_stack=4 \(stored\), env.frame_stack=2"),
        ("Pong", {"steps": 1}, r"steps=250 \(stored\), steps=1"),
        ("Pong", {"network.head.v_max": 5}, "require a categorical head"),
        ("Pong", {"network.head.kind": "c51"}, "kind"),
        ("Pong", {"network.head.kind": None}, "kind"),
        ("Pong", {"network.head.kind": [1]}, "kind"),
    ],
)
def test_conversion_rejects_invalid_game_or_overrides(import_bytes, game, overrides, pattern):
    with pytest.raises(jt.InputError, match=pattern):
        import_bytes(serialize_dopamine(PARAMS), game, overrides)
