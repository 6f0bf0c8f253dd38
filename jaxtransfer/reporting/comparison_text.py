"""Formats a comparison as sentences and table cells, for the terminal and for the report."""

from jaxtransfer.analysis.comparison import MIN_SEEDS, Comparison
from jaxtransfer.analysis.curves import WINDOW_SIZE
from jaxtransfer.analysis.intervals import SIGNIFICANCE_LEVEL

HEADER = ("", "transfer", "scratch", "difference", "95% interval", "ratio")
TRAINING_CAVEAT = "Training curves lag and include exploration, so they can hide an early gain."


def format_measure_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    """Returns one row of strings under `HEADER` for each measure."""
    return [
        (
            name,
            _format_number(measure.transfer),
            _format_number(measure.scratch),
            _format_number(measure.difference, "+,.2f"),
            "-" if measure.low is None else f"{measure.low:+,.2f} to {measure.high:+,.2f}",
            _format_number(measure.ratio),
        )
        for name, measure in comparison.measures.items()
    ]


def format_p_value(p_value: float) -> str:
    """Returns three decimals, without rounding a significant `p_value` up to the level.

    >>> [format_p_value(p_value) for p_value in (0.0002, 0.0124, 0.0499)]
    ['<0.001', '0.012', '<0.05']
    """
    if p_value < 0.001:
        return "<0.001"
    if p_value < SIGNIFICANCE_LEVEL <= round(p_value, 3):
        return f"<{SIGNIFICANCE_LEVEL}"
    return f"{p_value:.3f}"


def describe_curves(kind: str, window_start_steps: int) -> str:
    """Describes the kind of curve, and the window if it is not the whole budget."""
    if not window_start_steps:
        return f"{kind} curves"
    return f"{kind} curves from step {window_start_steps:,}"


def _format_number(value: float | None, format_spec: str = ",.2f") -> str:
    return "-" if value is None else format(value, format_spec)


def _describe_speedup(comparison: Comparison) -> str:
    selection = f"{comparison.selection_steps:,} steps"
    threshold = f"scratch's final performance of {comparison.threshold:,.1f}"
    if comparison.speedup:
        return f"{comparison.speedup:.2f}x to {threshold}, with {selection} of selection"
    if comparison.declined:
        description = "none, since no source was used"
    elif comparison.measures["area"].difference is None:
        description = "none"
    elif comparison.has_baseline_improved:
        description = f"none, since transfer never reached {threshold}"
    elif comparison.baseline.shape[1] - comparison.start_index <= WINDOW_SIZE:
        description = "none, since the curves cover at most a tenth of the budget"
    else:
        description = "none, since scratch ended no better than it began"
    if comparison.selection_steps:
        description += f". Selection took {selection}"
    return description


def _explain_verdict(comparison: Comparison) -> str:
    area = comparison.measures["area"]
    if comparison.declined:
        return "No source was used. To transfer regardless, use the strategy finetune"
    if area.difference is None:
        return "A run ended no episode: train longer"
    if comparison.seeds < MIN_SEEDS or area.low is None or area.high is None:
        subject = "One seed is" if comparison.seeds == 1 else "Two seeds are"
        return f"{subject} an illustration; a verdict requires {MIN_SEEDS}"
    if area.low <= 0 <= area.high:
        return "The interval of the difference in area includes zero"
    side = "above" if area.low > 0 else "below"
    reason = f"The interval of the difference in area lies {side} zero"
    p_value = comparison.adjusted_p_value
    if p_value is None or (comparison.is_significant and comparison.verdict == "inconclusive"):
        return "The runs that diverged or ended no episode could change the verdict"
    if comparison.family_size == 1:
        return reason
    adjustment = (
        f"adjusted for the report's {comparison.family_size} comparisons, "
        f"the p-value is {format_p_value(p_value)}"
    )
    if comparison.is_significant:
        return f"{reason}, and {adjustment}"
    return f"{reason}, but {adjustment}, which is not below {SIGNIFICANCE_LEVEL}"


def format_conclusions(comparison: Comparison) -> list[str]:
    """Returns one line each for the speed-up, the verdict, the curves, and a missing jumpstart."""
    curves = describe_curves(comparison.curve, comparison.window_start_steps)
    if comparison.window_start_steps:
        curves += ", before which not every run has a score"
    lines = [
        f"Speed-up: {_describe_speedup(comparison)}.",
        f"Verdict: {comparison.verdict}. {_explain_verdict(comparison)}.",
        f"Judged on {curves}.",
    ]
    if comparison.curve == "training":
        lines[-1] += f" {TRAINING_CAVEAT}"
    if comparison.jumpstart_missing_reason:
        lines.append(f"Jumpstart: missing, since {comparison.jumpstart_missing_reason}.")
    return lines
