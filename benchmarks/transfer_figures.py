"""Prints the tables of docs/results.md from the curves under results/, without training.

python benchmarks/transfer_figures.py
"""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import jaxtransfer as jt
from jaxtransfer.analysis import Comparison, curves, intervals, normalization
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.methods import list_methods
from jaxtransfer.analysis.naming import group_items
from jaxtransfer.analysis.regret import compute_rank_correlation
from jaxtransfer.analysis.results import ComparisonResults, compare_runs
from jaxtransfer.reporting import result_tables

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"


def format_estimate(estimate: intervals.Estimate, format_spec: str) -> str:
    value, low, high = result_tables.format_numbers(estimate, format_spec)
    return f"{value} [{low}, {high}]"


def format_mean_and_range(scores: np.ndarray) -> str:
    values = pd.Series([scores.mean(), scores.min(), scores.max()])
    scale = abs(scores).max() * 10
    mean, minimum, maximum = result_tables.format_scores(values, [scale] * len(values))
    return f"{mean} ({minimum} to {maximum})"


def format_speedup(comparison: Comparison) -> str:
    """Returns the speed-up with its 95% percentile interval from a bootstrap over seeds."""

    def format_value(value: float | None) -> str:
        return f"{value:.2f}" if value else "never"

    if comparison.declined:
        return result_tables.MISSING
    resamples = intervals.resample_strata(
        [comparison.treatment, comparison.baseline], np.random.default_rng(0)
    )
    replicates = [
        dataclasses.replace(comparison, treatment=treatment, baseline=baseline).speedup or 0
        for treatment, baseline in zip(*resamples, strict=True)
    ]
    low, high = np.quantile(replicates, [0.025, 0.975], method="nearest")
    return f"{format_value(comparison.speedup)} [{format_value(low)}, {format_value(high)}]"


def format_relative_gain(comparison: Comparison) -> str:
    """Returns the treatment's gain in area over a random policy, relative to the baseline's."""
    area = comparison.measures["area"]
    normalized_area = normalization.normalize_score(comparison.game, area.scratch)
    baseline_gain = normalized_area * normalization.get_human_range(comparison.game)
    differences = np.array([area.difference, area.low, area.high], float)
    ratio, low, high = result_tables.format_numbers(1 + differences / baseline_gain, ".0%")
    return ratio if comparison.declined else f"{ratio} [{low}, {high}]"


def format_mean_difference(pairs: Sequence[Sequence[Arm]]) -> str:
    """Returns the mean of first minus second arm, in human-normalized area. Arms may recur."""
    weights = collections.defaultdict[Arm, float](float)
    for treatment, baseline in pairs:
        weight = 1 / len(pairs) / normalization.get_human_range(treatment.game)
        weights[treatment] += weight
        weights[baseline] -= weight
    areas = [arm.metrics["area"] for arm in weights]
    return format_estimate(intervals.estimate_contrast(areas, list(weights.values())), "+.3f")


def build_baseline_table(results: ComparisonResults) -> pd.DataFrame:
    """Tabulates how much each baseline improves during training."""
    rows = []
    for arm in dict.fromkeys(results.baselines.values()):
        window_means = curves.compute_window_means(arm.window_scores)
        scores = (window_means[:, 0], arm.metrics["area"], window_means[:, -1], arm.evaluations)
        rows.append([arm.game, f"{arm.window_start_steps:,}", *map(format_mean_and_range, scores)])
    columns = ["Game", "From step", "First tenth", "Area", "Last tenth", "Evaluation"]
    return pd.DataFrame(rows, columns=columns)


def build_verdict_table(results: ComparisonResults) -> pd.DataFrame:
    table = result_tables.format_verdicts(results.table().query("baseline != ''"))
    table["Speed-up"] = [format_speedup(comparison) for comparison in results.comparisons.values()]
    return table.drop(columns=["Seeds", "p"])


def build_relative_gain_table(results: ComparisonResults) -> pd.DataFrame:
    """Adds relative gains to the verdicts. Random scores exist only for the default difficulty."""
    gains = [format_relative_gain(comparison) for comparison in results.comparisons.values()]
    return build_verdict_table(results).assign(**{"Relative gain": gains})


def build_aggregate_table(results: ComparisonResults) -> pd.DataFrame:
    """Adds the median of the baseline's steps to the threshold divided by the arm's.

    That ratio is the speed-up, or zero for an arm that never reaches the threshold. Where `auto`
    selected no source, the selection steps put it below 1.
    """
    steps = results.table().set_index(["game", "arm"]).steps_to_threshold
    medians = {
        method.name: statistics.median(
            steps[arm.game, arm.baseline] / steps[arm.game, arm.name] for arm in method.arms
        )
        for method in list_methods(results.baselines)
    }
    values = results.aggregates()
    values = values[values.method.isin(medians)]
    table = result_tables.format_aggregates(values).drop(columns=["Games", "Runs"])
    table["Median ratio of steps"] = result_tables.format_numbers(values.method.map(medians))
    return table


