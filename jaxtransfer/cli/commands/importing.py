"""The `import` command."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from jaxtransfer.cli import options, views

app = typer.Typer()


@app.command("import")
def import_model(
    file: Annotated[
        str, Argument(metavar="FILE", help="A .zip, a .cleanrl_model, a ckpt.N or a tf_ckpt-N.")
    ],
    game: Annotated[
        str, Option("--game", metavar="GAME", help="The game on which the agent was trained.")
    ],
    out: Annotated[str, Option(metavar="FILE", help="The model file to write.")],
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a default of the agent's library: the protocol's env keys, "
            "network.head.kind, .v_min and .v_max, or steps. Repeatable.",
        ),
    ] = None,
    vec_normalize: Annotated[
        str | None,
        Option(metavar="FILE", help="The statistics that VecNormalize.save wrote, if any."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Convert a Stable-Baselines3, CleanRL or Dopamine agent to a model."""
    from jaxtransfer.config import tables
    from jaxtransfer.workflows.importing import import_checkpoint

    overrides = tables.parse_assignments(assignments or [])
    model, library, assumed_config = import_checkpoint(file, game, overrides, out, vec_normalize)
    head = model.card.network.head
    summary = {
        "model": out,
        "library": library,
        "game": model.game,
        "action_names": model.action_names,
        "head": head.kind,
        "atoms": head.atoms,
        "parameters": model.num_parameters,
        "steps": model.card.steps,
        "assumed": assumed_config,
    }
    views.print_summary(summary, json)
    if assumed_config:
        print(
            "Note: the file does not store the assumed values, so they are its library's defaults. "
            "If the agent was trained with other values, import it again with --set "
            "or --vec-normalize.",
            file=sys.stderr,
        )
