"""Lowers the agent for accelerators with `jax.export`, which needs no device or plugin."""

import functools
import re

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxtransfer.agents.sharding import REPLICATED
from jaxtransfer.config.network import NetworkConfig
from jaxtransfer.envs import EnvSpec, TimeStep
from jaxtransfer.networks import Network
from jaxtransfer.networks.precision import cast_to_bfloat16
from tests.agents.problems import make_problem
from tests.platforms import make_abstract_mesh, patch_platform
from tests.support import jit_on_one_device, make_agent_and_network, make_tiny_config

ATARI_SPEC = EnvSpec((84, 84), "uint8", ("A", "B", "C"), 100)
TORSO = [
    {"kind": "conv", "units": 4, "kernel": 8, "stride": 4},
    {"kind": "conv", "units": 4, "kernel": 4, "stride": 2},
]


def get_product_precisions(module_text):
    """Returns `(operand dtype, has the highest precision)` for the products and convolutions."""
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", module_text)
    return {(re.search(r": \(tensor<\S*?(b?f\d+)>", x)[1], "HIGHEST" in x) for x in products}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("preset", ["rainbow", "pqn"])
def test_step_and_update_lower_for_accelerator(preset, platform):
    config = make_tiny_config(preset, "Pong", {"network.columns": [TORSO]})
    agent, network = make_agent_and_network(config, ATARI_SPEC, bfloat16=True)
    mesh = make_abstract_mesh(platform)

    def jit_on_mesh(function):
        specs = {"in_specs": REPLICATED, "out_specs": REPLICATED}
        return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))

    state = jit_on_mesh(agent.init).eval_shape(network.param_shapes, jax.random.PRNGKey(0))
    timestep = TimeStep(
        np.zeros((4, 84, 84), np.uint8),
        *(np.zeros(4, dtype) for dtype in ("float32", "int32", bool, bool, bool)),
    )
    learn = functools.partial(agent.learn, update_count=2)
    stored_frames = {"cuda": "x4x84x84xui8>", "tpu": "x4x56x128xui8>"}[platform]
    for function, args in ((agent.step, (state, timestep)), (learn, (state,))):
        exported = jax.export.export(jit_on_mesh(function), platforms=[platform])(*args)
        module_text = exported.mlir_module()
        assert stored_frames in re.search(r"func.func public @main.*", module_text)[0]
        assert get_product_precisions(module_text) == {("bf16", False), ("f32", True)}
        assert not re.search(r"bitcast_convert.*xui8>", module_text)  # The CPU's packed pixels.


@pytest.mark.parametrize("preset", ["fast", "btr"])
def test_float32_update_has_full_precision(preset):
    layers = [TORSO[0] | {"kernel": 4}, {"kind": "residual", "spectral_norm": True}]
    agent, state, batch = make_problem(preset, {"network.columns": [layers]})
    with patch_platform("tpu"):
        lowered = jit_on_one_device(agent.learner.compute_gradients).lower(state, batch)
    assert get_product_precisions(lowered.as_text()) == {("f32", True)}


@pytest.mark.parametrize(
    ("cast_fn", "expected"), [(dict, {True}), (cast_to_bfloat16, {True, False})]
)
def test_custom_torso_has_full_precision_unless_mixed(cast_fn, expected):
    config = NetworkConfig.parse({"columns": [[{"kind": "custom"}]], "head": {"hidden": 0}})
    network = Network(config, jax.ShapeDtypeStruct((1, 3), "float32"), 2, nn.Dense(5))
    apply_fn = jax.jit(lambda params, states: network.apply(cast_fn(params), states))
    with patch_platform("tpu"):
        lowered = apply_fn.lower(network.param_shapes, np.zeros((2, 1, 3), np.float32))
    assert {is_highest for _, is_highest in get_product_precisions(lowered.as_text())} == expected
