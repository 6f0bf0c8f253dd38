"""Selects the comparable runs of a game and their budget, and computes each arm's curves."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxtransfer.analysis import curves, naming
from jaxtransfer.analysis.comparison import Comparison, compute_curve_metrics
from jaxtransfer.analysis.discovery import AUTO_RUN_SUFFIX
from jaxtransfer.config import ProtocolConfig, games, tables
from jaxtransfer.config.transfer import AUTO
from jaxtransfer.errors import InputError, join_phrases

DIVERGED = "diverged"
NO_EPISODE = "ended no episode"

MEASURES = ("area", "final", "best", "evaluation")
"""The keys of `Arm.metrics`."""


def parse_protocol(text: str) -> ProtocolConfig:
    """Parses a cell of the curve table's `protocol` column, which lists non-default keys."""
    overrides = tables.parse_assignments(text.split())
    return ProtocolConfig.parse(
        {key.removeprefix("env."): value for key, value in overrides.items()}
    )


def check_protocol(runs: pd.DataFrame) -> None:
    """Raises an `InputError` if the started `runs` of one game have different protocols."""
    distinct_runs = runs[runs.state != "pending"].drop_duplicates("protocol")
    for first, second in itertools.combinations(distinct_runs.itertuples(), 2):
        protocols = [parse_protocol(run.protocol) for run in (first, second)]
        # The order of an image's axes does not change the task, and `any` may be either screen.
        ignored_keys = {"transpose_images"}
        if any(protocol.screen == "any" for protocol in protocols):
            ignored_keys.add("screen")
        first_values, second_values = (
            tables.flatten_table(protocol.model_dump(exclude=ignored_keys), "env.")
            for protocol in protocols
        )
        labels = ("first run", "second run")
        if differences := tables.describe_differences(first_values, second_values, labels):
            raise InputError(
                f"The runs {first.run} and {second.run} use different protocols on {first.game}: "
                f"{join_phrases(differences)}. Their scores are not comparable, so load them "
                "separately."
            )


