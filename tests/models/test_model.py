import json

import numpy as np
import pytest
import safetensors.numpy

import jaxtransfer as jt
from jaxtransfer.models.loading import load_sources
from jaxtransfer.pytrees import flatten_params
from tests.support import assert_trees_equal


def test_model_round_trips_through_its_file(pong_run, tmp_path):
    model = pong_run.model
    model.save(tmp_path / "copy.safetensors")
    copy = jt.load_model(tmp_path / "copy.safetensors")
    assert (copy.card, copy.hash) == (model.card, model.hash)
    assert copy.action_names == ("NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE")
    assert_trees_equal(copy.params, model.params)


def test_q_values_do_not_depend_on_batch_size(pong_run):
    model = pong_run.model
    states = np.random.default_rng(0).integers(256, size=(300, 4, 84, 84), dtype=np.uint8)
    expected = model.network.predict(model.params, states)
    np.testing.assert_allclose(model.q_values(states), expected.action_values, atol=1e-5)
    np.testing.assert_allclose(model.features(states[:3]), expected.features[:3], atol=1e-5)
    assert model.q_values(states[:0]).shape == (0, 6)
    for invalid_states in (states[0], states / 255, states.transpose(0, 2, 3, 1)):
        with pytest.raises(jt.InputError, match=r"uint8 states of shape \[4, 84, 84\]"):
            model.q_values(invalid_states)


def serialize_with_changes(model, leaves=None, **card):
    stored = json.dumps({"format_version": 1} | model.card.to_dict() | card)
    return safetensors.numpy.save(
        flatten_params(model.params) | (leaves or {}), {"jaxtransfer": stored}
    )


BIAS = "head/output/bias"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda model: b"", "is not a model"),
        (lambda model: b"\x80\x04pickled", "is not a model"),
        (lambda model: model.to_bytes()[:-100], "truncated"),
        (lambda model: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda model: b"<!DOCTYPE html><html></html>", "HTML page"),
        (lambda model: safetensors.numpy.save({"x": np.zeros(1)}), "not a jaxtransfer model"),
        (lambda model: serialize_with_changes(model, format_version=3), "newer format_version=3"),
        (lambda model: serialize_with_changes(model, network=3), "damaged metadata"),
        (lambda model: serialize_with_changes(model, game="gym:os:x"), "names a module"),
        (
            lambda model: serialize_with_changes(model, {BIAS: np.zeros(5, "f")}),
            rf"{BIAS}: expected \(306,\), found \(5,\)",
        ),
        (
            lambda model: serialize_with_changes(model, {BIAS: np.full(306, np.nan, "f")}),
            f"not finite, in {BIAS}",
        ),
    ],
)
def test_load_model_names_the_cause_for_invalid_file(pong_run, tmp_path, content, message):
    (tmp_path / "model").write_bytes(content(pong_run.model))
    with pytest.raises(jt.InputError, match=message):
        jt.load_model(tmp_path / "model")


def test_load_sources_expands_to_distinct_models(pong_run, tmp_path):
    jt.load_model("zoo:gopher").save(tmp_path / "deep" / "g.safetensors")

    def get_source_names(*sources):
        return [model.name for model in load_sources(sources, target="Pong")]

    others = ["Berzerk", "Bowling", "Boxing", "Breakout", "ChopperCommand", "Freeway", "Gopher"]
    assert (
        get_source_names("zoo")
        == get_source_names("zoo:Gopher", "zoo")
        == [f"zoo:{game}" for game in others]
    )
    assert get_source_names("zoo:Pong") == ["zoo:Pong"]
    assert get_source_names(tmp_path) == [str(tmp_path / "deep" / "g.safetensors")]
    assert (
        get_source_names(pong_run)
        == get_source_names(pong_run.path, pong_run.model)
        == [str(pong_run.path)]
    )
    namesakes = [jt.load_model(f"zoo:{game}").with_name("twin") for game in ("Pong", "Gopher")]
    assert len(set(get_source_names(*namesakes))) == 2
