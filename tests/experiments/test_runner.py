"""Scheduling and error handling of a sweep. test_processes.py uses real processes."""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.config import tables
from jaxtransfer.executors.base import CommandResult
from jaxtransfer.experiments import scheduler
from jaxtransfer.experiments.grid import read_study
from jaxtransfer.experiments.planner import plan_experiment
from jaxtransfer.initialization import source_selection
from jaxtransfer.runtime import resources
from jaxtransfer.storage import files
from jaxtransfer.storage.manifests import read_manifest
from jaxtransfer.storage.specs import Layout
from tests import studies, support

CRASH = CommandResult(1, "Traceback\nValueError: [bold]worker crashed")


@pytest.fixture
def run_sweep(tmp_path, capsys, workers):
    def run_sweep(table, *options, status=0):
        (tmp_path / "study.toml").write_text(tables.dump_toml(table))
        arguments = ["sweep", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]
        assert cli.run([*arguments, "--json", *options]) == status
        return json.loads(capsys.readouterr().out)

    return run_sweep


def get_states(output):
    return [job["state"] for job in output["jobs"]]


def get_initial_parents(run):
    initial_model = jt.load_model(run.parents[1] / f"starts/{run.name}.safetensors")
    assert jt.load_run(run).status.init == initial_model.hash
    return initial_model.card.parents


def test_failed_run_stops_no_other_and_repeat_finishes_it(run_sweep, workers, tmp_path, capsys):
    table = studies.make_study(
        studies.save_source(tmp_path / "a.safetensors"), **{"eval.episodes": 1}
    )
    dry_run = run_sweep(table, "--dry-run")
    assert (get_states(dry_run), dry_run["steps"], (tmp_path / "out").exists()) == (
        ["pending"] * 2,
        800,
        False,
    )

    workers.before = lambda job: job["strategy"] == "scratch" and CRASH
    failed = run_sweep(table, status=1)
    assert get_states(failed) == ["failed", "done"]
    assert "worker crashed" in failed["error"]
    assert [job["id"] for job in failed["jobs"]] == [job["id"] for job in dry_run["jobs"]]
    assert cli.run(["status", str(tmp_path / "out")]) == 0
    assert "ValueError: [bold]worker crashed" in capsys.readouterr().out

    workers.before = lambda job: None
    assert get_states(run_sweep(table)) == get_states(run_sweep(table)) == ["done"] * 2
    assert [job["strategy"] for job in workers.jobs] == ["scratch", "finetune", "scratch"]
    assert get_states(run_sweep(table, "--steps=500", "--dry-run")) == ["pending"] * 2

    scratch, treatment = (jt.load_run(job.path) for job in jt.status(tmp_path / "out").jobs)
    assert get_initial_parents(treatment.path) == (jt.load_model(tmp_path / "a.safetensors").hash,)
    plain_run = jt.train(
        support.make_tiny_config("fast", changes={"init_stream": 1}),
        tmp_path / "alone",
        progress=False,
    )
    assert scratch.model.hash == plain_run.model.hash
    assert jt.status(plain_run.path).table()["state"].to_dict() == {"alone": "done"}
    assert set(jt.load_runs(tmp_path / "out")["strategy"]) == {"scratch", "finetune"}


def test_sources_train_first_and_a_failed_one_stops_no_other(run_sweep, workers, tmp_path):
    table = studies.make_study(targets=["Pong"], every_source=True, strategies=["finetune"])
    table |= {"network.columns": support.TINY_TORSO, "network.join": [], "steps": 8}
    table |= {"train_sources.games": ["Pong", "Boxing"], "train_sources.steps": 12}
    dry_run = run_sweep(table, "--dry-run")
    assert (dry_run["runs"], dry_run["later_runs"]) == (2, 2)

    workers.before = lambda job: job["strategy"] == "source" and CRASH
    assert get_states(run_sweep(table, status=1)) == ["failed", "failed", "done"]
    workers.before = lambda job: job["game"] == "Pong" and job["strategy"] == "source" and CRASH
    *_, boxing, _, treatment = jobs = run_sweep(table, status=1)["jobs"]
    assert [job["state"] for job in jobs] == ["failed", "done", "done", "done"]
    assert (treatment["sources"], boxing["steps_done"]) == (["Boxing"], 12)
    assert get_initial_parents(Path(treatment["path"])) == (jt.load_model(boxing["path"]).hash,)


def test_diverged_run_is_reported_and_not_retried(run_sweep, workers):
    table = studies.make_study(**{"agent.learning_rate": 1e30})
    assert (
        get_states(run_sweep(table, status=1))
        == get_states(run_sweep(table, status=1))
        == ["diverged"]
    )
    assert len(workers.jobs) == 1


def test_killed_run_reports_its_signal(run_sweep, workers):
    workers.before = lambda job: CommandResult(-9, "")
    assert (
        "signal 9, perhaps for lack of memory" in run_sweep(studies.make_study(), status=1)["error"]
    )


