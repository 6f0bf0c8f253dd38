"""Performance against alpha, or against one key of a study's grid."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from jaxtransfer.analysis import intervals
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.labels import ALPHA, Labeler, sort_values
from jaxtransfer.analysis.methods import Method, has_metric
from jaxtransfer.errors import InputError

_COLUMNS = (
    *("game", "method", "value", "arm", "strategy", "sources", "mixing_weights", "seeds"),
    *("mean", "low", "high", "baseline_mean", "gain", "gain_low", "gain_high"),
)


class Sweep(NamedTuple):
    """The arms of a study, arranged along one key. Each line holds all other settings fixed."""

    key: str
    values: list[str]
    """The values of `key`, sorted."""
    lines: dict[str, dict[str, tuple[Arm, ...]]]
    """The arms of all games, by line label and then by value."""
    references: dict[str, tuple[Arm, ...]]
    """The arms that do not depend on `key`, such as scratch for alpha, by label."""


def list_keys(methods: Iterable[Method]) -> list[str]:
    """Returns `alpha` if a method has one, and the keys of the settings in which arms differ."""
    keys: set[str] = set()
    for method in methods:
        keys.update(method.arms[0].setting_values, [ALPHA] if method.alphas else [])
    return sorted(keys, key=lambda key: (key != ALPHA, key))


def arrange_sweep(methods: Sequence[Method], labeler: Labeler, key: str) -> Sweep:
    """Groups `methods` into lines, each of which differs only in `key`.

    Raises:
        InputError: If `key` is not one of `list_keys(methods)`.
    """
    keys = list_keys(methods)
    if key not in keys:
        hint = f"Choose from: {', '.join(keys)}." if keys else "Load a study with alphas or a grid."
        raise InputError(f"key={key!r} is not swept in these runs. {hint}")
    lines: dict[str, dict[str, tuple[Arm, ...]]] = collections.defaultdict(dict)
    references = {}
    for method in methods:
        first_arm = method.arms[0]
        values = method.alphas
        if key != ALPHA:
            values = (first_arm.setting_values[key],) if key in first_arm.setting_values else ()
        if values:
            points = lines[method.format_label(labeler, key)]
            for value in values:  # Arms of different names and games may have one label.
                points[value] = tuple(dict.fromkeys(points.get(value, ()) + method.arms))
        elif method.is_rule or key != ALPHA or not first_arm.sources:
            # This omits the single sources of `every_source`, which no alpha may select.
            references[method.format_label(labeler)] = method.arms
    all_values = sort_values(value for points in lines.values() for value in points)
    return Sweep(key, all_values, dict(lines), references)


def tabulate_sweep(sweep: Sweep, baselines: Mapping[Arm, Arm], measure: str) -> pd.DataFrame:
    """Returns one row for each game, line and value. A value column is named after the key."""
    rows = []
    summaries: dict[Arm, Sequence[object]] = {}
    for label, points in sweep.lines.items():
        for value in sort_values(points):
            for arm in points[value]:
                if arm not in summaries:
                    summaries[arm] = _summarize_arm(arm, baselines.get(arm), measure)
                rows.append((arm.game, label, value, *summaries[arm]))
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table = table.sort_values("game", kind="stable", ignore_index=True)
    return table if sweep.key in table else table.rename(columns={"value": sweep.key})


def _summarize_arm(arm: Arm, baseline: Arm | None, measure: str) -> Sequence[object]:
    """Returns the values of `_COLUMNS` from `arm` on."""
    mean = gain = intervals.MISSING_ESTIMATE
    baseline_mean = intervals.MISSING_ESTIMATE.value
    if has_metric(arm, measure):
        mean = intervals.estimate_mean([arm.metrics[measure]])
        if baseline and has_metric(baseline, measure):
            scores = [arm.metrics[measure], baseline.metrics[measure]]
            baseline_mean = scores[1].mean()
            gain = intervals.estimate_contrast(scores, [1, -1])
    weights = " ".join(f"{weight:g}" for weight in arm.mixing_weights)
    return (
        arm.name,
        arm.strategy,
        arm.sources,
        weights,
        len(arm.runs),
        *mean,
        baseline_mean,
        *gain,
    )
