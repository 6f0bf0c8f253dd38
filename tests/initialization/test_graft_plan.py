"""Surgery from the public API: plans, units by index, freezing by index and hand-built weights."""

import copy
import tomllib

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.config import tables
from jaxtransfer.config.transfer import TuningConfig
from jaxtransfer.surgery.masks import get_frozen_mask
from tests import studies
from tests.support import assert_trees_equal, make_random_model, make_tiny_config

STATES = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
CONFIG = make_tiny_config("dqn", changes={"steps": 120})
SOURCES = [make_random_model(CONFIG, seed, name) for seed, name in enumerate(["a.x", "<b>"])]
UNITS = {"dense_0": {"<b>": [5, 3], "a.x": range(3)}}


def plan_mix(**options):
    options = {"strategy": "mix", "units": UNITS} | options
    return jt.plan_graft(CONFIG, SOURCES, target_states=STATES, **options)


def get_kernel(model):
    return model.params["column_0"]["dense_0"]["kernel"]


def test_units_fill_the_layer_in_order_and_leave_the_rest_random():
    plan = plan_mix()
    model, summary = plan.apply()
    parts = [get_kernel(SOURCES[1])[:, [5, 3]], get_kernel(SOURCES[0])[:, :3]]
    expected = np.concatenate([*parts, get_kernel(plan.random_model)[:, 5:]], axis=1)
    np.testing.assert_array_equal(get_kernel(model), expected)
    assert (summary.sources, summary.shares) == (("a.x", "<b>"), (0.6, 0.4))
    assert b"<b>" not in model.to_bytes()[:2000] + model.card.model_dump_json().encode()


def test_plan_describes_the_graft_that_it_gives():
    plan = plan_mix(freeze_indices={"dense_0": np.array([1, 2, 6])})
    rows = plan.table().query("layer == 'column_0/dense_0'")
    assert rows.how.tolist() == ["copied", "copied", "fresh"]
    assert rows.source_units.tolist() == [[5, 3], [0, 1, 2], []]
    assert (rows.units.tolist()[:2], rows.frozen.tolist()) == ([[0, 1], [2, 3, 4]], [1, 1, 1])
    result = plan.apply()
    layers = result.summary.summary()["layers"]
    assert plan.units == {layer["layer"]: layer["kernels"] for layer in layers if layer["kernels"]}
    for markup in (plan._repr_html_(), result._repr_html_()):
        assert ("2 (5, 3)" in markup, "&lt;b&gt;" in markup, "<b>" in markup) == (True, True, False)


def test_units_of_a_plan_reproduce_its_graft():
    plan = plan_mix(units=None, shares={"a.x": 1, "<b>": 1})
    assert plan_mix(units=plan.units).apply().model.hash == plan.apply().model.hash


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": {"conv_9": {"a.x": [0]}}}, "'conv_9' matches none of the layers"),
        ({"units": {"output": {"a.x": [0]}}}, "'output' must match one of column_0/dense_0"),
        ({"units": {"hidden": {"c": [0]}}}, "Unknown source 'c'"),
        ({"units": {"hidden": {"a.x": [16]}}}, "index 16 must be from 0 to 15 in head/hidden"),
        ({"units": {"hidden": {"a.x": [-1]}}}, "graft.units.*=-1 must be greater"),
        ({"units": {"hidden": {"a.x": np.ones(2, bool)}}}, "must be an integer"),
        ({"units": {"hidden": {"a.x": [1, 1]}}}, "index 1 of a.x twice"),
        ({"units": {"hidden": {"a.x": range(16), "<b>": [0]}}}, "17 units, but head/hidden has 16"),
        ({"units": {"hidden": [0]}}, "hidden must map sources to indices"),
        ({"shares": {"a.x": 1}}, "names the source '<b>', but the selected ones are a.x"),
        ({"layers": "hidden"}, "graft.layers excludes it"),
        ({"strategy": "finetune"}, "requires graft.strategy=mix"),
        ({"strategy": "auto"}, "requires graft.strategy=mix"),
        ({"wide": True}, "but graft.wide=true"),
        ({"freeze_indices": {"hidden": [16]}}, "index 16 must be from 0 to 15 in head/hidden"),
    ],
)
def test_invalid_selection_is_rejected(options, message):
    with pytest.raises(jt.InputError, match=message):
        plan_mix(**options)


def test_frozen_index_of_an_output_layer_covers_its_atoms():
    model = make_random_model(make_tiny_config("qr", changes={"network.head.atoms": 3}))
    tuning = TuningConfig(freeze_indices={"output": [1]})
    mask = get_frozen_mask(model.wiring, model.transferred_masks, tuning)["head/output"]
    assert mask.tolist() == [False] * 3 + [True] * 3


def test_units_survive_a_config_file():
    config = CONFIG.replace(graft={"units": UNITS}, tuning={"freeze_indices": {"hidden": [2]}})
    assert config.graft.units == (("dense_0", "<b>", (5, 3)), ("dense_0", "a.x", (0, 1, 2)))
    stored = tomllib.loads(tables.dump_toml(config.to_dict()))
    assert CONFIG.replace({"graft.units": stored["graft"]["units"]}).graft == config.graft


def test_study_transfers_and_freezes_units_of_model_objects(workers, tmp_path):
    changes = {"graft.units": UNITS, "tuning.freeze_indices": {"dense_0": [0, 3]}}
    table = studies.make_study(preset="dqn", sources=SOURCES, strategies=["mix"], steps=120)
    table |= changes | {"graft.states": 16, "replay.n_step": 1}
    [_, job] = jt.sweep(table, tmp_path, progress=False).jobs
    initial = get_kernel(jt.load_model(tmp_path / job.spec.initial_model))
    np.testing.assert_array_equal(initial[:, 0], get_kernel(SOURCES[1])[:, 5])
    is_unchanged = (get_kernel(jt.load_model(job.path)) == initial).all(axis=0)
    assert np.flatnonzero(is_unchanged).tolist() == [0, 3]


def test_replace_params_copies_the_tree_into_a_new_model():
    model = jt.init_model(CONFIG)
    params = copy.deepcopy(model.params)
    assert model.replace_params(params).hash == model.hash
    params["head"]["output"]["bias"] = [1, 2]
    edited = model.replace_params(params)
    params["head"]["hidden"]["kernel"][:] = 0
    assert edited.params["head"]["output"]["bias"].dtype == np.float32
    assert_trees_equal(edited.params["head"]["hidden"], model.params["head"]["hidden"])
    assert (edited.card.edited, edited.card.parents) == (True, (model.hash,))
    assert edited.hash != model.hash


@pytest.mark.parametrize(
    ("leaves", "message"),
    [
        ({"bias": np.zeros(3)}, r"head/output/bias: expected \(2,\), found \(3,\)"),
        ({"gain": np.zeros(2)}, "head/output/gain: expected nothing"),
        ({"bias": [0, np.nan]}, "head/output/bias must contain only finite"),
        ({"bias": "text"}, "head/output/bias must be an array"),
    ],
)
def test_replace_params_rejects_another_tree(leaves, message):
    params = copy.deepcopy(SOURCES[0].params)
    params["head"]["output"] |= leaves
    with pytest.raises(jt.InputError, match=message):
        SOURCES[0].replace_params(params)
