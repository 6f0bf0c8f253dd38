"""The command that times training on this machine."""

from typing import Annotated

import typer
from typer import Option

import jaxtransfer as jt
from jaxtransfer.cli import options, views

app = typer.Typer()


@app.command()
def bench(
    game: options.Game = "Pong",
    preset: options.Preset = None,
    config: options.ConfigFile = None,
    seconds: Annotated[float, Option(metavar="S", help="Seconds per measurement.")] = 6.0,
    assignments: options.Assignments = None,
    json: options.Json = False,
) -> None:
    """Measure the throughput of training, of the emulators alone and of the learner alone."""
    views.print_summary(
        jt.bench(options.build_config(game, preset, config, assignments), seconds=seconds), json
    )
