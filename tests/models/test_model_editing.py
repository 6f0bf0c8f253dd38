"""Models as Python objects: edited, pickled, and called under JAX's transformations."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import surgery
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.models.model import init_model
from tests.support import make_random_model, make_tiny_config

STATES = np.random.default_rng(0).integers(256, size=(3, 4, 84, 84), dtype=np.uint8)
CONFIG = make_tiny_config("dqn", changes={"steps": 120})


def scale_hidden_layer(model, factor):
    hidden = jax.tree.map(lambda leaf: factor * leaf, model.params["head"]["hidden"])
    params = model.params | {"head": model.params["head"] | {"hidden": hidden}}
    return dataclasses.replace(model, params=params)


@pytest.mark.parametrize("in_place", [True, False])
def test_edit_takes_effect_at_once(in_place, tmp_path):
    model = jt.load_model("zoo:Gopher")
    old_hash = model.hash
    old_values = model.q_values(STATES)
    layer = model.params["column_0"]["conv_0"]
    if in_place:
        layer["kernel"][:] = 0
    else:
        layer["kernel"] = np.zeros_like(layer["kernel"])
    model.save(tmp_path / "edited.safetensors")
    reloaded = jt.load_model(tmp_path / "edited.safetensors")
    assert model.hash == reloaded.hash != old_hash
    np.testing.assert_array_equal(model.q_values(STATES), reloaded.q_values(STATES))
    assert not np.allclose(model.q_values(STATES), old_values)
    assert (reloaded.card.edited, reloaded.card.parents) == (True, (old_hash,))


def test_edited_graft_has_no_stale_origins(tmp_path):
    graft, _ = jt.graft(CONFIG, make_random_model(CONFIG))
    edited = scale_hidden_layer(graft, 0)
    with pytest.raises(jt.InputError, match=r"\(edited\) was not made by a graft"):
        jt.plot_origins(edited)
    run = jt.train(CONFIG, tmp_path, init=edited, progress=False)
    assert (run.model.card.graft, run.model.card.parents) == (None, (edited.hash,))
    assert set(jt.load_runs(run).arm) == {"init from CartPole from source (edited)"}


@pytest.mark.parametrize(("label", "arm"), [("my-surgery", "my-surgery"), (None, "init from mine")])
def test_seeds_from_hand_built_weights_are_one_arm(label, arm, tmp_path):
    for seed in range(2):
        config = CONFIG.replace(seed=seed)
        model = jt.Model(
            ModelMetadata.from_config(config), make_random_model(config, seed).params, "mine"
        )
        jt.train(config, tmp_path / f"seed-{seed}", init=model, label=label, progress=False)
    table = jt.compare(jt.load_runs(tmp_path)).table()
    assert dict(zip(table.arm, table.seeds, strict=True)) == {arm: 2}


@pytest.mark.parametrize("is_card_trained", [False, True])
def test_freeze_units_needs_a_plan(is_card_trained, tmp_path):
    source = make_random_model(CONFIG).with_card()
    target = init_model(CONFIG)
    plan = surgery.fill(
        target.wiring,
        [source.wiring],
        lambda _, group: np.zeros(source.wiring.groups[group]),
        keep=0.5,
    )
    target_tree, source_tree = (surgery.Wired(m.params, m.wiring) for m in (target, source))
    params, _ = surgery.graft(target_tree, [source_tree], plan)
    model = jt.Model((source if is_card_trained else target).card, params)
    config = CONFIG.replace({"tuning.freeze_units": "dense_0"})
    with pytest.raises(jt.InputError, match=r"freeze_units=dense_0 .* no plan is attached"):
        jt.train(config, tmp_path / "run", init=model)
    assert not list(tmp_path.iterdir())


def test_model_survives_pickling():
    model = jt.load_model("zoo:Pong")
    expected = model.q_values(STATES)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.q_values(STATES), expected)
    assert (copy.hash, copy.card, copy.name) == (model.hash, model.card, "zoo:Pong")


@pytest.mark.parametrize("preset", ["fast", "rainbow", "iqn"])
def test_inference_works_under_jit_and_export(preset):
    model = make_random_model(make_tiny_config(preset, "Pong"))
    for function in (model.q_values, model.features, lambda x: model.features(x, "conv_0")):
        np.testing.assert_allclose(jax.jit(function)(STATES), function(STATES), atol=1e-4)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 84, 84"), np.uint8)
    exported = jax.export.export(jax.jit(model.q_values))(any_batch)
    np.testing.assert_allclose(exported.call(STATES), model.q_values(STATES), atol=1e-4)


def test_q_values_have_gradients_for_pixels_and_parameters():
    model = jt.load_model("zoo:Pong")
    values, compute_vjp = jax.vjp(model.q_values, jnp.float32(STATES))
    np.testing.assert_allclose(values, model.q_values(STATES), atol=1e-3)
    [gradient] = compute_vjp(jnp.zeros_like(values).at[0, 0].set(1))
    assert gradient.any(axis=(1, 2, 3)).tolist() == [True, False, False]

    linear = make_random_model(make_tiny_config("dqn", "Pong"))
    gradients = jax.grad(lambda p: dataclasses.replace(linear, params=p).q_values(STATES).sum())(
        linear.params
    )
    assert gradients["head"]["output"]["bias"].tolist() == [3] * 6


def test_policy_matches_actions_by_name():
    model = make_random_model(make_tiny_config("dqn", "Breakout"))
    model.params["head"]["output"]["bias"][:] = [0, 3e3, 2e3, 1e3]  # NOOP, FIRE, RIGHT, LEFT.
    names = ("UP", "LEFT", "RIGHT", "DOWN", "NOOP")
    assert model.make_policy(0, 0)(STATES).tolist() == [1] * 3
    assert model.make_policy(0, 0, names)(STATES).tolist() == [2] * 3
    select_actions = model.make_policy(1, 0, names)
    assert {action for _ in range(20) for action in select_actions(STATES)} == set(range(5))
