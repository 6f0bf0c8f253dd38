"""Tests Dopamine's published curves against the paper's baseline and rliable's aggregates."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxtransfer as jt
from jaxtransfer.analysis import intervals, normalization
from jaxtransfer.analysis.loading import parse_dopamine_file_name
from tests.analysis.synthetic import RAMP, make_curve_table, write_dopamine

REFERENCE_DIRECTORY = Path(__file__).parents[3] / "shared" / "reference"


@pytest.fixture(scope="module")
def published():
    if not REFERENCE_DIRECTORY.exists():
        pytest.skip("the reference curves are absent")
    table = pd.read_csv(REFERENCE_DIRECTORY / "dopamine_curves.csv")
    table.columns = ["game", "arm", "seed", "iteration", "score"]
    return table.assign(steps=(table.iteration + 1) * 250_000)


@pytest.fixture(scope="module")
def rainbow_aggregates(published):
    return jt.compare(published, baseline="DQN").aggregates().set_index("method").loc["Rainbow"]


def test_load_dopamine_reproduces_gopher_baseline_of_paper(published, tmp_path):
    records = published[published.game == "Gopher"].sort_values(["seed", "iteration"])
    records = records.rename(columns={"arm": "Agent", "iteration": "Iteration", "score": "Value"})
    records[["Agent", "Iteration", "Value"]].to_json(tmp_path / "gopher.json", orient="records")
    baseline = jt.load_dopamine(tmp_path / "gopher.json", "DQN", best=2)
    assert set(baseline.seed) == {2, 3}
    ones = make_curve_table("Gopher", treatment=np.ones((2, 50))).assign(
        steps=lambda table: 250 * table.steps
    )
    results = jt.compare(ones, baseline, baseline="Dopamine DQN, best 2 of 5")
    inverses = [1 / results.matrix(measure).Gopher["treatment"] for measure in ("best", "final")]
    assert inverses == pytest.approx([3738.86, 3450.50], abs=0.01)


def test_load_dopamine_reads_published_file(published):
    loaded = jt.load_dopamine(REFERENCE_DIRECTORY / "dopamine_boxing.json", "Rainbow")
    actual = loaded[loaded.steps <= 12_500_000].sort_values(["seed", "steps"])
    expected = published.query("game == 'Boxing' and arm == 'Rainbow'")
    np.testing.assert_allclose(actual.score, expected.score, atol=1e-3)


def test_aggregates_match_recorded_rliable_values(rainbow_aggregates):
    """The expected values are those of rliable 1.2.0 in `test_aggregates_match_rliable`."""
    actual = rainbow_aggregates[["iqm", "baseline_iqm", "improvement"]].tolist()
    assert actual == pytest.approx([1.011308, 0.584535, 0.855])
    actual = rainbow_aggregates[["median", "mean", "optimality_gap"]].tolist()
    assert actual == pytest.approx([1.019758, 1.655651, 0.291787], abs=1e-6)


def test_aggregates_match_rliable(published, rainbow_aggregates):
    library = pytest.importorskip("rliable.library")
    metrics = pytest.importorskip("rliable.metrics")
    areas = published.pivot_table("score", ["arm", "seed"], "game")
    areas = areas.apply(lambda column: normalization.normalize_score(column.name, column))
    rainbow = areas.loc["Rainbow"].to_numpy()  # [runs, games]
    dqn = areas.loc["DQN"].to_numpy()
    expected = [
        metrics.aggregate_iqm(rainbow),
        metrics.aggregate_iqm(dqn),
        metrics.probability_of_improvement(rainbow, dqn),
    ]
    actual = rainbow_aggregates[["iqm", "baseline_iqm", "improvement"]].tolist()
    assert actual == pytest.approx(expected, rel=1e-9)
    functions = (metrics.aggregate_median, metrics.aggregate_mean, metrics.aggregate_optimality_gap)
    actual = rainbow_aggregates[["median", "mean", "optimality_gap"]].tolist()
    assert actual == pytest.approx([function(rainbow) for function in functions], rel=1e-9)

    results = jt.compare(published, baseline="DQN")
    np.testing.assert_allclose(results.get_score_matrices()["Rainbow"], rainbow)
    profile = results.get_profiles().query("method == 'Rainbow'")
    np.testing.assert_allclose(
        profile.fraction, library.score_distributions(rainbow, profile.threshold.to_numpy())
    )
    scores = published[published.arm == "Rainbow"].pivot_table("score", ["steps", "seed"], "game")
    scores = scores.apply(lambda column: normalization.normalize_score(column.name, column))
    np.testing.assert_allclose(
        results.get_iqm_curves().query("method == 'Rainbow'").iqm,
        [metrics.aggregate_iqm(matrix.to_numpy()) for _, matrix in scores.groupby("steps")],
    )

    _, bounds = library.get_interval_estimates(
        {"": rainbow}, lambda scores: np.array([metrics.aggregate_iqm(scores)]), reps=5000
    )
    low, high = bounds[""].ravel()
    resamples = intervals.resample_strata(list(rainbow.T), np.random.default_rng(0))
    percentiles = np.quantile(intervals.compute_iqm(resamples), [0.025, 0.975])
    assert percentiles == pytest.approx([low, high], abs=(high - low) / 10)
    assert rainbow_aggregates.iqm_high - rainbow_aggregates.iqm_low > high - low


def test_compare_overlays_published_curves_without_changing_budget(tmp_path):
    runs = make_curve_table(scratch=[RAMP])
    file = write_dopamine(tmp_path / "pong.json")
    results = jt.compare(runs, jt.load_dopamine(file))
    assert (results.budgets, results.table().arm.tolist()) == ({"Pong": 50_000}, ["scratch"])
    assert [len(arm.runs) for arm in results.overlays] == [2]
    with pytest.raises(jt.InputError, match="requires a budget of 12,500,000"):
        jt.compare(runs, jt.load_dopamine(file), baseline="Dopamine DQN")


@pytest.mark.parametrize(
    ("stem", "game", "arm"),
    [
        ("pong_CNN", "Pong", "Dopamine DQN (CNN)"),
        ("elevatoraction_Impala", "ElevatorAction", "Dopamine DQN (Impala)"),
        ("chopper_command", "ChopperCommand", "Dopamine DQN"),
    ],
)
def test_load_dopamine_takes_network_from_file_name(tmp_path, stem, game, arm):
    table = jt.load_dopamine(write_dopamine(tmp_path / f"{stem}.json"))
    assert (set(table.game), set(table.arm)) == ({game}, {arm})


def test_load_dopamine_accepts_name_of_every_published_file(tmp_path):
    """Dopamine publishes 60 games, each with three files."""
    games = normalization.load_reference_scores().keys() - {"Defender", "Surround"}
    games |= {"AirRaid", "Carnival", "ElevatorAction", "JourneyEscape", "Pooyan"}
    assert len(games) == 60
    for game, suffix in itertools.product(games, ("", "_CNN", "_Impala")):
        assert parse_dopamine_file_name(f"{game.lower()}{suffix}.json") == (game, suffix[1:])


def test_load_dopamine_rejects_invalid_input(tmp_path):
    (tmp_path / "boxing.json").write_text(json.dumps({"Agent": 1}))
    for path, options, message in (
        (tmp_path / "none.json", {}, "Cannot read"),
        (tmp_path / "boxing.json", {}, "not one of Dopamine's"),
        (write_dopamine(tmp_path / "data.json"), {}, "named after its game"),
        (tmp_path / "data.json", {"game": "Pong", "agent": "DQM"}, "Choose from: DQN"),
        (tmp_path / "data.json", {"game": "Pong", "best": 3}, "best"),
    ):
        with pytest.raises(jt.InputError, match=message):
            jt.load_dopamine(path, **options)
