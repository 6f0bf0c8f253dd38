"""The regret of source selection: the area under the curve that other rules would have gained."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtransfer.analysis import curve_table, intervals, normalization
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.naming import append_settings, format_alpha, group_items
from jaxtransfer.config.transfer import AUTO
from jaxtransfer.selection import Distances
from jaxtransfer.storage.specs import SCRATCH

PAPER_ALPHAS = (0, 0.25, 0.5, 0.75, 1, "actions", "features")
"""The alphas of the paper's Figure 18."""

REFERENCE_RULES = ("best", "random", "elsewhere", "scratch", "distance")

_ZERO_REGRET = intervals.Estimate(0.0, 0.0, 0.0)

type _Choice = Sequence[Arm]
"""Arms of which one is sampled uniformly. An empty sequence stands for training from scratch."""

type _SourceByTarget = Mapping[str, str]
"""The name of the source that one rule selects for each target. It is empty for scratch."""


class _SelectionCase(NamedTuple):
    """The outcome of one selection rule for one method on one target."""

    method: str
    rule: str
    """An alpha, or `auto`."""
    target: str
    source: str
    trained_count: int
    """The number of sources with runs on `target`."""
    selection: _Choice | None
    """None if the selected source has no runs on `target`."""
    references: Mapping[str, _Choice]
    """The choice of each of `REFERENCE_RULES` that is defined."""


def compute_rank_correlation(gains: pd.DataFrame, term: str) -> float:
    """Returns Spearman's correlation of the columns `term` and `gain`, averaged over targets."""
    correlations = [
        rows[[term, "gain"]].corr("spearman").iloc[0, 1] for _, rows in gains.groupby("target")
    ]
    return float(pd.Series(correlations).mean())


