"""Tests evaluation curves, the window of training curves, and the jumpstart."""

import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.analysis import compute_training_curve
from jaxtransfer.plotting.learning_curves import plot_comparison
from jaxtransfer.reporting import comparison_text, headline
from tests.analysis.synthetic import RAMP, compare_directory, make_curve_table, write_arm, write_run

TREATMENT = "init from a"


def add_evaluations(run_directory, evaluations):
    """Adds `evaluations`, by step, to a run's metrics.jsonl."""
    path = run_directory / "metrics.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    if 0 in evaluations:
        rows.insert(0, {"steps": 0, "episodes": 0, "score": None})
    for row in rows:
        if row["steps"] in evaluations:
            row["eval_score"] = evaluations[row["steps"]]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_evaluated_arms(directory):
    """Writes two arms with equal training curves and different evaluation curves.

    After 1,000 n steps, the baseline's evaluation is n, and the treatment's is min(20 + 3 n, 50).
    """
    for seed, offset in enumerate((-1, 0, 1)):
        for name, init, evaluations in (
            ("scratch", None, {0: 0, 4000 + 1000 * seed: 4 + seed, 30_000: 30}),
            ("treatment", "a", {0: 20, 10_000: 50}),
        ):
            path = directory / name / f"seed-{seed}"
            write_run(
                path, RAMP + offset, seed=seed, init=init, eval_scores=(49 + offset, 51 + offset)
            )
            add_evaluations(path, {step: score + offset for step, score in evaluations.items()})


@pytest.mark.parametrize(
    ("periodic", "expected"),
    [({}, [np.nan] * 3), ({1000: 5}, [5, np.nan, 8]), ({1000: 5, 3000: 6}, [5, np.nan, 6])],
)
def test_load_runs_appends_final_evaluation_to_periodic_ones(tmp_path, periodic, expected):
    write_run(tmp_path / "run", RAMP[:3], eval_scores=(7, 9))
    add_evaluations(tmp_path / "run", periodic)
    np.testing.assert_array_equal(jt.load_runs(tmp_path).evaluation, expected)


def test_compare_uses_evaluation_curves_by_default(tmp_path):
    write_evaluated_arms(tmp_path)
    results = compare_directory(tmp_path)
    baseline, treatment = results.table().itertuples()
    # The treatment's first ten points sum to 200 + 3 * 55, and its other forty to 2,000.
    assert (baseline.area, treatment.area) == pytest.approx((25.5, 47.3))
    assert (treatment.curve, treatment.verdict) == ("evaluation", "helped")
    # The window of n = 8 to 12 averages 48.2, and is the first to reach 48.
    assert treatment.speedup == 50 / 12
    summary = results.comparisons["Pong", TREATMENT].summary()
    assert (summary["curve"], summary["jumpstart_missing_reason"]) == ("evaluation", None)
    assert (summary["jumpstart"]["difference"], summary["jumpstart"]["ratio"]) == (20, 20 / 50)
    assert "Judged on evaluation curves." in headline.format_headline(results)


def test_compare_on_training_curves_keeps_jumpstart_from_evaluations(tmp_path):
    write_evaluated_arms(tmp_path)
    comparison = compare_directory(tmp_path, curve="training").comparisons["Pong", TREATMENT]
    assert (comparison.curve, comparison.verdict) == ("training", "inconclusive")
    assert comparison.measures["area"].difference == 0
    assert comparison.measures["jumpstart"].difference == 20


def test_compare_selects_curve_per_game_from_included_runs(tmp_path):
    write_evaluated_arms(tmp_path)
    write_run(tmp_path / "boxing", RAMP, "Boxing")
    write_run(tmp_path / "stopped", RAMP[:5], seed=7, budget_steps=50_000, state="interrupted")
    results = compare_directory(tmp_path)
    assert results.table().curve.tolist() == ["training", "evaluation", "evaluation"]
    expected = "Judged on training curves for Boxing; evaluation curves for Pong."
    assert expected in " ".join(headline.format_headline(results))
    assert [ax.get_ylabel() for ax in results.plot(Figure())] == [
        "Training score",
        "Evaluation score",
    ]

    write_run(tmp_path / "unevaluated", RAMP, seed=8)
    assert set(compare_directory(tmp_path).table().curve) == {"training"}


