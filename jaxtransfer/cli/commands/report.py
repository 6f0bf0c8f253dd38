"""The command that writes a report."""

from typing import Annotated

import typer
from typer import Argument, Option

import jaxtransfer as jt
from jaxtransfer.cli import options, views
from jaxtransfer.errors import InputError

app = typer.Typer()


@app.command()
def report(
    directory: Annotated[
        str, Argument(metavar="DIR", help="A study, a transfer, a run, or a directory of those.")
    ],
    baseline: Annotated[
        str | None, Option(metavar="ARM", help="Compare all arms with this one, not with scratch.")
    ] = None,
    steps: Annotated[
        str | None,
        Option(
            metavar="N",
            help="The budget. Default: the largest that more than half of the finished runs reach.",
        ),
    ] = None,
    curve: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="evaluation or training. Default: evaluation curves, if every run has one.",
        ),
    ] = None,
    dopamine: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Dopamine's JSON curves, or their directory. Repeatable."),
    ] = None,
    agents: Annotated[
        list[str] | None,
        Option("--agent", metavar="NAME", help="Dopamine's agent; DQN by default. Repeatable."),
    ] = None,
    best: Annotated[int | None, Option(metavar="N", help="Only Dopamine's N best runs.")] = None,
    measure: Annotated[
        str,
        Option(metavar="NAME", help="In sweeps and aggregates: area, final, best or evaluation."),
    ] = "area",
    band: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="range, ci, sem, std or none. Default: range for curves, and ci for sweeps.",
        ),
    ] = None,
    smoothing: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="A trailing mean over this part of the budget. Default: 0.1 for training curves.",
        ),
    ] = None,
    axis: Annotated[
        str, Option(metavar="UNIT", help="The curves' horizontal axis: steps, frames or time.")
    ] = "steps",
    labels: Annotated[
        list[str] | None,
        Option(
            "--label", metavar="OLD::NEW", help="Rename an arm or words in figures. Repeatable."
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """Write an HTML report, with figures and tables, in a directory of runs."""
    from jaxtransfer.reporting import headline

    result = jt.report(
        directory,
        baseline=baseline,
        steps=steps,
        curve=curve,
        dopamine=dopamine or (),
        agents=agents or "DQN",
        best=best,
        measure=measure,
        band=band,
        smoothing=smoothing,
        axis=axis,
        labels=dict(map(_parse_label, labels or ())),
    )
    if json:
        views.print_summary(result.summary(), json)
    else:
        lines = [result.results.format_text(), "", *headline.format_headline(result.results)]
        print(*lines, f"Report: {result.path}", sep="\n")


def _parse_label(text: str) -> tuple[str, str]:
    """Splits at `::`, since the name of an arm may contain `=` or `:`."""
    old, separator, new = text.partition("::")
    if not separator:
        raise InputError(f"--label {text!r} must be OLD::NEW, such as scratch::Baseline.")
    return old.strip(), new.strip()
