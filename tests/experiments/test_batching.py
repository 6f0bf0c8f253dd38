from types import SimpleNamespace

import pytest

import jaxtransfer as jt
from jaxtransfer.executors.base import Capacity
from jaxtransfer.experiments.batching import make_batches
from jaxtransfer.storage.specs import ArmSpec, Layout, Resources
from jaxtransfer.training import resources
from tests import studies


def get_batches(game, run_count, capacity, runs_per_process=0, run_bytes=1000):
    config = jt.preset("fast", {"hardware.runs_per_process": runs_per_process}, game=game)
    arm = ArmSpec(key="arm", game=game, strategy="scratch", config=config)
    specs = [Layout.STUDY.make_run_spec(arm, seed) for seed in range(run_count)]
    executor = SimpleNamespace(get_capacity=lambda *_: capacity)
    batches = make_batches(specs, {"arm": Resources(1, 1, 0, run_bytes, 0)}, executor, None)
    assert [spec for batch in batches for spec in batch.specs] == specs
    return batches


@pytest.mark.parametrize(
    ("game", "run_count", "capacity", "runs_per_process", "expected"),
    [
        ("Pong", 3, Capacity(2), 0, [1, 1, 1]),
        ("CartPole", 32, Capacity(2), 0, [16, 16]),
        ("CartPole", 34, Capacity(2), 0, [8, 9, 8, 9]),
        ("Pong", 6, Capacity(1, 16), 0, [6]),
        ("Pong", 20, Capacity(1, 16), 0, [10, 10]),
        ("Pong", 8, Capacity(4, 28), 0, [2, 2, 2, 2]),
        ("Pong", 6, Capacity(1), 3, [3, 3]),
    ],
)
def test_batches_are_balanced_over_workers(game, run_count, capacity, runs_per_process, expected):
    batches = get_batches(game, run_count, capacity, runs_per_process)
    assert [len(batch.specs) for batch in batches] == expected


def test_batch_memory_includes_the_copy_of_one_run():
    assert [batch.memory_bytes for batch in get_batches("Pong", 3, Capacity(2), 2)] == [1000, 3000]
    batches = get_batches("CartPole", 4, Capacity(1), run_bytes=1 << 28)
    assert [len(batch.specs) for batch in batches] == [2, 2]


def test_too_many_runs_per_process_are_refused_before_anything_is_written(tmp_path, workers):
    table = {"targets": "Pong", "seeds": range(999), "steps": 1e6}
    with pytest.raises(jt.InputError, match=r"A worker needs 7,\d{3}\.\d GB.*runs_per_process"):
        jt.sweep(table | {"hardware.runs_per_process": 999}, tmp_path / "out", workers=1)
    assert not (tmp_path / "out").exists()


def test_check_memory_counts_the_runs_that_fit(monkeypatch):
    monkeypatch.setattr(resources, "get_free_memory_bytes", lambda: 60 * 10**9)
    run = Resources(1, 1, 7 * 10**9, 7 * 10**9, 0)
    assert resources.check_memory(run) == 7
    with pytest.raises(
        jt.InputError, match=r"8 runs need 63\.0 GB of memory, and 60\.0 GB is free"
    ):
        resources.check_memory(run, 8)


def test_failure_in_a_batch_is_recorded_for_its_run_alone(tmp_path, workers):
    table = studies.make_study(grid={"agent.learning_rate": [1e-3, 1e30]}, seeds=[0, 1])
    with pytest.raises(jt.RunError, match="2 done, 2 diverged"):
        jt.sweep(table | {"hardware.runs_per_process": 0}, tmp_path, workers=1, progress=False)
    assert workers.batch_sizes == [4]
    assert [job.state for job in jt.status(tmp_path).jobs] == ["done", "diverged"] * 2
