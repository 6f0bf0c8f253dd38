"""The command that trains one agent."""

from typing import Annotated

import typer
from typer import Option

from jaxtransfer.cli import options, views

app = typer.Typer()

_HOSTS = "Several hosts"
Distributed = Annotated[
    bool,
    Option(
        "--distributed", help="Let JAX detect the hosts, as on a TPU pod.", rich_help_panel=_HOSTS
    ),
]
Coordinator = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Host 0's address, and a free port.", rich_help_panel=_HOSTS),
]
Hosts = Annotated[
    int | None, Option(metavar="N", help="The number of hosts.", rich_help_panel=_HOSTS)
]
HostIndex = Annotated[
    int | None, Option(metavar="I", help="This host's index, from 0.", rich_help_panel=_HOSTS)
]
JoinSeconds = Annotated[
    int,
    Option(metavar="N", min=1, max=86_400, help="Timeout for joining.", rich_help_panel=_HOSTS),
]


@app.command()
def train(
    game: options.Game,
    out: options.OutputDirectory,
    preset: options.Preset = None,
    config: options.ConfigFile = None,
    steps: options.Steps = None,
    seed: options.Seed = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="A model to start from.")] = None,
    label: Annotated[
        str | None, Option(metavar="NAME", help="The name of the run's arm in a report.")
    ] = None,
    assignments: options.Assignments = None,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Write live curves for TensorBoard.")
    ] = False,
    callback: options.Callback = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host_index: HostIndex = None,
    join_seconds: JoinSeconds = 300,
    dry_run: options.DryRun = False,
    json: options.Json = False,
) -> None:
    """Train one agent."""
    assignments = [*(assignments or []), "log.tensorboard=true"] if tensorboard else assignments
    run_config = options.build_config(game, preset, config, assignments, steps=steps, seed=seed)
    from jaxtransfer.runtime.process_setup import redirect_stdout_to_stderr
    from jaxtransfer.training.distributed import join_hosts
    from jaxtransfer.workflows import training

    with redirect_stdout_to_stderr():  # Gloo, which connects CPU hosts, logs to stdout.
        if distributed or (coordinator, hosts, host_index) != (None, None, None):
            join_hosts(coordinator, hosts, host_index, join_seconds)
        if dry_run:
            summary = training.describe_plan(
                training.build_trainer(run_config, out, init, label=label)
            )
        else:
            run = training.train(run_config, out, init=init, label=label, callback=callback)
            summary = run.summary()
    views.print_summary(summary, json)
