"""Gives each arm, method and source one color and one label, in every figure of some results."""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtransfer.analysis import aggregates, curves, methods
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.loading import PUBLISHED
from jaxtransfer.analysis.results import ComparisonResults
from jaxtransfer.errors import InputError, make_unknown_name_error
from jaxtransfer.plotting import style
from jaxtransfer.plotting.options import AXIS_TITLES, PlotOptions
from jaxtransfer.selection import Distances

MEASURE_TITLES = {
    "area": "Area under the curve",
    "final": "Final score",
    "best": "Best score",
    "evaluation": "Final evaluation",
}
SCORE_TITLES = {kind: f"{kind.title()} score" for kind in curves.CURVE_KINDS}
THRESHOLD_LABEL = "baseline's final performance"
PROFILE_TITLE = "Fraction of runs above the score"

_FIXED_TEXTS = (
    *AXIS_TITLES.values(),
    *MEASURE_TITLES.values(),
    *SCORE_TITLES.values(),
    *aggregates.METRIC_TITLES.values(),
    *(THRESHOLD_LABEL, PROFILE_TITLE, "human-normalized"),
)
_TIME_UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}
_MIN_TIME_UNITS = 3
_PUBLISHED_MARKERS = "os^Dv"


class Line(NamedTuple):
    label: str
    """The unescaped text of its legend entry."""
    style: dict[str, Any]
    """Keyword arguments of `Axes.plot`."""


class _StyleId(NamedTuple):
    """The `number`-th style in the family `baseline`, `published` or `colored`."""

    family: str
    number: int

    def to_style(self) -> dict[str, Any]:
        if self.family == "baseline":
            return {"color": style.BLACK, "linestyle": _get_dashes(self.number), "zorder": 3}
        if self.family == "published":
            marker = _PUBLISHED_MARKERS[self.number % len(_PUBLISHED_MARKERS)]
            return {
                "color": style.GRAY,
                "linestyle": _get_dashes(self.number + 1),
                "marker": marker,
            }
        cycle, index = divmod(self.number, len(style.PALETTE))
        return {"color": style.PALETTE[index], "linestyle": _get_dashes(cycle)}


class Theme:
    """The styles and labels of `results`. They do not depend on which arms a figure shows.

    Raises:
        InputError: If a key of `options.labels` occurs in no figure.
    """

    def __init__(self, results: ComparisonResults, options: PlotOptions) -> None:
        self.options = options
        self.labeler = results.labeler
        self.baseline_arms = set(results.baselines.values())
        arms = (*results.arms, *results.overlays)
        self._pattern = _compile_word_pattern(options.labels)
        if options.labels:
            self._check_labels(results, arms)
        self._arm_labels = {
            arm: self.relabel(self.labeler.format_arm(arm), arm.name) for arm in arms
        }
        self._style_ids = self._assign_arm_styles(arms)
        # The default methods come first, and so get the solid lines.
        ordered_methods = [*methods.select_default_methods(results.methods), *results.methods]
        groups = list(dict.fromkeys(method.arms for method in ordered_methods))
        self._method_styles = dict(zip(groups, self.get_group_styles(groups), strict=True))
        sources = [*list_measured_sources(results.distances), *sorted(self.labeler.sources)]
        self._source_indices = {name: index for index, name in enumerate(dict.fromkeys(sources))}

    def relabel(self, text: str, name: str = "") -> str:
        """Returns the user's label for `name`, or else `text` with the user's words."""
        labels = self.options.labels
        if name in labels:
            return labels[name]
        return self._pattern.sub(lambda match: labels[match[0]], text) if labels else text

    def format_title(self, text: str, width: int = 0) -> str:
        """Returns the relabeled `text`, escaped for Matplotlib and wrapped at a nonzero `width`."""
        return style.escape_label(self.relabel(text), width)

    def sort_arms(self, arms: Iterable[Arm]) -> list[Arm]:
        """Returns `arms` in the order of a legend, with baselines first and published arms last."""

        def get_sort_key(arm: Arm) -> tuple[Any, ...]:
            is_published = arm.strategy == PUBLISHED
            return arm not in self.baseline_arms, is_published, self.labeler.format_arm(arm)

        return sorted(arms, key=get_sort_key)

    def get_arm_line(self, arm: Arm) -> Line:
        return Line(self._arm_labels[arm], self._style_ids[arm].to_style())

    def get_method_lines(self, selected: Sequence[methods.Method]) -> list[Line]:
        return [
            Line(
                self.relabel(method.format_label(self.labeler), method.name),
                self._method_styles[method.arms],
            )
            for method in selected
        ]

    def get_group_styles(self, groups: Sequence[Sequence[Arm]]) -> list[dict[str, Any]]:
        """Returns a distinct style for each group of arms, where possible that of its arms."""
        style_ids = [{self._style_ids[arm] for arm in group} for group in groups]
        numbers = collections.defaultdict[str, Iterator[int]](itertools.count)
        used_ids: set[_StyleId] = set()
        styles = {}
        # A group whose arms have one style comes first, so that no other group takes that style.
        for index in sorted(range(len(groups)), key=lambda index: len(style_ids[index]) > 1):
            style_id = min(style_ids[index])
            if len(style_ids[index]) > 1 or style_id in used_ids:
                style_id = _find_unused_id(style_id.family, numbers[style_id.family], used_ids)
            used_ids.add(style_id)
            styles[index] = style_id.to_style()
        return [styles[index] for index in range(len(groups))]

    def get_source_patch(self, name: str) -> Line:
        """Returns a source's label, and the keyword arguments of its patches."""
        label = self.relabel(self.labeler.sources[name], name)
        return Line(label, style.get_source_style(self._source_indices[name]))

    def _assign_arm_styles(self, arms: Sequence[Arm]) -> dict[Arm, _StyleId]:
        """Makes baselines black, published curves gray, and the other arms colored.

        Arms with one label have one style. With more labels than colors, those that never share a
        game may share a color.
        """
        arms_by_label = collections.defaultdict(list)
        for arm in self.sort_arms(arms):
            arms_by_label[self._arm_labels[arm]].append(arm)
        families = self._assign_families(arms_by_label)
        label_counts = collections.Counter[str]()
        used_ids: dict[str, set[_StyleId]] = collections.defaultdict(set)
        style_ids = {}
        # Labels that occur in more games have more conflicts, so they choose first.
        for label, group in sorted(arms_by_label.items(), key=lambda item: -len(item[1])):
            family = families[label]
            numbers = itertools.chain(
                [label_counts[family] % len(style.PALETTE)], itertools.count()
            )
            label_counts[family] += 1
            conflicts = set().union(*(used_ids[arm.game] for arm in group))
            style_id = _find_unused_id(family, numbers, conflicts)
            for arm in group:
                used_ids[arm.game].add(style_id)
                style_ids[arm] = style_id
        return style_ids

    def _assign_families(self, arms_by_label: Mapping[str, Sequence[Arm]]) -> dict[str, str]:
        families = dict.fromkeys(arms_by_label, "colored")
        published = [key for key, arms in arms_by_label.items() if arms[0].strategy == PUBLISHED]
        baselines = [key for key, arms in arms_by_label.items() if self.baseline_arms & set(arms)]
        if len(published) < len(families):  # With nothing to set them apart from, use colors.
            families |= dict.fromkeys(published, "published")
        if len(baselines) <= len(style.LINE_STYLES):
            families |= dict.fromkeys(baselines, "baseline")
        return families

    def _check_labels(self, results: ComparisonResults, arms: Sequence[Arm]) -> None:
        merged_methods = methods.merge_methods(results.methods)
        names = {*(arm.name for arm in arms), *(method.name for method in results.methods)}
        names.update(self.labeler.sources)
        texts = {
            *_FIXED_TEXTS,
            *results.budgets,
            *self.labeler.keys,
            *self.labeler.sources.values(),
        }
        texts.update(map(self.labeler.format_arm, arms))
        texts.update(method.format_label(self.labeler) for method in merged_methods)
        if self.labeler.alphas:
            texts.add("alpha")
        for old in self.options.labels:
            if old not in names and not any(map(_compile_word_pattern([old]).search, texts)):
                hint = "Name an arm, a method, a source, a game, or words of a label or a title."
                raise make_unknown_name_error("label", old, sorted(names | texts), hint)


