"""Configs for fault-tolerance tests, and the invariants of a finished run."""

import jaxtransfer as jt
from jaxtransfer.storage.checkpoints import CheckpointStore
from jaxtransfer.storage.files import as_path
from tests.support import make_tiny_config

CONFIG = make_tiny_config("per", changes={"checkpoint.every_steps": 200})
LONG_CONFIG = CONFIG.replace({"steps": 10**7, "replay.capacity": 600})


def train_to_completion(config, output_directory):
    return jt.train(config, output_directory, progress=False)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_logged_steps(output_directory):
    rows = jt.Run(as_path(output_directory)).read_rows()
    return rows[-1]["steps"] if rows else 0


def assert_run_is_consistent(output_directory, stop_count=0):
    """Checks that all files of a finished run agree. Each stop request may have added a row."""
    run = jt.load_run(output_directory)
    status = run.status
    metrics = run.metrics
    checkpoints = CheckpointStore(run.path)
    checkpoint = checkpoints.load()
    assert (status.state, run.is_live) == ("done", False)
    assert status.steps == checkpoint["steps"] == run.model.card.steps == metrics.steps.iloc[-1]
    assert status.steps >= run.config.steps

    intervals = list(range(1, status.steps // 100 + 1))
    assert [index for index in (metrics.steps // 100).unique() if index] == intervals
    assert len(metrics) <= len(intervals) + stop_count
    assert metrics.steps.diff().min() > 0
    assert metrics.episodes.is_monotonic_increasing
    assert metrics.seconds.is_monotonic_increasing
    assert list(metrics.updates) == list((metrics.steps - 100).clip(lower=0) // 4)
    assert checkpoint["updates"] == status.steps // 4 - 25
    assert status.trained_samples == 8 * checkpoint["updates"]

    kernel = run.model.params["head"]["output"]["kernel"]
    assert (kernel == checkpoint["params.head.output.kernel"]).all()
    first_row, end_row = checkpoint["ring.rows"]
    elapsed_steps = [rows["age"] for _, rows in checkpoints.read_rows(first_row, end_row, range(4))]
    assert sum(map(len, elapsed_steps)) == len(checkpoint["ring.priority"]) == end_row - first_row
    if first_row == 0:
        assert sum((chunk > 0).sum() for chunk in elapsed_steps) == status.steps
    names = {path.name for path in run.path.iterdir() if not path.name.startswith(".")}
    expected_files = {"config.toml", "metrics.jsonl", "model.safetensors", "state.json"}
    assert names == expected_files | {"checkpoints", "replay"}
    assert len(list((run.path / "checkpoints").iterdir())) == 1
