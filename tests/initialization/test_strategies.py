"""Every strategy and option, from sources to a model and on into training."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.cli.options import Strategy as StrategyOption
from jaxtransfer.experiments.planner import plan_experiment
from jaxtransfer.initialization import graft_config, strategies
from jaxtransfer.initialization.initial_model import initialize_from_model
from jaxtransfer.initialization.pipeline import build_graft
from jaxtransfer.initialization.source_selection import SourceSelector
from jaxtransfer.initialization.state_sampling import sample_target_states
from jaxtransfer.pytrees import flatten_params
from jaxtransfer.selection import Candidate, Distances
from jaxtransfer.surgery import architectures
from jaxtransfer.workflows.transferring import make_transfer_request
from tests.support import assert_trees_equal, make_random_model, make_tiny_config

RNG = np.random.default_rng(0)
VECTORS, HELD_OUT = RNG.normal(size=(2, 600, 4)).astype(np.float32)
MLP = [[{"kind": "dense", "units": 24, "norm": True}]]
CONFIG = make_tiny_config("dqn", changes={"network.columns": MLP, "network.head.norm": False})
FIRST, SECOND = (
    make_random_model(CONFIG, seed, name) for seed, name in enumerate(["first", "second"])
)
HIDDEN = ("column_0/dense_0", "head/hidden")


def graft_model(sources=FIRST, config=CONFIG, **options):
    return jt.graft(config, sources, target_states=VECTORS, **options)


def graft_in_order(sources, **options):
    config = graft_config.resolve_graft_config(CONFIG.replace(graft=options), sources)
    return build_graft(config, sources, [0.5, 0.5], target_states=VECTORS)


def compute_unexplained_variance(target, summary, sources=(FIRST, SECOND)):
    """Returns the fraction of the copied features' variance that is missed on held-out states."""
    kernels = summary.layers[1].kernels
    by_name = {source.name: source for source in sources}
    parts = [
        by_name[summary.sources[n]].features(HELD_OUT)[:, units] for n, units in kernels.items()
    ]
    expected = np.concatenate(parts, axis=1)
    error = target.features(HELD_OUT)[:, : expected.shape[1]] - expected
    return np.mean(error**2) / expected.var(axis=0).mean()


def test_select_narrows_the_network_and_refresh_keeps_its_width():
    small, selected = graft_model(strategy="select")
    same, refreshed = graft_model(strategy="refresh")
    assert [layer.units for layer in selected.layers] == [12, 8, 2]
    assert [(layer.copied, layer.random_count) for layer in refreshed.layers[:2]] == [
        ({0: 12}, 12),
        ({0: 8}, 8),
    ]
    assert [layer.kernels for layer in selected.layers] == [x.kernels for x in refreshed.layers]
    assert same.num_parameters == FIRST.num_parameters > small.num_parameters
    assert not selected.exact
    assert graft_model(strategy="select", keep=1)[1].exact


def test_explicit_width_is_used_or_refused(tmp_path):
    narrower = CONFIG.replace({"network.head.hidden": 5})
    summary = graft_model(config=narrower, strategy="select")[1]
    assert [layer.units for layer in summary.layers] == [12, 5, 2]
    with pytest.raises(jt.InputError, match=r"Unset network\.head\.hidden"):
        graft_model(config=narrower, strategy="progressive")
    for init in (FIRST, graft_model(strategy="select")[0]):
        initial_model = initialize_from_model(
            CONFIG.replace(graft={"strategy": "select"}), init
        ).model
        assert initial_model.card.network.head.hidden == 8


def test_custom_score_selects_the_units():
    summary = graft_model(strategy="select", keep=0.25, score=lambda x, _: np.arange(x.shape[-1]))[
        1
    ]
    assert [layer.kernels[0] for layer in summary.layers[:2]] == [
        tuple(range(18, 24)),
        (12, 13, 14, 15),
    ]
    with pytest.raises(jt.InputError, match="one number for each unit"):
        graft_model(strategy="select", score=lambda x, _: 1.0)


