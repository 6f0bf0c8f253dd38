import numpy as np
import pandas as pd
import pytest

import jaxtransfer as jt
from jaxtransfer.analysis.discovery import AUTO_RUN_SUFFIX
from jaxtransfer.reporting import headline, result_tables
from tests.analysis.synthetic import (
    RAMP,
    compare_directory,
    denormalize_score,
    make_curve_table,
    write_arm,
    write_run,
    write_transfer,
)

TREATMENT = "init from a"


def test_table_reports_metrics_of_transfer(tmp_path):
    write_transfer(tmp_path, 2 * RAMP, RAMP)
    scratch, treatment = compare_directory(tmp_path).table().itertuples()
    assert (scratch.arm, scratch.area, scratch.final, scratch.verdict) == ("scratch", 25.5, 50, "")
    assert (treatment.area, treatment.gain, treatment.verdict) == (51, 25.5, "helped")
    assert treatment.high - treatment.gain == pytest.approx(2.267, abs=1e-3)
    assert treatment.final_normalised == pytest.approx((100 + 20.7) / (14.6 + 20.7))
    # Smoothed, the seeds are 2 * (n - 2) + (-1, 0, 1), and reach 48 at n = 27, 26 and 26.
    assert (treatment.threshold, treatment.reached, treatment.episodes_to_threshold) == (48, 3, 52)
    assert (treatment.steps_to_threshold, treatment.speedup) == (26_000 + 2000, 50 / 28)
    assert (scratch.reached, scratch.steps_to_threshold) == (2, 50_000)


def test_steps_to_threshold_come_from_mean_curve():
    # The mean curve is 1.5 * n. Smoothed, it is 1.5 * (n - 2), and reaches 48 at n = 34.
    runs = make_curve_table(scratch=[RAMP] * 3, treatment=[3.5 * RAMP, RAMP / 2, RAMP / 2])
    table = jt.compare(runs).table()
    assert table.reached.tolist() == [3, 1]
    assert table.steps_to_threshold.tolist() == [50_000, 34_000]
    assert table.speedup[1] == 50 / 34


def test_declined_transfer_has_selection_steps_and_no_speedup():
    baseline = make_curve_table(scratch=[RAMP - 1, RAMP, RAMP + 1])
    baseline["run"] = "seed-" + baseline.seed.astype(str)
    declined = baseline.assign(arm="auto", run=baseline.run + AUTO_RUN_SUFFIX, selection_steps=4000)
    results = jt.compare(baseline, declined)
    row = results.table().iloc[1]
    assert (row.verdict, row.selection_steps, row.steps_to_threshold) == ("scratch", 4000, 54_000)
    assert row[["speedup", "p_value", "adjusted_p_value"]].isna().all()
    assert results.comparisons["Pong", "auto"].summary()["speedup"] is None
    expected = "Speed-up: none, since no source was used. Selection took 4,000 steps."
    assert expected in headline.format_headline(results)
    assert result_tables.format_verdicts(results.table())["Selection steps"][1] == "4,000"


def generate_random_runs(rng):
    """Returns three arms with noisy curves, random selection costs and random first episodes."""
    frames = []
    for arm in ("scratch", "a", "b"):
        scores = 20 + rng.uniform(-0.2, 1) * RAMP + rng.normal(0, 5, (rng.integers(1, 5), 50))
        for row in scores:
            row[: rng.integers(8)] = np.nan
        runs = make_curve_table(**{arm: scores})
        selection_steps = 0 if arm == "scratch" else rng.integers(5000)
        frames.append(runs.assign(episodes=runs.steps / 100, selection_steps=selection_steps))
    runs = pd.concat(frames)
    return runs.assign(evaluation=runs.score.where(runs.steps % 3000 == 0))


