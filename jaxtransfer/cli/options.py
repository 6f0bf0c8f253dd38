"""The arguments and options that commands share, and the config that they specify."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from jaxtransfer.errors import InputError

if TYPE_CHECKING:
    from jaxtransfer.config import Config

Game = Annotated[
    str, Argument(metavar="GAME", help="An Atari game, such as Pong or ALE/Pong-v5, or CartPole.")
]
Sources = Annotated[
    list[str],
    Option(
        "--source",
        metavar="S",
        help="A model, a run, a directory of those, zoo:GAME or zoo. Repeatable.",
    ),
]
Alpha = Annotated[
    str | None,
    Option(
        metavar="A", help="Weight of the feature distance: 0 to 1, actions (default) or features."
    ),
]
Strategy = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="auto, finetune, select, refresh, mix or towers; or distil, mimic, kickstart or "
        "progressive. The default is finetune, but auto for a transfer without --alpha or options.",
    ),
]
Keep = Annotated[float | None, Option(metavar="FRACTION", help="The fraction of units to keep.")]
Shares = Annotated[
    list[str] | None,
    Option("--share", metavar="S=N", help="A source's mixing weight. Repeatable."),
]
Preset = Annotated[str | None, Option(metavar="NAME", help="The algorithm; fast by default.")]
ConfigFile = Annotated[
    str | None, Option("--config", metavar="FILE", help="A TOML file of settings.")
]
Steps = Annotated[str | None, Option(metavar="N", help="Agent steps over all environments.")]
Seed = Annotated[int | None, Option(metavar="N", help="The seed; 0 by default.")]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Any setting; `inspect PRESET` lists them. Repeatable."
    ),
]
OutputDirectory = Annotated[
    str, Option("--out", metavar="DIR", help="Repeat the command to resume in it.")
]
Callback = Annotated[
    str | None, Option(metavar="MODULE:FUNCTION", help="Called with each row of metrics.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the plan and its resources; write nothing.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]


def parse_graft_options(
    strategy: str | None, keep: float | None, shares: list[str] | None
) -> dict[str, Any]:
    """Returns the changes to the config by dotted key, with None for an absent option."""
    pairs = [text.rpartition("=") for text in shares or []]
    for name, separator, weight in pairs:
        if not name:
            raise InputError(
                f"--share {separator}{weight} must be SOURCE=NUMBER, such as zoo:Pong=0.75."
            )
    weights = [(name.strip(), weight.strip()) for name, _, weight in pairs]
    return {"graft.strategy": strategy, "graft.keep": keep, "graft.shares": weights or None}


def build_config(
    game: str,
    preset: str | None,
    file: str | None,
    assignments: list[str] | None,
    **top_level: Any,
) -> "Config":
    """Returns the preset or the file, with `--set` and those of `top_level` that are not None."""
    from jaxtransfer.config import games, presets, tables
    from jaxtransfer.training import configuration

    if preset is not None and file is not None:
        raise InputError('Give --preset or --config, not both. A file can set preset = "NAME".')
    changes = tables.parse_assignments(assignments or [])
    if reserved_keys := changes.keys() & {"game", "preset"}:
        raise InputError(
            f"--set cannot change the {min(reserved_keys)}, which has its own argument."
        )
    changes |= {key: value for key, value in top_level.items() if value is not None}
    if file is None:
        config = configuration.preset(
            presets.DEFAULT_PRESET if preset is None else preset, changes, game=game
        )
    else:
        config = configuration.load_config(file, changes, game=game)
    if games.suggests_other_protocol(game):
        note = f"Note: {game} is read as {config.game}. The protocol comes from the env settings."
        print(note, file=sys.stderr)
    return config
