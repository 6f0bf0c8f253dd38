import collections
import shutil

import pytest

import jaxtransfer as jt
from jaxtransfer.experiments.grid import read_study
from jaxtransfer.experiments.planner import plan_experiment
from jaxtransfer.experiments.recording import record_plan
from jaxtransfer.initialization import source_selection
from jaxtransfer.selection import Candidate, Distances
from jaxtransfer.storage.specs import Layout
from tests import studies

# Features, actions. The first wins above alpha 0.75, the second from there to 0.25, then the third.
TERMS = [(0.1, 0.6), (0.2, 0.3), (0.5, 0.2), (0.6, 0.6), (0.9, 0.9)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study") / "models"
    for seed in range(5):
        studies.save_source(directory / f"{seed}.safetensors", seed)
    return directory


@pytest.fixture
def measured_games(monkeypatch):
    calls = []

    def measure_distances(config, models, *_):
        calls.append(config.game)
        candidates = (
            Candidate(m.name, m.game, *terms) for m, terms in zip(models, TERMS, strict=True)
        )
        return Distances(config.game, tuple(candidates), target_steps=16)

    monkeypatch.setattr(source_selection, "measure_distances", measure_distances)
    return calls


@pytest.fixture
def make_plan(sources, measured_games, tmp_path, monkeypatch):
    monkeypatch.chdir(sources.parent)
    return lambda **changes: plan_experiment(
        read_study(studies.make_study("models", **changes)), tmp_path / "out"
    )


def get_run_ids(plan):
    return [job.id for job in plan.manifest.jobs]


def test_alphas_that_select_one_source_share_a_run(make_plan, measured_games, tmp_path):
    planned = make_plan(alphas=["0.02:0.98:0.048"], seeds=[0, 1])
    scratch, *treatments = jobs = [job for job in planned.manifest.jobs if job.seed == 1]
    assert [(job.arm.strategy, job.arm.sources, len(job.arm.alphas)) for job in jobs] == [
        ("scratch", (), 0),
        ("finetune", ("models/2.safetensors",), 5),
        ("finetune", ("models/1.safetensors",), 11),
        ("finetune", ("models/0.safetensors",), 5),
    ]
    assert {(job.baseline, job.arm.selection_steps) for job in treatments} == {(scratch.id, 16)}
    assert (len(set(get_run_ids(planned))), len(planned.new_files), measured_games) == (
        8,
        5,
        ["CartPole"],
    )
    assert not (tmp_path / "out").exists()


def test_21_alphas_and_5_measured_sources_take_at_most_6_runs(sources, tmp_path):
    table = studies.make_study(sources, alphas="0:1:0.05", every_source=True)
    jobs = plan_experiment(read_study(table), tmp_path).manifest.jobs
    assert (len(jobs), sum(len(job.arm.alphas) for job in jobs)) == (6, 21)


def test_grid_of_graft_options_shares_one_scratch_run(make_plan, measured_games):
    grid = {"graft.keep": [0.25, 0.5], "agent.discount": [0.9, 0.95]}
    jobs = make_plan(strategies=["refresh", "mix"], grid=grid).manifest.jobs
    assert collections.Counter(job.arm.strategy for job in jobs) == {
        "scratch": 2,
        "refresh": 4,
        "mix": 4,
    }
    by_id = {job.id: job for job in jobs}
    for job in (job for job in jobs if job.baseline):
        assert by_id[job.baseline].arm.grid == {"agent.discount": job.arm.grid["agent.discount"]}
    assert len(measured_games) == 1


def test_wide_graft_has_a_baseline_of_equal_width(make_plan):
    runs = make_plan(strategies=["mix"], grid={"graft.wide": [False, True]}).target_runs
    scratch, narrow_graft, wide_scratch, wide_graft = runs
    assert [(job.arm.strategy, job.arm.grid) for job in (scratch, wide_scratch)] == [
        ("scratch", {}),
        ("scratch", {"network": "mix"}),
    ]
    assert (narrow_graft.baseline, wide_graft.baseline) == (scratch.id, wide_scratch.id)
    assert runs[2].config.network.head.hidden == len(TERMS) * runs[0].config.network.head.hidden


def test_5000_runs_have_distinct_ids_and_one_measurement(make_plan, measured_games):
    grid = {"agent.learning_rate": [n * 1e-5 for n in range(1, 26)]}
    assert len(set(get_run_ids(make_plan(alphas="0:1:0.05", seeds=range(50), grid=grid)))) == 5000
    assert len(measured_games) == 1


def test_later_plan_keeps_run_ids_and_distances(make_plan, measured_games, tmp_path):
    first = make_plan()
    record_plan(tmp_path / "out", Layout.STUDY, first)
    extended = make_plan(seeds=[0, 1], **{"eval.episodes": 3, "checkpoint.every_steps": 7})
    assert (get_run_ids(extended)[:2], len(measured_games)) == (get_run_ids(first), 1)
    longer = make_plan(steps=800)
    assert {run.config.agent.decay_steps for run in longer.target_runs} == {800}
    assert (set(get_run_ids(longer)) & set(get_run_ids(first)), len(measured_games)) == (set(), 1)
    assert set(get_run_ids(make_plan(**{"agent.discount": 0.5}))).isdisjoint(get_run_ids(first))
    assert len(set(get_run_ids(make_plan(**{"graft.shrink": 0.5}))) & set(get_run_ids(first))) == 1


def test_run_id_depends_on_source_weights_and_not_path(sources, make_plan, tmp_path):
    def plan_run_ids():
        table = studies.make_study(tmp_path / "moved", alphas=1)
        return get_run_ids(plan_experiment(read_study(table), tmp_path / "out"))

    shutil.copytree(sources, tmp_path / "moved")
    before = plan_run_ids()
    assert before == get_run_ids(make_plan(alphas=1))
    studies.save_source(tmp_path / "moved/0.safetensors", seed=9)
    assert [old == new for old, new in zip(before, plan_run_ids(), strict=True)] == [True, False]


def test_swept_budgets_are_separate_runs(tmp_path):
    table = studies.make_study(grid={"steps": [400, 8e2]}, **{"agent.decay_steps": 100})
    del table["steps"]
    table["replay.importance_steps"] = 100
    jobs = plan_experiment(read_study(table), tmp_path).manifest.jobs
    assert [(job.arm.steps, job.arm.grid) for job in jobs] == [
        (400, {"steps": 400}),
        (800, {"steps": 800}),
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tuning.freeze_layers": "cnv*"}, "tuning.freeze_layers"),
        ({"graft.layers": "cnv*"}, "graft.layers"),
        ({"graft.layers": "output"}, "graft.layers=output matches no hidden layer"),
        ({"sources": "gone"}, "gone does not exist"),
        ({"train_sources.games": "CartPole"}, "CartPole has none"),
        ({"train_sources.games": "Acrobot", "targets": "CartPole"}, "No source is compatible with"),
    ],
)
def test_errors_are_raised_before_any_source_is_trained(tmp_path, changes, cause):
    table = {"targets": "Pong", "train_sources.games": "Boxing", "train_sources.steps": 400}
    table = (
        studies.make_study()
        | table
        | ({"targets": "CartPole"} if "none" in cause else {})
        | changes
    )
    with pytest.raises(jt.InputError, match=cause):
        plan_experiment(read_study(table), tmp_path)


def test_plan_may_request_more_devices_than_the_planner_has(tmp_path):
    table = studies.make_study(devices=8) | {"env.num_envs": 8}
    [resources] = plan_experiment(read_study(table), tmp_path).resources.values()
    assert resources.devices == 8
    with pytest.raises(jt.InputError, match="devices=3 must divide"):
        plan_experiment(read_study(table | {"devices": 3}), tmp_path)
    with pytest.raises(jt.InputError, match="devices=8, but JAX finds only 4"):
        jt.sweep(table, tmp_path / "out", executor="in-process")
