"""Renders tables of strings as HTML and as LaTeX, with pandas' `Styler`.

Both formats show a value of the first column once for each group of consecutive rows.
"""

import contextlib
import html
import re
import sys

import pandas as pd

_HIGHLIGHTED_VERDICTS = ("helped", "hurt")
_MAX_TABULAR_ROWS = 45  # More rows do not fit on one page.

# Styler's own escape="latex" covers neither < > | [ * nor the non-ASCII signs.
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    # At the start of a row, these two would be parsed as arguments of the preceding \\.
    | {character: f"{{{character}}}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
    | {"\N{MINUS SIGN}": "$-$", "\N{EN DASH}": r"\textendash{}"}
    | {"\N{MULTIPLICATION SIGN}": r"$\times$"}
)


def has_row_groups(cells: pd.DataFrame) -> bool:
    """Returns whether consecutive rows share a value in the first column."""
    return not _find_group_starts(cells).all()


def render_html(cells: pd.DataFrame) -> str:
    """Returns a `<table>` of the escaped `cells`, which the page's style sheet formats."""
    escaped = _blank_repeated_labels(cells).map(html.escape).rename(columns=html.escape)
    if "Verdict" in escaped:
        escaped["Verdict"] = escaped["Verdict"].map(_highlight_verdict)
    with _override_styler_options():
        table = escaped.style.hide(axis="index").to_html(exclude_styles=True)
    # Styler's indentation would double the size of a table.
    table = re.sub(r"\n *(?=<)", "", table.strip())
    return table.replace(" >", ">").replace("<tr>", "\n<tr>")


def render_latex(cells: pd.DataFrame, title: str, text_column_count: int) -> str:
    """Returns a booktabs `tabular` of the escaped `cells`, or a `longtable` if it needs pages.

    Args:
        cells: A table of strings.
        title: Goes into a comment on the first line.
        text_column_count: The number of leading columns to align left.
    """
    escaped = _blank_repeated_labels(cells).map(_escape_latex).rename(columns=_escape_latex)
    if has_row_groups(cells):
        needs_space = _find_group_starts(cells)
        needs_space.iloc[0] = False
        labels = escaped.iloc[:, 0]
        escaped.isetitem(0, labels.mask(needs_space, r"\addlinespace " + labels))
    is_long = len(cells) > _MAX_TABULAR_ROWS
    with _override_styler_options():
        table = escaped.style.hide(axis="index").to_latex(
            column_format=("l" * text_column_count).ljust(cells.shape[1], "r"),
            environment="longtable" if is_long else None,
            hrules=True,
        )
    packages = "booktabs and longtable" if is_long else "booktabs"
    return f"% {_escape_latex(title)}. Requires {packages}.\n{table}"


def _override_styler_options() -> contextlib.AbstractContextManager[None]:
    """Overrides the global options that would truncate a table or change its markup."""
    options = {
        "styler.render.max_elements": sys.maxsize,
        "styler.render.max_rows": None,
        "styler.render.max_columns": None,
        "styler.format.escape": None,
        "styler.format.formatter": None,
        "styler.latex.environment": None,
    }
    return pd.option_context(*(item for pair in options.items() for item in pair))


def _find_group_starts(cells: pd.DataFrame) -> pd.Series:
    labels = cells.iloc[:, 0]
    return labels != labels.shift()


def _blank_repeated_labels(cells: pd.DataFrame) -> pd.DataFrame:
    blanked = cells.copy()
    blanked.isetitem(0, cells.iloc[:, 0].where(_find_group_starts(cells), ""))
    return blanked


def _highlight_verdict(verdict: str) -> str:
    if verdict in _HIGHLIGHTED_VERDICTS:
        return f'<span class="{verdict}">{verdict}</span>'
    return verdict


def _escape_latex(text: str) -> str:
    # The empty group prevents the ligature that makes -- an en dash.
    return re.sub(r"-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))
