"""The commands that take one model."""

from typing import Annotated

import typer
from typer import Argument, Option

import jaxtransfer as jt
from jaxtransfer.cli import options, views

app = typer.Typer()

Torso = Annotated[
    str | None, Option(metavar="MODULE:NAME", help="The torso of a model that has a custom one.")
]


@app.command()
def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help="A model file, a run or zoo:GAME.")],
    episodes: Annotated[int, Option(metavar="N", help="The number of episodes.")] = 16,
    seed: options.Seed = None,
    epsilon: Annotated[float, Option(help="Probability of a random action.")] = 0.001,
    video: Annotated[
        str | None, Option(metavar="FILE", help="Record one episode, as .gif or .mp4.")
    ] = None,
    game: Annotated[
        str | None, Option("--game", metavar="GAME", help="Play another game, zero-shot.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="env.KEY=VALUE", help="Change the protocol. Repeatable."),
    ] = None,
    torso: Torso = None,
    json: options.Json = False,
) -> None:
    """Evaluate a model, and print each episode's raw score."""
    from jaxtransfer.config import tables

    changes = tables.parse_assignments(assignments or [])
    result = jt.evaluate(
        model,
        changes,
        game=game,
        episodes=episodes,
        seed=seed or 0,
        epsilon=epsilon,
        video=video,
        torso=torso,
    )
    views.print_summary(result.summary(), json)


@app.command()
def inspect(
    subject: Annotated[str, Argument(metavar="MODEL|RUN|PRESET")],
    torso: Torso = None,
    json: options.Json = False,
) -> None:
    """Show a model, a run, or a preset's keys with their descriptions."""
    views.print_summary(jt.inspect(subject, torso), json)
