"""Writes a report: the page, its first figure as a PNG file, and the directory of assets."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import pandas as pd

from jaxtransfer import formatting
from jaxtransfer.analysis import csv_files, curve_table
from jaxtransfer.analysis.arms import MEASURES
from jaxtransfer.analysis.results import check_name
from jaxtransfer.errors import InputError
from jaxtransfer.plotting.options import PlotOptions
from jaxtransfer.plotting.theme import Theme
from jaxtransfer.reporting import document, headline, sections
from jaxtransfer.reporting.results import Results
from jaxtransfer.storage import files

PAGE_FILENAME = "report.html"
FIGURE_FILENAME = "curves.png"


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `report`."""

    results: Results
    path: Path
    """The HTML page."""
    files: tuple[Path, ...]
    """The figures and tables."""

    def summary(self) -> dict[str, Any]:
        """Returns the JSON object that `report --json` prints."""
        return {
            "report": str(self.path),
            "files": [str(path) for path in self.files],
            "runs": len(self.results.runs),
            "budget_steps": self.results.budgets,
            "headline": headline.format_headline(self.results),
            "arms": _to_json_records(self.results.table()),
            "excluded": _to_json_records(self.results.excluded),
        }

    def _repr_html_(self) -> str:
        return self.results._repr_html_() + formatting.render_paragraph(f"Report: {self.path}")


def check_output_directory(directory: Path) -> None:
    """Raises `InputError` unless a report in `directory` would overwrite only another report.

    An existing report is identified by its curves.csv, the first file that `write_report` writes.
    """
    marker = directory / document.ASSETS_DIRECTORY / curve_table.CURVES_FILENAME
    files.check_writable(marker)
    if marker.exists():
        return
    for path in (directory / PAGE_FILENAME, directory / FIGURE_FILENAME, *marker.parent.glob("*")):
        if path.exists() and not path.name.startswith((".", marker.name)):
            raise InputError(
                f"{path} is not from a report, and could be overwritten. Move or rename it."
            )


def write_report(
    results: Results,
    directory: Path,
    title: str,
    options: PlotOptions | None = None,
    measure: str = "area",
) -> Report:
    """Writes the report on `results`, and deletes the stale assets of the report it replaces.

    Args:
        results: The result of `compare`.
        directory: The output directory.
        title: The title of the page.
        options: The options of its figures.
        measure: The measure in the figures of sweeps and aggregates.

    Returns:
        The results and the paths written.
    """
    check_name("measure", measure, MEASURES)
    theme = Theme(results, options or PlotOptions())
    curve_plots = sections.build_curve_plots(results, theme)
    elements = sections.build_sections(results, curve_plots, theme, measure)
    assets: dict[str, str | bytes] = {
        curve_table.CURVES_FILENAME: csv_files.format_csv(results.get_curve_table())
    }
    for element in elements:
        if isinstance(element, document.Table | document.Plot):
            assets |= element.render_files()
    assets_directory = directory / document.ASSETS_DIRECTORY
    contents = {assets_directory / name: content for name, content in assets.items()}
    contents[directory / FIGURE_FILENAME] = curve_plots[0].images["png"]
    for path, content in contents.items():
        files.write_atomically(path, content)

    # The page is written last, so that its links are never broken.
    page_path = directory / PAGE_FILENAME
    previous_page = page_path.read_bytes().decode() if page_path.exists() else ""
    files.write_atomically(page_path, document.render_page(title, elements))
    # A stale table could otherwise be mistaken for a current one.
    for name in document.find_linked_assets(previous_page) - assets.keys():
        (assets_directory / name).unlink(missing_ok=True)
    return Report(results, page_path, tuple(contents))


def _to_json_records(table: pd.DataFrame) -> Any:
    """Returns one dict per row, with None for each value that is not finite."""
    return json.loads(table.to_json(orient="records"))