def test_report_command_rejects_unavailable_curve(tmp_path, capsys):
    write_evaluated_arms(tmp_path)
    write_run(tmp_path / "unevaluated", RAMP, seed=8)
    assert cli.run(["report", str(tmp_path), "--curve", "evaluation"]) == 2
    assert "Runs without them: unevaluated." in capsys.readouterr().err
    assert cli.run(["report", str(tmp_path), "--curve", "test"]) == 2
    assert "Unknown curve 'test'" in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("kind", ["evaluation", "training"])
def test_report_labels_curve_kind(tmp_path, capsys, kind):
    write_evaluated_arms(tmp_path)
    assert cli.run(["report", str(tmp_path), "--curve", kind, "--json"]) == 0
    assert [arm["curve"] for arm in json.loads(capsys.readouterr().out)["arms"]] == [kind] * 2
    page = (tmp_path / "report.html").read_text()
    assert page.count(f"Judged on {kind} curves.") == 2  # The headline and the protocol.
    assert page.count(f"From {kind} curves.") == 3  # The three tables of results.


def test_evaluation_curve_has_no_value_before_first_evaluation():
    runs = make_curve_table(scratch=[RAMP], treatment=[RAMP + 2])
    runs["evaluation"] = (2 * runs.score).where(runs.steps % 10_000 == 0)
    results = jt.compare(runs)
    np.testing.assert_allclose(results.arms[0].scores[0], np.r_[[np.nan] * 9, 2 * RAMP[9:]])
    assert results.table().area.tolist() == [60, 64]
    assert results.comparisons["Pong", "treatment"].measures["jumpstart"].difference is None


@pytest.mark.parametrize(("first_step", "expected"), [(0, 3), (1000, 3), (1001, None)])
def test_jumpstart_needs_evaluation_in_first_fiftieth(first_step, expected):
    rows = [("scratch", 0, 1), ("scratch", 50_000, 9), ("a", first_step, 4), ("a", 50_000, 9)]
    runs = pd.DataFrame(rows, columns=["arm", "steps", "evaluation"])
    results = jt.compare(runs.assign(game="Pong", seed=0, score=None))
    assert results.comparisons["Pong", "a"].measures["jumpstart"].difference == expected


def test_plots_draw_evaluations_unsmoothed_from_step_zero(tmp_path):
    write_evaluated_arms(tmp_path)
    results = compare_directory(tmp_path)
    report_axes = results.plot(Figure())
    comparison = results.comparisons["Pong", TREATMENT]
    comparison_axes = plot_comparison(comparison, Figure().add_subplot(), "transfer")
    for ax, line_index in ((report_axes, 1), (comparison_axes, 0)):
        assert ax.lines[line_index].get_xydata().tolist() == [[0, 20], [10_000, 50], [50_000, 50]]
        assert ax.get_ylabel() == "Evaluation score"


@pytest.mark.parametrize("kind", ["evaluation", "training"])
@pytest.mark.parametrize("has_episodes", [True, False])
def test_saved_curves_keep_evaluations_and_results(tmp_path, kind, has_episodes):
    rng = np.random.default_rng(0)
    scores = rng.normal(0.5, 1, (2, 3, 333)).cumsum(axis=-1)
    runs = make_curve_table(scratch=scores[0], treatment=1.5 * scores[1])
    runs["steps"] -= 1000
    is_evaluated = (runs.steps == 0) | (rng.random(len(runs)) < 0.05)
    runs["evaluation"] = (runs.score + 3).where(is_evaluated)
    runs["score"] = runs.score.where((runs.steps > 20_000) & (rng.random(len(runs)) < 0.7))
    if has_episodes:
        episode_counts = runs.score.notna() * rng.integers(1, 9, len(runs))
        runs["episodes"] = episode_counts.groupby([runs.arm, runs.seed]).cumsum()
    results = jt.compare(runs, curve=kind)
    results.save(tmp_path / "curves.csv")
    saved = jt.load_runs(tmp_path)
    assert saved.steps[saved.evaluation.notna()].tolist() == runs.steps[is_evaluated].tolist()
    assert (len(saved) < len(runs) / 4) == has_episodes
    reloaded = jt.compare(saved, curve=kind)
    pd.testing.assert_frame_equal(reloaded.table(), results.table())
    pd.testing.assert_frame_equal(reloaded.measures(), results.measures())


