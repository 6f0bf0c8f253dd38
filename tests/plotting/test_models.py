"""The plots of a model, through their public entry points."""

import sys

import numpy as np
import pytest
from matplotlib import colors

import jaxtransfer as jt
from jaxtransfer.models.model import init_model
from jaxtransfer.plotting import networks, style
from jaxtransfer.selection import Candidate, Distances
from jaxtransfer.surgery import entropy
from tests import support

MARKUP_NAME = r"<b>&_%$\x$"


@pytest.fixture(scope="module")
def model():
    return jt.load_model("zoo:Breakout").with_name(MARKUP_NAME)


@pytest.fixture(scope="module")
def states():
    return jt.sample_states("Pong", 256)


@pytest.fixture(scope="module")
def graft_result(model, states):
    return jt.graft(
        "Pong",
        [model, "zoo:Gopher"],
        shares={MARKUP_NAME: 3, "zoo:Gopher": 1},
        target_states=states,
        strategy="mix",
        keep=0.5,
        repair=False,
        freeze_units="conv_0",
    )


def test_plot_kernels_draws_one_column_per_kernel_with_newest_frame_last(model, ax):
    assert jt.plot_kernels(model, ax=ax) is ax
    weights = model.params["column_0"]["conv_0"]["kernel"]
    tiles = sorted(ax.images, key=lambda image: (image.get_extent()[0], image.get_extent()[3]))
    actual = np.array([tile.get_array() for tile in tiles]).reshape(16, 4, 4, 4)
    np.testing.assert_array_equal(actual, weights.transpose(3, 2, 0, 1))
    assert ax.get_yticklabels()[-1].get_text() == "t"
    assert {tile.get_clim() for tile in tiles} == {(-abs(weights).max(), abs(weights).max())}


def test_plot_feature_maps_matches_reference_convolution(model, states, ax):
    jt.plot_feature_maps(model, states[-1], ax=ax)
    layer = model.params["column_0"]["conv_0"]
    pixels = (states[-1] - states[-1, -1].mean()) * 4 / 255
    expected = np.einsum("cyixj,ijcu->uyx", pixels.reshape(4, 21, 4, 21, 4), layer["kernel"])
    expected = np.maximum(expected + layer["bias"][:, None, None], 0)
    frame, *scaled_maps = (image.get_array() for image in ax.images)
    np.testing.assert_array_equal(frame, states[-1, -1])
    actual = scaled_maps * expected.max(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_plot_entropy_highlights_kernels_that_graft_keeps(model, states, graft_result, ax):
    _, summary = graft_result
    jt.plot_entropy(model, states, layer="conv_0", keep=0.375, ax=ax)
    order = [int(label.get_text()) for label in ax.get_xticklabels()]
    expected = entropy(*model.trace_layer(states, "column_0/conv_0", "activations"))
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], expected[order], atol=1e-6)
    is_kept = [colors.to_hex(bar.get_facecolor()) == style.PALETTE[0] for bar in ax.patches]
    assert tuple(np.sort(np.compress(is_kept, order))) == summary.layers[0].kernels[0]


def test_plot_origins_of_saved_model_matches_graft_summary(graft_result, ax, tmp_path):
    target_model, summary = graft_result
    target_model.save(tmp_path / "target.safetensors")
    jt.plot_origins(tmp_path / "target.safetensors", ax=ax)
    cells = [colors.to_hex(cell) for cell in ax.collections[0].get_array()[0]]
    first_color, second_color = style.PALETTE[:2]
    assert cells == [first_color] * 6 + [second_color] * 2 + [networks.RANDOM_INIT_COLOR] * 8
    unit_indices = [*summary.layers[0].kernels[0], *summary.layers[0].kernels[1]]
    assert [text.get_text() for text in ax.texts[:9]] == [*map(str, unit_indices), "frozen"]
    legend_labels = [text.get_text() for text in ax.get_legend().texts]
    assert legend_labels == ["Breakout", "Gopher", "randomly initialized"]


