"""Loads curve tables from run directories, CSV files and Dopamine's published JSON files."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxtransfer.analysis import curve_table, curves, discovery, naming
from jaxtransfer.config import games
from jaxtransfer.errors import InputError, check_range, make_unknown_name_error
from jaxtransfer.storage import files
from jaxtransfer.storage.run import RunDirectory

type RunLocation = files.PathLike | RunDirectory

PUBLISHED = "published"
"""The strategy of published curves. They are plotted as overlays, and do not affect the budget."""

ITERATION_STEPS = 250_000
"""The agent steps in one iteration of Dopamine."""

_DOPAMINE_NETWORKS = ("CNN", "Impala")


def load_runs(paths: RunLocation | Iterable[RunLocation]) -> pd.DataFrame:
    """Loads the curves of runs, which may still be training.

    Args:
        paths: A study, a transfer, a run, a directory that contains any of those, a table that
            `Results.save` wrote, or a list of these.

    Returns:
        A frame with one row per run and logged step. Runs that differ only in their seeds have the
        same `arm`, and `baseline` names the arm of their scratch runs. It may be filtered or
        relabeled before it is passed to `compare`.
    """
    paths = _resolve_paths(paths)
    entries_by_key: dict[tuple[Path, bool], discovery.RunEntry] = {}
    tables = []
    for path in dict.fromkeys(paths):
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        prefix = str(path) if len(paths) > 1 else ""
        entries = list(discovery.find_runs(path, prefix)) if path.is_dir() else []
        table_path = path / curve_table.CURVES_FILENAME if path.is_dir() else path
        if any(entry.stored_run for entry in entries):
            # A run under several of `paths` keeps its first entry, and its first for `auto`.
            new_entries = {
                (entry.path, entry.name.endswith(discovery.AUTO_RUN_SUFFIX)): entry
                for entry in entries
            }
            entries_by_key = new_entries | entries_by_key
        elif table_path.exists():
            table = curve_table.read_curves(table_path)
            tables.append(table.assign(run=f"{prefix}/" + table.run) if prefix else table)
        else:
            raise InputError(
                f"{path} contains no run that has started, and no {curve_table.CURVES_FILENAME}."
            )
    if entries_by_key:
        tables.insert(0, tabulate_runs(list(entries_by_key.values())))
    return concatenate_tables(tables)


def _resolve_paths(locations: RunLocation | Iterable[RunLocation]) -> list[Path]:
    if isinstance(locations, str | os.PathLike | RunDirectory):
        locations = [locations]
    paths = [
        location.path if isinstance(location, RunDirectory) else files.as_path(location)
        for location in locations
    ]
    if not paths:
        raise InputError("paths=[] must not be empty. Pass at least one directory or CSV file.")
    return paths


def tabulate_runs(entries: Sequence[discovery.RunEntry]) -> pd.DataFrame:
    """Returns the curve table of `entries`, with their distances in `attrs`."""
    metadata = naming.describe_runs(entries)
    table = curve_table.build_curve_table(metadata, [entry.read_log() for entry in entries])
    table.attrs["distances"] = _merge_distances(
        (entry.game, list(entry.candidates)) for entry in entries if entry.candidates
    )
    return table


def concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenates curve tables, and merges the distances in their `attrs`."""
    concatenated = pd.concat(tables, ignore_index=True)
    concatenated.attrs["distances"] = _merge_distances(
        item for table in tables for item in table.attrs.get("distances", {}).items()
    )
    return concatenated


def _merge_distances(items: Iterable[tuple[str, list[Any]]]) -> dict[str, list[Any]]:
    """Keeps each game's longest list of candidates, since a distance depends on the whole list."""
    return dict(sorted(items, key=lambda item: len(item[1])))


def parse_dopamine_file_name(name: str, game: str | None = None) -> tuple[str, str]:
    """Returns `game`, or else that in the `name` of a file, and the network if `name` has one."""
    stem = name.partition(".")[0].removeprefix("dopamine_")
    network = next((each for each in _DOPAMINE_NETWORKS if stem.endswith(f"_{each}")), "")
    try:
        return games.resolve_game(game or stem.removesuffix(f"_{network}")), network
    except InputError as error:
        raise InputError(
            f"{name} must be named after its game, unless `game` is given. {error}"
        ) from None


def load_dopamine(
    path: files.PathLike, agent: str = "DQN", *, best: int | None = None, game: str | None = None
) -> pd.DataFrame:
    """Loads one agent's runs from a file in Dopamine's baselines/atari/data.

    Args:
        path: The JSON file of one game. The network in a name such as `boxing_Impala.json` becomes
            part of the arm's name.
        agent: The agent's name in the file, such as `Rainbow` or `DQN (Adam + MSE in JAX)`.
        best: The number of runs to keep, by their mean score over the first 50 iterations.
            The paper's baseline is the best two of `DQN`.
        game: By default, the game in the file's name, as in `boxing.json`.

    Returns:
        A frame with the columns of `load_runs`.
    """
    file = files.as_path(path)
    try:
        records = pd.DataFrame(json.loads(file.read_bytes()))[["Agent", "Iteration", "Value"]]
        records = records.astype({"Agent": str, "Iteration": int, "Value": float})
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{file} is not one of Dopamine's JSON lists of Agent, Iteration and Value."
        ) from None
    game, network = parse_dopamine_file_name(file.name, game)
    if agent not in set(records.Agent):
        raise make_unknown_name_error("agent", agent, records.Agent.unique())
    records = records[records.Agent == agent]
    # The files have no run ids: the k-th record of an iteration belongs to run k.
    records = records.assign(seed=records.groupby("Iteration").cumcount())
    arm = naming.append_settings(f"Dopamine {agent}", network)
    if best is not None:
        means = records[records.Iteration < curves.POINT_COUNT].groupby("seed").Value.mean()
        check_range("best", best, 1, len(means))
        records = records[records.seed.isin(means.nlargest(best).index)]
        arm += f", best {best} of {len(means)}"
    steps = (records.Iteration + 1) * ITERATION_STEPS
    table = records.assign(game=game, arm=arm, steps=steps, score=records.Value)
    return curve_table.complete_columns(table.assign(strategy=PUBLISHED, baseline=""), str(file))
