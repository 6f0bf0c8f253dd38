"""Prints results as JSON or as text. Names are never interpreted as markup."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from jaxtransfer.selection import Distances, Ranking

_JSON_ONLY_KEYS = ("config", "plan", "kind", "options", "probe", "tuning")
_MAX_LISTED_ALPHAS = 3
_PIPE_WIDTH = 1000  # Keeps each run on one line, for grep.


def make_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], console: Console) -> None:
    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console.print(table)


def print_summary(summary: Mapping[str, Any], as_json: bool) -> None:
    """Prints a command's result on standard output."""
    if as_json:
        print(json.dumps(summary, allow_nan=False))
        return
    console = make_console()
    for key, value in summary.items():
        if key == "keys":
            for name, entry in value.items():
                console.out(f"\n{name} = {_format_value(entry['value'])}\n    {entry['meaning']}")
        elif key in ("network", "graft") and value:
            print_summary(value, as_json)
        elif key == "layers":
            _print_layers(value, console)
        elif key == "shapes":
            rows = ((path, " x ".join(map(str, shape))) for path, shape in value.items())
            print_table(("parameter", "shape"), rows, console)
        elif key.endswith("_bytes"):
            console.out(
                f"{key.removesuffix('_bytes').replace('_', ' '):<17} {filesize.decimal(value)}"
            )
        elif key not in _JSON_ONLY_KEYS:
            console.out(f"{key.replace('_', ' '):<17} {_format_value(value)}")


def print_jobs(jobs: Sequence[Mapping[str, Any]]) -> None:
    """Prints a table of runs, without the columns that are empty, and then their errors."""
    console = make_console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    rows = [_format_job(job) for job in jobs]
    header = [name for name in rows[0] if any(row[name] for row in rows)] if rows else []
    print_table(header, ([row[name] for name in header] for row in rows), console)
    for job in jobs:
        if job["error"]:
            console.out(f"{job['id']}: {job['error']}")


def print_rankings(
    distances: "Distances", rankings: Sequence["Ranking"], stderr: bool = False
) -> None:
    """Prints the distances at the first alpha, and the order of the sources at each."""
    console = make_console(stderr)
    first = rankings[0]
    console.out(f"Sources for {distances.game} at alpha = {first.alpha:.3g}, nearest first:")
    print_table(distances.HEADER, distances.format_rows(first), console)
    if len(rankings) > 1:
        print_table(("alpha", "order", "ties"), map(_format_ranking, rankings), console)
    for remark in distances.format_remarks():
        console.out(remark)


def _format_value(value: Any) -> str:
    match value:
        case None:
            return "none"
        case bool():
            return str(value).lower()
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.6g}"
        case Mapping():
            return " ".join(f"{key}={_format_value(value[key])}" for key in value) or "none"
        case list() | tuple():
            return ", ".join(map(_format_value, value)) or "none"
    return str(value)


def _format_ranking(ranking: "Ranking") -> tuple[str, str, str]:
    ties = "; ".join(" = ".join(names) for names in ranking.ties)
    return f"{ranking.alpha:.3g}", ", ".join(ranking.order), ties


def _format_job(job: Mapping[str, Any]) -> dict[str, str]:
    alphas = job["alphas"]
    if len(alphas) > _MAX_LISTED_ALPHAS:
        alphas = [alphas[0], f"{len(alphas) - 2} more", alphas[-1]]
    state = job["state"]
    if 0 < job["steps_done"] < job["steps"]:
        state += f" {job['steps_done'] / job['steps']:.0%}"
    return {
        "id": job["id"],
        "game": job["game"],
        "seed": str(job["seed"]),
        "start": " ".join([job["strategy"], " + ".join(job["sources"])]).strip(),
        "alphas": _format_value(alphas) if alphas else "",
        "grid": _format_value(job["grid"]) if job["grid"] else "",
        "state": state,
        "score": "" if job["eval_score"] is None else f"{job['eval_score']:,.1f}",
    }


def _print_layers(layers: Sequence[Mapping[str, Any]], console: Console) -> None:
    from jaxtransfer.surgery.report import format_ranges

    header = ("layer", "units", "how", "frozen", "dormant", "exact")
    print_table(
        header, ([_format_value(layer[key]) for key in header] for layer in layers), console
    )
    origins = [
        (layer["layer"], source, _format_value(len(units)), format_ranges(units))
        for layer in layers
        for source, units in layer["kernels"].items()
    ]
    if origins:
        print_table(("layer", "from", "units", "indices"), origins, console)
