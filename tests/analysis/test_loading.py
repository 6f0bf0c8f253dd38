import shutil

import numpy as np
import pandas as pd
import pytest

import jaxtransfer as jt
from jaxtransfer.storage import files
from tests.analysis.synthetic import RAMP, write_run, write_transfer


def test_load_runs_returns_logged_rows_of_trained_run(pong_run):
    table = jt.load_runs(pong_run)
    columns = ["steps", "episodes", "score"]
    np.testing.assert_array_equal(table[columns], pong_run.metrics[columns].astype(float))
    assert set(table.protocol) == {"env.max_episode_steps=60"}
    row = jt.compare(table).table().iloc[0]
    assert (row.seeds, row.budget_steps) == (1, 400)
    assert row.evaluation == pong_run.summary()["eval_score"]


def test_load_runs_skips_partial_row_and_detects_killed_run(tmp_path):
    run = tmp_path / "run"
    write_run(run, RAMP[:3], budget_steps=50_000, state="running")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"steps": 4000, "epi')
    with files.lock_directory(run):
        table = jt.load_runs(tmp_path)
    assert (table.score.tolist(), set(table.state)) == ([1, 2, 3], {"running"})
    assert set(jt.load_runs(tmp_path).state) == {"interrupted"}


def test_load_runs_counts_duplicate_scratch_runs_once(tmp_path):
    write_transfer(tmp_path / "a", RAMP + 5, RAMP, keep=1)
    write_transfer(tmp_path / "b", RAMP + 9, RAMP, keep=0.5, init="b")
    for locations in (tmp_path, [tmp_path / "b", tmp_path / "a", tmp_path / "a"]):
        results = jt.compare(jt.load_runs(locations))
        table = results.table().set_index("arm")
        assert table.seeds.tolist() == [3, 3, 3]
        assert table.gain.dropna().to_dict() == {
            "finetune from zoo:Gopher (graft.keep=0.5)": 9,
            "finetune from zoo:Gopher (graft.keep=1.0)": 5,
        }
        assert results.excluded.reason.str.startswith("repeats the settings").sum() == 3


@pytest.mark.parametrize("seed", range(3))
def test_saved_table_reproduces_results(tmp_path, seed):
    rng = np.random.default_rng(seed)
    is_missing = rng.random((2, 170)) < 0.3
    treatment, baseline = np.where(is_missing, np.nan, rng.normal(size=(2, 170)).cumsum(axis=1))
    write_transfer(tmp_path / "runs", treatment, baseline, sources=('=1+1, "é"',))
    results = jt.compare(jt.load_runs(tmp_path / "runs"))
    results.save(tmp_path / "curves.csv")
    assert ",\"'=1+1" in (tmp_path / "curves.csv").read_text()  # The formula is escaped.
    shutil.rmtree(tmp_path / "runs")
    reloaded = jt.compare(jt.load_runs(tmp_path))
    pd.testing.assert_frame_equal(reloaded.table(), results.table(), atol=1e-6)
    assert set(reloaded.runs.sources) == {'=1+1, "é"', ""}


def test_load_runs_rejects_missing_empty_and_damaged_directories(tmp_path):
    with pytest.raises(jt.InputError, match="does not exist"):
        jt.load_runs(tmp_path / "none")
    with pytest.raises(jt.InputError, match="contains no run"):
        jt.load_runs(tmp_path)
    write_run(tmp_path / "run", RAMP)
    (tmp_path / "run" / "metrics.jsonl").write_text("{\n")
    with pytest.raises(jt.InputError, match=r"metrics\.jsonl is damaged"):
        jt.load_runs(tmp_path)