@pytest.mark.parametrize("seed", range(30))
def test_table_row_is_consistent(seed):
    rng = np.random.default_rng(seed)
    baseline_name = str(rng.choice(["scratch", "a"]))
    kind = str(rng.choice(["training", "evaluation"]))
    results = jt.compare(generate_random_runs(rng), baseline=baseline_name, curve=kind)
    table = results.table().set_index("arm")
    baseline = table.loc[baseline_name]
    assert len(results.comparisons) == 2
    for (_, name), comparison in results.comparisons.items():
        row = table.loc[name]
        assert row.area - baseline.area == pytest.approx(row.gain)
        best = comparison.measures["best"]
        assert (best.transfer, best.scratch) == pytest.approx((row.best, baseline.best))
        assert best.difference == pytest.approx(row.best - baseline.best)
        assert best.ratio == pytest.approx(row.best / baseline.best)
        assert row.best == pytest.approx(
            comparison.treatment.mean(axis=0)[comparison.start_index :].max()
        )
        if np.isfinite(row.steps_to_threshold):
            expected_speedup = baseline.steps_to_threshold / row.steps_to_threshold
            assert row.speedup == pytest.approx(expected_speedup)
            training_steps = row.steps_to_threshold - row.selection_steps
            assert row.episodes_to_threshold == pytest.approx(training_steps / 100)
            assert row.reached >= 1
        else:
            assert np.isnan(row.speedup)
            assert not np.isfinite(row.episodes_to_threshold)


def test_default_budget_excludes_one_short_run(tmp_path):
    write_arm(tmp_path / "scratch", RAMP)
    write_arm(tmp_path / "treatment", RAMP + 10, init="a")
    write_run(tmp_path / "short", RAMP[:1], seed=9, every_steps=100)
    results = compare_directory(tmp_path)
    assert results.budgets == {"Pong": 50_000}
    assert results.excluded[["run", "reason"]].to_numpy().tolist() == [
        ["short", "done at 100 of 50,000 steps"]
    ]


@pytest.mark.parametrize(
    ("budgets", "expected"),
    [
        ([10_000, 50_000], 10_000),
        ([10_000, 20_000, 50_000], 20_000),
        ([10_000, 10_000, 50_000, 50_000], 10_000),
        ([10_000, 10_000, 50_000, 50_000, 50_000], 50_000),
        ([10_000, 49_700, 49_900, 50_000, 50_100], 49_700),
    ],
)
def test_default_budget_is_reached_by_majority(budgets, expected):
    runs = pd.DataFrame({"seed": range(len(budgets)), "steps": budgets})
    assert jt.compare(runs.assign(game="Pong", arm="a", score=1)).budgets == {"Pong": expected}


def test_threshold_is_missing_if_baseline_did_not_improve():
    table = jt.compare(make_curve_table(scratch=[-RAMP], treatment=[RAMP])).table()
    assert table[["threshold", "reached", "steps_to_threshold", "speedup"]].isna().all(axis=None)


def test_compare_truncates_long_runs_and_excludes_interrupted_and_diverged_runs(tmp_path):
    # The schedules of `dqn` do not depend on the budget, so runs of any length are comparable.
    write_arm(tmp_path / "scratch", RAMP, preset="dqn")
    options = {"budget_steps": 100_000, "init": "a", "preset": "dqn"}
    for seed in (0, 2, 5):
        write_run(tmp_path / f"long-{seed}", np.r_[RAMP + 10, 99 * RAMP], seed=seed, **options)
    write_run(tmp_path / "stopped", RAMP[:20], seed=6, state="interrupted", **options)
    row = compare_directory(tmp_path).table().set_index("arm").loc[TREATMENT]
    assert (row.budget_steps, row.seeds, row.gain, row.verdict) == (50_000, 3, 10, "helped")

    write_run(tmp_path / "diverged-run", RAMP[:5], seed=7, state="diverged", **options)
    results = compare_directory(tmp_path)
    assert dict(zip(results.excluded.run, results.excluded.reason, strict=True)) == {
        "stopped": "interrupted at 20,000 of 50,000 steps",
        "diverged-run": "diverged",
    }
    row = results.table().set_index("arm").loc[TREATMENT]
    assert (row.seeds, row.diverged, row.gain, row.verdict) == (3, 1, 10, "inconclusive")
    assert compare_directory(tmp_path, steps="1e4").table().seeds.tolist() == [3, 4]


def test_intervals_are_missing_for_one_seed():
    runs = pd.concat(
        [
            make_curve_table(game, scratch=[RAMP], treatment=[RAMP + 9])
            for game in ("Pong", "Boxing")
        ]
    )
    results = jt.compare(runs)
    assert results.table().verdict.tolist() == ["", "inconclusive"] * 2
    for table in (results.table(), results.measures(), results.aggregates()):
        assert table.filter(regex="low|high").isna().all(axis=None)