def test_repair_reduces_the_feature_error_of_a_mix():
    options = {"strategy": "mix", "shares": {"second": 1, "first": 2}}
    target, summary = graft_model([SECOND, FIRST], **options)
    assert summary.sources == ("first", "second")
    assert [layer.copied for layer in summary.layers] == [{0: 16, 1: 8}, {0: 11, 1: 5}, {}]
    assert target.card.network == FIRST.card.network
    assert target.card.parents == (FIRST.hash, SECOND.hash)
    unrepaired = compute_unexplained_variance(
        *graft_model([FIRST, SECOND], repair=False, **options)
    )
    assert compute_unexplained_variance(target, summary) < unrepaired / 3
    with pytest.raises(jt.InputError, match="Did you mean 'first'"):
        graft_model([FIRST, SECOND], strategy="mix", shares={"frist": 1})


def test_alpha_sets_mixing_weights_and_nearest_limits_the_sources():
    terms = {"a": (0.09, 0.29), "b": (0.29, 0.09), "c": (1.0, 1.0)}
    distances = Distances("Pong", tuple(Candidate(name, "X", *terms[name]) for name in terms))

    selector = SourceSelector(CONFIG, [FIRST.with_name(name) for name in terms])
    selector.distances = distances

    def select_sources(alpha, **options):
        selection = selector.select_sources(CONFIG.replace(graft=options).graft, alpha)
        return tuple(zip(*selection, strict=True))

    assert select_sources(1, strategy="mix", nearest=2) == (("a", 0.75), ("b", 0.25))
    assert select_sources(0, strategy="mix", nearest=2) == (("b", 0.75), ("a", 0.25))
    assert [name for name, _ in select_sources(0, strategy="towers")] == ["b", "a", "c"]
    assert select_sources(0.9) == select_sources(1) == (("a", 1),)


def test_wide_mix_of_different_architectures_is_exact():
    changes = {"network.columns": [[{"kind": "dense", "units": 7}] * 2], "network.centre": True}
    other = make_random_model(CONFIG.replace(changes | {"network.input_gain": 3}), name="other")
    target, summary = graft_in_order([FIRST, other], strategy="mix", wide=True)
    both = np.concatenate([FIRST.features(HELD_OUT), other.features(HELD_OUT)], axis=1)
    np.testing.assert_allclose(target.features(HELD_OUT), both, atol=1e-4)
    assert summary.exact


def test_towers_join_before_strip_pooling():
    fast = jt.preset("fast", game="Pong").network
    towers = architectures.build_towers([fast, fast], keep=0.5, map_sizes=[21, 21])
    assert [[(x.kind, x.units) for x in column] for column in towers.columns] == [[("conv", 8)]] * 2
    assert [layer.kind for layer in towers.join] == ["conv", "strip_pool", "dense"]


def test_unmatched_layer_is_distilled_and_outputs_are_refitted():
    deeper = CONFIG.replace({"network.columns": [[*MLP[0], {"kind": "dense", "units": 16}]]})
    target, summary = graft_model(config=deeper.replace({"network.head.hidden": 32}), outputs=True)
    assert [layer.how for layer in summary.layers] == ["copied", "copied", "distilled", "refitted"]
    assert_trees_equal(target.params["column_0"]["dense_0"], FIRST.params["column_0"]["dense_0"])
    expected = FIRST.q_values(HELD_OUT)
    assert np.mean((target.q_values(HELD_OUT) - expected) ** 2) < 0.05 * expected.var(axis=0).mean()
    assert summary.distil_loss < 0.05
    assert not summary.exact


def test_output_units_are_matched_by_action_name():
    bowling = make_random_model(make_tiny_config("c51", "Bowling"))
    states = RNG.integers(256, size=(3, 4, 84, 84), dtype=np.uint8)
    target, summary = jt.graft(
        make_tiny_config("c51", "Pong"), bowling, outputs=True, target_states=states
    )
    same = np.isclose(target.q_values(states), bowling.q_values(states), atol=1e-5).all(axis=0)
    assert [name for name, kept in zip(target.action_names, same, strict=True) if kept] == [
        "NOOP",
        "FIRE",
    ]
    assert summary.exact
    with pytest.raises(jt.InputError, match=r"categorical head of 51 atoms .* the target a scalar"):
        jt.graft(make_tiny_config("dqn", "Pong"), bowling, outputs=True, target_states=states)


