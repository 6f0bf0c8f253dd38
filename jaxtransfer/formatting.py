"""Renders results as HTML for notebooks. All text arguments are escaped."""

import html
from collections.abc import Iterable, Mapping, Sequence


def render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns an HTML table, with numbers formatted and text aligned left."""
    import pandas as pd  # Imported here because it would slow down every command's startup.

    # Columns are labeled by index, since Styler needs unique labels and `header` may repeat one.
    table = pd.DataFrame(list(rows), columns=range(len(header)), dtype=object)
    styler = table.style.hide(axis="index")
    styler.format(_format_cell)
    styler.format_index(lambda index: html.escape(header[index]), axis="columns")
    styler.map(lambda value: "" if isinstance(value, int | float) else "text-align: left")
    styler.set_table_styles([{"selector": "th", "props": "text-align: left"}])
    return styler.to_html()


def render_fields(values: Mapping[str, object]) -> str:
    """Returns a table with one row of `values` under their names, omitting those that are None."""
    fields = {name.replace("_", " "): value for name, value in values.items() if value is not None}
    return render_table(list(fields), [list(fields.values())])


def render_paragraph(text: str) -> str:
    """Returns `text` as an HTML paragraph."""
    return f"<p>{html.escape(text)}</p>"


def render_block(title: str, *parts: str) -> str:
    """Returns a `<div>` with `title` above `parts`, which are HTML and are not escaped."""
    heading = f"<p><strong>{html.escape(title)}</strong></p>" if title else ""
    # These classes stop MathJax from interpreting dollar signs in names.
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{"".join(parts)}</div>'


def _format_cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.6g}"
        case _:
            return html.escape(str(value))
