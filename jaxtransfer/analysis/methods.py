"""Groups the arms of different games into methods, which are aggregated over games."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jaxtransfer.analysis import normalization
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.labels import Labeler
from jaxtransfer.analysis.naming import append_settings, group_items
from jaxtransfer.config.transfer import AUTO

_MAX_DEFAULT_METHODS = 10
_DEFAULT_ALPHAS = ("0", "0.5", "1", "actions")


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """One way to train, with at most one arm per game.

    It is a selection rule (`auto`, or a strategy at one alpha), or else the arms of one name.
    """

    name: str
    arms: tuple[Arm, ...]
    is_rule: bool = False
    alphas: tuple[str, ...] = ()
    """The rule's alpha, or several after `merge_methods`."""

    def format_label(self, labeler: Labeler, omitted_key: str = "") -> str:
        if self.is_rule:
            return labeler.format_rule(self.arms[0], self.alphas, omitted_key)
        # Arms of one name may have different labels, which then depend on their alphas.
        labels = {labeler.format_arm(arm, omitted_key) for arm in self.arms}
        return labels.pop() if len(labels) == 1 else self.name


def list_methods(arms: Iterable[Arm]) -> list[Method]:
    """Returns the methods of `arms`: first those without a baseline, then rules, then the rest."""
    arms_by_rule: dict[tuple[str, tuple[str, ...]], list[Arm]] = collections.defaultdict(list)
    arms_by_name = collections.defaultdict(list)
    for arm in arms:
        arms_by_name[arm.name].append(arm)
        if arm.strategy == AUTO:
            arms_by_rule[append_settings(AUTO, arm.settings), ()].append(arm)
        for alpha in arm.alphas:
            name = append_settings(f"{arm.strategy}, alpha {alpha}", arm.settings)
            arms_by_rule[name, (alpha,)].append(arm)
    rules = [
        Method(name, tuple(group), is_rule=True, alphas=alphas)
        for (name, alphas), group in sorted(arms_by_rule.items())
        if len({arm.game for arm in group}) == len(group)
    ]
    covered_arms = {arm for rule in rules for arm in rule.arms}
    others = [
        Method(name, tuple(group))
        for name, group in sorted(arms_by_name.items())
        if not covered_arms.issuperset(group)
    ]
    baselines = [method for method in others if not method.arms[0].baseline]
    return [*baselines, *rules, *(method for method in others if method.arms[0].baseline)]


def merge_methods(methods: Iterable[Method]) -> list[Method]:
    """Merges the alphas that select the same arms on every game. Each keeps the first's name."""
    groups = group_items(methods, lambda method: method.arms if method.alphas else method)
    return [
        dataclasses.replace(
            group[0], alphas=tuple(alpha for method in group for alpha in method.alphas)
        )
        for group in groups
    ]


def select_default_methods(methods: Sequence[Method]) -> list[Method]:
    """Returns the merged `methods` of a figure. Of too many, it keeps the main alphas only."""
    merged = merge_methods(methods)
    main_rules = [method for method in merged if set(method.alphas).intersection(_DEFAULT_ALPHAS)]
    if len(merged) <= _MAX_DEFAULT_METHODS or not main_rules:
        return merged
    return [method for method in merged if not method.alphas or method in main_rules]


def has_metric(arm: Arm, measure: str) -> bool:
    """Returns whether `arm` has runs, and each has a value of `measure`."""
    return bool(arm.runs) and not np.isnan(arm.metrics[measure]).any()


def get_scores(arms: Iterable[Arm], measure: str, normalize: bool = True) -> dict[Arm, np.ndarray]:
    """Returns each seed's `measure`, for the `arms` that have it.

    If `normalize`, scores are human-normalized, and games without reference scores are omitted.
    """
    scores = {arm: arm.metrics[measure] for arm in arms if has_metric(arm, measure)}
    if not normalize:
        return scores
    return {
        arm: normalization.normalize_score(arm.game, values)
        for arm, values in scores.items()
        if normalization.has_reference_scores(arm.game)
    }
