"""Stores a plan in its experiment's directory. No run is ever deleted."""

from pathlib import Path

from jaxtransfer.errors import InputError
from jaxtransfer.experiments.plan import ExperimentPlan
from jaxtransfer.storage import files
from jaxtransfer.storage.manifests import Manifest, read_manifest, write_manifest
from jaxtransfer.storage.run import INITIAL_MODEL, is_run
from jaxtransfer.storage.specs import EARLIER, SOURCES, Layout, RunSpec


def record_plan(directory: Path, layout: Layout, plan: ExperimentPlan) -> bool:
    """Writes the manifest and the models of `plan`. It can be repeated after a crash.

    Returns:
        False, with nothing written, if another process has meanwhile stored other measurements.
    """
    manifest = plan.manifest
    stored = read_manifest(directory, layout) if (directory / layout.value).exists() else None
    if stored:
        if not manifest.agrees_with(stored):
            return False
        measurements = stored.measurements | manifest.measurements
        manifest = manifest.model_copy(update={"measurements": measurements})
    if layout is Layout.TRANSFER:
        manifest = _archive_superseded_runs(directory, manifest)
    else:
        manifest = _drop_unstarted_runs(directory, manifest)
    if stored is None:  # The manifest marks the directory as an experiment's, so it comes first.
        write_manifest(directory, layout, manifest)
    _write_new_files(directory, plan, of_sources=True)
    if stored and manifest.to_json() != stored.to_json():
        write_manifest(directory, layout, manifest)
    if layout is Layout.TRANSFER:
        for run in manifest.jobs:
            _restore_archived_run(directory, run)
    _write_new_files(directory, plan, of_sources=False)
    return True


def _write_new_files(directory: Path, plan: ExperimentPlan, of_sources: bool) -> None:
    for path, content in plan.new_files.items():
        if path.startswith(f"{SOURCES}/") == of_sources and not (directory / path).exists():
            files.write_atomically(directory / path, content)


def _drop_unstarted_runs(directory: Path, manifest: Manifest) -> Manifest:
    """A study names its runs by hash, so a superseded one stays where it is."""
    planned_ids = {run.id for run in manifest.jobs}
    superseded = {run.directory: run for run in manifest.earlier if run.id not in planned_ids}
    started = files.find_existing(directory, superseded)
    earlier = tuple(run for run in superseded.values() if run.directory in started)
    return manifest.model_copy(update={"earlier": earlier})


def _archive_superseded_runs(directory: Path, manifest: Manifest) -> Manifest:
    """A transfer names its runs by seed, so a superseded one moves to `earlier/`.

    A run of a planned arm stays in the transfer, also if this command does not ask for its seed.
    """
    arms = {run.arm.key: run.arm for run in manifest.jobs}
    shared_arms = {run.arm.key: run.arm for run in manifest.shared}
    planned = {(run.arm.key, run.seed) for run in manifest.jobs}
    jobs = list(manifest.jobs)
    shared = list(manifest.shared)
    earlier = []
    for run in manifest.earlier:
        if (run.arm.key, run.seed) in planned:
            continue
        archived = _get_archived_spec(run)
        if run.arm.key not in arms:
            _archive_run(directory, run, archived)
            if is_run(directory / archived.directory):
                earlier.append(archived)
        elif is_run(directory / run.directory) or is_run(directory / archived.directory):
            jobs.append(Layout.TRANSFER.make_run_spec(arms[run.arm.key], run.seed))
            if run.arm.key in shared_arms:
                shared.append(Layout.TRANSFER.make_run_spec(shared_arms[run.arm.key], run.seed))
        elif run.arm.sources:
            (directory / run.initial_model).unlink(missing_ok=True)
    changes = {"jobs": tuple(jobs), "shared": tuple(shared), "earlier": tuple(earlier)}
    return manifest.model_copy(update=changes)


def _get_archived_spec(run: RunSpec) -> RunSpec:
    side = "transfer" if run.arm.sources else "scratch"
    path = f"{EARLIER}/{side}-{run.arm.key}-seed-{run.seed}"
    changes = {"id": path, "directory": path, "initial_model": f"{path}/{INITIAL_MODEL}"}
    return run.model_copy(update=changes | {"baseline": None})


def _archive_run(directory: Path, run: RunSpec, archived: RunSpec) -> None:
    if run.directory == archived.directory:
        return
    path = directory / run.directory
    initial_model = directory / run.initial_model
    if files.is_locked(path):
        raise InputError(f"Another process is working in {path}. Stop it, or wait.")
    if run.arm.sources and initial_model.exists():
        if is_run(path):
            files.move_path(initial_model, path / INITIAL_MODEL)
        else:
            initial_model.unlink()
    if is_run(path):
        files.move_path(path, directory / archived.directory)


def _restore_archived_run(directory: Path, run: RunSpec) -> None:
    archived_path = directory / _get_archived_spec(run).directory
    path = directory / run.directory
    if is_run(archived_path):
        if path.exists() and not is_run(path):  # It holds only the lock of a run that never began.
            files.remove_tree(path)
        files.move_path(archived_path, path)
    if (path / INITIAL_MODEL).exists():
        files.move_path(path / INITIAL_MODEL, directory / run.initial_model)