def test_parts_partition_the_runs(run_sweep, workers, tmp_path):
    workers.before = lambda job: CRASH
    table = studies.make_study(seeds=[0, 1, 2, 3, 4])
    with files.lock_directory(tmp_path / "out/.sweeps/0-of-2"):
        assert "Another sweep" in run_sweep(table, status=2)["error"]
        assert "Another sweep" in run_sweep(table, "--part=0/2", status=2)["error"]
        assert "Another sweep" in run_sweep(table, "--part=1/3", status=2)["error"]
        run_sweep(table, "--part=1/2", status=1)
    run_sweep(table, "--part=0/2", status=1)
    assert [job["seed"] for job in workers.jobs] == [1, 3, 0, 2, 4]


def test_part_trains_sources_that_no_other_part_has_started(run_sweep, workers):
    workers.before = lambda job: CRASH
    trained = {"train_sources.games": ["Boxing", "Gopher"], "train_sources.steps": 8}
    run_sweep(studies.make_study(targets=["Pong"], **trained), "--part=1/2", status=1)
    assert [job["game"] for job in workers.jobs] == ["Gopher", "Boxing"]


def test_first_stored_distances_take_precedence(workers, tmp_path, monkeypatch):
    workers.before = lambda job: CRASH
    table = studies.make_study(studies.save_source(tmp_path / "a.safetensors"))
    out = tmp_path / "out"
    concurrent_manifest = plan_experiment(read_study(table), out).manifest.to_json()
    next(iter(concurrent_manifest["measurements"].values()))["sources"][0]["feature_distance"] = (
        0.125
    )
    measure = source_selection.measure_distances

    def measure_after_concurrent_write(*arguments):
        files.write_json(out / "study.json", concurrent_manifest)
        return measure(*arguments)

    monkeypatch.setattr(source_selection, "measure_distances", measure_after_concurrent_write)
    with pytest.raises(jt.RunError):
        jt.sweep(table, out, part="1/2", progress=False)
    [source] = read_manifest(out, Layout.STUDY).distances["CartPole"]["sources"]
    assert source["feature_distance"] == 0.125


def test_sweep_waits_for_a_locked_run(run_sweep, workers, monkeypatch):
    workers.before = lambda job: CRASH
    table = studies.make_study(seeds=[0, 1])
    path = Path(run_sweep(table, "--dry-run")["jobs"][0]["path"])
    run_sweep(table, status=1)
    with contextlib.ExitStack() as owner:
        owner.enter_context(files.lock_directory(path))
        monkeypatch.setattr(scheduler, "_wait_for_locks", owner.close)
        assert get_states(run_sweep(table, "--dry-run")) == ["running", "failed"]
        run_sweep(table, status=1)
    assert [job["seed"] for job in workers.jobs] == [0, 1, 1, 0]


def test_memory_is_summed_over_workers_before_measuring(run_sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "get_free_memory_bytes", lambda: 10**10)
    monkeypatch.setattr(resources, "get_usable_cores", lambda: [0, 1, 2, 3])
    table = {"targets": ["Pong"], "steps": 1e6}  # A million frames of 7,056 bytes.
    assert run_sweep(table, "--dry-run")["workers"] == 1
    monkeypatch.delattr(source_selection, "measure_distances")
    error = run_sweep(table | {"sources": ["zoo"]}, "--workers=2", status=2)["error"]
    assert re.match(r"2 workers need 16\.\d GB of memory, and 10.0 GB is free", error)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--workers=0", "workers=0 must"),
        ("--executor=rai", "Choose from: local, ray"),
        ("--part=2/2", "from 0 to N - 1"),
        ("--set=agent.lr=1", "Unknown key 'agent.lr'"),
    ],
)
def test_invalid_option_is_refused(run_sweep, tmp_path, option, cause):
    assert cause in run_sweep(studies.make_study(), option, status=2)["error"]
    assert not (tmp_path / "out").exists()


def test_missing_extra_is_refused_before_anything_is_written(run_sweep, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tensorboard.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    table = studies.make_study(**{"log.tensorboard": True})
    assert "log.tensorboard" in run_sweep(table, status=2)["error"]
    assert not (tmp_path / "out").exists()


def test_directory_with_other_files_is_refused(run_sweep, tmp_path):
    files.write_atomically(tmp_path / "out/notes.txt", "mine")
    assert "other files" in run_sweep(studies.make_study(), status=2)["error"]
    with pytest.raises(jt.InputError, match="no study and no run"):
        jt.status(tmp_path / "out")


def test_study_runs_in_a_bucket(workers, tmp_path, bucket):
    table = studies.make_study(studies.save_source(tmp_path / "a.safetensors"))
    out = f"{bucket}/study"
    assert jt.sweep(table, out, part="1/2", progress=False).counts == {"done": 1}
    assert jt.status(out).counts == {"pending": 1, "done": 1}
