import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import envs
from jaxtransfer.analysis import compute_training_curve
from jaxtransfer.storage.locations import ZOO, list_zoo_games
from tests.support import assert_trees_equal, make_random_model, make_tiny_config

HEADS = ["dqn", "dueling", "c51", "qr", "iqn", "rainbow", "a2c"]
STATES = np.random.default_rng(0).integers(256, size=(3, 4, 84, 84), dtype=np.uint8)


def make_source(preset, game, name="source", **changes):
    return make_random_model(make_tiny_config(preset, game, changes), name=name)


def graft_model(*arguments):
    return jt.graft(*arguments, target_states=STATES)


@pytest.mark.parametrize("preset", HEADS)
def test_graft_from_freeway_to_boxing_and_back(preset, tmp_path):
    path = tmp_path / "freeway.safetensors"
    make_source(preset, "Freeway").save(path)
    before = path.read_bytes()
    source = jt.load_model(path)
    boxing, summary = graft_model(jt.preset(preset, game="Boxing", seed=1), [path])
    freeway, _ = graft_model(jt.preset(preset, game="Freeway", seed=2), [boxing])
    assert summary.exact
    assert (boxing.card.parents, boxing.card.steps) == ((source.hash,), 0)
    assert boxing.q_values(STATES).shape == (3, 18)
    assert freeway.q_values(STATES).shape == (3, 3)
    for target, seed, stream in ((boxing, 1, 1), (freeway, 2, 2)):
        random_head = target.network.init(seed, stream)["head"]
        outputs = {name: random_head[name] for name in random_head if name.endswith("output")}
        assert_trees_equal(target.params, source.params | {"head": source.params["head"] | outputs})
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "exact"),
    [("dqn", "rainbow", True), ("rainbow", "dqn", True), ("qr", "iqn", False)],
)
def test_explicit_preset_gives_the_head_and_the_source_gives_the_torso(old, new, exact):
    source = make_source(old, "Freeway")
    config = jt.preset(new, game="Boxing")
    target, summary = graft_model(config, [source])
    assert target.card.network.head == config.network.head.model_copy(update={"hidden": 16})
    assert target.card.network.columns == source.card.network.columns
    assert summary.exact == exact
    actual = target.features(STATES)[:, :16]
    expected = source.features(STATES)[:, :16]
    assert np.allclose(actual, expected, atol=1e-5) == exact


def test_embedding_of_another_size_is_reinitialized():
    config = jt.preset("iqn", {"network.head.cosines": 32}, game="Boxing")
    summary = graft_model(config, make_source("iqn", "Freeway"))[1]
    assert (summary.exact, summary.table().copied["head/embedding"]) == (False, {})


def test_default_preset_keeps_the_source_architecture():
    source = make_source("rainbow", "Freeway")
    assert graft_model("Boxing", source)[0].card.network == source.card.network


def test_source_with_another_state_shape_is_refused():
    with pytest.raises(jt.InputError, match="takes uint8 states"):
        graft_model("CartPole", make_source("dqn", "Freeway"))


def scale_head(source, name, hidden, output):
    head = source.params["head"]
    layers = {"hidden": jax.tree.map(lambda x: x * hidden, head["hidden"])}
    layers["output"] = head["output"] | {"kernel": head["output"]["kernel"] * output}
    return dataclasses.replace(source, params=source.params | {"head": layers}, name=name)


