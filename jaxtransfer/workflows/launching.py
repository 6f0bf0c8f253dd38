"""Runs a training job or a study on a Cloud TPU that is created for it.

Except in `plan_launch`, each result lists the machines that are still billed under `billed`, and
describes them under `billing`. Each error ends with that description.
"""

import sys
from typing import Any

from jaxtransfer.cloud import launcher
from jaxtransfer.storage import files


def launch(file: files.PathLike, *, progress: bool = True) -> dict[str, Any]:
    """Creates the machine of a launch file, runs its job to completion, and deletes the machine.

    A repeated call reattaches to the machine, resumes the job, or does nothing if it is finished.

    Args:
        file: The path of the launch file.
        progress: Whether to print status changes and the workers' logs to standard error.

    Returns:
        A dict with `state`, `out`, `restarts`, `billed` and `billing`.
    """
    log = _print_to_stderr if progress else lambda _: None
    return launcher.run_job(files.as_path(file), log)


def plan_launch(file: files.PathLike) -> dict[str, Any]:
    """Checks the job against its slice, and lists the gcloud commands without running any.

    Args:
        file: The path of the launch file.

    Returns:
        A dict with `machine`, `spot`, `hosts` and `chips`; the job's `runs`, `steps`, `chips_used`,
        `chips_idle`, `runs_per_chip`, `emulator_threads`, `host_cores`, `chip_memory_bytes` and
        `chip_capacity_bytes`; `max_hours`, `max_chip_hours`, `enforced_by` and `enforcement`; and
        `out`, `inputs`, `input_bytes`, and the `commands` with side effects in order of execution.

    Raises:
        InputError: The job is invalid, cannot run on the slice, or would leave most of it idle.
    """
    return launcher.plan_commands(files.as_path(file))


def launch_status(file: files.PathLike) -> dict[str, Any]:
    """Queries the machine and its workers, without modifying them.

    Args:
        file: The path of the launch file.

    Returns:
        A dict with `state`, `out`, `billed`, `billing`, and `workers`, each with its `state` and
        the last lines of its `log`.
    """
    return launcher.query_status(files.as_path(file))


def delete_launch(file: files.PathLike) -> dict[str, Any]:
    """Stops the job, which saves a checkpoint, and deletes the machine. The results are kept.

    Args:
        file: The path of the launch file.

    Returns:
        A dict with `state`, `out`, `billed` and `billing`.
    """
    return launcher.delete_machine(files.as_path(file), _print_to_stderr)


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
