"""Summarizes results in a few sentences, for the terminal and for the top of the report."""

import collections

from jaxtransfer.analysis import aggregates, arms, curves, methods
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.discovery import AUTO_RUN_SUFFIX
from jaxtransfer.analysis.intervals import SIGNIFICANCE_LEVEL
from jaxtransfer.analysis.loading import PUBLISHED
from jaxtransfer.analysis.naming import group_items
from jaxtransfer.errors import join_phrases
from jaxtransfer.reporting import comparison_text
from jaxtransfer.reporting.phrases import format_count, format_list, format_range
from jaxtransfer.reporting.results import Results
from jaxtransfer.storage.specs import SCRATCH


def format_headline(results: Results) -> list[str]:
    """Returns lines on the runs, the verdicts, and the reasons for anything that is missing."""
    lines = _describe_runs(results)
    comparisons = list(results.comparisons.values())
    if len(comparisons) == 1 and len(results.budgets) == 1:
        lines += comparison_text.format_conclusions(comparisons[0])
    else:
        if comparisons:
            lines.append(_summarize_verdicts(results))
        lines += _explain_adjustment(results)
        lines.append(describe_game_curves(results))
        lines += explain_missing_jumpstarts(results)
    return lines + _explain_missing_baselines(results) + _describe_suite_scores(results)


def list_curve_kinds(results: Results) -> list[curves.CurveKind]:
    """Returns the kinds of curve on which the games are compared, sorted."""
    return sorted({arm.curve for arm in results.arms})


def count_tested_comparisons(results: Results) -> int:
    """Returns the size of the family over which p-values are adjusted."""
    return sum(comparison.is_testable for comparison in results.comparisons.values())


def describe_game_curves(results: Results) -> str:
    """Describes the kind of curve and the comparison window of each game."""
    game_arms = list({arm.game: arm for arm in results.arms}.values())
    if len({(arm.curve, arm.window_start_steps) for arm in game_arms}) == 1:
        description = comparison_text.describe_curves(
            game_arms[0].curve, game_arms[0].window_start_steps
        )
    else:
        description = "; ".join(
            f"{group[0].curve} curves for {format_list([_format_window(arm) for arm in group])}"
            for group in group_items(game_arms, lambda arm: arm.curve)
        )
    sentences = [f"Judged on {description}."]
    if any(arm.start_index for arm in game_arms):
        sentences.append("At earlier steps, not every run has a score.")
    if "training" in list_curve_kinds(results):
        sentences.append(comparison_text.TRAINING_CAVEAT)
    return " ".join(sentences)


def explain_missing_jumpstarts(results: Results) -> list[str]:
    """Returns one line for each reason why comparisons have no jumpstart."""
    comparisons = results.comparisons.values()
    counts = collections.Counter(comparison.jumpstart_missing_reason for comparison in comparisons)
    return [
        f"Jumpstart: missing in {format_count(count, 'comparison')}, since {reason}."
        for reason, count in counts.items()
        if reason
    ]


def _describe_runs(results: Results) -> list[str]:
    runs = results.runs
    runs = runs[(runs.strategy != PUBLISHED) & ~runs.run.str.endswith(AUTO_RUN_SUFFIX)]
    lines = [
        f"{format_count(len(runs), 'run')} on {format_count(len(results.budgets), 'game')}, "
        f"at {format_range(results.budgets.values())} agent steps."
    ]
    unfinished_count = sum(~runs.state.isin(("done", arms.DIVERGED)))
    if unfinished_count:
        lines.append(f"Unfinished: {format_count(unfinished_count, 'run')}.")
    reason_counts = collections.Counter(results.excluded.reason)
    if reason_counts:
        excluded = format_count(reason_counts.total(), "run")
        if arms.DIVERGED in reason_counts:
            excluded += f", of which {reason_counts[arms.DIVERGED]} diverged"
        lines.append(f"Excluded: {excluded}.")
    return lines


def _summarize_verdicts(results: Results) -> str:
    comparisons = results.comparisons.values()
    counts = collections.Counter[str](comparison.verdict for comparison in comparisons)
    verdicts = ["helped", "hurt", "inconclusive"]
    if "scratch" in counts:
        verdicts.append("scratch")
    return f"Verdicts: {', '.join(f'{counts[verdict]} {verdict}' for verdict in verdicts)}."


def _describe_suite_scores(results: Results) -> list[str]:
    """Returns a line for each suite whose games all have runs, with the best methods' scores."""
    is_evaluated = all(methods.has_metric(arm, "evaluation") for arm in results.arms if arm.runs)
    measure = "evaluation" if is_evaluated else "final"
    scores_by_metric = collections.defaultdict(list)
    for method in methods.merge_methods(results.methods):
        for metric, estimate in aggregates.estimate_suite_scores(method.arms, measure).items():
            scores_by_metric[metric].append((estimate.value, method.format_label(results.labeler)))
    description = "final evaluations" if is_evaluated else "final scores"
    lines = []
    for metric, scores in scores_by_metric.items():
        phrases = [f"{score:.3f} for {label}" for score, label in sorted(scores, reverse=True)]
        lines.append(
            f"{aggregates.METRIC_TITLES[metric]} of {description}: {join_phrases(phrases)}."
        )
    return lines


def _format_window(arm: Arm) -> str:
    return f"{arm.game} (from step {arm.window_start_steps:,})" if arm.start_index else arm.game


def _explain_adjustment(results: Results) -> list[str]:
    """Explains the comparisons that are significant only before the p-values are adjusted."""
    affected_count = sum(
        comparison.is_testable
        and not comparison.is_significant
        and (comparison.p_value or 0) < SIGNIFICANCE_LEVEL
        for comparison in results.comparisons.values()
    )
    if not affected_count:
        return []
    return [
        "Inconclusive although the 95% interval excludes zero: "
        f"{format_count(affected_count, 'arm')}. An interval holds for one comparison alone; "
        f"adjusted for all {count_tested_comparisons(results)}, the p-value is not below "
        f"{SIGNIFICANCE_LEVEL}."
    ]


def _explain_missing_baselines(results: Results) -> list[str]:
    """Returns one line for each reason why arms that are not baselines have no comparison."""
    arm_keys = {(arm.game, arm.name) for arm in results.arms}
    baseline_keys = {(arm.game, arm.baseline) for arm in results.arms}
    names_by_reason = collections.defaultdict(list)
    for arm in results.arms:
        key = (arm.game, arm.name)
        is_baseline = key in baseline_keys or SCRATCH in (arm.name, arm.strategy)
        if not arm.runs or key in results.comparisons or (is_baseline and not arm.baseline):
            continue
        if (arm.game, arm.baseline) in arm_keys:
            reason = f"every run of the baseline {arm.baseline!r} is excluded"
        else:
            reason = "no baseline was found. Add scratch runs, or name an arm with --baseline"
        names_by_reason[reason].append(f"{arm.name} on {arm.game}")
    return [
        f"No verdict on {format_count(len(names), 'arm')} ({join_phrases(names)}): {reason}."
        for reason, names in names_by_reason.items()
    ]
