"""Describes the experimental protocol, as a paragraph for the methods section of an article."""

import pandas as pd

from jaxtransfer.analysis import arms, curves, normalization
from jaxtransfer.analysis.comparison import MIN_SEEDS_P_VALUE_FACTOR
from jaxtransfer.analysis.intervals import RESAMPLE_COUNT, SIGNIFICANCE_LEVEL
from jaxtransfer.analysis.loading import PUBLISHED
from jaxtransfer.analysis.naming import group_items
from jaxtransfer.config import games
from jaxtransfer.reporting import headline
from jaxtransfer.reporting.phrases import format_count, format_list, format_range
from jaxtransfer.reporting.results import Results


def describe_protocol(results: Results) -> str:
    """Describes the environments, training, curves and statistics behind `results`."""
    sentences = [
        *_describe_environments(results),
        *_describe_training(results),
        *_describe_curves(results),
        *_describe_statistics(results),
        *_describe_reference_scores(results),
    ]
    return " ".join(sentences)


def _describe_environments(results: Results) -> list[str]:
    started = results.runs[results.runs.state != "pending"].drop_duplicates("game")
    groups = group_items(started.itertuples(), lambda run: (run.protocol, games.is_atari(run.game)))
    sentences = []
    for runs in groups:
        settings = _describe_env_settings(runs[0].protocol, games.is_atari(runs[0].game))
        verb = "was" if len(runs) == 1 else "were"
        sentences.append(f"{format_list([run.game for run in runs])} {verb} run with {settings}.")
    if any("env." in arm.settings for arm in results.arms):
        sentences.append("An env key in an arm's name overrides this.")
    return sentences


def _describe_env_settings(serialized_protocol: str, is_atari: bool) -> str:
    protocol = arms.parse_protocol(serialized_protocol)
    max_episode_steps = protocol.max_episode_steps
    phrases = [f"a stack of {format_count(protocol.frame_stack, 'observation')}"]
    if is_atari:
        max_episode_steps = max_episode_steps or games.ATARI_EPISODE_STEPS
        variant = {"mode": protocol.mode, "difficulty": protocol.difficulty}
        phrases += [
            f"a frame skip of {protocol.frame_skip}",
            f"sticky actions at {protocol.sticky_actions:g}",
            f"up to {protocol.noop_max} random no-ops" if protocol.noop_max else "no random no-ops",
            "FIRE on reset" if protocol.fire_on_reset else "no FIRE on reset",
            "the full action set" if protocol.full_action_set else "the minimal action set",
            *(f"{key} {value}" for key, value in variant.items() if value is not None),
        ]
    if max_episode_steps:
        phrases.append(f"episodes of at most {max_episode_steps:,} steps")
    else:
        phrases.append("the environment's default episode limit")
    return format_list(phrases)


def _describe_training(results: Results) -> list[str]:
    sentences = []
    presets = sorted(set(results.runs.preset) - {""})
    if presets:
        sentences.append(f"The settings are based on the preset {' or '.join(presets)}.")
    seed_counts = format_range(len(arm.runs) for arm in results.arms)
    sentences.append(f"The number of seeds in an arm is {seed_counts}.")
    sentences.append(f"The budget is {format_range(results.budgets.values())} agent steps.")
    runs = results.runs[(results.runs.excluded == "") & (results.runs.strategy != PUBLISHED)]
    if (runs.groupby("game").budget_steps.nunique() > 1).any():
        sentences.append(
            "Longer runs are truncated to it, and keep the schedules of their own budgets."
        )
    return sentences


def _describe_curves(results: Results) -> list[str]:
    sentences = [headline.describe_game_curves(results)]
    kinds = headline.list_curve_kinds(results)
    if "evaluation" in kinds:
        sentences.append(
            "An evaluation curve is the linear interpolation of a run's periodic and final "
            f"evaluations at {curves.POINT_COUNT} equally spaced steps."
        )
    if "training" in kinds:
        sentences.append(
            "A training curve is the mean raw score of the training episodes that ended in each "
            f"of {curves.POINT_COUNT} equal intervals. It starts at the first episode, and a later "
            "interval without one is interpolated."
        )
    return sentences


def _describe_statistics(results: Results) -> list[str]:
    sentences = []
    if results.comparisons:
        selection_steps = format_range(
            comparison.selection_steps for comparison in results.comparisons.values()
        )
        sentences.append(
            "Differences have 95% Welch intervals over seeds. The speed-up is the ratio of the "
            "steps at which the smoothed mean curves first reach the baseline's final performance, "
            "its mean over the last tenth of the budget. The steps of transfer include "
            f"{selection_steps} steps of source selection."
        )
    family_size = headline.count_tested_comparisons(results)
    if family_size > 1:
        sentences.append(
            f"Verdicts control the family-wise error of {family_size} comparisons at "
            f"{SIGNIFICANCE_LEVEL:.0%}, by Holm's method on the two-sided Welch p-values of the "
            "difference in area under the curve. The p-value of a comparison with only three seeds "
            f"is first multiplied by {MIN_SEEDS_P_VALUE_FACTOR}."
        )
    if any(len(method.arms) > 1 for method in results.methods):
        sentences.append(
            "Over games, the mean and the optimality gap have Welch intervals, and profiles have "
            f"adjusted Wald intervals. The others come from {RESAMPLE_COUNT:,} bootstrap resamples "
            "of each game's runs, widened for the small number of seeds."
        )
    return sentences


def _describe_reference_scores(results: Results) -> list[str]:
    sentences = []
    unnormalized_games = [
        game for game in results.budgets if pd.isna(normalization.get_human_range(game))
    ]
    if len(unnormalized_games) < len(results.budgets):
        sentences.append(
            f"Human-normalized scores use {normalization.REFERENCE_SCORES_CITATION}, which were "
            "measured with random no-ops and episodes of up to "
            f"{games.ATARI_EPISODE_STEPS:,} steps."
        )
        if unnormalized_games:
            sentences.append(
                f"They exclude {format_list(unnormalized_games)}, for lack of reference scores."
            )
    if (results.runs.strategy == PUBLISHED).any():
        sentences.append("Dopamine's curves are the training returns that its authors publish.")
    return sentences
