"""The commands. Each checks its input, calls one workflow, and shows the result."""

from typing import Annotated

import typer
from typer import Option

import jaxtransfer as jt
from jaxtransfer.cli.commands import (
    bench,
    doctor,
    importing,
    launch,
    models,
    report,
    study,
    train,
    transfer,
)

app = typer.Typer(add_completion=False, rich_markup_mode=None)
for module in (train, transfer, models, importing, study, report, launch, bench, doctor):
    app.add_typer(module.app)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(jt.__version__)
        raise typer.Exit


@app.callback(help=jt.__doc__)
def _parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None: ...
