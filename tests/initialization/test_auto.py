import json

import flax.linen as nn
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.experiments.grid import read_study
from jaxtransfer.experiments.planner import plan_dry_run, plan_experiment
from jaxtransfer.experiments.recording import record_plan
from jaxtransfer.initialization import auto
from jaxtransfer.initialization.source_selection import SourceSelector
from jaxtransfer.initialization.state_sampling import record_random_play, sample_target_states
from jaxtransfer.models.model import init_model
from jaxtransfer.selection.decision import AutoDecision, ProbeResult
from jaxtransfer.storage.specs import Layout
from jaxtransfer.workflows.transferring import make_transfer_request
from tests import studies
from tests.support import assert_trees_equal, make_random_model, make_tiny_config

SMALL_PROBE = {"probe.states": 16, "probe.steps": 200}
CARTPOLE = make_tiny_config("fast", changes=SMALL_PROBE)
SOURCE = make_random_model(CARTPOLE)


@pytest.fixture
def set_r2_gain(monkeypatch):
    """Returns a function that makes every source one of another game, with a given R² gain."""
    calls = []

    def patch_probe(value):
        def probe_sources(config, sources):
            calls.append(config.game)
            results = tuple(ProbeResult(source.name, "Other", value, 0.0) for source in sources)
            return AutoDecision(config.game, results, rewards=99, target_steps=200)

        monkeypatch.setattr(auto, "probe_sources", probe_sources)
        return calls

    return patch_probe


@pytest.mark.slow
def test_linear_probe_on_pong_ranks_pong_breakout_boxing():
    models = [jt.load_model(f"zoo:{game}") for game in ("Boxing", "Breakout", "Pong")]
    decision = auto.probe_sources(jt.preset(game="Pong", probe={"steps": 2400}), models)
    boxing, breakout, pong = decision.probe_results
    assert pong.r2_gain > 0.4 > breakout.r2_gain > boxing.r2_gain
    assert (decision.source, decision.target_steps) == ("zoo:Pong", 2400)


def test_shared_probe_steps_are_counted_once():
    config = CARTPOLE.replace({"graft.strategy": "auto"})
    states, _ = record_random_play(config, 200)
    np.testing.assert_array_equal(np.concatenate(states[:4]), sample_target_states(config, 16))
    selector = SourceSelector(config, [SOURCE])
    assert selector.count_selection_steps(config) == 200
    assert selector.count_selection_steps(CARTPOLE) == 16
    given_states = np.concatenate(states)
    assert SourceSelector(config, [SOURCE], given_states).count_selection_steps(config) == 216


def test_same_game_source_is_copied_exactly():
    target, summary = jt.graft(CARTPOLE, SOURCE, strategy="auto")
    assert summary.exact
    assert_trees_equal(target.params, SOURCE.params)
    other_head, _ = jt.graft(make_tiny_config("c51", changes=SMALL_PROBE), SOURCE, strategy="auto")
    assert not other_head.card.graft.options.outputs


def test_other_game_source_gets_shrink_and_perturb_defaults():
    config = jt.preset(game="Pong", graft={"strategy": "auto", "shrink": 0.9})
    resolved = auto.resolve_auto_config(config, jt.load_model("zoo:Breakout"))
    assert resolved.tuning == config.tuning
    assert resolved.graft.model_dump(exclude_defaults=True) == {
        "redraw_dormant": True,
        "shrink": 0.9,
        "perturb": 0.5,
    }


@pytest.mark.parametrize(
    ("preset", "changes", "budget_steps", "expected"),
    [
        ("fast", {}, 1_000_000, (0.2, 0.02)),
        ("fast", {"tuning.moved_rate": 0.5}, 200_000, (0.5, 0.02)),
        ("fast", {"tuning.moved_rate": 1, "tuning.explore": 1}, 200_000, (1, 1)),
        ("fast", {}, 1_100_000, (1, 1)),
        ("c51", {}, 200_000, (1, 1)),
    ],
)
def test_source_trained_beyond_the_budget_gets_reduced_rates(
    preset, changes, budget_steps, expected
):
    config = jt.preset(preset, changes, game="Pong")
    source = jt.load_model("zoo:Pong")
    tuning = auto.resolve_auto_config(config.replace(steps=budget_steps), source).tuning
    assert (tuning.moved_rate, tuning.explore) == expected


def test_explicit_options_at_their_defaults_override_auto(set_r2_gain):
    set_r2_gain(1.0)
    source = make_random_model(make_tiny_config("fast", "Breakout"))
    states = np.zeros((4, 4, 84, 84), np.uint8)
    config = make_tiny_config("fast", "Pong", {"probe.states": 8})
    options = {"strategy": "auto", "shrink": 1, "perturb": 0, "redraw_dormant": False}
    target, _ = jt.graft(config, source, target_states=states, **options)
    assert_trees_equal(target.params["column_0"], source.params["column_0"])


def test_untrained_graft_does_not_count_as_trained_on_its_game():
    graft, _ = jt.graft(CARTPOLE, SOURCE)
    decision = auto.probe_sources(CARTPOLE, [graft])
    assert "has trained on this game" not in decision.reason
    assert auto.resolve_auto_config(CARTPOLE, graft).graft.shrink == 0.5
    assert auto.probe_sources(CARTPOLE, [graft, SOURCE]).source == SOURCE.name
    assert "has trained on this game" in auto.probe_sources(CARTPOLE, [SOURCE]).reason


class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(8)(x))


