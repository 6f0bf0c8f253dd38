"""Kills, signals, full disks and other faults, injected into real training processes."""

import contextlib
import functools
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time

import jax
import pytest

import jaxtransfer as jt
from jaxtransfer.runtime import resources
from jaxtransfer.storage.checkpoints import CheckpointStore
from tests import buckets, processes
from tests.support import make_tiny_config
from tests.training.invariants import (
    CONFIG,
    LONG_CONFIG,
    assert_run_is_consistent,
    get_logged_steps,
    read_all_files,
    train_to_completion,
)


def test_train_resumes_after_kills_during_the_first_save(tmp_path):
    expected_by_pattern = {
        r"replay/.*\.zst$": 0,
        r"checkpoints/\d+/default$": 0,
        r"model\.safetensors$": 2,
    }
    for pattern, expected_hundreds in expected_by_pattern.items():
        process = processes.start_training(
            CONFIG,
            tmp_path,
            before=[processes.make_rename_hook(pattern, processes.kill_current_process)],
        )
        assert process.wait().status == -signal.SIGKILL
        assert CheckpointStore(tmp_path).get_latest_steps() // 100 == expected_hundreds
        run = jt.load_run(tmp_path)
        assert (run.status.state, run.is_live) == ("running", False)
    assert train_to_completion(CONFIG, tmp_path).status.resumed_from // 100 == 2
    assert_run_is_consistent(tmp_path)