def test_only_selected_layers_are_transferred():
    assert [layer.how for layer in graft_model(layers="dense_0")[1].layers] == [
        "copied",
        "fresh",
        "fresh",
    ]
    for option in ("layers", "freeze_layers", "freeze_units"):
        with pytest.raises(jt.InputError, match=rf"{option}: 'conv\*' matches none of the layers"):
            graft_model(**{option: "conv*"})
    with pytest.raises(jt.InputError, match="Did you mean 'freeze_units'"):
        graft_model(freeze_unit="*")
    with pytest.raises(
        jt.InputError, match=r"graft\.layers=output matches no hidden layer of first"
    ):
        graft_model(layers="output")


@pytest.mark.parametrize(
    ("options", "has_graft_network"),
    [
        ({"strategy": "towers"}, True),
        ({"strategy": "progressive"}, True),
        ({"strategy": "mix", "wide": True}, True),
        ({"strategy": "select"}, False),
    ],
)
def test_baseline_has_the_network_of_side_by_side_sources_only(
    options, has_graft_network, tmp_path
):
    request = make_transfer_request(
        CONFIG, [FIRST, SECOND], seeds=1, target_states=VECTORS, **options
    )
    scratch, treatment = plan_experiment(request, tmp_path).target_runs
    assert treatment.config.network != FIRST.card.network
    assert scratch.config.network == (treatment.config if has_graft_network else FIRST.card).network
    assert (scratch.arm.sources, scratch.config.tuning) == ((), CONFIG.tuning)


def test_dormant_units_are_counted_and_reinitialized():
    hidden = FIRST.params["head"]["hidden"]
    bias = np.where(np.arange(16) < 5, -99, np.abs(hidden["bias"]) + 2).astype(np.float32)
    head = FIRST.params["head"] | {"hidden": hidden | {"bias": bias}}
    dormant_source = dataclasses.replace(FIRST, params=FIRST.params | {"head": head})
    assert graft_model(dormant_source)[1].layers[1].dormant == 5
    assert graft_model(dormant_source, redraw_dormant=True)[1].layers[1].kernels == {
        0: tuple(range(5, 16))
    }


def test_rescale_and_shrink_and_perturb():
    random_model = dataclasses.replace(FIRST, params=FIRST.network.init(CONFIG.seed, stream=1))
    target, summary = graft_model(rescale=True)
    for layer in HIDDEN:
        actual, expected = (
            np.mean(m.trace_layer(HELD_OUT, layer, "linear")[0] ** 2)
            for m in (target, random_model)
        )
        assert actual == pytest.approx(expected, rel=0.2)
    shrunk, old, new = (
        m.params["head"]["hidden"]["kernel"]
        for m in (graft_model(shrink=0.5, perturb=0.25)[0], FIRST, random_model)
    )
    np.testing.assert_allclose(shrunk, 0.5 * old + 0.25 * new, rtol=1e-5, atol=1e-7)
    assert not summary.exact


@pytest.mark.parametrize("strategy", ["distil", "mimic"])
def test_student_learns_the_teachers_policy(strategy):
    teacher = FIRST
    states = sample_target_states(CONFIG, 600, teacher)
    gaps = np.diff(teacher.q_values(states))  # Shifted, so that both actions are taken.
    output = teacher.params["head"]["output"]
    output = output | {"bias": output["bias"] - np.float32([0, np.median(gaps)])}
    teacher = dataclasses.replace(
        FIRST, params=FIRST.params | {"head": FIRST.params["head"] | {"output": output}}
    )
    target, summary = jt.graft(
        "CartPole", teacher, strategy=strategy, teacher_states=600, states=50
    )
    states = sample_target_states(CONFIG.replace(seed=1), 300, teacher)
    student_actions, teacher_actions = (
        model.q_values(states).argmax(axis=1) for model in (target, teacher)
    )
    assert 0.1 < teacher_actions.mean() < 0.9 < np.mean(student_actions == teacher_actions)
    assert (target.num_parameters < teacher.num_parameters) == (strategy == "distil")
    assert {layer.how for layer in summary.layers} == {"distilled"}


