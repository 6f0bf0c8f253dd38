"""The curve table, which has one row per run and logged step, and its file."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxtransfer.analysis.csv_files import read_csv
from jaxtransfer.analysis.curves import RunLog
from jaxtransfer.config import games
from jaxtransfer.errors import InputError
from jaxtransfer.storage.specs import SCRATCH

CURVES_FILENAME = "curves.csv"
DISTANCES_FILENAME = "distances.csv"

TEXT_COLUMNS = (
    *("run", "game", "arm", "baseline", "strategy", "sources", "mixing_weights", "alphas"),
    *("preset", "settings", "protocol", "state"),
)
METADATA_COLUMNS = (
    *TEXT_COLUMNS,
    *("seed", "budget_steps", "warmup_steps", "selection_steps", "eval_score"),
)
"""The columns that are constant within a run."""
COLUMNS = (*METADATA_COLUMNS, *RunLog._fields)
KEY_COLUMNS = ("game", "arm", "seed", "steps")
REQUIRED_COLUMNS = (*KEY_COLUMNS, "score")

DISTANCE_TEXT_COLUMNS = ("target", "name", "game")
DISTANCE_COLUMNS = (*DISTANCE_TEXT_COLUMNS, "feature_distance", "action_distance")


def normalize_label(label: str) -> str:
    return unicodedata.normalize("NFC", label)


def normalize_arm_name(name: str) -> str:
    """Returns `name` in NFC, and the default baseline in lower case.

    >>> normalize_arm_name("Scratch"), normalize_arm_name("DQN")
    ('scratch', 'DQN')
    """
    name = normalize_label(str(name))
    return SCRATCH if unicodedata.normalize("NFKC", name).casefold() == SCRATCH else name


def build_curve_table(metadata: pd.DataFrame, logs: Sequence[RunLog]) -> pd.DataFrame:
    """Joins each run's `metadata` to the rows of its log. An empty log gets a row at step 0."""
    placeholder = RunLog.from_rows([{"steps": 0, "episodes": 0, "score": None}])
    logs = [log if log.steps.size else placeholder for log in logs]
    run_indices = np.repeat(np.arange(len(logs)), [log.steps.size for log in logs])
    log_columns = {
        name: np.concatenate([getattr(log, name) for log in logs]) for name in RunLog._fields
    }
    table = metadata[list(METADATA_COLUMNS)].iloc[run_indices].reset_index(drop=True)
    return table.assign(**log_columns).astype({"steps": "int64"})


def split_curve_table(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, RunLog]]:
    """Inverts `build_curve_table`.

    Returns:
        One row of metadata for each run, with its last step in `steps`, and the logs by run.
    """
    columns = RunLog(*(table[name].to_numpy(float) for name in RunLog._fields))
    logs = {}
    last_indices = []
    for run, unsorted_indices in table.groupby("run", sort=False).indices.items():
        indices = unsorted_indices[np.argsort(columns.steps[unsorted_indices])]
        log = RunLog(*(column[indices] for column in columns))
        repeated_steps = log.steps[1:][np.diff(log.steps) == 0]
        if repeated_steps.size:
            raise InputError(
                f"The run {run} has two rows with steps={repeated_steps[0]:.0f}. "
                "Give each run a distinct name in the column 'run'."
            )
        logs[run] = log
        last_indices.append(indices[-1])
    metadata = table.iloc[last_indices][[*METADATA_COLUMNS, "steps"]]
    metadata.attrs = {}
    return metadata.sort_values(["game", "arm", "seed", "run"], ignore_index=True), logs


def complete_columns(table: pd.DataFrame, table_name: str) -> pd.DataFrame:
    """Validates `table`, normalizes its labels, and fills the optional columns with defaults.

    Args:
        table: A frame with at least `REQUIRED_COLUMNS`.
        table_name: The name of `table` in error messages.

    Returns:
        A frame with exactly `COLUMNS`.
    """
    _check_columns(table, REQUIRED_COLUMNS, table_name)
    if table.empty:
        raise InputError(f"{table_name} has no rows.")
    table = table.filter(COLUMNS).reset_index(drop=True)
    for column, cells in table.items():
        is_numeric = pd.api.types.is_numeric_dtype(cells)
        if column in TEXT_COLUMNS:
            normalize = normalize_arm_name if column in ("arm", "baseline") else normalize_label
            codes, labels = cells.astype(str).where(cells.notna(), "").factorize()
            table[column] = labels.map(normalize).take(codes)
        elif not is_numeric and _is_blank(cells).all():
            table[column] = np.nan
        elif not is_numeric or np.isinf(cells).any():
            raise InputError(f"{table_name}: the column {column!r} must contain finite numbers.")
    for column in KEY_COLUMNS:
        if _is_blank(table[column]).any():
            raise InputError(
                f"{table_name} has a row without its {column}. Fill it in, or drop the row."
            )
    if table.steps.min() < 0:
        raise InputError(f"{table_name}: steps={table.steps.min()} must not be negative.")
    game_names = {game: _normalize_game_name(game) for game in table.game.unique()}
    table["game"] = table.game.map(game_names)
    if "run" not in table:
        table["run"] = table.game + "/" + table.arm + "/seed-" + table.seed.astype(str)
    defaults: dict[str, Any] = {
        **dict.fromkeys(TEXT_COLUMNS, ""),
        "baseline": SCRATCH,
        "state": "done",
        "warmup_steps": 0,
        "selection_steps": 0,
        "eval_score": np.nan,
        "episodes": np.nan,
        "evaluation": np.nan,
        "seconds": np.nan,
        "budget_steps": table.groupby("run").steps.transform("max"),
    }
    for column, default in defaults.items():
        table[column] = table[column].fillna(default) if column in table else default
    return table[list(COLUMNS)]


def _is_blank(cells: pd.Series) -> pd.Series:
    return cells.isna() | (cells == "")


def _normalize_game_name(game: str) -> str:
    """Returns the canonical name of `game`. External curves may have an unknown game."""
    try:
        return games.resolve_game(unicodedata.normalize("NFKC", game))
    except InputError:
        return game


def _check_columns(table: pd.DataFrame, columns: Sequence[str], table_name: str) -> None:
    for column in columns:
        if column not in table:
            raise InputError(
                f"{table_name} lacks the column {column!r}. It needs {', '.join(columns)}: "
                "in a file, on one line above the data, separated by commas, semicolons or tabs."
            )


def read_curves(path: Path) -> pd.DataFrame:
    """Reads a curve table. Adds the distances that a report wrote to its directory to `attrs`."""
    table = complete_columns(read_csv(path, TEXT_COLUMNS, COLUMNS), str(path))
    distances_path = path.parent / DISTANCES_FILENAME
    if distances_path.exists():
        distances = read_csv(distances_path, DISTANCE_TEXT_COLUMNS, DISTANCE_COLUMNS)
        _check_columns(distances, DISTANCE_COLUMNS, str(distances_path))
        table.attrs["distances"] = {
            target: rows.drop(columns="target").to_dict("records")
            for target, rows in distances.groupby("target")
        }
    return table
