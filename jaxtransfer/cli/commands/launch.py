"""The `launch` command."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxtransfer.cli import options, views
from jaxtransfer.errors import InputError

app = typer.Typer()


@app.command("launch")
def run_launch(
    file: Annotated[str, Argument(metavar="LAUNCH.toml", help="The machine and its job.")],
    status: Annotated[
        bool, Option("--status", help="Show the status and the last lines of each log.")
    ] = False,
    delete: Annotated[
        bool, Option("--delete", help="Checkpoint the job, and delete the machine.")
    ] = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
) -> None:
    """Create a Cloud TPU, run a job on it, and delete it."""
    from jaxtransfer.workflows import launching

    if sum([status, delete, dry_run]) > 1:
        raise InputError("Give only one of --status, --delete and --dry-run.")
    if dry_run:
        summary = launching.plan_launch(file)
    elif status:
        summary = launching.launch_status(file)
    elif delete:
        summary = launching.delete_launch(file)
    else:
        summary = launching.launch(file)
    if json:
        views.print_summary(summary, json)
    else:
        _print_text(summary)


def _print_text(summary: dict[str, Any]) -> None:
    """Prints the scalar fields, then the commands or the logs, and what is billed last."""
    fields = dict(summary)
    lines = list(fields.pop("commands", []))
    for index, worker in enumerate(fields.pop("workers", [])):
        lines.append(f"Worker {index}: {worker['state']}")
        lines += [f"  {line}" for line in worker["log"]]
    if "enforcement" in fields:
        lines += ["", fields.pop("enforcement")]
    if "billed" in fields:
        del fields["billed"]
        lines.append(fields.pop("billing"))
    views.print_summary(fields, False)
    print("", *lines, sep="\n")