def compute_param_changes(run, initial_model):
    before = flatten_params(initial_model.params)
    after = flatten_params(run.model.params)
    return {path: after[path] - before[path] for path in before}


def test_frozen_units_are_constant_until_thaw_steps(tmp_path):
    config = CONFIG.replace({"agent.weight_decay": 0.5, "steps": 300})
    target, summary = graft_model(
        strategy="refresh", freeze_units="hidden", freeze_layers="column_0", thaw_steps=700
    )
    assert [layer.frozen for layer in summary.layers] == [24, 8, 0]
    path = tmp_path / "graft.safetensors"
    target.save(path)
    assert [layer["frozen"] for layer in jt.inspect(path)["graft"]["layers"]] == [24, 8, 0]
    for steps in (300, 600):
        run = jt.train(config.replace(steps=steps), tmp_path / "run", init=path, progress=False)
    assert run.read_rows()[-1]["updates"] > 100
    deltas = compute_param_changes(run, target)
    assert not any(deltas[name].any() for name in deltas if name.startswith("column_0"))
    assert deltas["head/hidden/kernel"].any(axis=0).tolist() == [False] * 8 + [True] * 8
    run = jt.train(config.replace(steps=800), tmp_path / "run", init=path, progress=False)
    assert compute_param_changes(run, target)["column_0/dense_0/kernel"].all()


def test_progressive_column_reads_frozen_source_columns(tmp_path):
    target, summary = graft_in_order([FIRST, SECOND], strategy="progressive")
    assert [(layer.frozen, layer.random_count) for layer in summary.layers] == [
        (48, 24),
        (32, 16),
        (0, 2),
    ]
    run = jt.train(
        jt.preset(game="CartPole", steps=1200, devices=1, eval={"episodes": 0}),
        tmp_path,
        init=target,
        progress=False,
    )
    both = np.concatenate([FIRST.features(HELD_OUT), SECOND.features(HELD_OUT)], axis=1)
    np.testing.assert_allclose(run.model.features(HELD_OUT)[:, :32], both, atol=1e-5)
    assert compute_param_changes(run, target)["head/hidden/kernel"][:48, 32:].any()


def test_moved_rate_scales_updates_of_transferred_units(tmp_path):
    target, _ = graft_model(strategy="refresh", moved_rate=0.01)
    run = jt.train(CONFIG.replace(steps=104), tmp_path, init=target, progress=False)
    # Adam's first update has the size of the learning rate.
    assert run.read_rows()[-1]["updates"] == 1
    step = np.abs(compute_param_changes(run, target)["head/hidden/kernel"])
    assert step[:, :8].max() / step[:, 8:].max() == pytest.approx(0.01, rel=0.05)


def test_kickstart_pulls_the_policy_toward_the_teacher(tmp_path):
    output = {"kernel": np.zeros((16, 2), np.float32), "bias": np.float32([0, 1])}
    always_right = dataclasses.replace(
        FIRST, params=FIRST.params | {"head": FIRST.params["head"] | {"output": output}}
    )
    path = tmp_path / "start.safetensors"
    graft_model(always_right, strategy="kickstart", teacher_weight=30)[0].save(path)
    assert_trees_equal(jt.load_model(path).teacher.params, always_right.params)
    config = CONFIG.replace({"replay.ratio": 8, "agent.decay_to": 1})
    run = jt.train(config, tmp_path / "run", init=path, progress=False)
    assert run.model.q_values(sample_target_states(CONFIG, 200)).argmax(axis=1).all()
    assert run.model.teacher is None


def test_new_strategy_needs_only_its_table_entry(monkeypatch, workers, tmp_path):
    def plan_first_layer(inputs):
        return strategies.plan_fill(inputs._replace(layers=inputs.layers[:1]))

    with pytest.raises(jt.InputError, match="Unknown strategy 'first-layer'"):
        graft_model(strategy="first-layer")
    monkeypatch.setitem(strategies.STRATEGIES, "first-layer", strategies.Strategy(plan_first_layer))
    config = CONFIG.replace({"probe.states": 16, "steps": 120})
    result = jt.transfer(config, FIRST, tmp_path, seeds=1, strategy="first-layer", progress=False)
    assert [layer.how for layer in result.graft.layers] == ["copied", "fresh", "fresh"]


