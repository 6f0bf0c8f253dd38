"""The entry point that writes a report on a directory of runs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxtransfer.analysis import curve_table
from jaxtransfer.analysis.loading import load_dopamine, load_runs
from jaxtransfer.errors import InputError
from jaxtransfer.plotting.options import PlotOptions
from jaxtransfer.reporting.results import compare
from jaxtransfer.reporting.writer import Report, check_output_directory, write_report
from jaxtransfer.storage import files


def report(
    directory: files.PathLike,
    *,
    baseline: str | None = None,
    steps: int | str | None = None,
    curve: str | None = None,
    dopamine: files.PathLike | Iterable[files.PathLike] = (),
    agents: str | Iterable[str] = "DQN",
    best: int | None = None,
    measure: str = "area",
    band: str | None = None,
    smoothing: float | None = None,
    axis: str = "steps",
    labels: Mapping[str, str] | None = None,
) -> Report:
    """Writes report.html, curves.png and report_files/ in a directory of runs, finished or not.

    Args:
        directory: The directory of a study, a transfer or a run, or one that contains any of those
            or a curves.csv.
        baseline: The arm that all others are compared with, instead of their own scratch runs.
        steps: The budget. By default, the largest that more than half of a game's finished runs
            reach.
        curve: `evaluation` or `training`. By default, a game is compared on evaluation curves if
            every included run has one.
        dopamine: Dopamine's published JSON files, or directories of them, to plot with the curves.
        agents: The agents to load from those files.
        best: Loads only this many best runs of each agent. The paper's baseline is the best two.
        measure: `area`, `final`, `best` or `evaluation`, for the figures of sweeps and aggregates.
        band: The spread over seeds: `range`, `ci`, `sem`, `std` or `none`.
        smoothing: The window of the curves' trailing mean, as a fraction of the budget.
        axis: The horizontal axis of curves: `steps`, `frames` or `time`.
        labels: Replacements in figures, for an arm's name or for whole words of any label.

    Returns:
        The results and the paths written.
    """
    options = PlotOptions(band, smoothing, axis, labels or {})
    directory = files.as_path(directory)
    if directory.exists() and not directory.is_dir():
        raise InputError(
            f"{directory} is a file. Pass the directory of the runs, "
            f"or of {curve_table.CURVES_FILENAME}."
        )
    runs = load_runs(directory)
    check_output_directory(directory)
    games = set(runs.game.unique())
    dopamine_paths = [dopamine] if isinstance(dopamine, str | os.PathLike) else dopamine
    agent_names = dict.fromkeys([agents] if isinstance(agents, str) else agents)
    published_tables = []
    for path in _find_dopamine_files(dopamine_paths, games):
        for agent in agent_names:
            table = load_dopamine(path, agent, best=best)
            game = table.game.iloc[0]
            if game not in games:
                raise InputError(
                    f"dopamine={path} has curves of {game}, but {directory} has no run of it."
                )
            published_tables.append(table)
    results = compare(runs, *published_tables, baseline=baseline, steps=steps, curve=curve)
    title = f"Report on {directory.resolve().name}"
    return write_report(results, directory, title, options, measure)


def _find_dopamine_files(paths: Iterable[files.PathLike], games: set[str]) -> list[Path]:
    """Returns the distinct files in `paths`, with each directory expanded to those of `games`."""
    found = []
    for path in map(files.as_path, paths):
        if not path.is_dir():
            found.append(path)
            continue
        candidates = [path / f"{game.lower()}.json" for game in sorted(games)]
        existing = [candidate for candidate in candidates if candidate.exists()]
        if not existing:
            raise InputError(
                f"dopamine={path} has no file for these games, such as {candidates[0].name}."
            )
        found += existing
    return list(dict.fromkeys(found))