@pytest.mark.parametrize("kill_count", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_random_kills_lose_only_the_steps_since_the_last_checkpoint(kill_count, tmp_path):
    rng = random.Random(kill_count)
    run = jt.Run(tmp_path)
    checkpoints = CheckpointStore(tmp_path)
    saved_rows = []
    for index in range(kill_count):
        saved_steps = checkpoints.get_latest_steps()
        process = processes.start_training(LONG_CONFIG, tmp_path)
        if index % 4 == 3:  # Kill it during start-up and restore.
            process.wait_until(lambda: run.is_live)
        else:
            process.wait_until(
                lambda saved_steps=saved_steps: checkpoints.get_latest_steps() > saved_steps
            )
        time.sleep(rng.uniform(0, 0.5))
        assert process.wait(0).status == -signal.SIGKILL
        rows = run.read_rows()
        assert saved_steps <= checkpoints.get_latest_steps() == checkpoints.load()["steps"]
        assert rows[-1]["steps"] - checkpoints.get_latest_steps() < 204
        assert rows[: len(saved_rows)] == saved_rows
        saved_rows = [row for row in rows if row["steps"] <= checkpoints.get_latest_steps()]
    train_to_completion(
        LONG_CONFIG.replace(steps=saved_rows[-1]["steps"] // 100 * 100 + 300), tmp_path
    )
    assert run.status.resumed_from == saved_rows[-1]["steps"]
    assert run.read_rows()[: len(saved_rows)] == saved_rows
    assert_run_is_consistent(tmp_path)


def _copy_before_each_change(directory, copies):
    """Copies `directory` before each rename or removal. A kill there would leave that copy."""
    lock = threading.RLock()
    indices = iter(range(10_000))

    def copy_if_present(source, target):
        # A change happens after its hook returns, so it can race with another thread's copy.
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(source, target)

    def audit_hook(event, arguments):
        if event in ("os.rename", "os.remove", "os.rmdir") and str(copies) not in str(arguments):
            with lock:
                shutil.copytree(
                    directory, copies / str(next(indices)), copy_function=copy_if_present
                )

    sys.addaudithook(audit_hook)


@pytest.mark.slow
@pytest.mark.parametrize("in_bucket", [False, True])
def test_train_resumes_from_every_intermediate_directory_state(
    in_bucket, bucket, tmp_path, monkeypatch
):
    directory = os.environ[buckets.ROOT] if in_bucket else tmp_path / "run"
    copies = tmp_path / "copies"
    config = CONFIG.replace({"replay.capacity": 200})
    hooks = [functools.partial(_copy_before_each_change, directory, copies)]
    process = processes.start_training(
        config, f"{bucket}/run" if in_bucket else directory, before=hooks
    )
    assert process.wait().status == 0
    resumed_hundreds = set()
    for copy in copies.iterdir():
        monkeypatch.setenv(buckets.ROOT, str(copy))
        output_directory = f"{bucket}/run" if in_bucket else copy
        resumed_hundreds.add(
            train_to_completion(config, output_directory).status.resumed_from // 100
        )
        assert_run_is_consistent(output_directory)
    assert resumed_hundreds == {0, 2, 4}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_and_exits_with_75(signal_number, tmp_path):
    config = LONG_CONFIG.replace({"checkpoint.every_steps": 0})
    process = processes.start_training(config, tmp_path, "--json")
    process.wait_until(lambda: get_logged_steps(tmp_path) > 200)
    process.send_signal(signal_number)
    result = process.wait()
    status = jt.load_run(tmp_path).status
    assert (result.status, status.state) == (75, "interrupted")
    assert f"Saved at {status.steps:,} steps" in json.loads(result.stdout)["error"]
    assert (
        status.steps == get_logged_steps(tmp_path) == CheckpointStore(tmp_path).get_latest_steps()
    )
    train_to_completion(config.replace(steps=status.steps // 100 * 100 + 200), tmp_path)
    assert_run_is_consistent(tmp_path, stop_count=1)


def test_lock_rejects_second_process_until_the_first_exits(tmp_path):
    first = processes.start_training(LONG_CONFIG, tmp_path)
    first.wait_until(lambda: CheckpointStore(tmp_path).get_latest_steps())
    first.send_signal(signal.SIGSTOP)
    original_files = read_all_files(tmp_path)
    second = processes.start_training(LONG_CONFIG, tmp_path).wait()
    assert (second.status, read_all_files(tmp_path)) == (2, original_files)
    assert "Another process is working in" in second.stderr
    first.wait(0)
    train_to_completion(
        LONG_CONFIG.replace(steps=get_logged_steps(tmp_path) // 100 * 100 + 100), tmp_path
    )
    assert_run_is_consistent(tmp_path)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return train_to_completion(CONFIG, tmp_path_factory.mktemp("run"))


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return jt.load_run(shutil.copytree(finished_run.path, tmp_path / "run"))


def _limit_file_size(max_bytes):
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


@pytest.mark.parametrize(
    ("last_written_pattern", "max_bytes", "failing_name"),
    [(r"model\.safetensors$", 0, "state.json"), (r"\.zst$", 1500, "checkpoints")],
)
def test_full_disk_preserves_the_last_checkpoint(
    last_written_pattern, max_bytes, failing_name, copied_run, finished_run
):
    config = CONFIG.replace(steps=600)
    hook = processes.make_rename_hook(
        last_written_pattern, functools.partial(_limit_file_size, max_bytes)
    )
    result = processes.start_training(config, copied_run.path, before=[hook]).wait()
    assert (result.status, "Traceback" in result.stderr) == (1, False), result.stderr
    assert result.stderr.splitlines()[-1].startswith(
        f"Error: Cannot write {copied_run.path}/{failing_name}"
    )
    assert result.stderr.endswith("File too large.\n")
    assert copied_run.status.state != "done"
    assert (
        train_to_completion(config, copied_run.path).status.resumed_from
        == finished_run.status.steps
    )
    assert_run_is_consistent(copied_run.path)


def test_train_rejects_foreign_files_and_other_config_without_writing(copied_run, tmp_path):
    original_files = read_all_files(tmp_path)
    foreign_directory = processes.start_training(CONFIG, tmp_path).wait()
    other_config = processes.start_training(
        CONFIG, copied_run.path, "--set", "replay.ratio=4"
    ).wait()
    assert (foreign_directory.status, other_config.status, read_all_files(tmp_path)) == (
        2,
        2,
        original_files,
    )
    assert "holds other files" in foreign_directory.stderr
    assert "replay.ratio=2.0 (stored), replay.ratio=4.0 (requested)" in other_config.stderr


def test_resume_on_more_devices_preserves_batch_size_ratio_and_exploration(
    copied_run, finished_run
):
    result = processes.start_training(
        CONFIG.replace(devices=4), copied_run.path, "--steps=8e2", "--json", devices=4
    ).wait()
    assert json.loads(result.stdout)["resumed_from"] == finished_run.status.steps
    # Only the durations that are fractions of the budget follow the new budget.
    changes = {"steps": 800, "devices": 4, "agent.decay_steps": 800, "replay.importance_steps": 800}
    assert copied_run.config == finished_run.config.derive(changes)
    exploration = finished_run.config.exploration
    metrics = copied_run.metrics
    slope = (exploration.epsilon_start - exploration.epsilon_end) / exploration.decay_steps
    expected = (exploration.epsilon_start - slope * (metrics.steps - 100)).clip(
        lower=exploration.epsilon_end
    )
    assert list(metrics.epsilon) == pytest.approx(list(expected))
    assert_run_is_consistent(copied_run.path)


def test_divergence_preserves_the_last_finite_checkpoint(tmp_path):
    config = CONFIG.replace({"agent.learning_rate": 1e30, "checkpoint.every_steps": 50})
    result = processes.start_training(config, tmp_path).wait()
    run = jt.load_run(tmp_path)
    assert (result.status, run.status.state) == (1, "diverged")
    assert "diverged by step" in result.stderr
    assert 50 <= CheckpointStore(tmp_path).get_latest_steps() == run.model.card.steps < 104


def _use_fake_cgroups(directory):
    resources._PROC_CGROUP_FILE = directory / "own"
    resources._CGROUP_ROOT = directory


def test_train_rejects_replay_above_the_cgroup_memory_limit(tmp_path):
    for name, text in {"own": "0::/", "memory.max": 3 * 10**8, "memory.current": 10**8}.items():
        (tmp_path / name).write_text(f"{text}\n")
    config = make_tiny_config("per", "Pong", {"steps": 10**7, "replay.capacity": 10**5})
    hooks = [functools.partial(_use_fake_cgroups, tmp_path)]
    result = processes.start_training(config, tmp_path / "run", before=hooks).wait()
    assert (result.status, (tmp_path / "run").exists()) == (2, False)
    assert "needs 0.7 GB of memory, and 0.2 GB is free. Lower replay.capacity" in result.stderr


@pytest.mark.parametrize("platforms", ["cuda", "cuda,cpu"])
def test_train_rejects_missing_accelerator(platforms, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hooks = [functools.partial(_set_platforms, platforms)]
    result = processes.start_training(CONFIG, tmp_path / "run", before=hooks).wait()
    assert (result.status, (tmp_path / "run").exists()) == (2, False)
    assert "JAX_PLATFORMS asks for cuda, and JAX cannot use one here" in result.stderr


def _set_platforms(platforms):
    jax.config.update("jax_platforms", platforms)
