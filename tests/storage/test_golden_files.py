"""Release 0.3.0 wrote these files with released/write_files.py. They open, report and continue."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.experiments.identity import InputHasher
from jaxtransfer.experiments.migration import describe_inherited_options, migrate_manifest
from jaxtransfer.storage.manifests import read_manifest
from jaxtransfer.storage.specs import Layout
from jaxtransfer.workflows.transferring import make_transfer_request
from tests.storage.released import write_files

GOLDEN = Path(__file__).parent / "released" / "0.3.0"
MODEL_HASHES = {
    "Pong.safetensors": "5458a165e2b1e301",
    "graft.safetensors": "177550ec0a8ec3ea",
    "replay": "07d3737daf6f789c",
    "rollout": "f4bd043da69b0d06",
}
TRANSFER_HASHES = {
    "scratch/seed-0": "9cfc80b9a93e36a2",
    "scratch/seed-1": "1cd783fa09bf387c",
    "transfer/seed-0": "a697d0133a02399a",
    "transfer/seed-1": "b67fa98daefb33d1",
}
STUDY_HASHES = {
    "9fb8fd9d75c3": "5c821d2075bf8ae1",
    "075310beb096": "959a32cd372376d2",
    "3a72f2b27839": "9cfc80b9a93e36a2",
    "5465a546d902": "a697d0133a02399a",
    "6c7b9b083cc1": "e2c142438eaac426",
    "cfc82ec1f737": "eac2a6cf9f7f9106",
    "e9202f13cbb8": "1cd783fa09bf387c",
    "acebb98719da": "b67fa98daefb33d1",
}


@pytest.fixture(autouse=True)
def work_in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GOLDEN, tmp_path / "golden"))


def get_model_hashes(directory):
    return {job.spec.id: jt.load_model(job.path).hash for job in jt.status(directory).jobs}


def read_logs():
    """They hold timings, so they change if anything is trained again."""
    return {path: path.read_bytes() for path in Path().rglob("metrics.jsonl")}


def test_models_keep_their_hashes_and_q_values():
    assert {name: jt.load_model(name).hash for name in MODEL_HASHES} == MODEL_HASHES
    states = (np.arange(4 * 84 * 84) % 251).astype(np.uint8).reshape(1, 4, 84, 84)
    pong = jt.load_model("Pong.safetensors").q_values(states)
    graft = jt.load_model("graft.safetensors").q_values(states)
    np.testing.assert_allclose(pong[0, :3], [0.215164, 0.188035, 0.117531], atol=1e-5)
    np.testing.assert_allclose(graft[0, :3], [0.016495, -0.119994, 0.106526], atol=1e-5)


def test_graft_trains_with_its_stored_frozen_units():
    graft = jt.load_model("graft.safetensors")
    config = jt.preset("fast", write_files.PONG, game="Boxing", steps=60, devices=1)
    trained = jt.train(config, "boxing", init=graft, progress=False).model
    before, after = (model.params["column_0"]["conv_0"]["kernel"] for model in (graft, trained))
    assert (before == after).all(axis=(0, 1, 2)).tolist() == [True, False]


@pytest.mark.parametrize(("name", "steps"), [("replay", 200), ("rollout", 300)])
def test_run_reports_and_continues(name, steps):
    config = write_files.RUNS[name]
    rows = jt.load_run(name).read_rows()
    assert jt.report(name).results.budgets == {"CartPole": steps}
    assert jt.train(config, name, progress=False).model.hash == MODEL_HASHES[name]
    run = jt.train(config.replace(steps=2 * steps, devices=1), name, progress=False)
    assert (run.status.resumed_from, run.read_rows()[: len(rows)]) == (steps, rows)
    assert run.status.steps >= 2 * steps


def test_transfer_reports_and_repeats_without_training():
    logs = read_logs()
    table = jt.report("transfer").results.table()
    assert dict(zip(table.arm, table.seeds, strict=True)) == {"scratch": 2, "auto from rollout": 2}
    result = jt.transfer(write_files.TRANSFER, ["replay", "rollout"], "transfer", seeds=2)
    assert (result.decision.source, result.summary()["evaluation"]["scratch"]) == ("rollout", 15.75)
    assert get_model_hashes("transfer") == TRANSFER_HASHES
    assert read_logs() == logs


def test_study_reports_and_repeats_without_training():
    logs = read_logs()
    assert jt.report("study").results.table().seeds.tolist() == [2, 2, 2, 2]
    assert jt.sweep(write_files.STUDY, "study").counts == {"done": 8}
    assert get_model_hashes("study") == STUDY_HASHES
    assert read_logs() == logs


def test_transfer_repeats_after_its_source_has_trained_further(caplog):
    jt.train(write_files.RUNS["rollout"].replace(steps=600, devices=1), "rollout", progress=False)
    logs = read_logs()
    for _ in range(2):  # The first command migrates the manifest.
        jt.transfer(write_files.TRANSFER, ["replay", "rollout"], "transfer", seeds=2)
        assert (get_model_hashes("transfer"), read_logs()) == (TRANSFER_HASHES, logs)
    assert "rollout has changed" in caplog.text
    with pytest.raises(jt.InputError, match="no copy of its weights with hash=f4bd043da69b0d06"):
        jt.transfer(write_files.TRANSFER, ["replay", "rollout"], "transfer", seeds=3)


def test_transfer_names_the_stored_options_that_the_command_omits():
    config = write_files.TRANSFER
    manifest = migrate_manifest(
        read_manifest(Path("transfer"), Layout.TRANSFER),
        Path("transfer"),
        InputHasher(make_transfer_request(config, "rollout")),
    ).manifest
    explicit_runs = [
        run.model_copy(update={"arm": run.arm.model_copy(update={"strategy": "finetune"})})
        for run in manifest.jobs
    ]
    [notice] = describe_inherited_options(
        manifest.model_copy(update={"jobs": explicit_runs}), config
    )
    assert "graft.outputs=True (stored), graft.outputs=False (default)" in notice


def test_transfer_takes_another_seed_into_its_arms(workers):
    result = jt.transfer(write_files.TRANSFER, ["replay", "rollout"], "transfer", seeds=3)
    assert [job["seed"] for job in workers.jobs] == [2, 2]
    assert (result.comparison.seeds, result.summary()["curve"]) == (3, "training")
    assert get_model_hashes("transfer").items() > TRANSFER_HASHES.items()


def test_transfer_keeps_its_runs_when_a_larger_budget_supersedes_them(workers):
    sources = ["replay", "rollout"]
    longer = jt.transfer(write_files.TRANSFER.replace(steps=220), sources, "transfer", seeds=1)
    assert longer.summary()["curve"] == "evaluation"
    jt.transfer(write_files.TRANSFER, sources, "transfer", seeds=2)
    assert [job["steps"] for job in workers.jobs] == [220, 220]
    assert get_model_hashes("transfer") == TRANSFER_HASHES


def test_transfer_with_runs_from_two_sources_credits_each_to_its_own():
    """That release let a second command add seeds from another source."""
    shutil.copy("study/starts/075310beb096.safetensors", "transfer/starts/seed-1.safetensors")
    arms = set(jt.load_runs("transfer").arm)
    assert arms == {"scratch", "auto from CartPole@f4bd04", "auto from CartPole@07d373"}


@pytest.mark.slow
def test_study_trains_only_the_arms_that_an_edit_adds(workers):
    jt.sweep(write_files.STUDY, "study")
    strategies = [*write_files.STUDY["strategies"], "progressive"]
    jt.sweep(write_files.STUDY | {"strategies": strategies, "seeds": [0]}, "study")
    assert {job["grid"].get("network", job["strategy"]) for job in workers.jobs} == {"progressive"}


@pytest.mark.slow
def test_study_continues_without_its_sources_and_with_an_unstarted_run(workers):
    for directory in ("replay", "rollout", "study/runs/cfc82ec1f737"):
        shutil.rmtree(directory)
    assert jt.sweep(write_files.STUDY | {"seeds": [0, 1, 2]}, "study").counts == {"done": 12}
    assert [job["seed"] for job in workers.jobs] == [1, 2, 2, 2, 2]
    assert jt.report("study").results.table().seeds.tolist() == [3, 3, 3, 3]
    assert len(get_model_hashes("study").items() & STUDY_HASHES.items()) == 7