def test_compare_rejects_mixed_protocols_and_names_key(tmp_path):
    write_run(tmp_path / "a", RAMP)
    write_run(tmp_path / "other game", RAMP, "Boxing", changes={"env.noop_max": 30})
    assert len(compare_directory(tmp_path).arms) == 2
    write_run(tmp_path / "b", RAMP, seed=1, changes={"env.sticky_actions": 0})
    with pytest.raises(jt.InputError, match=r"a and b .* Pong: env\.sticky_actions=0\.25 \(first"):
        compare_directory(tmp_path)


def test_default_budget_ignores_runs_that_just_started(tmp_path):
    for seed, row_count in enumerate((40, 30, 2, 0)):
        write_run(
            tmp_path / f"{seed}", RAMP[:row_count], seed=seed, budget_steps=50_000, state="failed"
        )
    results = compare_directory(tmp_path)
    assert (results.budgets, results.excluded.run.tolist()) == ({"Pong": 30_000}, ["2", "3"])


def test_compare_overrides_baseline_and_rejects_invalid_arguments():
    runs = make_curve_table(a=[RAMP + 1], b=[RAMP + 4])
    assert jt.compare(runs, baseline="b").matrix("area", "difference").Pong.to_dict() == {"a": -3}
    for options, message in (({"baseline": "c"}, "arm 'c'"), ({"steps": 0}, "steps")):
        with pytest.raises(jt.InputError, match=message):
            jt.compare(runs, **options)
    with pytest.raises(jt.InputError, match="load_runs"):
        jt.compare("runs/study")
    with pytest.raises(jt.InputError, match="column 'score' must contain finite numbers"):
        jt.compare(runs.assign(score="high"))


def test_compare_normalizes_game_names_and_numeric_arm_names():
    table = jt.compare(make_curve_table("ALE/Pong-v5", a=[RAMP]).assign(arm=0.5)).table()
    assert (table.game[0], table.arm[0]) == ("Pong", "0.5")
    assert jt.compare(make_curve_table("My maze", a=[RAMP])).budgets == {"My maze": 50_000}


def test_compare_is_invariant_to_row_order():
    rng = np.random.default_rng(0)
    arms = [{arm: rng.normal(size=(3, 50)) for arm in ("scratch", "treatment")} for _ in range(2)]
    runs = pd.concat([make_curve_table("Pong", **arms[0]), make_curve_table("Boxing", **arms[1])])
    expected = jt.compare(runs)
    shuffled = jt.compare(runs.sample(frac=1, random_state=0))
    pd.testing.assert_frame_equal(shuffled.table(), expected.table())
    pd.testing.assert_frame_equal(shuffled.aggregates(), expected.aggregates())


def test_aggregates_use_same_games_for_method_and_baseline():
    def build_constant_curves(game, *normalized_scores):
        return [np.full(50, denormalize_score(game, score)) for score in normalized_scores]

    results = jt.compare(
        make_curve_table(
            "Pong",
            scratch=build_constant_curves("Pong", 0, 0.2),
            treatment=build_constant_curves("Pong", 0.1, 0.5),
        ),
        make_curve_table("Boxing", scratch=build_constant_curves("Boxing", 1, 2)),
        make_curve_table("CartPole", scratch=[RAMP, RAMP], treatment=[RAMP + 1, RAMP + 2]),
    )
    scratch, treatment = results.aggregates().itertuples()
    assert (scratch.games, scratch.iqm_games, scratch.iqm) == pytest.approx((3, 2, 0.6))
    assert (treatment.iqm, treatment.baseline_iqm, treatment.improvement) == pytest.approx(
        (0.3, 0.1, 0.875)
    )


def test_results_display_verdicts_and_excluded_runs():
    runs = make_curve_table(
        scratch=[RAMP - 1, RAMP, RAMP + 1], treatment=[RAMP + 9, RAMP + 10, RAMP + 11]
    )
    diverged_run = make_curve_table(scratch=[RAMP]).assign(seed=3, state="diverged")
    results = jt.compare(runs, diverged_run)
    assert "helped" in results.format_text()
    assert repr(results) == f"{results.format_text()}\n1 of 7 runs are excluded."
    assert "<td>Pong/scratch/seed-3</td>" in results._repr_html_()
