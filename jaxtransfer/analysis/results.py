"""Compares the arms in a curve table, and tabulates their metrics and verdicts."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxtransfer.analysis import (
    aggregates,
    arm_table,
    arms,
    curve_table,
    curves,
    normalization,
    sweeps,
)
from jaxtransfer.analysis.arms import MEASURES, Arm
from jaxtransfer.analysis.comparison import (
    Comparison,
    Measure,
    adjust_comparisons,
)
from jaxtransfer.analysis.csv_files import format_csv
from jaxtransfer.analysis.labels import ALPHA, Labeler
from jaxtransfer.analysis.loading import ITERATION_STEPS, PUBLISHED, concatenate_tables
from jaxtransfer.analysis.methods import Method, get_scores, list_methods
from jaxtransfer.analysis.regret import PAPER_ALPHAS, RegretAnalysis
from jaxtransfer.config.base import BaseConfig, PositiveCount
from jaxtransfer.errors import InputError, make_unknown_name_error
from jaxtransfer.selection import Candidate, Distances, parse_alphas
from jaxtransfer.storage import files


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ComparisonResults:
    """The result of `compare_runs`. The arms of one game have the same budget and step grid.

    Attributes:
        runs: One row for each run. The column `excluded` holds the reason for its exclusion, or is
            empty.
        logs: The log of each run, by name.
        arms: The arms that are compared.
        overlays: Published curves, which are plotted but not compared.
        distances: The distances of the sources to each target.
    """

    runs: pd.DataFrame
    logs: Mapping[str, curves.RunLog]
    arms: tuple[Arm, ...]
    overlays: tuple[Arm, ...]
    distances: Mapping[str, Distances]

    @functools.cached_property
    def budgets(self) -> dict[str, int]:
        """The agent steps at which each game is compared."""
        return {arm.game: arm.budget_steps for arm in self.arms}

    @property
    def excluded(self) -> pd.DataFrame:
        """The excluded runs, each with its reason."""
        rows = self.runs[self.runs.excluded != ""].rename(columns={"excluded": "reason"})
        return rows[["run", "game", "arm", "seed", "reason"]].reset_index(drop=True)

    @property
    def is_normalized(self) -> bool:
        """Whether scores over games are human-normalized: if any game has reference scores."""
        return any(map(normalization.has_reference_scores, self.budgets))

    @functools.cached_property
    def labeler(self) -> Labeler:
        return Labeler((*self.arms, *self.overlays))

    @functools.cached_property
    def methods(self) -> list[Method]:
        """The groups of arms that are aggregated over games."""
        return list_methods(self.arms)

    @functools.cached_property
    def baselines(self) -> dict[Arm, Arm]:
        """The baseline of each arm, where both have an included run."""
        return _match_baselines(arm for arm in self.arms if arm.runs)

    @functools.cached_property
    def comparisons(self) -> dict[tuple[str, str], Comparison]:
        """The comparisons by game and arm. Their verdicts control the family-wise error.

        An arm in which no run ended an episode is included, with no rows of scores.
        """
        baselines = _match_baselines(arm for arm in self.arms if arm.runs or arm.unscored_count)
        comparisons = {
            (arm.game, arm.name): arm.compare_with(baseline) for arm, baseline in baselines.items()
        }
        return adjust_comparisons(comparisons)

    def table(self) -> pd.DataFrame:
        """Returns one row for each game and arm, with its mean metrics and its verdict."""
        return arm_table.build_arm_table(self.arms, self.baselines, self.comparisons, self.labeler)

    def measures(self) -> pd.DataFrame:
        """Returns the difference, its interval and the ratio, for each comparison and measure."""
        descriptions = {
            (arm.game, arm.name): arm_table.describe_arm(arm, self.labeler) for arm in self.arms
        }
        rows = [
            (*descriptions[key].values(), name, *measure)
            for key, comparison in self.comparisons.items()
            for name, measure in comparison.measures.items()
        ]
        table = pd.DataFrame(rows, columns=[*arm_table.ARM_COLUMNS, "measure", *Measure._fields])
        return table.astype(dict.fromkeys(Measure._fields, float))

    def matrix(self, measure: str = "final", form: str = "ratio") -> pd.DataFrame:
        """Returns one measure as arms by targets, like the paper's Tables 4 to 6.

        Args:
            measure: `jumpstart`, `best`, `final`, `area` or `evaluation`.
            form: A numeric column of `measures`, such as `ratio` or `difference`.
        """
        check_name("measure", measure, ("jumpstart", *MEASURES))
        check_name("form", form, Measure._fields)
        table = self.measures()
        return table[table.measure == measure].pivot(index="arm", columns="game", values=form)

    def aggregates(self, measure: str = "area", seed: int = 0) -> pd.DataFrame:
        """Aggregates each method over its games, with stratified bootstrap intervals.

        Args:
            measure: `area`, `final`, `best` or `evaluation`.
            seed: The seed of the bootstrap.

        Returns:
            One row for each method. `iqm` is the interquartile mean of human-normalized scores, on
            the games with reference scores, and `baseline_iqm` is that of the baseline on the same
            games. `improvement` is the probability that a run scores above a run of its baseline.
            `median`, `mean` and `optimality_gap` are of the same scores as `iqm`. `atari_5` and
            `atari_10` are the scores of those suites, and need all their games.
        """
        check_name("measure", measure, MEASURES)
        return aggregates.compute_aggregates(self.methods, self.baselines, measure, seed)

    def get_score_matrices(self, measure: str = "area") -> dict[str, pd.DataFrame]:
        """Returns each method's scores as seeds by games, the layout that rliable takes.

        Args:
            measure: `area`, `final`, `best` or `evaluation`.

        Returns:
            A frame for each method that has scores, with NaN for a missing run. Scores are
            human-normalized, on the games with reference scores. If no game has any, they are raw.
        """
        scores = self.get_method_scores(self.methods, measure)
        return {method.name: aggregates.build_score_matrix(scores[method]) for method in scores}

    def get_profiles(
        self, measure: str = "area", thresholds: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """Returns the performance profiles of the scores in `get_score_matrices(measure)`.

        Args:
            measure: `area`, `final`, `best` or `evaluation`.
            thresholds: The scores at which to evaluate them. By default, they span most runs.

        Returns:
            For each method and threshold, the `fraction` of runs above it, with `low` and `high`.
        """
        return aggregates.compute_profiles(
            self.get_method_scores(self.methods, measure), thresholds
        )

    def get_iqm_curves(self) -> pd.DataFrame:
        """Returns each method's `iqm` against `steps`, with `low` and `high`.

        The curves are of the kind that `compare` has selected, and end at the smallest budget.
        """
        compute_curve = functools.cache(self.compute_iqm_curve)  # Alphas may have the same arms.
        tables = {
            method.name: compute_curve(tuple(scores))
            for method, scores in self.get_method_scores(self.methods, "area").items()
        }
        return pd.concat(tables, names=["method"]).reset_index("method").reset_index(drop=True)

    def get_sweep_table(self, key: str = ALPHA, measure: str = "area") -> pd.DataFrame:
        """Returns the performance at each alpha, or at each value of a key of the grid.

        Args:
            key: `alpha`, or a dotted key such as `agent.learning_rate`.
            measure: `area`, `final`, `best` or `evaluation`.

        Returns:
            One row for each game, method and value, also for alphas that share their runs. It has
            the `mean` over seeds and the `gain` over the baseline, with their 95% intervals.
        """
        check_name("measure", measure, MEASURES)
        sweep = sweeps.arrange_sweep(self.methods, self.labeler, key)
        return sweeps.tabulate_sweep(sweep, self.baselines, measure)

    def get_method_scores(
        self, methods: Iterable[Method], measure: str
    ) -> dict[Method, dict[Arm, np.ndarray]]:
        """Returns the scores of `get_score_matrices` by arm, for those `methods` that have any."""
        check_name("measure", measure, MEASURES)
        normalize = self.is_normalized
        scores = {method: get_scores(method.arms, measure, normalize) for method in methods}
        if not any(scores.values()):
            raise InputError(f"No arm has a score for measure={measure!r} in each of its runs.")
        return {method: scores[method] for method in scores if scores[method]}

    def compute_iqm_curve(self, arms: Sequence[Arm], smoothing_points: int = 1) -> pd.DataFrame:
        """Returns the rows of `get_iqm_curves` for the scored `arms` of one method."""
        normalize = self.is_normalized
        budget_steps = min(
            steps
            for game, steps in self.budgets.items()
            if normalization.has_reference_scores(game) or not normalize
        )
        return aggregates.compute_iqm_curve(arms, budget_steps, normalize, smoothing_points)

    def selector(self, alphas: Iterable[float | str] | None = None) -> RegretAnalysis:
        """Returns the regret analysis of source selection by the paper's Eq. 17.

        Args:
            alphas: The alphas to evaluate. By default, those of the paper and those of the study.
        """
        if not self.distances:
            raise InputError(
                "selector() needs source distances, and these runs have no distances. "
                "Load the directory of a study or a transfer."
            )
        if alphas is None:
            alphas = [*PAPER_ALPHAS, *(alpha for arm in self.arms for alpha in arm.alphas)]
        values = [alphas] if isinstance(alphas, str | float | int) else alphas
        unique_alphas = {alpha for value in values for alpha in parse_alphas(value)}
        sorted_alphas = sorted(unique_alphas, key=lambda alpha: (isinstance(alpha, str), alpha))
        return RegretAnalysis(self.distances, self.baselines, sorted_alphas)

    def get_curve_table(self) -> pd.DataFrame:
        """Returns the table of `load_runs` condensed to the step grid, with equal results."""
        budgets = self.budgets
        logs = [
            self.logs[row.run].condense_rows(budgets[row.game]) for row in self.runs.itertuples()
        ]
        return curve_table.build_curve_table(self.runs, logs)

    def save(self, path: files.PathLike) -> None:
        """Writes the curve table to the CSV file `path`, which `load_runs` can read."""
        file = files.as_path(path)
        files.check_output_file("path", file)
        files.write_atomically(file, format_csv(self.get_curve_table()))


class _BudgetConfig(BaseConfig):
    """Parses `steps` like the key of a config."""

    steps: PositiveCount | None


def check_name(kind: str, name: str, known_names: Sequence[str]) -> None:
    """Raises an `InputError` unless `name` is one of `known_names`."""
    if name not in known_names:
        raise make_unknown_name_error(kind, name, known_names)


def compare_runs(
    runs: pd.DataFrame,
    *others: pd.DataFrame,
    baseline: str | None = None,
    steps: int | str | None = None,
    curve: str | None = None,
) -> ComparisonResults:
    """Resamples the runs of each game to one step grid, and compares each arm with its baseline.

    Args:
        runs: A curve table. It needs only `curve_table.REQUIRED_COLUMNS`.
        *others: More curve tables.
        baseline: The name of an arm that replaces the baseline of every other arm.
        steps: The budget. By default, that of `arms.find_common_budget`.
        curve: The kind of curve. By default, that of `arms.select_curve_kind`.

    Returns:
        The results, without the methods for plotting and display that `jaxtransfer.compare` adds.
    """
    _check_table_types((runs, *others))
    requested_steps = _BudgetConfig.parse({"steps": steps}).steps
    requested_kind = _parse_curve_kind(curve)
    table = concatenate_tables(
        [curve_table.complete_columns(table, "The table of runs") for table in (runs, *others)]
    )
    metadata, logs = curve_table.split_curve_table(table)
    metadata = _mark_overlays(metadata)
    if baseline is not None:
        baseline = curve_table.normalize_arm_name(baseline)
        check_name("arm", baseline, list(metadata.arm.unique()))
        metadata = metadata.assign(baseline=baseline)
    has_baseline = metadata.baseline.isin(metadata.arm)
    metadata = metadata.assign(baseline=metadata.baseline.where(has_baseline, ""))

    run_tables = []
    compared_arms: list[Arm] = []
    overlays: list[Arm] = []
    for _, game_runs in metadata.groupby("game"):
        arms.check_protocol(game_runs)
        budget_steps = requested_steps or arms.find_common_budget(game_runs[~game_runs.is_overlay])
        _check_published_baseline(game_runs, budget_steps, baseline)
        is_compared = ~game_runs.is_overlay | (game_runs.arm == baseline)
        reasons, spec = arms.select_curves(
            game_runs[is_compared], logs, budget_steps, requested_kind
        )
        run_table = game_runs.assign(excluded=reasons.reindex(game_runs.index, fill_value=""))
        run_tables.append(run_table)
        overlay_spec = arms.CurveSpec("training", budget_steps)
        for _, arm_runs in run_table.groupby("arm"):
            if is_compared[arm_runs.index].any():
                compared_arms.append(Arm.from_runs(arm_runs, logs, spec))
            else:
                overlays.append(Arm.from_runs(arm_runs, logs, overlay_spec))
    compared_arms.sort(key=_get_row_order)
    games = set(metadata.game)
    distances = {
        game: Distances(game, tuple(map(_parse_candidate, records)))
        for game, records in sorted(table.attrs["distances"].items())
        if game in games
    }
    all_runs = pd.concat(run_tables, ignore_index=True).drop(columns="is_overlay")
    return ComparisonResults(all_runs, logs, tuple(compared_arms), tuple(overlays), distances)


def _get_row_order(arm: Arm) -> tuple[Any, ...]:
    """Sorts a game's baselines first, and then by name, except that mixes are sorted by alpha."""
    if arm.alphas and len(arm.source_names) > 1:
        return arm.game, bool(arm.baseline), f"{arm.strategy} from", arm.settings, arm.alphas
    return arm.game, bool(arm.baseline), arm.name, "", ()


