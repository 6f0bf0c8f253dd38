"""Formats the tables of `Results` as strings: rounded, with each interval beside its value."""

import math
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from jaxtransfer.analysis.aggregates import METRIC_TITLES
from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.labels import ALPHA, Labeler
from jaxtransfer.analysis.regret import REFERENCE_RULES
from jaxtransfer.reporting.comparison_text import format_p_value

MISSING = "\N{EN DASH}"


def format_numbers(values: Iterable[float], format_spec: str = ",.2f", unit: str = "") -> list[str]:
    """Formats `values` with `format_spec`, and appends `unit`.

    NaN becomes `MISSING`. Infinity, the cost of a threshold that is not reached, becomes "never".
    """
    return [_format_number(value, format_spec, unit) for value in values]


def format_scores(values: pd.Series, scales: pd.Series, sign: str = "") -> list[str]:
    """Formats scores, with fewer decimals where the corresponding value of `scales` is larger."""
    return [
        _format_number(value, f"{sign},.{_count_decimals(scale)}f")
        for value, scale in zip(values, scales, strict=True)
    ]


def format_arms(arms: Sequence[Arm], labeler: Labeler) -> pd.DataFrame:
    """Returns the columns that identify each of `arms`, which are the rows of `Results.table`.

    Unless the labels say as much, they are split into strategy, sources and alpha.
    """
    columns = {"Game": [arm.game for arm in arms]}
    has_mixes = any(len(arm.source_names) > 1 for arm in arms)
    if len(labeler.alphas) < 2 and not (has_mixes or labeler.omits_sources):
        return pd.DataFrame(columns | {"Arm": list(map(labeler.format_arm, arms))})
    columns["Strategy"] = list(map(labeler.format_strategy, arms))
    columns["Sources"] = list(map(labeler.format_sources, arms))
    if labeler.alphas:
        columns["Alpha"] = [labeler.format_alphas(arm.alphas) for arm in arms]
    return pd.DataFrame(columns)


def format_verdicts(table: pd.DataFrame, names: pd.DataFrame | None = None) -> pd.DataFrame:
    """Formats the comparison columns of `Results.table`, after the `names` of `format_arms`."""
    scales = _compute_game_scales(table, "area")
    columns = {"Game": table.game, "Arm": table.label}
    if names is not None:
        columns = dict(names.loc[table.index].items())
    if table.baseline.nunique() > 1:
        columns["Baseline"] = table.baseline
    columns |= {
        "Seeds": _format_run_counts(table.seeds, table.diverged),
        "Gain in area": format_scores(table.gain, scales, "+"),
        "95% interval": _format_score_intervals(table, scales),
        "p": _format_p_values(table.p_value),
        "Adjusted p": _format_p_values(table.adjusted_p_value),
        "Verdict": table.verdict,
        "Speed-up": format_numbers(table.speedup, ".2f", "\N{MULTIPLICATION SIGN}"),
        "Selection steps": _format_selection_steps(table),
    }
    return _build_table(columns)


def format_score_table(table: pd.DataFrame, names: pd.DataFrame) -> pd.DataFrame:
    """Formats the score columns of `Results.table`, after the `names` of `format_arms`."""
    scales = _compute_game_scales(table, "area")
    columns = {
        **names,
        "Seeds": _format_run_counts(table.seeds, table.diverged),
        "Area": format_scores(table.area, scales),
        "Best": format_scores(table.best, scales),
        "Final": format_scores(table.final, scales),
        "Evaluation": format_scores(table.evaluation, scales),
        "Human": format_numbers(table.final_normalised, ".1%"),
        "Reached": _format_fractions(table.reached, table.seeds),
        "Steps": format_numbers(table.steps_to_threshold, ",.0f"),
        "Selection steps": _format_selection_steps(table),
        "Episodes": format_numbers(table.episodes_to_threshold, ",.0f"),
    }
    return _build_table(columns)


