"""The elements of a report, their asset files, and the HTML page that contains them."""

import base64
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from jaxtransfer.analysis import csv_files
from jaxtransfer.plotting import export
from jaxtransfer.reporting import tables

ASSETS_DIRECTORY = "report_files"
"""The directory of figures and tables, beside the page."""

_MAX_EXPANDED_ROWS = 70
_TEXT_COLUMNS = (
    *("Game", "Arm", "Baseline", "Comparison", "Measure", "Method", "Run", "Reason"),
    *("Strategy", "Alpha", "Target", "Selected source", "Source", "Source game"),
    *("Sources", "Value"),
)
_LINKED_IMAGE_FORMATS = ("pdf", "svg")


@dataclasses.dataclass(frozen=True)
class Heading:
    kind: ClassVar = "heading"

    text: str


@dataclasses.dataclass(frozen=True)
class Paragraph:
    kind: ClassVar = "paragraph"

    text: str


@dataclasses.dataclass(frozen=True)
class Table:
    """A table on the page, with a CSV file and a LaTeX file."""

    kind: ClassVar = "table"

    file_stem: str
    title: str
    caption: str
    values: pd.DataFrame
    """The unformatted data, for the CSV file."""
    cells: pd.DataFrame
    """The formatted strings, for the page and the LaTeX file."""
    always_collapse: bool = False

    @property
    def is_collapsed(self) -> bool:
        return self.always_collapse or len(self.cells) > _MAX_EXPANDED_ROWS

    @property
    def has_row_groups(self) -> bool:
        return tables.has_row_groups(self.cells)

    @property
    def text_column_count(self) -> int:
        """The number of leading columns that hold names, and are aligned left."""
        return int(self.cells.columns.isin(_TEXT_COLUMNS).cumprod().sum())

    @property
    def file_names(self) -> list[str]:
        return [f"{self.file_stem}.csv", f"{self.file_stem}.tex"]

    def render_html(self) -> str:
        return tables.render_html(self.cells)

    def render_files(self) -> dict[str, str | bytes]:
        """Returns the contents of each of `file_names`."""
        csv_name, latex_name = self.file_names
        return {
            csv_name: csv_files.format_csv(self.values),
            latex_name: tables.render_latex(self.cells, self.title, self.text_column_count),
        }


@dataclasses.dataclass(frozen=True)
class Plot:
    """A figure on the page, with a PDF file and an SVG file."""

    kind: ClassVar = "plot"

    file_stem: str
    title: str
    caption: str
    images: Mapping[str, bytes]
    """The result of `render_images`."""

    @property
    def data_url(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.images['svg']).decode()}"

    @property
    def file_names(self) -> list[str]:
        return list(self.render_files())

    def render_files(self) -> dict[str, str | bytes]:
        """Returns the contents of each of `file_names`."""
        return {
            f"{self.file_stem}.{image_format}": self.images[image_format]
            for image_format in _LINKED_IMAGE_FORMATS
        }


type Element = Heading | Paragraph | Table | Plot


def render_images(draw: Callable[[Figure], object], include_png: bool = False) -> dict[str, bytes]:
    """Calls `draw` on an empty figure, and returns the encoded figure by image format."""
    image_formats = list(_LINKED_IMAGE_FORMATS)
    if include_png:
        image_formats.append("png")
    return export.render_figure(draw, image_formats)[1]


def render_page(title: str, elements: Sequence[Element]) -> str:
    """Returns the self-contained HTML page."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxtransfer.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    template = environment.get_template("report.html.jinja")
    return template.render(title=title, elements=elements, assets_directory=ASSETS_DIRECTORY)


def find_linked_assets(page: str) -> set[str]:
    """Returns the names of the files in `ASSETS_DIRECTORY` that `page` links to."""
    return set(re.findall(rf'<a href="{ASSETS_DIRECTORY}/([\w-]+\.\w+)">', page))
