"""Builds the sections of a report from results. An empty section is omitted."""

import collections
import functools
from collections.abc import Iterator, Sequence

import pandas as pd

from jaxtransfer.analysis.arms import Arm
from jaxtransfer.analysis.intervals import SIGNIFICANCE_LEVEL
from jaxtransfer.analysis.naming import group_items
from jaxtransfer.analysis.regret import RegretAnalysis
from jaxtransfer.config.transfer import AUTO
from jaxtransfer.plotting import learning_curves, source_selection
from jaxtransfer.plotting.theme import Theme
from jaxtransfer.reporting import aggregate_sections, headline, protocol_text, result_tables
from jaxtransfer.reporting.document import Element, Heading, Paragraph, Plot, Table, render_images
from jaxtransfer.reporting.phrases import format_list
from jaxtransfer.reporting.results import Results

_MAX_ARMS_PER_PANEL = 6
_MAX_EXPANDED_COMPARISONS = 3

_RATIO_DEFINITIONS = {
    "jumpstart": "(T[0] - B[0]) / max B, from each run's first evaluation. Above 0 is a gain.",
    "best": "max T / max B. Above 1 is a gain.",
    "final": "T / B at the last point. Above 1 is a gain.",
}
_CURVE_DEFINITIONS = {
    "evaluation": "An evaluation curve joins the scores of the periodic evaluations",
    "training": "A training curve is the raw score of training episodes",
}


def build_sections(
    results: Results, curve_plots: Sequence[Plot], theme: Theme, measure: str
) -> list[Element]:
    """Returns all elements of the report, including the result of `build_curve_plots`."""
    sections = {
        "Sweeps": aggregate_sections.build_sweeps_section(results, theme, measure),
        "Learning curves": curve_plots,
        "Results": _build_results_section(results),
        "Aggregates over games": aggregate_sections.build_aggregates_section(
            results, theme, measure
        ),
        "Ratios": _build_ratios_section(results),
        "Source selection": _build_selection_section(results),
        "Protocol": [Paragraph(protocol_text.describe_protocol(results))],
        "Runs": _build_runs_section(results),
    }
    elements: list[Element] = [Paragraph(line) for line in headline.format_headline(results)]
    for heading, section in sections.items():
        section_elements = list(section)
        if section_elements:
            elements += [Heading(heading), *section_elements]
    return elements


def build_curve_plots(results: Results, theme: Theme) -> list[Plot]:
    """Returns the plots of learning curves. The first also has a PNG image."""
    options = theme.options
    sentences = [aggregate_sections.describe_band(options.band or learning_curves.DEFAULT_BAND)]
    for kind in headline.list_curve_kinds(results):
        window = options.get_smoothing(kind)
        smoothing = (
            f"smoothed over a trailing {window:.0%} of the budget" if window else "unsmoothed"
        )
        sentences.append(f"{_CURVE_DEFINITIONS[kind]}, {smoothing}.")
    if results.overlays and options.axis != "time":
        sentences.append("Dopamine's are training curves.")
    partitions = _partition_arms(results)
    plots = []
    for number, arms in enumerate(partitions, 1):
        title = "Learning curves"
        if len(partitions) > 1:
            title += f", {number} of {len(partitions)}"
        draw = functools.partial(learning_curves.plot_curves_by_game, arms, theme)
        images = render_images(draw, include_png=number == 1)
        if number == 1:
            plots.append(Plot("curves", title, " ".join(sentences), images))
        else:
            plots.append(Plot(f"curves-{number}", title, "", images))
    return plots


