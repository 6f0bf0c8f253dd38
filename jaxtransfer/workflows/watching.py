"""The entry point that reads, or follows, the status of the runs in a directory."""

import time

from jaxtransfer.experiments.status import ExperimentStatus, read_directory_status
from jaxtransfer.storage import files

_POLL_SECONDS = 1
_SCAN_PERIOD_SECONDS = 5


def status(path: files.PathLike, *, watch: bool = False) -> ExperimentStatus:
    """Returns the status of each run of a study, a transfer or another directory, or of one run.

    Args:
        path: The directory.
        watch: First show the runs' live progress, until no process is working in the directory.
    """
    directory = files.as_path(path)
    if watch:
        _watch_runs(read_directory_status(directory))
    return read_directory_status(directory)


def _watch_runs(snapshot: ExperimentStatus) -> None:
    from jaxtransfer.experiments.monitor import ExperimentMonitor
    from jaxtransfer.experiments.runner import has_live_runner
    from jaxtransfer.training.progress import open_display

    directory = snapshot.path
    with open_display() as display:
        monitor = ExperimentMonitor(snapshot, display)
        while "running" in snapshot.counts or has_live_runner(directory):
            running = [run.spec for run in snapshot.jobs if run.state == "running"]
            for _ in range(_SCAN_PERIOD_SECONDS // _POLL_SECONDS):
                time.sleep(_POLL_SECONDS)
                monitor.update(running)
            known_ids = {run.spec.id for run in snapshot.jobs}
            snapshot = read_directory_status(directory)
            if known_ids != {run.spec.id for run in snapshot.jobs}:  # Its sources are trained.
                for spec in running:
                    display.remove_bar(spec.label)
                monitor = ExperimentMonitor(snapshot, display)
            monitor.remove_runs(run for run in snapshot.jobs if run.is_final)
