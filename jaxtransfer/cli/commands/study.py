"""The commands that run a study and show its status."""

import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jaxtransfer as jt
from jaxtransfer.cli import options, views
from jaxtransfer.errors import FAILED_STATUS, INTERRUPTED_STATUS, Interrupted, RunError

app = typer.Typer()

_MAX_ROWS = 200
_STATE_ORDER = ("failed", "diverged", "running", "interrupted", "pending", "done")


@app.command()
def sweep(
    study: Annotated[str, Argument(metavar="STUDY.toml", help="The grid of runs.")],
    out: options.OutputDirectory,
    workers: Annotated[
        int | None,
        Option(metavar="N", help="Worker processes. Default: one per accelerator, or else core."),
    ] = None,
    executor: Annotated[
        str, Option(metavar="NAME", help="local, in-process, or ray for a cluster.")
    ] = "local",
    part: Annotated[
        str, Option(metavar="I/N", help="This machine's part, from 0, if N share the directory.")
    ] = "0/1",
    steps: options.Steps = None,
    assignments: options.Assignments = None,
    callback: options.Callback = None,
    dry_run: options.DryRun = False,
    json: options.Json = False,
) -> None:
    """Train every run of a study, in parallel."""
    from jaxtransfer.config import tables
    from jaxtransfer.experiments.row_forwarding import resolve_callback
    from jaxtransfer.storage import files
    from jaxtransfer.storage.manifests import find_layout
    from jaxtransfer.training.progress import open_display
    from jaxtransfer.workflows.sweeping import Sweep

    changes = tables.parse_assignments(assignments or []) | (
        {} if steps is None else {"steps": steps}
    )
    on_row = resolve_callback(callback)
    try:
        with open_display() as display:
            planned = Sweep(study, out, changes, workers, executor, part, display)
            summary = planned.describe_plan() if dry_run else planned.run(on_row).summary()
    except (RunError, Interrupted) as error:
        if not (json and find_layout(files.as_path(out))):
            raise
        # The usual error output, with the runs added.
        print(error, file=sys.stderr)
        views.print_summary({"error": str(error)} | jt.status(out).summary(), json)
        exit_status = FAILED_STATUS if isinstance(error, RunError) else INTERRUPTED_STATUS
        raise typer.Exit(exit_status) from None
    _print_status(summary, json)


@app.command()
def status(
    directory: Annotated[str, Argument(metavar="DIR", help="A study, a transfer or a run.")],
    watch: Annotated[
        bool, Option("--watch", help="Show live progress until no process is working in DIR.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Show the status of each run in a directory."""
    _print_status(jt.status(directory, watch=watch).summary(), json)


@app.command(hidden=True)
def worker(directory: str) -> None:
    """Train batches of a study's or a transfer's runs. Their schedulers start this command."""
    from jaxtransfer.executors.processes import serve_requests
    from jaxtransfer.experiments.worker import BATCH, train_batch
    from jaxtransfer.storage import files

    path = files.as_path(directory)
    serve_requests(lambda request: train_batch(path, BATCH.validate_json(request)))


def _print_status(summary: dict[str, Any], as_json: bool) -> None:
    if not as_json:
        jobs = summary.pop("jobs")
        counts = summary.pop("counts")
        summary.pop("distances", None)
        if len(jobs) > _MAX_ROWS:
            jobs = sorted(jobs, key=lambda job: _STATE_ORDER.index(job["state"]))[:_MAX_ROWS]
            summary["shown"] = f"{_MAX_ROWS} runs; --json has all"
        views.print_jobs(jobs)
        summary["state"] = [f"{count:,} {state}" for state, count in counts.items()]
    views.print_summary(summary, as_json)
