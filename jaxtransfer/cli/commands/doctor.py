"""The `doctor` command."""

from typing import Any

import typer

from jaxtransfer.cli import options, views

app = typer.Typer()


@app.command("doctor")
def run_doctor(json: options.Json = False) -> None:
    """Check versions, devices, memory, disk and a game's frames."""
    from jaxtransfer.workflows.doctor import diagnose_machine

    summary = diagnose_machine()
    errors = [check["detail"] for check in summary["checks"] if not check["ok"]]
    if errors:
        summary["error"] = " ".join(errors)
    if json:
        views.print_summary(summary, json)
    else:
        _print_checks(summary)
    if errors:
        raise typer.Exit(1)


def _print_checks(summary: dict[str, Any]) -> None:
    views.print_summary({key: summary[key] for key in ("versions", "devices", "cores")}, False)
    print()
    for check in summary["checks"]:
        verdict = "ok" if check["ok"] else "FAILED"
        print(f"{verdict:<7}{check['name']:<11}{check['detail']}")