def test_training_metrics_use_window_shared_by_all_arms(tmp_path):
    late = np.where(RAMP > 10, RAMP, np.nan)
    runs = make_curve_table(scratch=[RAMP] * 3, early=[2 * RAMP] * 3, late=[RAMP, late, RAMP])
    runs.to_csv(tmp_path / "curves.csv", index=False)
    report = jt.report(tmp_path)
    table = report.results.table().set_index("arm")
    assert table.area.to_dict() == {"scratch": 30.5, "early": 61, "late": 30.5}
    assert (table.gain.early, table.window_start_steps.early) == (30.5, 10_000)
    assert report.results.measures().query("measure == 'jumpstart'").difference.isna().all()
    reason = "not every run has an evaluation within its first 1,000 steps"
    assert report.summary()["arms"][1]["jumpstart_missing_reason"] == reason
    page = report.path.read_text()
    assert "Judged on training curves from step 10,000." in page
    assert f"Jumpstart: missing in 2 comparisons, since {reason}." in page
    late_line = report.results.plot(Figure()).lines[2]
    assert late_line.get_xydata()[0].tolist() == [11_000, 11]


def test_speedup_is_missing_if_window_is_shorter_than_a_tenth():
    late = np.where(RAMP > 47, RAMP, np.nan)
    comparison = jt.compare(make_curve_table(scratch=[late], a=[RAMP + 1])).comparisons["Pong", "a"]
    assert (comparison.threshold, comparison.measures["area"].difference) == (49, 1)
    assert "the curves cover at most a tenth" in comparison_text.format_conclusions(comparison)[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("treatment", "baseline"),
    [(RAMP * np.nan, RAMP), (RAMP, RAMP * np.nan), (RAMP * np.nan, RAMP * np.nan)],
)
def test_comparison_supports_arm_without_episodes(tmp_path, treatment, baseline):
    write_arm(tmp_path / "scratch", baseline)
    write_arm(tmp_path / "treatment", treatment, init="a")
    comparison = jt.report(tmp_path).results.comparisons["Pong", TREATMENT]
    summary = json.loads(json.dumps(comparison.summary(), allow_nan=False))
    assert (summary["seeds"], summary["verdict"], summary["speedup"]) == (0, "inconclusive", None)
    assert comparison.table().difference.isna().all()
    assert [row[3] for row in comparison_text.format_measure_rows(comparison)] == ["-"] * 4
    assert "train longer" in comparison_text.format_conclusions(comparison)[1]
    ax = plot_comparison(comparison, Figure().add_subplot(), "transfer")
    assert ax.get_title() == "Pong, 0 seeds"


def test_training_curve_weights_rows_by_episodes_and_starts_at_first_episode():
    values = [(5, 0, None), (11, 0, None), (15, 1, 8.0), (21, 4, 0.0), (30, 4, None), (42, 5, 6.0)]
    rows = [dict(zip(("steps", "episodes", "score"), row, strict=True)) for row in values]
    np.testing.assert_array_equal(
        compute_training_curve(rows, budget_steps=40, points=4), [np.nan, 2, 4, 6]
    )
    np.testing.assert_array_equal(
        compute_training_curve(rows, budget_steps=20, points=2), [np.nan, 2]
    )
    assert np.isnan(compute_training_curve(rows[:2], budget_steps=10)).all()
