"""Tests the tables of sweeps, and the short labels of their arms."""

import numpy as np
import pandas as pd
import pytest

import jaxtransfer as jt
from jaxtransfer.analysis import naming
from jaxtransfer.config import suites
from jaxtransfer.reporting import result_tables
from jaxtransfer.selection import Candidate, Distances
from jaxtransfer.storage import files, model_file
from tests.analysis import synthetic
from tests.analysis.sweep_tables import make_sweep_table
from tests.analysis.synthetic import RAMP, make_curve_table

RATE = "agent.learning_rate"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A study in which `a` is nearest below alpha 2/3 and adds 10, and `b` adds 20."""
    directory = tmp_path_factory.mktemp("study")
    sources = (Candidate("a", "Gopher", 0.4, 0.1), Candidate("b", "Freeway", 0.2, 0.5))

    def generate_scores(job):
        offset = {(): 0, ("a",): 10, ("b",): 20}[job.sources]
        return RAMP + offset + job.seed - 1 + 1000 * job.grid[RATE]

    grids = ({RATE: 0.001}, {RATE: 0.002})
    synthetic.write_study(directory, [Distances("Pong", sources)], generate_scores, grids=grids)
    return synthetic.compare_directory(directory)


def test_sweep_table_has_row_for_each_alpha_of_shared_runs(results):
    table = results.get_sweep_table().query("method == 'finetune (learning_rate=0.001)'")
    assert table.alpha.tolist() == ["0", "0.25", "0.5", "0.75", "1", "actions", "features"]
    assert "".join(table.sources) == "aaabbaa"
    assert table.gain.tolist() == [10, 10, 10, 20, 20, 10, 10]
    assert set(table.baseline_mean) == {26.5}
    # Three seeds with a standard deviation of 1: t(2) / sqrt(3), and t(4) * sqrt(2 / 3).
    np.testing.assert_allclose(table.high - table["mean"], 2.4841, atol=1e-4)
    np.testing.assert_allclose(table.gain_high - table.gain, 2.2670, atol=1e-4)


def test_sweep_table_of_grid_key_includes_scratch(results):
    table = results.get_sweep_table(RATE, "final").query("method == 'scratch'")
    assert dict(zip(table[RATE], table["mean"], strict=True)) == {"0.001": 51, "0.002": 52}
    with pytest.raises(jt.InputError, match=f"key='seed' is not swept .* from: alpha, {RATE}"):
        results.get_sweep_table("seed")


def test_table_has_strategy_sources_and_alpha(results):
    row = results.table().set_index("arm").loc[f"finetune from a ({RATE}=0.002)"]
    assert (row.strategy, row.sources) == ("finetune", "a")
    assert row.alpha == "0, 0.25, 0.5, actions, features"
    assert row.label == "finetune from a (learning_rate=0.002)"
    cells = result_tables.format_arms(results.arms, results.labeler).iloc[-3]
    assert cells.to_dict() == {
        "Game": "Pong",
        "Strategy": "finetune (learning_rate=0.002)",
        "Sources": "a",
        "Alpha": "0 to 0.5, actions, features",
    }


def test_labels_of_mixes_are_short_and_distinct(tmp_path):
    sources = [f"/data/experiments/{game}/model.safetensors" for game in "abcde"]
    results = jt.compare(make_sweep_table(["Pong"], np.linspace(0, 1, 21), sources=sources))
    table = results.table()
    assert table.label.is_unique
    assert table.label.str.len().max() < 25
    assert table.label.str.fullmatch(r"scratch|finetune from \w/model|mix, alpha .*").all()
    mix_alphas = ", ".join(table.alpha[table.strategy == "mix"]).split(", ")
    assert list(map(float, mix_alphas)) == pytest.approx(np.linspace(0, 1, 21))
    sweep_table = results.get_sweep_table()
    assert sweep_table.groupby("method").alpha.nunique().to_dict() == {"finetune": 21, "mix": 21}

    results.save(tmp_path / "curves.csv")
    reloaded = jt.compare(jt.load_runs(tmp_path))
    pd.testing.assert_frame_equal(reloaded.get_sweep_table(), sweep_table)


def test_mixing_weights_of_format_1_come_from_initial_model(tmp_path):
    job = synthetic.StudyJob("0", "Pong", 0, "mix", {}, sources=("a", "b"), alphas=(0.5,))
    manifest = {"first_budget_steps": 50_000, "jobs": [vars(job)]}
    files.write_json(tmp_path / "study.json", manifest)
    synthetic.write_run(tmp_path / "runs" / "0", RAMP, init="0")
    assert synthetic.compare_directory(tmp_path).arms[0].mixing_weights == ()
    content = model_file.serialize_model({"graft": {"shares": [0.75, 0.25]}}, {})
    files.write_atomically(tmp_path / "starts" / "0.safetensors", content)
    assert synthetic.compare_directory(tmp_path).arms[0].mixing_weights == (0.75, 0.25)


def test_labels_omit_sources_in_suite():
    games = suites.load_suites()["atari-10"].games
    results = jt.compare(make_sweep_table(games, ["actions"], seed_count=1))
    assert set(results.table().label) == {"scratch", "finetune", "mix"}
    assert "Sources" in result_tables.format_arms(results.arms, results.labeler)


def test_labels_keep_names_of_user_and_ambiguous_names():
    tables = [
        make_curve_table(**{name: [RAMP]}).assign(strategy="mix", sources=sources)
        for name, sources in (
            ("mix from a + b", "a + b"),
            ("mix from b + c", "b + c"),
            ("custom", "a + c"),
        )
    ]
    table = jt.compare(*tables).table()
    assert table.label.tolist() == table.arm.tolist()


@pytest.mark.parametrize(
    "values",
    [{}, {"preset": "dqn"}, {"steps": "10", "preset": "dqn"}, {"a.b": "x, y", "c": '{"d":"e=f"}'}],
)
def test_parse_settings_inverts_format_settings(values):
    assert naming.parse_settings(naming.format_settings(values), "dqn") == values
