"""`compare`, and the methods that plot and display its results.

Matplotlib is slow to import, so the plotting modules are imported by the methods that use them.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxtransfer.analysis.arms import MEASURES
from jaxtransfer.analysis.labels import ALPHA
from jaxtransfer.analysis.methods import Method, merge_methods, select_default_methods
from jaxtransfer.analysis.regret import RegretAnalysis
from jaxtransfer.analysis.results import ComparisonResults, check_name, compare_runs
from jaxtransfer.analysis.sweeps import Sweep, arrange_sweep
from jaxtransfer.errors import InputError, make_unknown_name_error
from jaxtransfer.plotting.options import PlotOptions
from jaxtransfer.reporting import result_tables
from jaxtransfer.reporting.comparison_text import format_p_value
from jaxtransfer.storage import files

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxtransfer.plotting.style import Canvas
    from jaxtransfer.plotting.theme import Theme

_OVERVIEW_COLUMNS = (
    *("curve", "seeds", "diverged", "area", "final", "gain", "low", "high"),
    *("adjusted_p_value", "verdict", "speedup"),
)
_MAX_EXCLUDED_ROWS = 20


class SelectorResults(RegretAnalysis):
    """A `RegretAnalysis` with plots, and a table for notebooks."""

    def plot_distances(self, ax: "Canvas" = None) -> np.ndarray:
        """Plots a heat map of sources by targets for each alpha, like the paper's Figure 18."""
        from jaxtransfer.plotting import source_selection

        return source_selection.plot_distance_maps(self, ax)

    def plot_selection_intervals(self, ax: "Canvas" = None) -> "Axes":
        """Plots the interval of alpha in which each source is selected, for each target."""
        from jaxtransfer.plotting import source_selection

        return source_selection.plot_selection_intervals(self, ax)

    def plot_gains(self, ax: "Canvas" = None) -> np.ndarray:
        """Plots each source's gain in area against its distances."""
        from jaxtransfer.plotting import source_selection

        return source_selection.plot_gains(self, ax)

    def _repr_html_(self) -> str:
        return str(self.table().to_html(index=False, na_rep="", float_format="{:.3f}".format))