@pytest.mark.parametrize("r2_gain", [0.0, 1.0])
def test_custom_torso_supports_either_decision(r2_gain, set_r2_gain, workers, tmp_path):
    config = CARTPOLE.replace({"network.columns": [[{"kind": "custom"}]], "steps": 120})
    source = init_model(config.replace(seed=7), Torso()).with_card(steps=1)
    assert auto.probe_sources(config, [source]).source == source.name
    set_r2_gain(r2_gain)
    result = jt.transfer(config, source, tmp_path, seeds=1, progress=False)
    assert len(jt.status(tmp_path).jobs) == 1 + r2_gain
    assert len(result.runs["transfer"][0].model.card.parents) == r2_gain


def test_graft_that_selects_scratch_is_randomly_initialized(set_r2_gain, caplog):
    set_r2_gain(0.0)
    target, summary = jt.graft(CARTPOLE, SOURCE, strategy="auto")
    assert_trees_equal(target.params, target.network.init(CARTPOLE.seed, stream=1))
    assert (summary.sources, set(summary.table().how), target.card.parents) == ((), {"fresh"}, ())
    assert "auto selects scratch" in caplog.text


def test_train_with_init_refuses_auto(tmp_path):
    with pytest.raises(jt.InputError, match="auto selects a source"):
        jt.train(CARTPOLE.replace({"graft.strategy": "auto"}), tmp_path / "run", init=SOURCE)


@pytest.mark.parametrize(
    ("changes", "options", "strategy"),
    [
        ({}, {}, "auto"),
        ({"graft.strategy": "finetune"}, {}, "finetune"),
        ({}, {"strategy": "finetune"}, "finetune"),
        ({}, {"alpha": "actions"}, "finetune"),
        ({}, {"freeze_layers": "dense_0"}, "finetune"),
        ({"graft.rescale": True}, {}, "finetune"),
        ({"graft.rescale": False}, {}, "finetune"),
        ({}, {"strategy": "auto", "alpha": 1}, "auto"),
    ],
)
def test_auto_is_the_default_without_transfer_options(changes, options, strategy):
    request = make_transfer_request(CARTPOLE.replace(changes), SOURCE, **options)
    assert request.spec.strategies == (strategy,)


def test_transfer_that_selected_scratch_accepts_an_explicit_strategy(
    set_r2_gain, tmp_path, workers
):
    set_r2_gain(0.0)
    result = jt.transfer(CARTPOLE, SOURCE, tmp_path, seeds=2, progress=False)
    stored = json.loads((tmp_path / "transfer.json").read_text())
    assert (stored["verdict"], stored["source"], stored["selection_steps"]) == (
        "scratch",
        None,
        200,
    )
    assert (stored["area"]["difference"], stored["area"]["low"]) == (0, None)
    assert stored["speedup"] is None
    assert result.runs["transfer"] == result.runs["scratch"]
    assert not (tmp_path / "transfer").exists()
    page = result.report.read_text()
    assert "2 runs on 1 game" in page
    assert "Verdict: scratch" in page
    table = jt.compare(jt.load_runs(tmp_path / "report_files")).table()
    assert dict(zip(table.arm, table.verdict, strict=True)) == {"scratch": "", "auto": "scratch"}

    jt.transfer(CARTPOLE, SOURCE, tmp_path, seeds=1, strategy="finetune", progress=False)
    assert [job["strategy"] for job in workers.jobs] == ["scratch", "scratch", "finetune"]
    with pytest.raises(jt.InputError, match="holds runs that start from a source"):
        jt.transfer(CARTPOLE, SOURCE, tmp_path)


@pytest.fixture
def make_plan(tmp_path):
    source = studies.save_source(tmp_path / "source.safetensors")

    def make_plan(**changes):
        table = studies.make_study(source, **SMALL_PROBE, **changes)
        return plan_experiment(read_study(table), tmp_path / "out")

    return make_plan


def test_study_stores_scratch_decision_and_trains_no_extra_run(make_plan, set_r2_gain, tmp_path):
    calls = set_r2_gain(0.0)
    first = make_plan(strategies=["auto"])
    [scratch] = first.manifest.jobs
    [shared] = first.manifest.shared
    assert (shared.id, shared.baseline, shared.arm.selection_steps) == (scratch.id, scratch.id, 200)
    record_plan(tmp_path / "out", Layout.STUDY, first)
    set_r2_gain(1.0)
    for alphas in (["actions"], [0.5]):  # The second spec differs, and is planned again.
        assert make_plan(strategies=["auto"], alphas=alphas).manifest.shared == (shared,)
    assert calls == ["CartPole"]


def test_study_shares_runs_between_auto_and_an_equal_graft(make_plan):
    distinct = make_plan(strategies=["auto", "finetune"]).manifest
    assert [job.arm.strategy for job in distinct.jobs] == ["scratch", "finetune", "auto"]
    equal = make_plan(strategies=["auto", "finetune"], **{"graft.outputs": True}).manifest
    assert [job.arm.strategy for job in equal.jobs] == ["scratch", "finetune"]
    assert [job.id for job in equal.shared] == [equal.jobs[1].id] == [distinct.jobs[2].id]


def test_study_can_exclude_the_targets_own_game(make_plan, tmp_path):
    sources = ["zoo:Pong", "zoo:Gopher"]
    table = {"targets": "Pong", "sources": sources, "same_game": False, "every_source": True}
    runs = plan_dry_run(read_study(table)).target_runs
    assert {run.arm.sources for run in runs} == {(), ("zoo:Gopher",)}
    with pytest.raises(jt.InputError, match="With same_game=false, CartPole has no source"):
        make_plan(same_game=False)