@dataclasses.dataclass(frozen=True)
class RegretAnalysis:
    """Evaluates source selection on the sources that have single-source runs on each target.

    A regret is a reference rule's gain over scratch minus that of the selected source, so a
    negative regret favors the selection. The reference rules are the `best` source in hindsight, a
    `random` source, the leave-one-target-out best source (`elsewhere`), and `scratch`. `auto` is
    evaluated on the runs of `finetune`, like one more alpha. It is also compared with the
    `distance` at its best alpha.

    Attributes:
        distances: The distances of the sources to each target.
        baselines: The baseline of each arm that has one.
        alphas: The alphas to evaluate.
    """

    distances: Mapping[str, Distances]
    baselines: Mapping[Arm, Arm]
    alphas: Sequence[float | str]

    @functools.cached_property
    def is_normalized(self) -> bool:
        """Whether gains are human-normalized. They are raw if no target has reference scores."""
        return any(map(normalization.has_reference_scores, self.distances))

    def get_regrets_by_target(self) -> pd.DataFrame:
        """Returns the selected source for each target and alpha, with its regrets in raw score."""
        rows = []
        for case in self._list_cases():
            row = {
                "strategy": case.method,
                "alpha": case.rule,
                "target": case.target,
                "pick": case.source or SCRATCH,
                "trained": case.trained_count,
                "measured": len(self.distances[case.target].sources),
            }
            if case.selection is not None:
                for reference, choice in case.references.items():
                    row[reference] = self._compute_gain(choice) - self._compute_gain(case.selection)
            rows.append(row)
        columns = ["strategy", "alpha", "target", "pick", "trained", "measured", *REFERENCE_RULES]
        return pd.DataFrame(rows, columns=columns)

    def table(self) -> pd.DataFrame:
        """Returns each alpha's mean regret over the targets, with a 95% interval over seeds.

        The maximum of several noisy means is biased upward, so the regret against `best` has no
        interval.
        """
        contrasts = collections.defaultdict(list)
        for case in self._list_cases():
            scale = self._get_score_scale(case.target)
            if case.selection is None or not np.isfinite(scale):
                continue
            for reference in REFERENCE_RULES:
                if reference in case.references:
                    weights = self._compute_weights(case.references[reference], case.selection)
                    scaled_weights = {arm: weight / scale for arm, weight in weights.items()}
                    contrasts[case.method, case.rule, reference].append(scaled_weights)
        rows = []
        for (method, rule, reference), target_weights in contrasts.items():
            regret = _estimate_mean_contrast(target_weights)
            if reference == "best":
                regret = intervals.Estimate(regret.value)
            rows.append((method, rule, reference, len(target_weights), *regret))
        columns = ["strategy", "alpha", "rival", "targets", "regret", "low", "high"]
        return pd.DataFrame(rows, columns=columns)

    def get_gain_table(self) -> pd.DataFrame:
        """Returns each trained source's distances and its gain in area, in the unit of `table`."""
        rows = []
        for arm in self._get_single_source_arms():
            distances = self.distances[arm.game]
            source = next(source for source in distances.sources if source.name == arm.sources)
            terms = (source.feature_distance, source.action_distance)
            distance = source.get_distance(distances.rank().alpha)
            scale = self._get_score_scale(arm.game)
            areas = [arm.metrics["area"] / scale, self.baselines[arm].metrics["area"] / scale]
            gain = intervals.estimate_contrast(areas, [1, -1])
            rows.append((_format_method(arm), arm.game, source.name, *terms, distance, *gain))
        columns = ["strategy", "target", "source", "feature_distance", "action_distance"]
        return pd.DataFrame(rows, columns=[*columns, "distance", "gain", "low", "high"])

    def get_distance_table(self) -> pd.DataFrame:
        """Returns the feature distance and the action distance of every source to every target."""
        rows = [
            vars(source) | {"target": target}
            for target, distances in self.distances.items()
            for source in distances.sources
        ]
        return pd.DataFrame(rows, columns=curve_table.DISTANCE_COLUMNS)

    def get_selection_intervals(self) -> pd.DataFrame:
        """Returns the interval of alpha in which each source is selected."""
        rows = [
            (target, *interval)
            for target, distances in self.distances.items()
            for interval in distances.winners()
        ]
        return pd.DataFrame(rows, columns=["target", "source", "from", "to"])

    def _get_single_source_arms(self) -> list[Arm]:
        measured_pairs = {
            (distances.game, source.name)
            for distances in self.distances.values()
            for source in distances.sources
        }
        return [
            arm
            for arm in self.baselines
            if (arm.game, arm.sources) in measured_pairs and arm.strategy != AUTO
        ]

    def _get_score_scale(self, game: str) -> float:
        return normalization.get_human_range(game) if self.is_normalized else 1

    def _compute_weights(self, added: _Choice, subtracted: _Choice = ()) -> dict[Arm, float]:
        """Returns each arm's coefficient in the gain of `added` minus the gain of `subtracted`."""
        weights: dict[Arm, float] = collections.defaultdict(float)
        for sign, choice in ((1, added), (-1, subtracted)):
            for arm in choice:
                weights[arm] += sign / len(choice)
                weights[self.baselines[arm]] -= sign / len(choice)
        return weights

    def _compute_gain(self, choice: _Choice) -> float:
        weights = self._compute_weights(choice)
        return sum(weight * arm.metrics["area"].mean() for arm, weight in weights.items())

    def _list_cases(self) -> Iterator[_SelectionCase]:
        """Yields one case for each method, selection rule and target."""
        sources_by_alpha = {
            format_alpha(alpha): {
                target: distances.rank(alpha).best for target, distances in self.distances.items()
            }
            for alpha in self.alphas
        }
        single_source_arms = self._get_single_source_arms()
        for arms in group_items(single_source_arms, lambda arm: (arm.strategy, arm.settings)):
            yield from self._list_method_cases(arms, sources_by_alpha)

    def _list_method_cases(
        self, arms: Sequence[Arm], sources_by_alpha: Mapping[str, _SourceByTarget]
    ) -> Iterator[_SelectionCase]:
        """Yields the cases of `arms`, which all have the same strategy and settings."""
        gains = {arm: self._compute_gain([arm]) for arm in arms}
        arms_by_target = {group[0].game: group for group in group_items(arms, lambda arm: arm.game)}
        other_target_gains = self._compute_other_target_gains(gains)
        references_by_target = {
            target: _apply_reference_rules(target_arms, gains, other_target_gains)
            for target, target_arms in arms_by_target.items()
        }
        auto_sources = self._get_auto_sources(arms[0])
        best_alpha_sources = self._find_best_alpha_sources(
            sources_by_alpha, {arm: gains[arm] for arm in arms if arm.game in auto_sources}
        )
        for rule, sources in {**sources_by_alpha, AUTO: auto_sources}.items():
            for target, target_arms in arms_by_target.items():
                if target not in sources:
                    continue
                source = sources[target]
                selection = _filter_by_source(target_arms, source)
                references = dict(references_by_target[target])
                if rule == AUTO and best_alpha_sources:
                    nearest_source = best_alpha_sources[target]
                    references["distance"] = _filter_by_source(target_arms, nearest_source)
                yield _SelectionCase(
                    method=_format_method(arms[0]),
                    rule=rule,
                    target=target,
                    source=source,
                    trained_count=len({arm.sources for arm in target_arms}),
                    selection=None if source and not selection else selection,
                    references=references,
                )

    def _compute_other_target_gains(self, gains: Mapping[Arm, float]) -> dict[Arm, float]:
        """Returns the mean scaled gain of each arm's source on the other targets, if it has any."""
        table = pd.DataFrame(
            [
                (arm.sources, arm.game, gains[arm] / self._get_score_scale(arm.game))
                for arm in gains
            ],
            columns=["source", "target", "gain"],
        )
        all_gains = table.groupby("source").gain
        own_gains = table.groupby(["source", "target"]).gain
        totals = all_gains.transform("sum") - own_gains.transform("sum")
        counts = all_gains.transform("count") - own_gains.transform("count")
        rows = zip(gains, totals, counts, strict=True)
        return {arm: total / count for arm, total, count in rows if count}

    def _get_auto_sources(self, method_arm: Arm) -> _SourceByTarget:
        """Returns the selections of `auto` at the settings of `method_arm`, if it is `finetune`."""
        if method_arm.strategy != "finetune":
            return {}
        return {
            arm.game: arm.sources
            for arm in self.baselines
            if arm.strategy == AUTO and arm.settings == method_arm.settings
        }

    def _find_best_alpha_sources(
        self, sources_by_alpha: Mapping[str, _SourceByTarget], gains: Mapping[Arm, float]
    ) -> _SourceByTarget:
        """Returns the selections with the highest total gain, among those that all have runs."""
        scaled_gains = {
            (arm.game, arm.sources): gain / self._get_score_scale(arm.game)
            for arm, gain in gains.items()
        }
        targets = {arm.game for arm in gains}

        def compute_total_gain(sources: _SourceByTarget) -> float:
            return np.nansum([scaled_gains[target, sources[target]] for target in targets])

        candidates = [
            sources
            for sources in sources_by_alpha.values()
            if all((target, sources[target]) in scaled_gains for target in targets)
        ]
        return max(candidates, key=compute_total_gain, default={})