class Results(ComparisonResults):
    """The result of `compare`: the tables of `ComparisonResults`, with plots and text."""

    def selector(self, alphas: Iterable[float | str] | None = None) -> SelectorResults:
        return SelectorResults(**_get_field_values(super().selector(alphas)))

    def plot(
        self,
        ax: "Canvas" = None,
        game: str | Iterable[str] | None = None,
        *,
        out: files.PathLike | None = None,
        **options: Any,
    ) -> Any:
        """Plots each arm's mean learning curve, with its spread over seeds.

        Args:
            ax: One Axes for each game, or an empty Figure. By default, a new pyplot figure.
            game: The game or the games to plot. By default, all.
            out: A .pdf, .svg or .png file to write instead, in the style of a report's figures.
            **options: `band`, `smoothing`, `axis` and `labels`, as in `PlotOptions`.

        Returns:
            One Axes for one game, and an array of Axes for several.
        """
        from jaxtransfer.plotting.learning_curves import plot_curves_by_game

        games = self._parse_games(game) or self.budgets
        arms = [arm for arm in (*self.arms, *self.overlays) if arm.game in games]
        return _squeeze_axes(self._draw(partial(plot_curves_by_game, arms), ax, out, options))

    def plot_alpha(
        self,
        ax: "Canvas" = None,
        measure: str = "area",
        *,
        game: str | Iterable[str] | None = None,
        out: files.PathLike | None = None,
        **options: Any,
    ) -> Any:
        """Plots `plot_sweep("alpha")`, with the selected sources or mixing weights beneath."""
        return self.plot_sweep(ALPHA, ax, measure, game=game, out=out, **options)

    def plot_sweep(
        self,
        key: str,
        ax: "Canvas" = None,
        measure: str = "area",
        *,
        game: str | Iterable[str] | None = None,
        out: files.PathLike | None = None,
        **options: Any,
    ) -> Any:
        """Plots each method's performance against a swept key, with intervals and the baseline.

        Args:
            key: `alpha`, or a dotted key of the grid such as `agent.learning_rate`.
            ax: One Axes for each panel, or an empty Figure. By default, a new pyplot figure.
            measure: `area`, `final`, `best` or `evaluation`.
            game: The games that get a panel. By default, the IQM over games has the first panel,
                and up to 11 games have one each.
            out: As in `plot`.
            **options: As in `plot`.

        Returns:
            One Axes for one panel, and an array of Axes for several.
        """
        from jaxtransfer.plotting.sweeps import plot_sweep

        check_name("measure", measure, MEASURES)
        draw = partial(plot_sweep, self.arrange_sweep(key), measure, self._parse_games(game))
        return _squeeze_axes(self._draw(draw, ax, out, options))

    def plot_aggregates(
        self,
        ax: "Canvas" = None,
        measure: str = "area",
        *,
        methods: str | Iterable[str] | None = None,
        out: files.PathLike | None = None,
        **options: Any,
    ) -> np.ndarray:
        """Plots the intervals of `aggregates(measure)`, in one panel for each aggregate.

        Args:
            ax: Axes for the first panels, or an empty Figure. By default, a new pyplot figure.
            measure: `area`, `final`, `best` or `evaluation`.
            methods: As in `select_methods`.
            out: As in `plot`.
            **options: As in `plot`.

        Returns:
            The array of Axes.
        """
        from jaxtransfer.plotting.aggregates import plot_aggregates

        selected = self.select_methods(methods)
        draw = partial(plot_aggregates, self.aggregates(measure), selected, measure)
        return self._draw(draw, ax, out, options)

    def plot_profiles(
        self,
        ax: "Canvas" = None,
        measure: str = "area",
        *,
        thresholds: Sequence[float] | None = None,
        methods: str | Iterable[str] | None = None,
        out: files.PathLike | None = None,
        **options: Any,
    ) -> "Axes":
        """Plots `get_profiles(measure, thresholds)`. The other arguments are `plot_aggregates`'."""
        from jaxtransfer.plotting.aggregates import plot_profiles

        draw = partial(plot_profiles, self, self.select_methods(methods), measure, thresholds)
        return self._draw(draw, ax, out, options)

    def plot_iqm_curves(
        self,
        ax: "Canvas" = None,
        *,
        methods: str | Iterable[str] | None = None,
        out: files.PathLike | None = None,
        **options: Any,
    ) -> "Axes":
        """Plots `get_iqm_curves()`. The arguments are those of `plot_aggregates`."""
        from jaxtransfer.plotting.aggregates import plot_iqm_curves

        draw = partial(plot_iqm_curves, self, self.select_methods(methods))
        return self._draw(draw, ax, out, options)

    def select_methods(self, names: str | Iterable[str] | None = None) -> list[Method]:
        """Returns the methods of a figure. Alphas that share all their runs are merged.

        Args:
            names: Values of the column `method` in `aggregates`. By default all, but if they are
                over ten, only the alphas 0, 0.5, 1 and `actions` of each strategy.
        """
        if names is None:
            return select_default_methods(self.methods)
        methods_by_name = {method.name: method for method in self.methods}
        selected_names = _parse_names("method", names, list(methods_by_name))
        return merge_methods(methods_by_name[name] for name in selected_names)

    def arrange_sweep(self, key: str) -> Sweep:
        """Returns the lines of `plot_sweep(key)`."""
        methods = merge_methods(self.methods) if key == ALPHA else self.select_methods()
        return arrange_sweep(methods, self.labeler, key)

    def _parse_games(self, games: str | Iterable[str] | None) -> list[str] | None:
        return None if games is None else _parse_names("game", games, list(self.budgets))

    def _draw[T](
        self,
        draw: Callable[["Theme", "Canvas"], T],
        canvas: "Canvas",
        out: files.PathLike | None,
        options: Mapping[str, Any],
    ) -> T:
        from jaxtransfer.plotting.export import draw_figure
        from jaxtransfer.plotting.theme import Theme

        names = [field.name for field in dataclasses.fields(PlotOptions)]
        if unknown_names := options.keys() - names:
            raise make_unknown_name_error("option", min(unknown_names), names)
        return draw_figure(partial(draw, Theme(self, PlotOptions(**options))), canvas, out)

    def format_text(self) -> str:
        """Returns the main columns of `table` as plain text."""
        table = self._build_overview()
        return str(table.to_string(index=False, na_rep="-", float_format="{:,.2f}".format))

    def __repr__(self) -> str:
        return f"{self.format_text()}\n{len(self.excluded)} of {len(self.runs)} runs are excluded."

    def _repr_html_(self) -> str:
        table = self._build_overview()
        html = str(table.to_html(index=False, na_rep="", float_format="{:,.2f}".format))
        if self.excluded.empty:
            return html
        excluded_html = self.excluded.to_html(index=False, max_rows=_MAX_EXCLUDED_ROWS)
        return f"{html}<p>Excluded runs:</p>{excluded_html}"

    def _build_overview(self) -> pd.DataFrame:
        """Returns the main columns of `table`, without those that are empty."""
        table = self.table()
        columns = list(_OVERVIEW_COLUMNS)
        if table.selection_steps.any():
            columns.append("selection_steps")
        p_values = table.adjusted_p_value.map(format_p_value, na_action="ignore")
        names = result_tables.format_arms(self.arms, self.labeler).rename(columns=str.lower)
        table = names.join(table.assign(adjusted_p_value=p_values)[columns])
        has_values = (table.notna() & (table != "")).any()
        return table.loc[:, has_values]


def compare(
    runs: pd.DataFrame,
    *others: pd.DataFrame,
    baseline: str | None = None,
    steps: int | str | None = None,
    curve: str | None = None,
) -> Results:
    """Resamples the runs of each game to one step grid, and compares each arm with its baseline.

    Args:
        runs: The frame from `load_runs`, or any with `game`, `arm`, `seed`, `steps` and `score`.
        *others: More frames, such as those of `load_dopamine`.
        baseline: The arm that all others are compared with, instead of their own scratch runs.
        steps: The budget. By default, the largest that more than half of a game's finished runs
            reach.
        curve: `evaluation` or `training`. By default, a game is compared on evaluation curves if
            every included run has one.

    Returns:
        The tables, verdicts and plots. Runs that diverged, repeat a seed or end before the budget
        are listed in `excluded`.

    Raises:
        InputError: If the runs of one game have different protocols.
    """
    results = compare_runs(runs, *others, baseline=baseline, steps=steps, curve=curve)
    return Results(**_get_field_values(results))


def _parse_names(kind: str, names: str | Iterable[str], known_names: Sequence[str]) -> list[str]:
    """Returns the distinct `names`, or the one name, after checking that each is known."""
    distinct_names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not distinct_names:
        raise InputError(f"The list of {kind}s is empty. Choose from: {', '.join(known_names)}.")
    for name in distinct_names:
        check_name(kind, str(name), known_names)
    return distinct_names


def _squeeze_axes(axes: np.ndarray) -> Any:
    return axes[0] if len(axes) == 1 else axes


def _get_field_values(instance: ComparisonResults | RegretAnalysis) -> dict[str, Any]:
    """Returns the fields of `instance`, which `dataclasses.asdict` would copy recursively."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
