"""Shows a transfer in the terminal: the selection of sources, the runs' progress and the result."""

from typing import TYPE_CHECKING

from jaxtransfer.cli import views

if TYPE_CHECKING:
    from jaxtransfer.experiments.request import ExperimentRequest
    from jaxtransfer.workflows.transfer_result import TransferResult
    from jaxtransfer.workflows.transferring import PlannedTransfer

_DEMO_ALPHAS = (0, 0.5, 1)


def show_plan(request: "ExperimentRequest", out: str, as_json: bool) -> None:
    from jaxtransfer.training.progress import open_display
    from jaxtransfer.workflows.transferring import PlannedTransfer

    with open_display() as display:
        summary = PlannedTransfer(request, out, display).describe_plan()
    views.print_summary(summary, as_json)


def run_transfer(
    request: "ExperimentRequest",
    out: str,
    as_json: bool,
    is_demo: bool = False,
    callback: str | None = None,
) -> None:
    from jaxtransfer.experiments.row_forwarding import resolve_callback
    from jaxtransfer.training.progress import open_display
    from jaxtransfer.workflows.transferring import PlannedTransfer

    on_row = resolve_callback(callback)
    with open_display() as display:
        planned = PlannedTransfer(request, out, display)
        _show_selection(planned, is_demo)
        result = planned.run(on_row)
    if as_json:
        views.print_summary(result.summary(), as_json)
    _show_result(result, is_demo, stderr=as_json)


def _show_selection(planned: "PlannedTransfer", is_demo: bool) -> None:
    distances = planned.distances
    decision = planned.decision
    console = views.make_console(stderr=True)
    if decision is None:
        views.print_rankings(distances, [planned.ranking], stderr=True)
    elif is_demo:
        rankings = [planned.ranking, *map(distances.rank, _DEMO_ALPHAS)]
        views.print_rankings(distances, rankings, stderr=True)
        console.out(decision.reason)
    else:
        console.out(f"Linear probes for returns in {decision.game}, best first:")
        views.print_table(decision.HEADER, decision.format_rows(), console)
        for remark in (*distances.format_exclusions(), decision.reason):
            console.out(remark)


def _show_result(result: "TransferResult", is_demo: bool, stderr: bool) -> None:
    from jaxtransfer.reporting import comparison_text

    console = views.make_console(stderr)
    origin = " + ".join(result.graft.sources) or "scratch"
    console.out(f"\n{result.distances.game} from {origin}, in raw score:")
    views.print_table(
        comparison_text.HEADER, comparison_text.format_measure_rows(result.comparison), console
    )
    for line in comparison_text.format_conclusions(result.comparison):
        console.out(line)
    if is_demo:
        console.out(
            f"The selected source, {origin}, has trained on this same game, at another difficulty. "
            "Between different games, we have measured no gain."
        )
    console.out(f"Figure: {result.figure_path}\nReport: {result.report}")