def _apply_reference_rules(
    target_arms: Sequence[Arm], gains: Mapping[Arm, float], other_target_gains: Mapping[Arm, float]
) -> dict[str, _Choice]:
    """Returns the choice of each reference rule among the arms of one target."""
    choices: dict[str, _Choice] = {
        "best": [max(target_arms, key=gains.__getitem__)],
        "random": target_arms,
        "scratch": [],
    }
    candidates = [arm for arm in target_arms if arm in other_target_gains]
    if candidates:
        choices["elsewhere"] = [max(candidates, key=other_target_gains.__getitem__)]
    return choices


def _format_method(arm: Arm) -> str:
    return append_settings(arm.strategy, arm.settings)


def _filter_by_source(arms: Sequence[Arm], source: str) -> list[Arm]:
    return [arm for arm in arms if arm.sources == source]


def _estimate_mean_contrast(target_weights: Sequence[Mapping[Arm, float]]) -> intervals.Estimate:
    """Estimates the mean over targets of weighted sums of the arms' mean areas."""
    mean_weights = {
        arm: weight / len(target_weights)
        for weights in target_weights
        for arm, weight in weights.items()
    }
    if not mean_weights:
        return _ZERO_REGRET
    areas = [arm.metrics["area"] for arm in mean_weights]
    return intervals.estimate_contrast(areas, list(mean_weights.values()))