class CurveAxis:
    """Converts agent steps to the horizontal axis of one figure's curves.

    Raises:
        InputError: If the axis is `time`, and a run of `arms` has no training time.
    """

    def __init__(self, theme: Theme, arms: Iterable[Arm]) -> None:
        self._kind = theme.options.axis
        self._unit_seconds = 1
        self.title = theme.format_title(AXIS_TITLES[self._kind])
        if self._kind == "time":
            max_seconds = max(map(_compute_total_seconds, arms), default=0)
            units = (name for name, n in _TIME_UNITS.items() if max_seconds >= _MIN_TIME_UNITS * n)
            unit = next(units, "seconds")
            self._unit_seconds = _TIME_UNITS[unit]
            self.title += f" ({unit})"

    def convert_steps(self, steps: np.ndarray, arms: Sequence[Arm]) -> np.ndarray:
        """Returns the position of `steps`, as a mean over the runs of `arms`."""
        if self._kind == "frames":
            return np.asarray(steps * np.mean([arm.frames_per_step for arm in arms]))
        if self._kind == "time":
            seconds = [log.interpolate_seconds(steps) for arm in arms for log in arm.logs]
            return np.asarray(np.mean(seconds, axis=0) / self._unit_seconds)
        return steps


def list_measured_sources(distances: Mapping[str, Distances]) -> list[str]:
    """Returns the names of the sources of all targets, in the order of their styles."""
    return sorted({source.name for target in distances.values() for source in target.sources})


def _compute_total_seconds(arm: Arm) -> float:
    seconds = [log.interpolate_seconds(np.array(arm.budget_steps)) for log in arm.logs]
    for run, run_seconds in zip(arm.runs, seconds, strict=True):
        if np.isnan(run_seconds):
            raise InputError(
                f"axis='time' needs the column 'seconds', which is empty for the run {run}. "
                "Use axis='steps' or axis='frames'."
            )
    return float(np.max(seconds, initial=0))


def _get_dashes(index: int) -> str:
    return style.LINE_STYLES[index % len(style.LINE_STYLES)]


def _find_unused_id(
    family: str, numbers: Iterable[int], used_ids: Collection[_StyleId]
) -> _StyleId:
    candidates = (_StyleId(family, number) for number in numbers)
    return next(candidate for candidate in candidates if candidate not in used_ids)


def _compile_word_pattern(phrases: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `phrases` that is not part of a longer word or number."""
    alternatives = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    return re.compile(rf"(?<![\w])(?<!\d\.)(?:{alternatives})(?!\w|\.\d)")
