import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.analysis import normalization
from jaxtransfer.analysis.regret import REFERENCE_RULES, compute_rank_correlation
from jaxtransfer.selection import Candidate, Distances
from tests.analysis.synthetic import RAMP, make_curve_table, write_study

# The action distance selects a, and the feature distance c. They tie at alpha = 0.5.
SOURCES = (
    Candidate("a", "Gopher", 1, 0),
    Candidate("b", "Gopher", 0.9, 0.9),
    Candidate("c", "Gopher", 0, 1),
)
GAINS = {"Boxing": {"a": 0.1, "b": 0.6, "c": 0.2}, "Pong": {"a": -0.3, "b": 0.0, "c": 0.3}}


def build_analysis(directory, pending=(), auto=()):
    """Writes a study with the normalized `GAINS`, and returns its analysis at alpha 0 and 1."""

    def generate_scores(job):
        source = "".join(job.sources)
        if (job.game, source) in pending:
            return None
        gain = GAINS[job.game].get(source, 0) + job.seed / 100
        return RAMP + gain * normalization.get_human_range(job.game)

    write_study(directory, [Distances(game, SOURCES) for game in GAINS], generate_scores, auto=auto)
    return jt.compare(jt.load_runs(directory)).selector([0, 1])


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    return build_analysis(tmp_path_factory.mktemp("study"))


def test_regrets_match_expected_values(analysis):
    # The leave-one-target-out rule selects c for Boxing and b for Pong. Random gains 0.3 and 0.
    regrets = analysis.table().pivot(index="alpha", columns="rival", values="regret")
    regrets = regrets[["best", "random", "elsewhere", "scratch"]]
    np.testing.assert_allclose(regrets, [[0.55, 0.25, 0.2, 0.1], [0.2, -0.1, -0.15, -0.25]])
    pong = analysis.get_regrets_by_target().query("target == 'Pong'")
    assert pong.pick.tolist() == ["a", "c"]
    np.testing.assert_allclose(pong.best, [0.6 * 35.3, 0], atol=1e-9)


def test_auto_regrets_match_expected_values(tmp_path):
    # `auto` gains 0.6 and 0. The best alpha is 1, whose sources gain 0.2 and 0.3.
    analysis = build_analysis(tmp_path, auto={"Boxing": ("b",), "Pong": ()})
    regrets = (
        analysis.table().query("alpha == 'auto'").set_index("rival").regret[list(REFERENCE_RULES)]
    )
    np.testing.assert_allclose(regrets, [0.15, -0.15, -0.2, -0.3, -0.05])
    assert analysis.get_regrets_by_target().query("alpha == 'auto'").pick.tolist() == [
        "b",
        "scratch",
    ]
    assert len(analysis.get_gain_table()) == 6

    results = jt.compare(jt.load_runs(tmp_path))
    verdicts = results.table().set_index("arm").verdict
    assert (verdicts["auto from b"], verdicts["auto"]) == ("helped", "scratch")
    assert results.aggregates().set_index("method").games["auto"] == 2


def test_regret_has_welch_interval_except_against_best(analysis):
    # Four arms have weight 1/2 and standard deviation 0.01 over 3 seeds: t(0.975, 8) = 2.306.
    table = analysis.table().query("alpha == '0'").set_index("rival")
    assert (table.high - table.regret).scratch == pytest.approx(2.306 * 0.01 / 3**0.5, rel=1e-3)
    assert np.isnan(table.low.best)


def test_winners_and_gains_match_expected_values(analysis):
    winners = analysis.get_selection_intervals().query("target == 'Pong'")
    assert winners.drop(columns="target").to_numpy().tolist() == [["a", 0, 0.5], ["c", 0.5, 1]]
    gains = analysis.get_gain_table()
    np.testing.assert_allclose(gains.gain, [0.1, 0.6, 0.2, -0.3, 0, 0.3], atol=1e-9)
    assert compute_rank_correlation(gains, "feature_distance") == pytest.approx((-0.5 - 1) / 2)


def test_regret_is_missing_for_untrained_selection(tmp_path):
    analysis = build_analysis(tmp_path, pending=[("Pong", "a")])
    assert analysis.table().groupby("alpha").targets.max().to_dict() == {"0": 1, "1": 2}
    pong = analysis.get_regrets_by_target().query("target == 'Pong'")
    assert (pong.best.isna().tolist(), set(pong.trained)) == ([True, False], {2})


def test_selector_rejects_runs_without_distances():
    with pytest.raises(jt.InputError, match="no distances"):
        jt.compare(make_curve_table(scratch=[RAMP])).selector()
