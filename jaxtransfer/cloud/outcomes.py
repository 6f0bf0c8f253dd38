"""The objects in a launch's `out` that record how its job ended. They outlive the machine."""

from jaxtransfer.cloud import gcloud
from jaxtransfer.cloud.bundle import CloudJob
from jaxtransfer.cloud.deadline import Deadline
from jaxtransfer.cloud.gcloud import Command, GcloudError
from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.errors import InputError

_DIRECTORY = ".launch"
_NOT_FOUND = "matched no objects"


def get_heartbeat_url(config: LaunchConfig) -> str:
    return f"{config.out}/{_DIRECTORY}/heartbeat"


def get_worker_url(config: LaunchConfig, job: CloudJob, worker_index: int | str) -> str:
    """Returns the prefix to which a worker's watchdog appends `.job.log` and `.job.status`."""
    return f"{config.out}/{_DIRECTORY}/{job.digest}/worker-{worker_index}-of-{config.hosts}"


def build_marker_command(config: LaunchConfig, job: CloudJob) -> Command:
    """Returns the command that marks `job` as complete, with an empty object."""
    return gcloud.build_command(config, "storage cp", "-", _get_marker_url(config, job))


def is_job_finished(config: LaunchConfig, job: CloudJob) -> bool:
    """Returns whether a launcher has marked `job`, or every worker has uploaded the status 0.

    Raises:
        InputError: The bucket does not exist, or the user is not logged in.
    """
    if _query_objects(config, "ls", _get_marker_url(config, job)) is not None:
        return True
    return [status for status, _ in _read_statuses(config, job)] == ["0"] * config.hosts


def read_exit_statuses(config: LaunchConfig, job: CloudJob, deadline: Deadline) -> list[str]:
    """Returns the exit statuses that the machines with `deadline` have uploaded."""
    statuses = _read_statuses(config, job)
    return [status for status, timestamp in statuses if timestamp == str(deadline.timestamp)]


def read_heartbeat_time(config: LaunchConfig) -> int:
    """Returns the last Unix time at which a watchdog saw a running task, or 0."""
    return int(_query_objects(config, "cat", get_heartbeat_url(config)) or 0)


def _get_marker_url(config: LaunchConfig, job: CloudJob) -> str:
    return f"{config.out}/.finished-{job.digest}"


def _read_statuses(config: LaunchConfig, job: CloudJob) -> list[list[str]]:
    """Returns each worker's last exit status, and the deadline of its machine."""
    text = _query_objects(config, "cat", f"{get_worker_url(config, job, '*')}.job.status")
    return [line.split() for line in (text or "").splitlines()]


def _query_objects(config: LaunchConfig, verb: str, url_pattern: str) -> str | None:
    """Returns the output of `gcloud storage VERB`, or None if no object matches."""
    try:
        return gcloud.run_command(gcloud.build_command(config, f"storage {verb}", url_pattern))
    except GcloudError as error:
        if _NOT_FOUND in str(error):
            return None
        raise InputError(f"Cannot read out={config.out}: {error}") from None