def format_measures(table: pd.DataFrame) -> pd.DataFrame:
    """Formats the result of `Results.measures`."""
    scales = _compute_game_scales(table, "scratch")
    comparison_names = table.game + ", " + table.label
    columns = {}
    if comparison_names.nunique() > 1:
        columns["Comparison"] = comparison_names
    columns |= {
        "Measure": table.measure,
        "Mean": format_scores(table.transfer, scales),
        "Baseline mean": format_scores(table.scratch, scales),
        "Difference": format_scores(table.difference, scales, "+"),
        "95% interval": _format_score_intervals(table, scales),
        "Ratio": format_numbers(table.ratio),
    }
    return _build_table(columns)


def format_matrix(table: pd.DataFrame) -> pd.DataFrame:
    """Formats the result of `Results.matrix`."""
    ratios = {game: format_numbers(column, ".3f") for game, column in table.items()}
    return pd.DataFrame({"Arm": table.index} | ratios)


def format_aggregates(table: pd.DataFrame) -> pd.DataFrame:
    """Formats the IQM and the probability of improvement in `Results.aggregates`."""
    game_counts = [
        f"{count} ({iqm_count} in IQM)" if 0 < iqm_count < count else str(count)
        for count, iqm_count in zip(table.games, table.iqm_games, strict=True)
    ]
    columns = {
        "Method": table.method,
        "Games": game_counts,
        "Runs": _format_run_counts(table.runs, table.diverged),
        "IQM": _format_estimates(table.iqm, table.iqm_low, table.iqm_high, ".3f"),
        "Baseline IQM": format_numbers(table.baseline_iqm, ".3f"),
        "Probability of improvement": _format_estimates(
            table.improvement, table.improvement_low, table.improvement_high, ".2f"
        ),
    }
    return _build_table(columns)


def format_all_aggregates(table: pd.DataFrame) -> pd.DataFrame:
    """Formats the result of `Results.aggregates`."""
    columns = format_aggregates(table).to_dict("list")
    for metric, title in METRIC_TITLES.items():
        estimates = (table[metric], table[f"{metric}_low"], table[f"{metric}_high"])
        columns.setdefault(title, _format_estimates(*estimates, ".3f"))
    return _build_table(columns)


def format_score_matrices(table: pd.DataFrame) -> pd.DataFrame:
    """Formats the frames of `Results.get_score_matrices`, concatenated by method."""
    scores = {game: format_numbers(column, ".3f") for game, column in table.items()}
    methods, seeds = zip(*table.index, strict=True)
    return pd.DataFrame({"Method": methods, "Seed": format_numbers(seeds, ".0f")} | scores)


def format_sweep(table: pd.DataFrame, key: str, labeler: Labeler) -> pd.DataFrame:
    """Formats the result of `Results.get_sweep_table(key)`."""
    scales = _compute_game_scales(table, "mean")
    columns = {
        "Game": table.game,
        "Method": table.method,
        "Alpha" if key == ALPHA else "Value": table.iloc[:, 2],
    }
    if key == ALPHA:
        columns["Sources"] = [
            _format_weighted_sources(row.sources, row.mixing_weights, labeler)
            for row in table.itertuples()
        ]
    gain_bounds = (format_scores(table[name], scales, "+") for name in ("gain_low", "gain_high"))
    columns |= {
        "Seeds": table.seeds.astype(str),
        "Mean": format_scores(table["mean"], scales),
        "95% interval": _format_intervals(
            format_scores(table.low, scales), format_scores(table.high, scales)
        ),
        "Gain": format_scores(table.gain, scales, "+"),
        "Interval of the gain": _format_intervals(*gain_bounds),
    }
    return _build_table(columns)


def format_regrets(table: pd.DataFrame) -> pd.DataFrame:
    """Formats the result of `RegretAnalysis.table`, with one row per strategy and alpha."""
    table = table.assign(estimate=_format_estimates(table.regret, table.low, table.high, "+.3f"))
    rows = [
        {"Strategy": strategy, "Alpha": alpha, "Targets": str(group.targets.max())}
        | dict.fromkeys(map(str.title, REFERENCE_RULES), MISSING)
        | dict(zip(group.rival.str.title(), group.estimate, strict=True))
        for (strategy, alpha), group in table.groupby(["strategy", "alpha"], sort=False)
    ]
    return _build_table(pd.DataFrame(rows).to_dict("list"))


