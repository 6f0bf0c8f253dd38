"""Tests the invariants of `graft` on random networks of every torso and head."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest

from jaxtransfer.config.network import NetworkConfig, load_torsos
from jaxtransfer.networks import Network, build_wiring
from jaxtransfer.surgery import Origin, Plan, Wired, architectures, fill, graft, side_by_side
from jaxtransfer.wiring import Span
from tests.support import assert_trees_equal, sample_params

STATES = np.random.default_rng(0).integers(256, size=(3, 2, 52, 60), dtype=np.uint8)
HEADS = {
    "plain": {},
    "dueling": {"dueling": True, "norm": True},
    "rainbow": {"kind": "categorical", "atoms": 3, "noise": 0.5, "dueling": True},
    "quantile": {"kind": "quantile", "atoms": 2},
    "implicit": {"kind": "implicit", "atoms": 2, "cosines": 3},
    "policy": {"kind": "policy", "baseline": True},
}
FAST_CASES = set(zip(load_torsos(), itertools.cycle(HEADS), strict=False))
CASES = [
    pytest.param(*case, marks=() if case in FAST_CASES else pytest.mark.slow)
    for case in itertools.product(load_torsos(), HEADS)
]


class RandomNetwork:
    """A network with random parameters, and its wiring."""

    def __init__(self, config, seed=0):
        self.config = NetworkConfig.parse(config) if isinstance(config, dict) else config
        self.network = Network(self.config, jax.ShapeDtypeStruct(STATES.shape[1:], "uint8"), 3)
        self.params = sample_params(self.network, seed)
        self.wiring = build_wiring(self.network)
        self.wired = Wired(self.params, self.wiring)

    def compute_features(self, params=None):
        """Returns the features of `STATES`, as `[states, streams, units]`."""
        features = self.network.predict(params or self.params, STATES).features
        return np.reshape(features, (len(STATES), -1, self.config.head.hidden))


def sample_config(torso, head, rng):
    layers = load_torsos()[torso]
    if len(layers) > 5:  # A residual torso repeats its stages, so one is enough.
        layers = layers[:3] + layers[-2:]
    column = [
        layer | {"units": int(rng.integers(2, 7))} if "units" in layer else layer
        for layer in layers
    ]
    return {"columns": [column], "head": HEADS[head] | {"hidden": int(rng.integers(4, 9))}}


def make_conv_layer(units, **overrides):
    return {"kind": "conv", "units": units, "kernel": 4, "stride": 4, **overrides}


def make_small_network(*layers, **overrides):
    return RandomNetwork({"columns": [list(layers)], "head": {"hidden": 5}} | overrides)


def make_permutation_plan(wiring, rng):
    units = {
        group: tuple(Origin(0, group, int(unit)) for unit in rng.permutation(wiring.groups[group]))
        for group in wiring.list_hidden_groups(wiring.layers)
    }
    layers = {path: {0: path} for path, layer in wiring.layers.items() if not layer.is_output}
    return Plan(units, layers)


def fail_if_scored(*_):
    raise AssertionError("Every unit is kept, so the planner must not request scores.")


def assert_features_close(actual, expected):
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("torso", "head"), CASES)
def test_graft_preserves_features_under_copy_permutation_and_concatenation(torso, head):
    rng = np.random.default_rng([list(load_torsos()).index(torso), list(HEADS).index(head)])
    first = RandomNetwork(sample_config(torso, head, rng), seed=1)
    second = RandomNetwork(sample_config(torso, head, rng), seed=2)
    target = Wired(sample_params(first.network, 3), first.wiring)
    first_features = first.compute_features()

    plan = fill(first.wiring, [first.wiring], fail_if_scored)
    params, results = graft(target, [first.wired], plan)
    assert all(result.exact for result in results.values())
    assert_features_close(first.compute_features(params), first_features)

    plan = make_permutation_plan(first.wiring, rng)
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan
    params, results = graft(target, [first.wired], plan)
    assert all(result.exact for result in results.values())
    order = [origin.unit for origin in plan.units["head/hidden"]]
    assert_features_close(first.compute_features(params)[:, 0], first_features[:, 0, order])

    wide = RandomNetwork(architectures.merge_networks([first.config, second.config]))
    original_params = jax.tree.map(np.copy, wide.params)
    plan = side_by_side(wide.wiring, [first.wiring, second.wiring], fail_if_scored)
    params, results = graft(wide.wired, [first.wired, second.wired], plan)
    assert_trees_equal(wide.params, original_params)
    expected = np.concatenate([first_features, second.compute_features()], axis=-1)
    is_preserved = np.allclose(wide.compute_features(params), expected, atol=1e-4, rtol=1e-4)
    # Spectral normalization, which only btr has, couples all units of a layer.
    assert is_preserved == all(result.exact for result in results.values()) == (torso != "btr")


def test_graft_changes_features_if_wiring_has_wrong_flatten_order():
    source = make_small_network(make_conv_layer(3))
    hidden = source.wiring.layers["head/hidden"]
    channels_first = (Span("column_0/conv_0", inner=hidden.inputs[0].outer),)
    layers = source.wiring.layers | {
        "head/hidden": dataclasses.replace(hidden, inputs=channels_first)
    }
    miswired = Wired(source.params, dataclasses.replace(source.wiring, layers=layers))
    plan = make_permutation_plan(source.wiring, np.random.default_rng(0))
    order = [origin.unit for origin in plan.units["head/hidden"]]
    params, _ = graft(miswired, [miswired], plan)
    errors = source.compute_features(params) - source.compute_features()[..., order]
    assert np.abs(errors).max() > 0.1


def test_graft_is_inexact_if_one_layer_norm_spans_two_sources():
    sources = [make_small_network(make_conv_layer(units, norm=True)) for units in (2, 3)]
    target = make_small_network(make_conv_layer(5, norm=True), head={"hidden": 10})
    plan = side_by_side(target.wiring, [source.wiring for source in sources], fail_if_scored)
    _, results = graft(target.wired, [source.wired for source in sources], plan)
    assert not results["column_0/conv_0"].exact


def test_graft_keeps_most_important_kernels_and_their_outgoing_weights():
    source = make_small_network(make_conv_layer(4), make_conv_layer(2))
    target = make_small_network(make_conv_layer(2), make_conv_layer(3))
    plan = fill(target.wiring, [source.wiring], lambda *_: np.array([0.0, 3, 1, 2]))
    params, results = graft(target.wired, [source.wired], plan)

    def get_kernel(tree, layer):
        return tree["column_0"][layer]["kernel"]

    np.testing.assert_array_equal(
        get_kernel(params, "conv_0"), get_kernel(source.params, "conv_0")[..., [1, 3]]
    )
    np.testing.assert_array_equal(
        get_kernel(params, "conv_1")[..., :2], get_kernel(source.params, "conv_1")[:, :, [1, 3]]
    )
    np.testing.assert_array_equal(
        get_kernel(params, "conv_1")[..., 2], get_kernel(target.params, "conv_1")[..., 2]
    )
    assert [result.exact for result in results.values()] == [True, False, True, True]


def test_graft_preserves_features_across_input_gains_and_kernel_sizes():
    layer = make_conv_layer(3, stride=1, padding="same")
    source = make_small_network(layer | {"kernel": 3}, input_gain=4.0)
    target = make_small_network(layer | {"kernel": 5})
    plan = fill(target.wiring, [source.wiring], fail_if_scored)
    params, _ = graft(target.wired, [source.wired], plan)
    assert_features_close(target.compute_features(params), source.compute_features())


CONV = make_conv_layer(3)


@pytest.mark.parametrize(
    ("layers", "copied", "distilled"),
    [
        ([CONV, CONV | {"padding": "same"}], ["conv_0", "conv_1"], ["hidden"]),
        ([CONV], ["conv_0"], ["hidden"]),
        ([CONV | {"stride": 2}, CONV], [], ["conv_0", "conv_1", "hidden"]),
        ([CONV, {"kind": "residual"}, CONV], ["conv_0", "conv_2", "hidden"], ["first", "second"]),
    ],
)
def test_fill_marks_unmatched_layers_for_distillation(layers, copied, distilled):
    source = make_small_network(CONV, CONV)
    plan = fill(make_small_network(*layers).wiring, [source.wiring], fail_if_scored)
    assert [path.split("/")[-1] for path in plan.layers] == copied
    assert [path.split("/")[-1] for path in plan.distilled] == distilled


def test_build_towers_has_expected_parameter_count_for_dopamine_torso():
    source = NetworkConfig.parse({"columns": "nature-same"})
    towers = architectures.build_towers([source, source], keep=0.5, map_sizes=[11, 11])
    network = Network(towers, jax.ShapeDtypeStruct((4, 84, 84), "uint8"), 6)
    assert sum(leaf.size for leaf in jax.tree.leaves(network.param_shapes)) == 2_303_830