def _partition_arms(results: Results) -> list[list[Arm]]:
    """Returns the arms of each plot, keeping strategies together and panels legible."""
    baselines = set(results.baselines.values())
    treatments = [arm for arm in results.arms if arm not in baselines]
    treatments.sort(key=lambda arm: arm.strategy)
    partitions: list[list[Arm]] = [[]]
    for method_arms in group_items(treatments, lambda arm: (arm.strategy, arm.settings)):
        arms_by_game = group_items(method_arms, lambda arm: arm.game)
        for start in range(0, max(map(len, arms_by_game)), _MAX_ARMS_PER_PANEL):
            stop = start + _MAX_ARMS_PER_PANEL
            chunk = [arm for game_arms in arms_by_game for arm in game_arms[start:stop]]
            arm_counts = collections.Counter(arm.game for arm in partitions[-1] + chunk)
            if max(arm_counts.values()) <= _MAX_ARMS_PER_PANEL:
                partitions[-1] += chunk
            else:
                partitions.append(chunk)
    return [_add_reference_arms(results, partition) for partition in partitions]


def _add_reference_arms(results: Results, treatments: Sequence[Arm]) -> list[Arm]:
    """Returns `treatments` with their baselines and the published curves of their games."""
    included = {*treatments, *(results.baselines.get(arm) for arm in treatments)}
    games = {arm.game for arm in treatments}
    return [
        *(arm for arm in results.arms if arm in included),
        *(arm for arm in results.overlays if arm.game in games),
    ]


def _build_results_section(results: Results) -> Iterator[Element]:
    table = results.table()
    names = result_tables.format_arms(results.arms, results.labeler)
    curves_sentence = f"From {format_list(headline.list_curve_kinds(results))} curves."
    if results.comparisons:
        caption = (
            f"{curves_sentence} An arm helped if its gain in area under the curve is positive and "
            f"its adjusted p-value is below {SIGNIFICANCE_LEVEL}, with at least three seeds on "
            "each side and no run that diverged or ended no episode."
        )
        family_size = headline.count_tested_comparisons(results)
        if family_size > 1:
            caption += (
                f" The p-values are adjusted for {family_size} comparisons and the intervals are "
                "not, so an inconclusive arm can have an interval that excludes zero."
            )
        verdicts = table[table.baseline != ""]
        cells = result_tables.format_verdicts(verdicts, names)
        yield Table("verdicts", "Verdicts", caption, verdicts, cells)

        caption = (
            f"{curves_sentence} Mean scores over seeds, with Welch intervals. Jumpstart is the "
            "first evaluation, best the highest point of an arm's mean curve, final its last, and "
            "area its mean. Evaluation is the score of the final networks. A ratio is omitted "
            "unless the baseline is above zero."
        )
        measures = results.measures()
        cells = result_tables.format_measures(measures)
        collapse = len(results.comparisons) > _MAX_EXPANDED_COMPARISONS
        yield Table("measures", "Differences", caption, measures, cells, always_collapse=collapse)

    caption = (
        f"{curves_sentence} Means over seeds. Human is the human-normalized final score, from "
        "random (0%) to human play (100%)."
    )
    if results.comparisons:
        caption += (
            " Reached counts the seeds that reach the baseline's final performance, its mean over "
            "the last tenth of the budget. Steps, which include the selection steps, and episodes "
            "are those at which the arm's mean curve reaches it."
        )
    yield Table("scores", "Scores", caption, table, result_tables.format_score_table(table, names))


def _build_ratios_section(results: Results) -> Iterator[Element]:
    measures = results.measures()
    if len(results.comparisons) < 2 or measures.ratio.isna().all():
        return
    yield Paragraph(
        "These are the ratios of Tables 4 to 6 in the paper (García-Ramírez et al. 2019, "
        "CCC-19-003), on the mean curves T of an arm and B of its baseline. They are meaningless, "
        "and omitted, where the baseline is not above zero."
    )
    for measure, caption in _RATIO_DEFINITIONS.items():
        if measure == "jumpstart":
            caption = " ".join([caption, *headline.explain_missing_jumpstarts(results)])
        rows = measures[measures.measure == measure]
        matrix = rows.pivot(index="label", columns="game", values="ratio").rename_axis("arm")
        cells = result_tables.format_matrix(matrix)
        yield Table(measure, measure.title(), caption, matrix.reset_index(), cells)


