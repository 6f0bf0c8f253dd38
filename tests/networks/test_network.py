import jax
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.networks import Network
from tests.networks.factories import ATARI_SPEC, VECTOR_SPEC, build_network, build_two_tower_network
from tests.support import perturb_params


@pytest.mark.parametrize(
    ("torso", "feature_count"), [("nature", 3136), ("nature-same", 7744), ("btr", 2304)]
)
def test_torso_has_published_feature_count(torso, feature_count):
    shapes = build_network(ATARI_SPEC, torso).param_shapes
    assert shapes["head"]["hidden"]["kernel"].shape == (feature_count, 512)


def test_two_tower_network_has_published_parameter_count():
    shapes = build_two_tower_network().param_shapes
    assert sum(param.size for param in jax.tree.leaves(shapes)) == 2_303_830


@pytest.mark.parametrize("batch_size", [16, 64])
@pytest.mark.parametrize(("torso", "kernel_sizes"), [("small", (4, 3, 7)), ("strips", (4, None))])
def test_cpu_torso_matches_numpy_at_full_size(batch_size, torso, kernel_sizes):
    """XLA compiles large reductions differently from small ones, and has miscompiled some."""
    overrides = {"network.columns": torso, "network.head.hidden": 0}
    network = Network(jt.preset("fast", overrides, game="Pong").network, ATARI_SPEC, 6)
    params = perturb_params(network.init(0), seed=0)
    states = np.random.default_rng(0).integers(256, size=(batch_size, 4, 84, 84), dtype=np.uint8)
    x = (states - states[:, -1:].mean(axis=(2, 3), keepdims=True)).transpose(0, 2, 3, 1) * 4 / 255
    for layer, size in zip(params["column_0"].values(), kernel_sizes, strict=True):
        if size is None:  # Strip pooling, then a dense layer.
            x = np.hstack([x.max(axis=1), x.max(axis=2)]).reshape(batch_size, 1, 1, -1)
            size = 1
        blocks = x.reshape(batch_size, x.shape[1] // size, size, -1, size, x.shape[-1])
        kernel = layer["kernel"].reshape(size, size, x.shape[-1], -1)
        x = np.tensordot(blocks, kernel, [(2, 4, 5), (0, 1, 2)]) + layer["bias"]
        if "norm_scale" in layer:
            x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
            x = x * layer["norm_scale"] + layer["norm_bias"]
        x = np.maximum(x, 0)
    np.testing.assert_allclose(network.predict(params, states).features, x[:, 0, 0], atol=5e-5)


@pytest.mark.parametrize("preset", ["fast", "rainbow"])
def test_predict_and_trace_accept_symbolic_batch_size(preset):
    network = Network(jt.preset(preset, game="Pong").network, ATARI_SPEC, 6)
    (batch_size,) = jax.export.symbolic_shape("batch")
    states = jax.ShapeDtypeStruct((batch_size, *ATARI_SPEC.shape), ATARI_SPEC.dtype)
    assert network.predict.eval_shape(network.param_shapes, states).action_values.shape == (
        batch_size,
        6,
    )
    traces = network.trace_layers.eval_shape(
        network.param_shapes, states, ("head/output",), ("activations",)
    )
    assert traces["head/output"][0].shape[0] == batch_size


@pytest.mark.parametrize(
    ("state_spec", "columns", "join", "message"),
    [
        (VECTOR_SPEC, "nature", [], "column_0/conv_0 needs an image"),
        (ATARI_SPEC, [[{"kind": "conv", "units": 1, "kernel": 99}]], [], "at least 99x99"),
        (ATARI_SPEC, ["nature", "der"], [{"kind": "conv", "units": 1, "kernel": 1}], "cannot join"),
    ],
)
def test_init_rejects_incompatible_layer_shapes(state_spec, columns, join, message):
    with pytest.raises(jt.InputError, match=message):
        build_network(state_spec, columns, join).init(0)
