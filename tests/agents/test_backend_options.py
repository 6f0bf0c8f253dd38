from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxtransfer as jt
from jaxtransfer.agents.backend_options import DEFAULT_CUDA_GRAPH_COMMANDS, resolve_backend_options
from jaxtransfer.networks.precision import cast_to_bfloat16
from tests.support import make_random_model, make_tiny_config

CPU = SimpleNamespace(platform="cpu")
TPU = SimpleNamespace(platform="tpu")
H100 = SimpleNamespace(
    platform="gpu", device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0"
)
T4 = SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
AMD = SimpleNamespace(
    platform="gpu", device_kind="AMD Instinct MI300X", compute_capability="gfx942"
)


def resolve_options(device, num_devices=1, **overrides):
    config = jt.preset("dqn", {"env.num_envs": 64}, game="Pong", **overrides)
    return resolve_backend_options(config, device, num_devices)


def test_options_default_by_backend():
    resolved = [resolve_options(device) for device in (CPU, TPU, H100, T4, AMD)]
    assert [x.bfloat16 for x in resolved] == [False, True, True, False, False]
    assert [x.groups for x in resolved] == [1, 2, 2, 2, 2]
    assert [x.updates_per_call for x in resolved] == [1, 16, 16, 16, 16]
    assert [bool(x.compiler_options) for x in resolved] == [False, False, True, True, False]


def test_options_follow_explicit_config():
    hardware = {"precision": "float32", "groups": 1, "cuda_graphs": False}
    assert resolve_options(H100, hardware=hardware) == (False, 1, 16, True, {})
    assert resolve_options(CPU, hardware={"precision": "bfloat16", "groups": 2})[:2] == (True, 2)


def test_two_groups_require_enough_environments_and_an_even_count():
    assert resolve_options(TPU, 64).groups == 1
    assert resolve_options(TPU, env={"num_envs": 16}).groups == 1
    with pytest.raises(jt.InputError, match=r"even number of environments.*devices=64 give 1"):
        resolve_options(TPU, 64, hardware={"groups": 2})


def test_cuda_graph_options_are_valid_in_xla():
    """XLA validates the option names on any backend."""
    assert jax.jit(lambda x: x + 1, compiler_options=resolve_options(H100).compiler_options)(1) == 2


def test_cuda_graph_commands_extend_xla_defaults(tmp_path):
    option = "xla_gpu_enable_command_buffer"
    options = {option: ",".join(DEFAULT_CUDA_GRAPH_COMMANDS), "xla_dump_to": str(tmp_path)}
    jax.jit(lambda x: x + 1, compiler_options=options)(1)
    # XLA dumps only the options that differ from its defaults.
    [dump_file] = tmp_path.glob("*.debug_options")
    assert option not in dump_file.read_text()
    commands = resolve_options(H100).compiler_options[option].split(",")
    assert set(commands) == {*DEFAULT_CUDA_GRAPH_COMMANDS, "CONVOLUTION", "WHILE"}


@pytest.mark.parametrize("preset", ["rainbow", "btr"])
def test_bfloat16_applies_to_hidden_layers_only_and_approximates_gradient(preset):
    conv = {"kind": "conv", "units": 4, "kernel": 8, "stride": 4}
    layers = [conv, conv | {"kernel": 3, "stride": 3}, {"kind": "residual", "spectral_norm": True}]
    config = make_tiny_config(
        preset, "Pong", {"network.columns": [layers], "network.head.atoms": 5}
    )
    model = make_random_model(config)
    states = np.random.default_rng(0).integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
    keys = dict(zip(("noise", "fractions"), jax.random.split(jax.random.key(0)), strict=True))

    def loss_fn(params, cast_fn):
        return (model.network.apply(cast_fn(params), states, **keys).atoms ** 2).mean()

    traced = jax.jit(loss_fn, static_argnums=1).trace(model.params, cast_to_bfloat16)
    lines = traced.lower().as_text().splitlines()
    assert {"bf16" in line for line in lines if "stablehlo.convolution" in line} == {True}
    matmul_is_bfloat16 = ["bf16" in line for line in lines if "dot_general" in line]
    assert any(matmul_is_bfloat16[-8:])
    assert not matmul_is_bfloat16[-1]  # An output layer.

    grad_fn = jax.jit(jax.grad(loss_fn), static_argnums=1)
    full_grads, _ = ravel_pytree(grad_fn(model.params, dict))
    mixed_grads, _ = ravel_pytree(grad_fn(model.params, cast_to_bfloat16))
    assert mixed_grads.dtype == np.float32
    assert 0 < np.linalg.norm(mixed_grads - full_grads) < 0.1 * np.linalg.norm(full_grads)
