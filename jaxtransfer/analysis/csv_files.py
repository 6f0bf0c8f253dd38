"""Writes CSV files, and reads them in the dialects of other programs and of spreadsheets."""

import codecs
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxtransfer.errors import InputError

# A spreadsheet evaluates a cell with this prefix as a formula, unless a quote precedes it.
_FORMULA_PREFIX = r"'*[-=+@\t\r]"
_DELIMITERS = ",;\t"
_GROUPED_THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # Such as 1,234: an integer, or a fraction.
_GROUPING_COMMAS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"
_MISSING_CELLS = ("", "na", "n/a", "#n/a", "nan", "none", "null")
_MAX_PREAMBLE_LINES = 50
_PADDING = codecs.BOM_UTF8 + b'" \r\n'


def format_csv(table: pd.DataFrame) -> str:
    """Returns `table` as CSV text, with no cell that a spreadsheet would evaluate as a formula."""
    header = _escape_formulas(pd.DataFrame(table.columns)).iloc[:, 0].tolist()
    return _escape_formulas(table).to_csv(
        index=False, header=header, float_format="%.10g", lineterminator="\n"
    )


def _escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    return table.replace(f"^({_FORMULA_PREFIX})", r"'\1", regex=True)


def read_csv(path: Path, text_columns: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """Reads those of `columns` that the file has. All except `text_columns` must be numeric."""
    lines = path.read_bytes().splitlines(keepends=True)
    header_index = _find_header_index(lines, columns)
    header = b"".join(lines[header_index : header_index + 1])
    content = b"".join(lines[header_index:])
    delimiter = max(_DELIMITERS, key=lambda candidate: header.count(candidate.encode()))
    try:
        # With a header, pandas would make an index of a row's surplus cells, and shift the rest.
        table = pd.read_csv(
            io.BytesIO(content), sep=delimiter, dtype=str, na_filter=False, header=None
        )
    except ValueError as error:
        reason = str(error).strip()
        raise InputError(f"{path} is not a UTF-8 CSV file: {reason}.") from None
    names = table.iloc[0].str.strip().str.lower()
    is_selected = names.isin(columns)
    duplicate_names = names[names.duplicated() & is_selected]
    if len(duplicate_names):
        raise InputError(f"{path} has the column {duplicate_names.iloc[0]!r} twice.")
    table.index += header_index  # For the row numbers in messages.
    table = table.iloc[1:].set_axis(names.tolist(), axis=1).loc[:, is_selected.tolist()]
    table = table.apply(lambda cells: cells.str.strip())
    table = table[(table != "").any(axis=1)]
    numeric_cells = table.drop(columns=list(text_columns), errors="ignore")
    numeric_cells = numeric_cells.apply(_normalize_typography)
    if delimiter == ",":
        numeric_cells = _remove_grouping_commas(numeric_cells)
    else:
        numeric_cells = _convert_decimal_commas(numeric_cells, path)
    for name, cells in table.items():
        if name in text_columns:
            table[name] = cells.str.replace(f"^'({_FORMULA_PREFIX})", r"\1", regex=True)
            continue
        table[name] = pd.to_numeric(numeric_cells[name], errors="coerce")
        is_invalid = ~np.isfinite(table[name]) & ~cells.str.lower().isin(_MISSING_CELLS)
        _reject_cells(cells[is_invalid], path, "must be a plain number, such as 1234.5")
    return table.reset_index(drop=True)


def _find_header_index(lines: Sequence[bytes], columns: Sequence[str]) -> int:
    """Returns the index of the first line that names the most `columns`, below any title."""
    names = {column.encode() for column in columns}
    counts = [
        len(names.intersection(re.split(rb'[\s"]*[,;\t][\s"]*', line.lower().strip(_PADDING))))
        for line in lines[:_MAX_PREAMBLE_LINES]
    ]
    return int(np.argmax(counts or [0]))


def _normalize_typography(cells: pd.Series) -> pd.Series:
    """Replaces full-width digits and the minus sign, and removes spaces between thousands."""
    if cells.str.fullmatch("[!-~]*").all():
        return cells
    cells = cells.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
    return cells.str.replace(r"(?<=\d) (?=\d{3}\b)", "", regex=True)


def _remove_grouping_commas(table: pd.DataFrame) -> pd.DataFrame:
    """Removes thousands separators, if a cell with a decimal point shows that they are such."""
    has_comma = table.apply(lambda cells: cells.str.contains(",", regex=False))
    if not has_comma.any(axis=None):
        return table
    values = pd.Series(table.to_numpy().ravel(), dtype=str)
    unambiguous = values[~values.str.fullmatch(_GROUPED_THOUSANDS)]
    if not unambiguous.str.fullmatch(r"[^.]*\.\d+").any():
        return table
    is_grouped = table.apply(lambda cells: cells.str.fullmatch(_GROUPING_COMMAS))
    return table.mask(is_grouped, table.replace(",", "", regex=True))


def _convert_decimal_commas(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Replaces decimal commas by points, and rejects cells that could have a thousands separator.

    A cell such as 1,234 is a fraction only if the file has an unambiguous decimal comma, such as
    2,5, and no such decimal point. For 1.234 it suffices that it has no such comma. In a column of
    steps, both are rejected.
    """
    values = pd.Series(table.to_numpy().ravel(), dtype=str)
    unambiguous = values[~values.str.fullmatch(_GROUPED_THOUSANDS)]
    has_decimal_comma = unambiguous.str.fullmatch(r"[^.,]*,[^.,]*").any()
    has_decimal_point = unambiguous.str.fullmatch(r"[^.,]*\.[^.,]*").any()
    for name, cells in table.items():
        ambiguous = cells[cells.str.fullmatch(_GROUPED_THOUSANDS)]
        if not name.endswith("steps"):
            if not has_decimal_comma:
                ambiguous = ambiguous[ambiguous.str.contains(",")]
            elif not has_decimal_point:
                ambiguous = ambiguous[~ambiguous.str.contains(",")]
        reason = "is ambiguous. Use decimal points, and no thousands separators"
        _reject_cells(ambiguous, path, reason)
    return table.replace(",", ".", regex=True)


def _reject_cells(cells: pd.Series, path: Path, reason: str) -> None:
    """Raises an `InputError` for the first of `cells`, if there is one."""
    if len(cells):
        row_number = cells.index[0] + 1
        raise InputError(f"{path}, row {row_number}: {cells.name}={cells.iloc[0]!r} {reason}.")