def _build_selection_section(results: Results) -> Iterator[Element]:
    if not results.distances:
        return
    analysis = results.selector()
    terms = analysis.get_distance_table()
    title = "Feature and action distances"
    caption = "Alpha weights the feature distance, and 1 - alpha the action distance."
    cells = result_tables.format_generic_table(
        terms.rename(columns={"name": "source", "game": "source_game"})
    )
    if len(terms) <= len(results.distances):  # With one source per target, nothing is selected.
        yield Table("distances", title, caption, terms, cells)
        return
    caption += " Rows are sources. The selected source, the nearest to its target, is outlined."
    images = render_images(functools.partial(source_selection.plot_distance_maps, analysis))
    yield Plot("distances", "Distances", caption, images)
    yield Table("distances", title, "", terms, cells, always_collapse=len(results.distances) > 1)

    title = "The selected source at every alpha"
    caption = "Rows are targets. The markers are the alphas that actions and features resolve to."
    images = render_images(functools.partial(source_selection.plot_selection_intervals, analysis))
    yield from _build_plot_with_table(
        "winners", title, caption, images, analysis.get_selection_intervals()
    )

    selections = analysis.get_regrets_by_target()
    if (selections.trained > 1).any():
        yield from _build_gain_elements(analysis)
        yield from _build_regret_tables(analysis, selections)


def _build_gain_elements(analysis: RegretAnalysis) -> Iterator[Element]:
    gains = analysis.get_gain_table()
    if gains.gain.isna().all():
        return
    caption = (
        "Each point is one source, colored by target, with the 95% interval of its gain. "
        "\N{GREEK SMALL LETTER RHO} is the mean rank correlation within a target. It is negative "
        "if nearer sources gain more."
    )
    images = render_images(functools.partial(source_selection.plot_gains, analysis))
    yield from _build_plot_with_table("gains", "Distance against gain", caption, images, gains)


def _build_regret_tables(analysis: RegretAnalysis, selections: pd.DataFrame) -> Iterator[Element]:
    unit = "human-normalized score" if analysis.is_normalized else "raw score"
    caption = (
        f"The gain in area of a reference rule minus that of the selected source, in {unit}, as a "
        "mean over targets with its 95% interval. Below zero, the selected source is better. The "
        "rules are the best source in hindsight, a random source, the leave-one-target-out best "
        "source (Elsewhere), and scratch."
    )
    if (selections.alpha == AUTO).any():
        caption += (
            " The source that auto selects is also compared with the nearest source at the best "
            "alpha in hindsight (Distance)."
        )
    if (selections.trained < selections.measured).any():
        caption += " Not every source was trained, and the rules select among those that were."
    regrets = analysis.table()
    if not regrets.empty:
        cells = result_tables.format_regrets(regrets)
        yield Table("regrets", "Regret of the selected source", caption, regrets, cells)
    cells = result_tables.format_selections(selections)
    yield Table("picks", "Regret on each target", "In raw score.", selections, cells)


def _build_plot_with_table(
    file_stem: str, title: str, caption: str, images: dict[str, bytes], table: pd.DataFrame
) -> Iterator[Element]:
    yield Plot(file_stem, title, caption, images)
    cells = result_tables.format_generic_table(table)
    yield Table(file_stem, title, "", table, cells, always_collapse=True)


def _build_runs_section(results: Results) -> Iterator[Element]:
    excluded = results.excluded
    if not excluded.empty:
        cells = result_tables.format_generic_table(excluded[["game", "arm", "run", "reason"]])
        caption = "No mean and no curve includes these runs."
        yield Table("excluded", "Excluded runs", caption, excluded, cells)
    columns = ["game", "arm", "run", "seed", "state", "steps"]
    cells = result_tables.format_generic_table(results.runs[columns], ",.0f")
    yield Table("runs", "All runs", "", results.runs, cells, always_collapse=True)
