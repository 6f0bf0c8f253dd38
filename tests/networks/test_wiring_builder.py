import jax
import pytest

import jaxtransfer as jt
from jaxtransfer.config import presets
from jaxtransfer.config.network import load_torsos
from jaxtransfer.networks import Network, build_wiring
from jaxtransfer.pytrees import flatten_params
from jaxtransfer.surgery.layer_matching import match_layers
from tests.networks.factories import ATARI_SPEC, VECTOR_SPEC, build_network, build_two_tower_network


def assert_wiring_matches_params(network):
    wiring = build_wiring(network)
    layer_paths = set()
    for path, param in flatten_params(network.param_shapes).items():
        layer_path = path.rpartition("/")[0]
        layer_paths.add(layer_path)
        layer = wiring.layers[layer_path]
        assert len(wiring.list_units(layer.outputs)) == param.shape[-1], path
        if param.ndim > 1 and layer_path != "head/embedding":
            assert len(wiring.list_units(layer.inputs)) == param.shape[-2], path
    assert layer_paths == wiring.layers.keys()


@pytest.mark.parametrize("torso", load_torsos())
def test_wiring_matches_params_of_each_torso(torso):
    assert_wiring_matches_params(build_network(ATARI_SPEC, torso))


@pytest.mark.parametrize("preset", presets.list_presets())
def test_wiring_matches_params_of_each_preset(preset):
    assert_wiring_matches_params(Network(jt.preset(preset, game="Pong").network, ATARI_SPEC, 6))


def test_wiring_matches_params_of_spatial_and_flat_joins():
    assert_wiring_matches_params(build_two_tower_network())
    assert_wiring_matches_params(build_network(ATARI_SPEC, ["nature", "small"]))


def make_standardize_layer(input_size, mean=0.0):
    return {"kind": "standardize", "mean": [mean] * input_size, "std": [1] * input_size, "clip": 9}


@pytest.mark.parametrize("state_shape", [(1, 6), (1, 2, 3)])
def test_wiring_distinguishes_input_statistics(state_shape):
    operations = set()
    for mean in (0.0, 1.0):
        column = [make_standardize_layer(6, mean), {"kind": "dense", "units": 2}]
        network = build_network(jax.ShapeDtypeStruct(state_shape, "float32"), [column])
        assert_wiring_matches_params(network)
        operations.add(build_wiring(network).layers["column_0/dense_1"].operation)
    assert len(operations) == 2


def test_standardize_layer_rejects_statistics_of_another_size():
    with pytest.raises(jt.InputError, match="2 of std, but 3 inputs"):
        build_wiring(build_network(VECTOR_SPEC, [[make_standardize_layer(2)]]))


def test_layers_match_only_under_equal_activations():
    tanh, relu = (
        build_wiring(
            build_network(VECTOR_SPEC, [[{"kind": "dense", "units": 2, "activation": name}]])
        )
        for name in ("tanh", "relu")
    )
    assert "column_0/dense_0" in match_layers(tanh, tanh, tanh.layers).layers
    assert "column_0/dense_0" not in match_layers(relu, tanh, relu.layers).layers
