"""A small study as a user runs it: real processes, real signals, and a real Ray instance."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import jaxtransfer as jt
from jaxtransfer.config import tables
from jaxtransfer.storage.checkpoints import CheckpointStore
from tests import isolated_ray, processes, studies


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """A study's file, and under `local` its results."""
    study_directory = tmp_path_factory.mktemp("sweep")
    studies.save_source(study_directory / "source.safetensors")
    table = studies.make_study("source.safetensors", **{"eval.episodes": 2, "agent.decay_to": 1})
    (study_directory / "study.toml").write_text(tables.dump_toml(table))
    assert jt.sweep(
        study_directory / "study.toml", study_directory / "local", workers=2
    ).counts == {"done": 2}
    return study_directory


def get_results(directory):
    return [
        (job.spec, job.eval_score, jt.load_model(job.path).hash)
        for job in jt.status(directory).jobs
    ]


def wait_until(condition):
    deadline = time.monotonic() + processes.WAIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_ray_gives_the_results_of_the_local_executor(study_directory, tmp_path):
    pytest.importorskip("ray")
    if not isolated_ray.can_isolate_network():
        pytest.skip("Ray is started only in a network namespace, and none can be made here.")
    out = tmp_path / "out"
    completed = isolated_ray.run_isolated_command(
        tmp_path, "sweep", study_directory / "study.toml", "--out", out, "--executor=ray"
    )
    assert completed.returncode == 0, completed.stderr
    assert get_results(out) == get_results(study_directory / "local")


@pytest.mark.parametrize(
    ("signal_number", "status"),
    [(signal.SIGTERM, 75), (signal.SIGKILL, -9)],
)
@pytest.mark.slow
def test_signal_saves_the_runs(study_directory, tmp_path, monkeypatch, signal_number, status):
    file = study_directory / "study.toml"
    out = shutil.copytree(study_directory / "local", tmp_path / "out")
    arguments = ["sweep", file, "--out", out, "--steps=1e8", "--workers=1", "--json"]
    command = [sys.executable, "-m", "jaxtransfer", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as sweep:
        try:
            wait_until(lambda: sweep.poll() or jt.status(out).jobs[0].steps_done > 500)
            with pytest.raises(jt.InputError, match="Another sweep"):
                jt.sweep(file, out)
        finally:
            sweep.send_signal(signal_number)
        output = sweep.stdout.read()
    assert sweep.returncode == status
    if status == 75:
        assert [job["state"] for job in json.loads(output)["jobs"]] == ["interrupted", "pending"]
    wait_until(lambda: "running" not in jt.status(out).counts)
    saved = jt.status(out).jobs[0].steps_done
    assert saved > 500

    studies.FakeWorkers(monkeypatch)
    [job] = jt.sweep(file, out, {"steps": saved + 100}, part="0/2", progress=False).jobs
    assert (job.state, jt.load_run(job.path).status.resumed_from) == ("done", saved)


@pytest.mark.slow
def test_twenty_kills_of_a_worker_with_eight_runs_lose_only_unsaved_steps(tmp_path):
    """Each kill comes a random time after the worker has saved again."""
    changes = {"steps": 10**5, "checkpoint.every_steps": 200, "hardware.runs_per_process": 8}
    table = studies.make_study(seeds=list(range(8)), **changes)
    (tmp_path / "study.toml").write_text(tables.dump_toml(table))
    out = tmp_path / "out"
    arguments = ["sweep", tmp_path / "study.toml", "--out", out, "--workers=1"]
    rng = random.Random(0)
    saved_steps = {}

    def have_all_saved_again():
        paths = list(out.glob("runs/*/state.json"))
        steps = [CheckpointStore(path.parent).get_latest_steps() for path in paths]
        return len(paths) == 8 and min(steps) > max(saved_steps.values(), default=0)

    for _ in range(20):
        with subprocess.Popen([sys.executable, "-m", "jaxtransfer", *arguments]) as sweep:
            try:
                wait_until(have_all_saved_again)
                time.sleep(rng.uniform(0, 1))
            finally:
                for worker in psutil.Process(sweep.pid).children():
                    worker.kill()
        assert sweep.returncode == 1
        for job in jt.status(out).jobs:
            run = jt.load_run(job.path)
            assert run.status.resumed_from == saved_steps.get(job.path, 0)
            saved_steps[job.path] = CheckpointStore(job.path).get_latest_steps()
            logged_steps = [row["steps"] for row in run.read_rows()]
            assert logged_steps == sorted(set(logged_steps))
            assert 0 <= logged_steps[-1] - saved_steps[job.path] <= 200 + 4
