"""The result of a transfer, for the terminal, transfer.json and the report."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtransfer import formatting
from jaxtransfer.analysis import Comparison, discovery, loading, naming
from jaxtransfer.config.transfer import AUTO
from jaxtransfer.experiments.plan import ExperimentPlan
from jaxtransfer.initialization.graft_config import make_zero_model
from jaxtransfer.initialization.pipeline import summarize_scratch
from jaxtransfer.models.loading import load_model
from jaxtransfer.models.run import Run
from jaxtransfer.networks import Torso
from jaxtransfer.reporting import comparison_text, writer
from jaxtransfer.reporting.results import Results, compare
from jaxtransfer.selection import Distances, Ranking
from jaxtransfer.selection.decision import AutoDecision
from jaxtransfer.storage.manifests import read_manifest, write_manifest
from jaxtransfer.storage.specs import SCRATCH, Layout, RunSpec
from jaxtransfer.surgery.report import GraftSummary

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, repr=False)
class TransferResult:
    """The selection, the runs and the comparison of one `transfer`."""

    distances: Distances
    ranking: Ranking
    graft: GraftSummary
    runs: dict[str, list[Run]]
    """The runs of the arms `transfer` and `scratch`, by seed. If `auto` has selected scratch, they
    are the same runs."""
    comparison: Comparison
    report: Path
    decision: AutoDecision | None = None
    """The probe results and the selection of `auto`."""

    @property
    def verdict(self) -> str:
        return self.comparison.verdict

    @property
    def speedup(self) -> float | None:
        return self.comparison.speedup

    @property
    def label(self) -> str:
        return naming.format_arm_name(
            AUTO if self.decision else self.graft.strategy, self.graft.sources
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        from jaxtransfer.plotting.learning_curves import plot_comparison

        return plot_comparison(self.comparison, ax, self.label)

    @property
    def figure_path(self) -> Path:
        return self.report.parent / writer.FIGURE_FILENAME

    def summary(self) -> dict[str, Any]:
        return self.comparison.summary() | {
            "source": next(iter(self.graft.sources), None),
            "auto": self.decision and self.decision.summary(),
            "report": str(self.report),
            "rank": self.distances.summary([self.ranking.setting]),
            "graft": self.graft.summary(),
            "runs": {arm: [run.summary() for run in runs] for arm, runs in self.runs.items()},
        }

    def __repr__(self) -> str:
        return f"TransferResult({self.comparison.game}, {self.label!r}: {self.verdict})"

    def _repr_html_(self) -> str:
        sentences = list(comparison_text.format_conclusions(self.comparison))
        if self.decision:
            sentences.insert(0, self.decision.reason)
        return formatting.render_block(
            f"{self.comparison.game}: {self.label}",
            self.comparison.table().to_html(na_rep="", float_format="{:,.2f}".format),
            formatting.render_paragraph(" ".join(sentences)),
            formatting.render_paragraph(f"Report: {self.report}"),
        )


def summarize_transfer(
    directory: Path,
    plan: ExperimentPlan,
    distances: Distances,
    ranking: Ranking,
    decision: AutoDecision | None,
    torso: Torso | None,
) -> TransferResult:
    """Compares the finished runs of `plan`, and writes the report and transfer.json."""
    specs = (*plan.manifest.jobs, *plan.manifest.shared)
    treatment = [spec for spec in specs if spec.arm.baseline]
    baseline = [spec for spec in specs if not spec.arm.baseline]
    entries = list(discovery.list_experiment_entries(directory, plan.manifest))
    results = compare(loading.tabulate_runs(entries), steps=treatment[0].arm.steps)
    runs = {
        name: [Run(directory / spec.directory, torso) for spec in arm_specs]
        for name, arm_specs in (("transfer", treatment), (SCRATCH, baseline))
    }
    graft = _read_graft_summary(directory, treatment[0], torso)
    report = directory / writer.PAGE_FILENAME
    comparison = _get_comparison(results)
    result = TransferResult(distances, ranking, graft, runs, comparison, report, decision)
    writer.write_report(results, directory, f"{comparison.game}: {result.label}")
    manifest = read_manifest(directory, Layout.TRANSFER)
    write_manifest(directory, Layout.TRANSFER, manifest, result.summary())
    return result


def _get_comparison(results: Results) -> Comparison:
    """Returns the only comparison. `results` lacks it if no run of an arm has a score."""
    for comparison in results.comparisons.values():
        return comparison
    treatment = next(arm for arm in results.arms if arm.baseline)
    return treatment.compare_with(
        next(arm for arm in results.arms if arm.name == treatment.baseline)
    )


def _read_graft_summary(directory: Path, spec: RunSpec, torso: Torso | None) -> GraftSummary:
    if not spec.arm.sources:
        config = spec.config.derive({"graft.strategy": AUTO})
        return summarize_scratch(config, make_zero_model(config, torso))
    # A run's model keeps the summary of the graft that it started from.
    summary = load_model(directory / spec.directory, torso).card.graft
    assert summary
    return summary.with_source_names(spec.arm.sources)