def test_every_strategy_is_documented():
    page = (Path(__file__).parents[2] / "docs/surgery.md").read_text()
    help_text = StrategyOption.__metadata__[0].help
    for name in strategies.STRATEGIES:
        assert f"| `{name}`" in page
        assert name in help_text


def test_custom_score_sees_all_states_of_a_convolution():
    source = make_random_model(make_tiny_config("dqn", "Pong"))
    states = RNG.integers(256, size=(600, 4, 84, 84), dtype=np.uint8)
    maxima = []

    def compute_maximum(activations, kernel):
        maxima.append(activations.reshape(-1, activations.shape[-1]).max(axis=0))
        return maxima[-1]

    jt.graft("Pong", source, strategy="select", score=compute_maximum, target_states=states)
    expected = source.network.get_activations(source.params, states)["column_0/conv_0"]
    assert len(maxima) == len(source.hidden_layers)
    np.testing.assert_allclose(maxima[0], expected.max(axis=(0, 1, 2)), rtol=1e-5)


def test_target_states_from_recordings(tmp_path):
    config = make_tiny_config("dqn", "Pong")
    frames = np.broadcast_to(np.arange(9, dtype=np.uint8)[:, None, None], (9, 84, 84))
    expected = [[0, 0, 0, 0], [1, 2, 3, 4], [5, 6, 7, 8]]
    path = tmp_path / "play.npy"
    np.save(path, np.broadcast_to(frames[:, :1, :1, None], (9, 210, 160, 3)))
    for states in (
        sample_target_states(config, 3, frames),
        sample_target_states(config.replace(probe={"target": str(path)}), 3),
    ):
        assert states.shape == (3, 4, 84, 84)
        assert states[..., 40, 40].tolist() == expected
    np.testing.assert_array_equal(sample_target_states(config, 99, states), states)
    with pytest.raises(jt.InputError, match=r"dtype=float64, shape=\[9, 84, 84\]"):
        sample_target_states(config, 3, frames / 255)
    path.write_text("frames")
    with pytest.raises(jt.InputError, match="Cannot read frames"):
        sample_target_states(config, 3, path)


def test_feature_distance_accepts_a_layer_and_target_states():
    def measure_distance(**options):
        return jt.measure("CartPole", FIRST, states=100, **options).sources[0].feature_distance

    assert measure_distance(target_states=FIRST) == 0  # Its own play, with the same seed.
    assert (
        0
        < measure_distance()
        == measure_distance(layer="hidden")
        != measure_distance(layer="dense_0")
    )
    with pytest.raises(jt.InputError, match="'conv_1' must be one of the layers column_0/dense_0"):
        measure_distance(layer="conv_1")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", *strategies.STRATEGIES])
def test_every_strategy_trains_on_a_real_game_from_the_command_line(strategy, tmp_path):
    from jaxtransfer.cli import run

    sizes = [
        "probe.states=100",
        "graft.states=200",
        "graft.teacher_states=200",
        "graft.distil_updates=20",
    ]
    initial_model = tmp_path / "start.safetensors"
    out = tmp_path / "run"
    sets = [f"--set={size}" for size in sizes]
    assert (
        run(
            [
                "graft",
                "Pong",
                "--source=zoo",
                f"--strategy={strategy}",
                f"--out={initial_model}",
                *sets,
            ]
        )
        == 0
    )
    sets = [f"--set={size}" for size in ("replay.warmup_steps=200", "eval.episodes=0", "devices=1")]
    assert (
        run(["train", "Pong", f"--init={initial_model}", "--steps=400", f"--out={out}", *sets]) == 0
    )
    change = compute_param_changes(jt.load_run(out), jt.load_model(initial_model))
    assert change["head/output/kernel"].any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(change))