def find_common_budget(runs: pd.DataFrame) -> int:
    """Returns the largest budget that more than half of the finished runs reach.

    Runs that end within one grid interval below it lower it to their own budget, since curves from
    other programs rarely end at exactly the same step.

    While no run has finished, it is the minimum of the step counts that are at least half the
    maximum, so that a run which has just started does not truncate all curves.
    """
    if (runs.state != DIVERGED).any():
        runs = runs[runs.state != DIVERGED]
    finished = runs[(runs.steps >= runs.budget_steps) & (runs.steps > 0)]
    if finished.empty:
        return max(int(runs.steps[runs.steps >= runs.steps.max() / 2].min()), 1)
    is_shared = finished.run.str.removesuffix(AUTO_RUN_SUFFIX).duplicated()
    budgets = np.sort(finished.budget_steps[~is_shared])
    majority_budget = budgets[(len(budgets) - 1) // 2]
    return int(budgets[budgets > majority_budget * (1 - 1 / curves.POINT_COUNT)].min())


def find_exclusions(runs: pd.DataFrame, budget_steps: int) -> pd.Series:
    """Returns the reason why each run of a game is excluded, or an empty string."""
    reasons = {}
    longest_runs: dict[tuple[str, int], str] = {}
    for run in runs.sort_values("steps", ascending=False, kind="stable").itertuples():
        longest_run = longest_runs.setdefault((run.arm, run.seed), run.run)
        if longest_run != run.run:
            reason = f"repeats the settings and seed of {longest_run}"
        elif run.state == DIVERGED:
            reason = DIVERGED
        elif run.state == "pending":
            reason = "has not started"
        elif run.steps < budget_steps:
            reason = f"{run.state} at {run.steps:,.0f} of {budget_steps:,} steps"
        else:
            reason = ""
        reasons[run.Index] = reason
    return pd.Series(reasons, dtype=str)


def select_curve_kind(
    logs: Mapping[str, curves.RunLog], budget_steps: int, requested: curves.CurveKind | None
) -> curves.CurveKind:
    """Returns `requested`, or `evaluation` if every run with any curve has an evaluation curve."""
    unevaluated_runs = [
        run for run, log in logs.items() if not log.has_curve("evaluation", budget_steps)
    ]
    if requested == "evaluation" and unevaluated_runs:
        raise InputError(
            f"curve='evaluation' needs two evaluations in each run, the first before step "
            f"{budget_steps:,}. Runs without them: {join_phrases(unevaluated_runs)}. "
            "Use curve='training', or train with eval.every_steps."
        )
    if requested:
        return requested
    if len(unevaluated_runs) == len(logs):
        return "training"
    if any(logs[run].has_curve("training", budget_steps) for run in unevaluated_runs):
        return "training"
    return "evaluation"


@dataclasses.dataclass(frozen=True)
class CurveSpec:
    """The kind, budget and window of the curves on which the arms of one game are compared."""

    kind: curves.CurveKind
    budget_steps: int
    start_index: int = 0
    """The first grid point at which every included run has a value."""


def select_curves(
    runs: pd.DataFrame,
    logs: Mapping[str, curves.RunLog],
    budget_steps: int,
    requested_kind: curves.CurveKind | None,
) -> tuple[pd.Series, CurveSpec]:
    """Selects the runs of one game that are compared, and the curves to compare them on.

    Args:
        runs: One row of metadata for each run.
        logs: The log of each run, by name.
        budget_steps: The agent steps at which the game is compared.
        requested_kind: The kind of curve, or None to select it from `logs`.

    Returns:
        Each run's reason for exclusion, which is empty if it is included, and the curves' spec.
    """
    reasons = find_exclusions(runs, budget_steps).reindex(runs.index)
    eligible_logs = {run: logs[run] for run in runs.run[reasons == ""]}
    kind = select_curve_kind(eligible_logs, budget_steps, requested_kind)
    unscored_runs = [
        run for run, log in eligible_logs.items() if not log.has_curve(kind, budget_steps)
    ]
    reasons[runs.run.isin(unscored_runs)] = NO_EPISODE
    scores = [logs[run].compute_curve(kind, budget_steps) for run in runs.run[reasons == ""]]
    start_index = curves.find_start_index(np.reshape(scores, (-1, curves.POINT_COUNT)))
    return reasons, CurveSpec(kind, budget_steps, start_index)


def _parse_mixing_weights(run: Any) -> tuple[float, ...]:
    """Returns the weight of each source in a row of metadata, or none if they are unknown."""
    source_count = len(_split_sources(run.sources))
    if source_count == 1:
        return (1.0,)
    numbers = map(naming.parse_number, run.mixing_weights.split())
    weights = tuple(number for number in numbers if number is not None)
    return weights if len(weights) == source_count else ()


def _split_sources(sources: str) -> list[str]:
    return sources.split(" + ") if sources else []


def _pair_if_complete(
    treatment: np.ndarray, baseline: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns None unless both arms have runs, and each run has a value."""
    if all(values.size and not np.isnan(values).any() for values in (treatment, baseline)):
        return treatment, baseline
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """The runs of one game that differ only in their seeds."""

    game: str
    name: str
    baseline: str
    strategy: str
    sources: str
    mixing_weights: tuple[float, ...]
    """One for each of `source_names`, or empty if they are unknown."""
    alphas: tuple[str, ...]
    settings: str
    preset: str
    protocol: str
    budget_steps: int
    curve: curves.CurveKind
    start_index: int
    """The first grid point at which every included run of the game has a value."""
    selection_steps: int
    runs: tuple[str, ...]
    """The names of the included runs. `seeds`, `logs` and `evaluations` have one entry for each."""
    seeds: tuple[int, ...]
    logs: tuple[curves.RunLog, ...]
    evaluations: np.ndarray
    """NaN for a run without a final evaluation at this budget."""
    diverged_count: int
    """The number of runs that were excluded because they diverged."""
    unscored_count: int
    """The number of runs that were excluded because they ended no episode."""

    @classmethod
    def from_runs(
        cls, runs: pd.DataFrame, logs: Mapping[str, curves.RunLog], spec: CurveSpec
    ) -> Self:
        """Builds an arm from the metadata of its runs, which has the column `excluded`."""
        first = runs.iloc[0]
        included = runs[runs.excluded == ""]
        return cls(
            game=first.game,
            name=first.arm,
            baseline=first.baseline if first.baseline != first.arm else "",
            strategy=first.strategy,
            sources=first.sources,
            mixing_weights=_parse_mixing_weights(first),
            alphas=tuple(first.alphas.split()),
            settings=first.settings,
            preset=runs.preset.max(),  # It is empty for a run that has not started.
            protocol=runs.protocol.max(),
            budget_steps=spec.budget_steps,
            curve=spec.kind,
            start_index=spec.start_index,
            selection_steps=int(runs.selection_steps.max()),
            runs=tuple(included.run),
            seeds=tuple(included.seed),
            logs=tuple(logs[run] for run in included.run),
            evaluations=np.where(
                included.budget_steps == spec.budget_steps, included.eval_score, np.nan
            ),
            diverged_count=int((runs.excluded == DIVERGED).sum()),
            unscored_count=int((runs.excluded == NO_EPISODE).sum()),
        )

    @property
    def source_names(self) -> list[str]:
        return _split_sources(self.sources)

    @functools.cached_property
    def setting_values(self) -> dict[str, str]:
        """The text of each value in `settings`, by dotted key."""
        return naming.parse_settings(self.settings, self.preset)

    @functools.cached_property
    def frames_per_step(self) -> float:
        if not games.is_atari(self.game):
            return 1
        swept_value = naming.parse_number(self.setting_values.get("env.frame_skip", ""))
        return swept_value or parse_protocol(self.protocol).frame_skip

    def compute_curves(self, budget_steps: int) -> np.ndarray:
        """Returns the curves `[seeds, points]`, with NaN before each run's first value."""
        scores = [log.compute_curve(self.curve, budget_steps) for log in self.logs]
        return np.reshape(scores, (-1, curves.POINT_COUNT))

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """The curves up to the game's budget."""
        return self.compute_curves(self.budget_steps)

    @property
    def window_scores(self) -> np.ndarray:
        """`scores` from `start_index` on. All metrics are computed on these."""
        return self.scores[:, self.start_index :]

    @property
    def window_start_steps(self) -> int:
        return self.budget_steps * self.start_index // curves.POINT_COUNT

    @functools.cached_property
    def initial_evaluations(self) -> np.ndarray:
        return np.array([log.get_initial_evaluation(self.budget_steps) for log in self.logs])

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each seed's area, final and best score, and its final evaluation."""
        return compute_curve_metrics(self.window_scores) | {"evaluation": self.evaluations}

    def compute_threshold_costs(self, threshold: float) -> dict[str, float]:
        """Counts the seeds that reach `threshold`, and the steps and episodes of the mean curve.

        The steps include `selection_steps`. Steps and episodes are infinite if the mean curve
        never reaches `threshold`.
        """
        grid = curves.make_step_grid(self.budget_steps)
        seed_steps = curves.find_first_crossing(self.window_scores, threshold, grid)
        steps = float(curves.find_first_crossing(self.window_scores.mean(axis=0), threshold, grid))
        episodes = np.inf
        if np.isfinite(steps):
            # Condensed rows give the same count as a saved table of curves.
            logs = (log.condense_rows(self.budget_steps) for log in self.logs)
            episodes = np.mean([log.count_episodes(steps) for log in logs])
        return {
            "reached": np.isfinite(seed_steps).sum(),
            "steps_to_threshold": steps + self.selection_steps,
            "episodes_to_threshold": episodes,
        }

    def _shares_runs_with(self, baseline: "Arm") -> bool:
        """Returns whether `auto` selected no source, so that the runs are those of `baseline`."""
        if not (self.runs or baseline.runs):
            return self.strategy == AUTO and not self.sources
        return self.runs == tuple(run + AUTO_RUN_SUFFIX for run in baseline.runs)

    def compare_with(self, baseline: "Arm") -> Comparison:
        """Returns the comparison with `baseline`, without adjustment for multiple testing."""
        # The missing score of a run without an episode could contradict either verdict.
        unscored_count = self.unscored_count + baseline.unscored_count
        return Comparison(
            self.game,
            self.budget_steps,
            self.scores,
            baseline.scores,
            selection_steps=self.selection_steps,
            baseline_selection_steps=baseline.selection_steps,
            curve=self.curve,
            min_start_index=self.start_index,
            initial_evaluations=_pair_if_complete(
                self.initial_evaluations, baseline.initial_evaluations
            ),
            evaluations=_pair_if_complete(self.evaluations, baseline.evaluations),
            logs=(self.logs, baseline.logs),
            excluded_counts=(
                self.diverged_count + unscored_count,
                baseline.diverged_count + unscored_count,
            ),
            declined=self._shares_runs_with(baseline),
        )