def test_plot_tsne_separates_games_and_colors_by_value(model, states, ax):
    mixed_states = np.concatenate([states[-20:], jt.sample_states("Breakout", 200)[::10]])
    jt.plot_tsne(model, mixed_states, examples=3, ax=ax)
    scatter = ax.collections[0]
    expected_values = model.q_values(mixed_states).max(axis=1)
    np.testing.assert_allclose(scatter.get_array(), expected_values, atol=1e-6)
    points = np.asarray(scatter.get_offsets())
    neighbors = np.linalg.norm(points[:, None] - points, axis=-1).argsort(axis=1)[:, 1]
    assert (neighbors // 20 == np.arange(40) // 20).mean() >= 0.9
    assert len(ax.images) == 3
    for image, line in zip(ax.images, ax.lines, strict=True):
        state_index = np.linalg.norm(points - line.get_xydata()[0], axis=1).argmin()
        np.testing.assert_array_equal(image.get_array(), mixed_states[state_index, -1])


def test_plot_tsne_supports_policy_without_images_or_baseline(ax):
    config = support.make_tiny_config("reinforce", changes={"network.head.baseline": False})
    jt.plot_tsne(init_model(config), jt.sample_states(config, 12), ax=ax)
    assert not ax.images
    probabilities = ax.collections[0].get_array()
    assert 0.5 <= probabilities.min() < probabilities.max() <= 1


def test_plot_tsne_names_missing_extra(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.manifold", None)
    with pytest.raises(jt.InputError, match=r"\.\[tsne\]"):
        jt.plot_tsne(model)


def make_two_convolution_model():
    return support.make_random_model(
        support.make_tiny_config("fast", "Pong", {"network.columns": "small"})
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda *_: jt.plot_kernels(make_two_convolution_model(), layer="conv_1"),
            "does not read the frames",
        ),
        (lambda model, _: jt.plot_kernels(model, layer="conv_9"), "must be one of the layers"),
        (
            lambda *_: jt.plot_kernels(init_model(support.make_tiny_config("dqn"))),
            "no convolution to",
        ),
        (
            lambda model, states: jt.plot_feature_maps(model, states[0], layer="dense_2"),
            "layer='dense_2' is not a convolution",
        ),
        (lambda model, states: jt.plot_feature_maps(model, states), "one state of shape"),
        (lambda model, states: jt.plot_entropy(model, states, keep=50), "keep=50"),
        (lambda model, _: jt.plot_entropy(model, "Pong"), "type str.*sample_states"),
        (lambda model, _: jt.plot_entropy(model, np.zeros(3)), r"shape \[3\].*sample_states"),
        (lambda model, states: jt.plot_entropy(model, states[0]), "must be a batch of"),
        (lambda model, _: jt.plot_origins(model), "not made by a graft"),
        (lambda model, states: jt.plot_tsne(model, states[:3]), r"len\(states\)"),
        (lambda model, states: jt.plot_tsne(model, 0 * states[:40]), "Nothing to embed"),
        (lambda *_: jt.sample_states("Pong", 10**9), "count"),
    ],
)
def test_entry_points_reject_invalid_input(call, message, model, states):
    with pytest.raises(jt.InputError, match=message):
        call(model, states)


def test_repr_html_escapes_names(model, graft_result, pong_run, tmp_path):
    _, summary = graft_result
    sources = (Candidate(MARKUP_NAME, "A", 0.8, 0.2), Candidate("_b", "B", 0.2, 0.4))
    distances = Distances("Pong", sources, excluded={"<i>": "<u>"})
    ranking = distances.rank(0.25)
    (tmp_path / MARKUP_NAME).symlink_to(pong_run.path)
    finished_run = jt.load_run(tmp_path / MARKUP_NAME)
    missing_run = jt.Run(tmp_path / f"{MARKUP_NAME} 2")
    for result in (model, summary, distances, ranking, finished_run, missing_run):
        markup = result._repr_html_()
        assert "&lt;b&gt;&amp;_%" in markup
        assert not any(tag in markup for tag in ("<b>", "<i>", "<u>"))
    assert f">{model.num_parameters:,}</td>" in model._repr_html_()
    assert "Tied: " in ranking._repr_html_()
