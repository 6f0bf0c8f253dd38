"""The `demo`, `rank`, `graft` and `transfer` commands."""

from typing import Annotated

import typer
from typer import Option

import jaxtransfer as jt
from jaxtransfer.cli import options, transfer_views, views

app = typer.Typer()


@app.command()
def demo(
    out: options.OutputDirectory = "runs/demo",
    steps: options.Steps = None,
    json: options.Json = False,
) -> None:
    """Transfer from the zoo to Gopher at another difficulty, with one seed, in minutes."""
    from jaxtransfer.workflows import transferring

    request = transferring.make_demo_request(steps or transferring.DEMO_STEPS)
    transfer_views.run_transfer(request, out, json, is_demo=True)


@app.command()
def rank(
    game: options.Game,
    sources: options.Sources,
    alphas: Annotated[
        list[str] | None,
        Option("--alpha", metavar="A", help="0 to 1, actions, features or 0:1:0.05. Repeatable."),
    ] = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    json: options.Json = False,
) -> None:
    """Order sources by their distance to a game."""
    from jaxtransfer.initialization.distance_cache import measure_with_cache
    from jaxtransfer.selection import alpha

    parsed_alphas = [
        value for text in alphas or [alpha.DEFAULT_ALPHA] for value in alpha.parse_alphas(text)
    ]
    run_config = options.build_config(game, None, None, assignments, seed=seed)
    distances = measure_with_cache(run_config, sources)
    if json:
        views.print_summary(distances.summary(parsed_alphas), json)
    else:
        views.print_rankings(distances, [distances.rank(value) for value in parsed_alphas])


@app.command()
def graft(
    game: options.Game,
    sources: options.Sources,
    out: Annotated[str, Option(metavar="FILE", help="The model file to write.")],
    alpha: options.Alpha = None,
    strategy: options.Strategy = None,
    keep: options.Keep = None,
    shares: options.Shares = None,
    preset: options.Preset = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    dry_run: options.DryRun = False,
    json: options.Json = False,
) -> None:
    """Initialize a model for a game from the weights of the nearest sources."""
    from jaxtransfer.selection.alpha import DEFAULT_ALPHA
    from jaxtransfer.storage import files

    graft_options = options.parse_graft_options(strategy, keep, shares)
    run_config = options.build_config(game, preset, None, assignments, seed=seed, **graft_options)
    path = files.as_path(out)
    files.check_output_file("out", path)
    model, graft_summary = jt.graft(
        run_config, sources, alpha=DEFAULT_ALPHA if alpha is None else alpha
    )
    content = model.to_bytes()
    files.check_no_overwrite("out", path, content)
    if not dry_run:
        model.save(path)
    sizes = {"memory_bytes": len(content), "disk_bytes": len(content)} if dry_run else {}
    views.print_summary(
        {"model": str(path), "game": model.game} | graft_summary.summary() | sizes, json
    )


@app.command()
def transfer(
    game: options.Game,
    sources: options.Sources,
    out: options.OutputDirectory,
    alpha: options.Alpha = None,
    strategy: options.Strategy = None,
    keep: options.Keep = None,
    shares: options.Shares = None,
    preset: options.Preset = None,
    config: options.ConfigFile = None,
    steps: options.Steps = None,
    seeds: Annotated[int, Option(metavar="N", help="The number of runs in each arm.")] = 3,
    assignments: options.Assignments = None,
    callback: options.Callback = None,
    dry_run: options.DryRun = False,
    json: options.Json = False,
) -> None:
    """Select a source, graft it, and compare with training from scratch."""
    graft_options = options.parse_graft_options(strategy, keep, shares)
    run_config = options.build_config(
        game, preset, config, assignments, steps=steps, **graft_options
    )

    from jaxtransfer.workflows.transferring import make_transfer_request

    request = make_transfer_request(run_config, sources, alpha=alpha, seeds=seeds)
    if dry_run:
        transfer_views.show_plan(request, out, json)
    else:
        transfer_views.run_transfer(request, out, json, callback=callback)