def build_regret_table(results: ComparisonResults) -> pd.DataFrame:
    """Tabulates the regrets, with one row for all alphas that select the same sources."""
    table = result_tables.format_regrets(results.selector().table())
    table = table.drop(columns=["Strategy", "Targets"])
    rules = table.groupby(list(table.columns[1:]), sort=False).Alpha.agg(", ".join)
    return rules.reset_index()[table.columns].rename(columns={"Alpha": "Alpha or rule"})


def build_gain_matrix(results: ComparisonResults) -> pd.DataFrame:
    """Tabulates the gains of sources by targets, in human-normalized area."""
    gains = (
        results.selector().get_gain_table().pivot(index="source", columns="target", values="gain")
    )
    table = gains.apply(lambda column: result_tables.format_numbers(column, "+.3f"))
    pairs_by_target = group_items(results.baselines.items(), lambda pair: pair[0].game)
    table.loc["mean"] = [format_mean_difference(pairs) for pairs in pairs_by_target]
    return table.reset_index(names="Source")


def build_win_count_table(results: ComparisonResults) -> pd.DataFrame:
    comparisons = results.comparisons.values()
    rows = []
    for measure in ("best", "final", "area"):
        win_count = sum(comparison.measures[measure].difference > 0 for comparison in comparisons)
        rows.append([measure, f"{win_count} of {len(comparisons)}"])
    return pd.DataFrame(rows, columns=["Measure", "Transfers above scratch"])


def build_predictor_table(results: ComparisonResults) -> pd.DataFrame:
    """Tabulates each predictor's rank correlation with the gain, with an interval over targets."""
    gains = results.selector().get_gain_table()
    gains["gain_on_other_targets"] = gains.groupby("source").gain.transform(
        lambda source_gains: (source_gains.sum() - source_gains) / (len(source_gains) - 1)
    )
    rows = []
    for predictor in ("action_distance", "feature_distance", "gain_on_other_targets"):
        correlations = pd.Series(
            compute_rank_correlation(target_gains, predictor)
            for _, target_gains in gains.groupby("target")
        )
        estimate = intervals.estimate_contrast([correlations.dropna()], [1])
        rows.append([predictor.replace("_", " "), format_estimate(estimate, "+.2f")])
    return pd.DataFrame(rows, columns=["Predictor", "Rank correlation with the gain"])


def build_kernel_table(results: ComparisonResults) -> pd.DataFrame:
    """Compares kernel selection by entropy with random selection, in human-normalized area."""
    groups = group_items(results.baselines, lambda arm: (arm.game, arm.strategy))
    all_pairs = [sorted(group, key=lambda arm: "random" in arm.settings) for group in groups]

    def format_gain(arms: Iterable[Arm]) -> str:
        return format_mean_difference([(arm, results.baselines[arm]) for arm in arms])

    def format_cells(pairs: Sequence[Sequence[Arm]]) -> list[str]:
        entropy_arms, random_arms = zip(*pairs, strict=True)
        return [format_gain(entropy_arms), format_gain(random_arms), format_mean_difference(pairs)]

    rows = [[pair[0].game, pair[0].strategy, *format_cells([pair])] for pair in all_pairs]
    rows.append(["both", "all three", *format_cells(all_pairs)])
    columns = ["Game", "Strategy", "Gain, entropy", "Gain, random units", "Difference"]
    return pd.DataFrame(rows, columns=columns)


def build_architecture_table(results: ComparisonResults) -> pd.DataFrame:
    """Splits a graft's gain over the default network into those of architecture and weights."""
    ((graft, matched_scratch),) = results.baselines.items()
    default_scratch = next(arm for arm in results.arms if arm not in (graft, matched_scratch))
    pairs = ((graft, default_scratch), (matched_scratch, default_scratch), (graft, matched_scratch))
    rows = []
    for treatment, baseline in pairs:
        comparison = treatment.compare_with(baseline)
        area = comparison.measures["area"]
        gain = format_estimate(intervals.Estimate(area.difference, area.low, area.high), "+.0f")
        rows.append([treatment.name, baseline.name, gain, format_speedup(comparison)])
    return pd.DataFrame(rows, columns=["Arm", "Against", "Gain in area", "Speed-up"])


TABLE_BUILDERS: dict[str, list[Callable[[ComparisonResults], pd.DataFrame]]] = {
    "comparison": [build_baseline_table, build_relative_gain_table, build_aggregate_table],
    "comparison-sources": [build_regret_table],
    "comparison-kernels": [build_kernel_table],
    "comparison-towers": [build_architecture_table],
    "control": [build_baseline_table, build_verdict_table],
    "report-fast": [build_gain_matrix, build_win_count_table, build_predictor_table],
}


def format_markdown(table: pd.DataFrame) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in [table.columns, *table.to_numpy()])
    return "\n".join([header, "|---" * table.shape[1] + "|", *rows])


def build_markdown_tables() -> Iterator[str]:
    """Yields each table as Markdown."""
    for study, builders in TABLE_BUILDERS.items():
        results = compare_runs(jt.load_runs(RESULTS_DIRECTORY / study))
        for build_table in builders:
            yield format_markdown(build_table(results))


if __name__ == "__main__":
    print(*build_markdown_tables(), sep="\n\n")