def test_measure_ignores_scale_and_order_and_excludes_dead_networks():
    bowling = make_source("dqn", "Bowling", "bowling")
    pong = make_source("dqn", "Pong", "pong")
    sources = [
        bowling,
        scale_head(bowling, "scaled", 8, 1 / 8),
        scale_head(bowling, "dead", 0, 1),
        pong,
    ]
    sources.append(make_source("dqn", "CartPole", "cartpole"))
    distances = jt.measure("Pong", sources, states=60)
    assert distances == jt.measure("Pong", [*sources[::-1], bowling], states=60)
    assert distances.excluded.keys() == {"dead", "cartpole"}
    by_name = {source.name: source for source in distances.sources}
    assert by_name["scaled"].feature_distance == pytest.approx(by_name["bowling"].feature_distance)
    # Six actions each, of which they share NOOP and FIRE.
    assert (by_name["bowling"].action_distance, by_name["pong"].action_distance) == (0.8, 0)
    assert all(distances.rank(alpha).best == "pong" for alpha in (0, 0.5, 1, "actions", "features"))
    with pytest.raises(jt.InputError, match="No source is compatible with Pong"):
        jt.measure("Pong", sources[2], states=60)


def test_both_distance_terms_can_be_replaced():
    terms = {
        "feature_distance": lambda own, target: len(own) / 100,
        "action_distance": lambda *_: 1,
    }
    distances = jt.measure("CartPole", make_source("dqn", "CartPole"), states=20, **terms)
    assert distances.rank(0.5).distances == [0.6]


@pytest.mark.parametrize("game", ["Breakout", "Gopher", "Pong"])
def test_zoo_models_beat_random_play(game):
    zoo = jt.load_model(f"zoo:{game}")
    assert zoo.card.network == jt.preset("fast", game=game).network
    protocol = zoo.card.protocol.model_copy(update={"max_episode_steps": 500})

    def compute_total_score(policy):
        with envs.make_envs(game, protocol, [1, 2, 3, 4]) as env:
            return sum(episode.score for episode in envs.play_episodes(env, policy, 4, episodes=4))

    assert (
        compute_total_score(zoo.make_policy(0.01, seed=0))
        > compute_total_score(envs.make_random_policy(len(zoo.action_names), 0)) + 15
    )


def test_zoo_is_small_and_trained_for_a_million_steps():
    assert sum(file.stat().st_size for file in ZOO.iterdir()) <= 12e6
    for game in list_zoo_games():
        card = jt.load_model(f"zoo:{game}").card
        assert (card.game, card.parents, card.steps >= 1_000_000) == (game, (), True)


def test_transfer_in_worker_processes_and_again_with_another_seed(tmp_path):
    config = make_tiny_config("dqn", changes={"steps": 1000})
    out = tmp_path / "out"
    source = make_source("dqn", "CartPole", "<b>&_%$^$")
    source.save(tmp_path / "<b>&_%$^$.safetensors")
    first = jt.transfer(config, tmp_path, out, seeds=1, progress=False)
    assert first.verdict == "inconclusive"
    result = jt.transfer(config, tmp_path, out, seeds=2, progress=False)
    assert result.ranking.order == first.ranking.order  # Its own runs are no sources.

    treatments = result.runs["transfer"]
    baselines = result.runs["scratch"]
    assert [run.config.get_identity() for run in treatments] == [
        run.config.get_identity() for run in baselines
    ]
    assert [(run.config.seed, run.status.resumed_from) for run in treatments] == [(0, 0), (1, 0)]
    assert [run.model.card.parents != () for run in treatments + baselines] == [
        True,
        True,
        False,
        False,
    ]
    np.testing.assert_array_equal(result.comparison.treatment[0], first.comparison.treatment[0])
    np.testing.assert_array_equal(
        result.comparison.baseline[1], compute_training_curve(baselines[1].read_rows(), 1000)
    )
    assert result.comparison.selection_steps == 4000
    assert json.loads((out / "transfer.json").read_text())["report"] == str(result.report)
    assert "&lt;b&gt;&amp;_%$^$" in result.report.read_text()
    assert "<b>&" not in result.report.read_text() + result._repr_html_()
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")

    with pytest.raises(jt.InputError, match=r"Config mismatch.*source=another@\w+ \(requested\)"):
        jt.transfer(config, scale_head(source, "another", 2, 1), out, seeds=2)
