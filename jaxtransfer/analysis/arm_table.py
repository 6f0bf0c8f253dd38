"""The table with one row for each game and arm: its mean metrics and its verdict."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from jaxtransfer.analysis import normalization
from jaxtransfer.analysis.arms import MEASURES, Arm
from jaxtransfer.analysis.comparison import Comparison, compute_final_window_mean, has_improved
from jaxtransfer.analysis.labels import Labeler

ARM_COLUMNS = ("game", "arm", "label", "strategy", "sources", "alpha")
_TABLE_COLUMNS = (
    *(*ARM_COLUMNS, "budget_steps", "seeds", "diverged", *MEASURES),
    *("area_normalised", "final_normalised", "baseline", "gain", "low", "high", "verdict"),
    *("speedup", "threshold", "reached", "steps_to_threshold", "episodes_to_threshold"),
    *("selection_steps", "p_value", "adjusted_p_value", "curve", "window_start_steps"),
    "jumpstart_missing_reason",
)
_OPTIONAL_FLOAT_COLUMNS = ("gain", "low", "high", "speedup", "p_value", "adjusted_p_value")


def build_arm_table(
    arms: Iterable[Arm],
    baselines: Mapping[Arm, Arm],
    comparisons: Mapping[tuple[str, str], Comparison],
    labeler: Labeler,
) -> pd.DataFrame:
    """Returns one row for each of `arms`. `comparisons` are keyed by game and arm name."""
    references = {baseline: baseline for baseline in baselines.values()} | dict(baselines)
    rows = [
        describe_arm(arm, labeler)
        | _build_row(arm, references.get(arm), comparisons.get((arm.game, arm.name)))
        for arm in arms
    ]
    dtypes = dict.fromkeys(_OPTIONAL_FLOAT_COLUMNS, float) | {"reached": "Int64"}
    return pd.DataFrame(rows, columns=_TABLE_COLUMNS).astype(dtypes)


def describe_arm(arm: Arm, labeler: Labeler) -> dict[str, Any]:
    """Returns the values of `ARM_COLUMNS`."""
    label = labeler.format_arm(arm)
    values = (arm.game, arm.name, label, arm.strategy, arm.sources, ", ".join(arm.alphas))
    return dict(zip(ARM_COLUMNS, values, strict=True))


def _build_row(arm: Arm, reference: Arm | None, comparison: Comparison | None) -> dict[str, Any]:
    """Returns the metrics of `arm`. `reference` is its baseline, or itself if it is one."""
    row: dict[str, Any] = {
        "budget_steps": arm.budget_steps,
        "seeds": len(arm.runs),
        "diverged": arm.diverged_count,
        "baseline": arm.baseline,
        "curve": arm.curve,
        "window_start_steps": arm.window_start_steps,
        "selection_steps": arm.selection_steps,
        "verdict": "inconclusive" if arm.baseline else "",
    }
    if comparison:
        area = comparison.measures["area"]
        row |= {
            "gain": area.difference,
            "low": area.low,
            "high": area.high,
            "verdict": comparison.verdict,
            "speedup": comparison.speedup,
            "p_value": comparison.p_value,
            "adjusted_p_value": comparison.adjusted_p_value,
            "jumpstart_missing_reason": comparison.jumpstart_missing_reason,
        }
    if not arm.runs:
        return row
    row |= {name: values.mean() for name, values in arm.metrics.items()}
    for name in ("area", "final"):
        row[f"{name}_normalised"] = normalization.normalize_score(arm.game, row[name])
    if reference and has_improved(reference.window_scores):
        row["threshold"] = compute_final_window_mean(reference.window_scores)
        row |= arm.compute_threshold_costs(row["threshold"])
    return row