def format_selections(table: pd.DataFrame) -> pd.DataFrame:
    """Formats the result of `RegretAnalysis.get_regrets_by_target`."""
    max_regrets = table[list(REFERENCE_RULES)].astype(float).abs().max(axis=1)
    scales = max_regrets.groupby(table.target).transform("max")
    columns = {
        "Strategy": table.strategy,
        "Alpha": table.alpha,
        "Target": table.target,
        "Selected source": table.pick,
        "Sources trained": _format_fractions(table.trained, table.measured),
    }
    columns |= {rule.title(): format_scores(table[rule], scales, "+") for rule in REFERENCE_RULES}
    return _build_table(columns)


def format_generic_table(table: pd.DataFrame, float_format: str = ".3f") -> pd.DataFrame:
    """Formats any table, with headers derived from its column names."""
    columns = {}
    for name, values in table.items():
        header = name.replace("_", " ").capitalize()
        if values.dtype == float:
            columns[header] = format_numbers(values, float_format)
        else:
            columns[header] = values.astype(str)
    return _build_table(columns)


def _build_table(columns: Mapping[str, Iterable[str]]) -> pd.DataFrame:
    """Returns a table of the `columns` in which some cell is not `MISSING`."""
    table = pd.DataFrame({header: list(cells) for header, cells in columns.items()})
    return table.loc[:, (table != MISSING).any()]


def _format_number(value: float, format_spec: str, unit: str = "") -> str:
    if pd.isna(value):
        return MISSING
    if math.isinf(value):
        return "never"
    # The option z, which drops the sign of a negative zero, must follow the sign option.
    format_spec = f"+z{format_spec[1:]}" if format_spec.startswith("+") else f"z{format_spec}"
    return format(value, format_spec).replace("-", "\N{MINUS SIGN}") + unit


def _count_decimals(scale: float) -> int:
    if scale >= 1000:
        return 0
    return 1 if scale >= 100 else 2


def _compute_game_scales(table: pd.DataFrame, column: str) -> pd.Series:
    """Returns, for each row, the largest magnitude of `column` in that row's game."""
    return table[column].astype(float).abs().groupby(table.game).transform("max")


def _format_intervals(lows: Iterable[str], highs: Iterable[str]) -> list[str]:
    return [
        MISSING if low == MISSING else f"[{low}, {high}]"
        for low, high in zip(lows, highs, strict=True)
    ]


def _format_score_intervals(table: pd.DataFrame, scales: pd.Series) -> list[str]:
    lows = format_scores(table.low, scales, "+")
    highs = format_scores(table.high, scales, "+")
    return _format_intervals(lows, highs)


def _format_estimates(
    values: pd.Series, lows: pd.Series, highs: pd.Series, format_spec: str
) -> list[str]:
    """Formats each value, followed by its interval if it has one."""
    intervals = _format_intervals(
        format_numbers(lows, format_spec), format_numbers(highs, format_spec)
    )
    return [
        value if interval == MISSING else f"{value} {interval}"
        for value, interval in zip(format_numbers(values, format_spec), intervals, strict=True)
    ]


def _format_weighted_sources(sources: str, mixing_weights: str, labeler: Labeler) -> str:
    names = [labeler.sources.get(name, name) for name in sources.split(" + ")]
    weights = mixing_weights.split()
    if len(weights) > 1:
        names = [f"{float(weight):.0%} {name}" for weight, name in zip(weights, names, strict=True)]
    return " + ".join(names)


def _format_run_counts(counts: pd.Series, diverged_counts: pd.Series) -> list[str]:
    return [
        f"{count} (+{diverged_count} diverged)" if diverged_count else str(count)
        for count, diverged_count in zip(counts, diverged_counts, strict=True)
    ]


def _format_fractions(counts: pd.Series, totals: pd.Series) -> list[str]:
    return [
        MISSING if pd.isna(count) else f"{count} of {total}"
        for count, total in zip(counts, totals, strict=True)
    ]


def _format_p_values(p_values: pd.Series) -> list[str]:
    return [MISSING if pd.isna(p_value) else format_p_value(p_value) for p_value in p_values]


def _format_selection_steps(table: pd.DataFrame) -> list[str]:
    return format_numbers(table.selection_steps.where(table.selection_steps > 0), ",.0f")