def _match_baselines(candidates: Iterable[Arm]) -> dict[Arm, Arm]:
    """Returns the baseline of each of `candidates` whose baseline is also among them."""
    arms_by_key = {(arm.game, arm.name): arm for arm in candidates}
    return {
        arm: arms_by_key[arm.game, arm.baseline]
        for arm in arms_by_key.values()
        if (arm.game, arm.baseline) in arms_by_key
    }


def _check_table_types(tables: Iterable[object]) -> None:
    for table in tables:
        if not isinstance(table, pd.DataFrame):
            raise InputError(
                f"compare takes DataFrames of runs, but got a {type(table).__name__}. "
                "Use compare(load_runs(directory))."
            )


def _parse_curve_kind(curve: str | None) -> curves.CurveKind | None:
    if curve is not None:
        check_name("curve", str(curve), curves.CURVE_KINDS)
    return cast("curves.CurveKind | None", curve)


def _mark_overlays(metadata: pd.DataFrame) -> pd.DataFrame:
    """Adds the column `is_overlay` for published runs, and drops games that have no other run.

    If all runs are published, none is an overlay, so that they are compared with each other.
    """
    is_published = metadata.strategy == PUBLISHED
    if is_published.all():
        return metadata.assign(is_overlay=False)
    has_other_runs = metadata.game.isin(metadata.game[~is_published])
    return metadata.assign(is_overlay=is_published)[has_other_runs]


def _check_published_baseline(runs: pd.DataFrame, budget_steps: int, baseline: str | None) -> None:
    """Raises an `InputError` if a published baseline has less than one score per grid interval."""
    min_steps = curves.POINT_COUNT * ITERATION_STEPS
    if budget_steps < min_steps and (runs.strategy[runs.arm == baseline] == PUBLISHED).any():
        raise InputError(
            f"baseline={baseline!r} has one score per {ITERATION_STEPS:,} steps, so it requires a "
            f"budget of {min_steps:,} steps or more, but steps={budget_steps:,}. "
            "Use scratch as the baseline."
        )


def _parse_candidate(record: Mapping[str, Any]) -> Candidate:
    fields = {name: record[name] for name in curve_table.DISTANCE_COLUMNS if name != "target"}
    fields["name"] = curve_table.normalize_label(fields["name"])
    return Candidate(**fields)
