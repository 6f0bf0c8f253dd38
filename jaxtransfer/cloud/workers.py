"""Controls a machine's workers over ssh. `worker.sh` implements the remote side."""

import enum
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jaxtransfer.cloud import bundle, distribution, gcloud, outcomes
from jaxtransfer.cloud.bundle import CloudJob
from jaxtransfer.cloud.gcloud import Command, GcloudError
from jaxtransfer.cloud.machines import Machine
from jaxtransfer.errors import InputError
from jaxtransfer.runtime import accelerators

_MAX_CONNECTIONS = 8


class Task(enum.StrEnum):
    SETUP = "setup"
    JOB = "job"


class TaskState(enum.StrEnum):
    """The values are those of `worker.sh`, and of `workers[].state` in `--status --json`."""

    NEW = "new"
    RUNNING = "running"
    SUCCEEDED = "0"
    STOPPED = "stopped"
    """By `--delete`."""
    LOST = "lost"
    """Killed without an exit status, as by a reboot."""
    UNREACHABLE = "silent"
    """The ssh command failed."""


class TaskStatus(NamedTuple):
    state: str
    """A `TaskState`, or a nonzero exit status."""
    output: str = ""
    """The log since the previous poll, or the ssh error if the worker is unreachable."""


class Worker:
    """One host of a machine."""

    def __init__(self, machine: Machine, name: str, index: int) -> None:
        self._machine = machine
        self._name = name
        self._index = index
        self._log_offsets = dict.fromkeys(Task, 0)

    def build_upload_commands(self, archive_path: Path) -> list[Command]:
        return [
            self._machine.build_scp_command(self._name, str(archive_path)),
            self._machine.build_ssh_command(self._name, f"tar -xmf {bundle.ARCHIVE_NAME}"),
        ]

    def build_start_command(self, task: Task, job: CloudJob) -> Command:
        build_command = self._build_setup_command if task is Task.SETUP else self._build_job_command
        return self._build_control_command("start", task, *build_command(job))

    def upload_job(self, job: CloudJob, archive_path: Path) -> None:
        """Uploads and extracts the archive, unless the worker already has `job`.

        Raises:
            InputError: The worker has a different job.
        """
        digest_path = f"{bundle.JOB_DIRECTORY}/{bundle.DIGEST_FILE}"
        script = f"echo jaxtransfer-digest=$(cat {digest_path} 2>/dev/null)"
        response = gcloud.run_command(self._machine.build_ssh_command(self._name, script))
        remote_digest = _parse_response(r"jaxtransfer-digest=(\w*)", response)[1]
        if not remote_digest:
            for command in self.build_upload_commands(archive_path):
                gcloud.run_command(command)
        elif remote_digest != job.digest:
            raise InputError(
                "The job or its input files have changed since they were uploaded. "
                "Revert them to reattach, or use --delete and launch again."
            )

    def poll_task(self, task: Task) -> TaskStatus:
        command = self._build_control_command("show", task, str(self._log_offsets[task]))
        match = _parse_response(r"jaxtransfer-task (\w+) (\d+)\n(.*)", gcloud.run_command(command))
        state, log_size, output = match.groups()
        self._log_offsets[task] = int(log_size)
        return TaskStatus(state, output)

    def stop_job(self) -> TaskStatus:
        """Sends SIGTERM to the job, and waits for it to save a checkpoint and exit."""
        gcloud.run_command(self._build_control_command("stop", Task.JOB))
        return TaskStatus(TaskState.STOPPED)

    def _build_control_command(self, *arguments: str) -> Command:
        """Quotes `arguments` once, for the login shell. `worker.sh` passes them on as a list."""
        script = shlex.join(["bash", f"{bundle.JOB_DIRECTORY}/worker.sh", *arguments])
        return self._machine.build_ssh_command(self._name, script)

    def _build_setup_command(self, job: CloudJob) -> list[str]:
        python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
        worker_url = outcomes.get_worker_url(self._machine.config, job, self._index)
        return [
            *("bash", "preflight.sh", worker_url),
            *("env", "JAXTRANSFER_ENV=env", f"JAXTRANSFER_PYTHON={python_version}"),
            *("bash", "setup.sh", distribution.get_wheel_name(), ",".join(job.extras)),
            *job.requirements,
        ]

    def _build_job_command(self, job: CloudJob) -> list[str]:
        config = self._machine.config
        environment = accelerators.get_platform_environment(accelerators.TPU)
        command = [
            "env",
            *(f"{name}={value}" for name, value in environment.items()),
            f"PYTHONPATH={bundle.MODULE_DIRECTORY}",
            "env/bin/jaxtransfer",
            *job.arguments,
            f"--out={config.out}",
        ]
        if config.hosts > 1:
            part_flag = f"--part={self._index}/{config.hosts}"
            command.append("--distributed" if job.is_single_run else part_flag)
        return command


def make_workers(machine: Machine, names: Sequence[str]) -> list[Worker]:
    return [Worker(machine, name, index) for index, name in enumerate(names)]


def map_workers(
    operation: Callable[[Worker], TaskStatus], workers: Sequence[Worker]
) -> list[TaskStatus]:
    """Applies `operation` concurrently. A `GcloudError` becomes the state `UNREACHABLE`."""

    def try_operation(worker: Worker) -> TaskStatus:
        try:
            return operation(worker)
        except GcloudError as error:
            return TaskStatus(TaskState.UNREACHABLE, str(error))

    if not workers:
        return []
    # The first runs alone, because gcloud's first connection generates and registers an ssh key.
    first_status = try_operation(workers[0])
    with ThreadPoolExecutor(_MAX_CONNECTIONS) as pool:
        return [first_status, *pool.map(try_operation, workers[1:])]


def _parse_response(pattern: str, response: str) -> re.Match[str]:
    """Searches for `pattern`, skipping any output of gcloud and the worker's login scripts."""
    match = re.search(pattern, response, re.DOTALL)
    if match is None:
        raise GcloudError(f"Unexpected response from a worker: {response[-200:]!r}.")
    return match
