"""Builds the sections of a report that span arms: sweeps, and aggregates over games."""

import functools
import re
from collections.abc import Iterator

import pandas as pd

from jaxtransfer.analysis import aggregates, methods, sweeps
from jaxtransfer.analysis.labels import ALPHA
from jaxtransfer.plotting import aggregates as aggregate_plots
from jaxtransfer.plotting import sweeps as sweep_plots
from jaxtransfer.plotting.options import BANDS
from jaxtransfer.plotting.theme import MEASURE_TITLES, Theme
from jaxtransfer.reporting import result_tables
from jaxtransfer.reporting.document import Element, Plot, Table, render_images
from jaxtransfer.reporting.results import Results

_TABULATED_MEASURES = ("area", "final", "evaluation")
_MAX_EXPANDED_METHODS = 12


def describe_band(band: str) -> str:
    """Returns the sentence of a caption on the lines of one game, and their `band`."""
    shading = f", shaded {BANDS[band]}" if BANDS[band] else ""
    return f"Each line is the mean over seeds{shading}."


def build_sweeps_section(results: Results, theme: Theme, measure: str) -> Iterator[Element]:
    """Yields a figure and a table for alpha and for each key, if it has several values."""
    for key in sweeps.list_keys(results.methods):
        sweep = results.arrange_sweep(key)
        table = results.get_sweep_table(key, measure)
        if max(map(len, sweep.lines.values()), default=0) < 2 or table["mean"].isna().all():
            continue
        title = f"{MEASURE_TITLES[measure]} against {key}"
        sentences = [describe_band(theme.options.band or sweep_plots.DEFAULT_BAND)]
        if sweep.references:
            sentences.append(f"A horizontal line does not depend on {key}.")
        if key == ALPHA:
            sentences.append(
                "The bars beneath show the selected source, or the mixing weights; under an IQM, "
                "their mean over games. Alphas with the same selection share their runs."
            )
        file_stem = "sweep-" + re.sub(r"\W", "-", key, flags=re.ASCII)
        draw = functools.partial(sweep_plots.plot_sweep, sweep, measure, None, theme)
        yield Plot(file_stem, title, " ".join(sentences), render_images(draw))
        cells = result_tables.format_sweep(table, key, results.labeler)
        yield Table(file_stem, title, "", table, cells, always_collapse=True)


def build_aggregates_section(results: Results, theme: Theme, measure: str) -> Iterator[Element]:
    """Yields the figures of `measure` over games, and the tables of that and other measures."""
    selected = [method for method in results.select_methods() if len(method.arms) > 1]
    for table_measure in dict.fromkeys([measure, *_TABULATED_MEASURES]):
        table = results.aggregates(table_measure)
        table = table[table.games > 1]
        if table[["iqm", "improvement"]].isna().all(axis=None):
            continue
        file_stem = f"aggregates-{table_measure}"
        title = f"{MEASURE_TITLES[table_measure]} over games"
        has_plot = table_measure == measure and any(table.method.isin(m.name for m in selected))
        if has_plot:
            draw = functools.partial(
                aggregate_plots.plot_aggregates, table, selected, measure, theme
            )
            yield Plot(file_stem, title, _describe_aggregates(table), render_images(draw))
        cells = result_tables.format_all_aggregates(table)
        collapse = has_plot or len(cells) > _MAX_EXPANDED_METHODS
        yield Table(file_stem, title, "", table, cells, always_collapse=collapse)
    normalized = [each for each in selected if len(methods.get_scores(each.arms, measure)) > 1]
    if normalized:
        yield from _build_distribution_elements(results, normalized, theme, measure)


def _describe_aggregates(table: pd.DataFrame) -> str:
    sentences = [
        "Bars are 95% intervals. The probability of improvement is that of a run outperforming a "
        "run of its baseline."
    ]
    if table.iqm.notna().any():
        sentences.append(
            "The interquartile mean (IQM) is of all runs' human-normalized scores, and a diamond "
            "marks the baseline's on the same games. The median and the mean are of the games' "
            "means. The optimality gap is the mean shortfall from the human score."
        )
    if table[list(aggregates.SUITE_METRICS)].notna().any(axis=None):
        sentences.append(
            "A suite's score predicts the median over Atari-57 from the suite's games."
        )
    return " ".join(sentences)


def _build_distribution_elements(
    results: Results, selected: list[methods.Method], theme: Theme, measure: str
) -> Iterator[Element]:
    shading = "." if theme.options.band == "none" else ", with pointwise 95% intervals."
    draw = functools.partial(aggregate_plots.plot_profiles, results, selected, measure, None, theme)
    caption = f"The fraction of all runs above each score{shading}"
    yield Plot("profiles", "Performance profiles", caption, render_images(draw))

    draw = functools.partial(aggregate_plots.plot_iqm_curves, results, selected, theme)
    caption = f"The IQM of the learning curves above{shading}"
    yield Plot("iqm-curves", "IQM during training", caption, render_images(draw))

    table = pd.concat(results.get_score_matrices(measure), names=["method"])
    cells = result_tables.format_score_matrices(table)
    title = f"{MEASURE_TITLES[measure]} of each run, human-normalized"
    values = table.reset_index(allow_duplicates=True)
    yield Table("score-matrix", title, "", values, cells, always_collapse=True)
