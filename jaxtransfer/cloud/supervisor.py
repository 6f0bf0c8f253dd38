"""Supervises a job: creates the machine, sets it up, polls it, replaces it, and deletes it."""

import functools
import re
import threading
import time
from collections.abc import Callable

from jaxtransfer.cloud import gcloud, outcomes, watchdog
from jaxtransfer.cloud.bundle import CloudJob
from jaxtransfer.cloud.deadline import Deadline
from jaxtransfer.cloud.gcloud import GcloudError
from jaxtransfer.cloud.launch_record import LaunchRecord
from jaxtransfer.cloud.machines import Machine, MachineStatus, Phase
from jaxtransfer.cloud.workers import Task, TaskState, TaskStatus, Worker, make_workers, map_workers
from jaxtransfer.errors import (
    BAD_INPUT_STATUS,
    INTERRUPTED_STATUS,
    InputError,
    Interrupted,
    RunError,
)
from jaxtransfer.storage import files

POLL_SECONDS = 30.0
# Timeouts are poll counts or monotonic times, so time in system suspend does not count.
_MAX_UNREACHABLE_SECONDS = 600
_MAX_FAILED_POLLS = 60
# A machine whose job has ended deletes itself within this time.
_MAX_HEARTBEAT_SECONDS = 2 * 60 * watchdog.IDLE_MINUTES

_UNFINISHED_STATES = {TaskState.NEW, TaskState.RUNNING, TaskState.UNREACHABLE}
_NON_FAILURE_STATES = {*_UNFINISHED_STATES, TaskState.SUCCEEDED}
# Status 143 is SIGTERM before there was anything to save.
_RESUMABLE_STATES = {str(INTERRUPTED_STATUS), "143", TaskState.LOST}
_BAD_INPUT_STATE = str(BAD_INPUT_STATUS)
_CAPACITY_ERROR = re.compile(
    r"RESOURCE_POOL_EXHAUSTED|does not have enough resources|stockout"
    r'|no more capacity|insufficient capacity|"code": (8|13|14)\b',
    re.IGNORECASE,
)


class _RetryableError(Exception):
    """The machine is unusable, and the job can resume on a replacement."""


class _CapacityError(Exception):
    """The zone had no capacity for the request. A new request does not count as a restart."""


class _AbsentError(Exception):
    """The machine was deleted by its watchdog, by Google Cloud or by a user."""


class _DeadlineError(Exception):
    """The job must stop, so that the machine is deleted within `max_hours`."""


class _FatalError(Exception):
    """A replacement would fail too. The machine is deleted, and then `cause` is raised."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class Supervisor:
    """Keeps the job's state in the cloud, so that a new supervisor can reattach at any time.

    Args:
        machine: The machine to create or reattach to.
        log: Called with each status message, and each line of the workers' logs.
        stop_event: Once set, the next poll raises `Interrupted`.
    """

    def __init__(
        self, machine: Machine, log: Callable[[str], None], stop_event: threading.Event
    ) -> None:
        self._machine = machine
        self._log = log
        self._stop_event = stop_event
        self._deadline = Deadline.from_hours(machine.config.max_hours)
        self._has_created_resource = False
        self._has_reached_workers = False
        self._last_message = ""

    def run_job(self, job: CloudJob, record: LaunchRecord) -> int:
        """Runs `job` to completion, and returns the restart count. The machine may keep running.

        If the job fails, the machine is deleted. If it may still be running, the machine is kept.
        """
        self._adopt_or_delete_machine()
        script = watchdog.build_startup_script(self._machine, self._deadline)
        files.write_atomically(record.script_path, script)
        max_restarts = self._machine.config.max_restarts
        restart_count = 0
        while restart_count <= max_restarts:
            try:
                self._run_attempt(job, record)
                return restart_count
            except _CapacityError as error:
                self._log(f"zone={self._machine.config.zone} has no capacity. Retrying. {error}")
                self.delete_machine()
                self._wait_poll_interval()
                continue
            except _RetryableError as error:
                self._log(f"The machine is unavailable: {error}.")
                self._stop_job_and_delete_machine()
            except (_AbsentError, _DeadlineError):
                self._stop_job_and_delete_machine()
                if outcomes.is_job_finished(self._machine.config, job):
                    return restart_count
                self._raise_unless_preempted(job)
                self._log("The machine is unavailable: it was preempted.")
            except _FatalError as error:
                try:
                    self.delete_machine()
                except RunError as deletion_error:
                    self._log(str(deletion_error))
                raise error.cause from None
            restart_count += 1
        raise RunError(
            f"The machine became unavailable more than max_restarts={max_restarts} times. "
            "Repeat the command to resume from the last checkpoint."
        )

    def stop_job(self, status: MachineStatus) -> None:
        """Stops the job on every reachable worker, and waits for its checkpoint."""
        if status.phase is Phase.READY:
            self._log("Stopping the job, which saves a checkpoint.")
            map_workers(Worker.stop_job, make_workers(self._machine, status.worker_names))

    def delete_machine(self) -> None:
        """Retries, since deletion fails while a machine is provisioning or suspending."""
        reason = "it is still listed."
        for attempt in range(_MAX_FAILED_POLLS):
            if attempt:
                self._log_if_changed(f"Not deleted yet: {reason}")
                self._wait_poll_interval()
            try:
                if self._delete_resources():
                    return
            except GcloudError as error:
                reason = str(error)
        raise RunError(f"Could not delete the machine: {reason}")

    def _stop_job_and_delete_machine(self) -> None:
        self.stop_job(self._fetch_status_with_retries())
        self.delete_machine()

    def _delete_resources(self) -> bool:
        """Returns whether no resource remains."""
        resources = self._machine.list_resources().owned
        for spec in reversed(self._machine.resource_specs):
            if spec.delete_command and spec.kind in resources:
                self._log_if_changed(f"Deleting the {spec.kind} {self._machine.config.name}.")
                gcloud.run_command(spec.delete_command)
        return not resources or not self._machine.list_resources().owned

    def _adopt_or_delete_machine(self) -> None:
        """Takes the deadline of a machine that is still in use, and deletes any other."""
        listing = self._machine.list_resources()
        is_live = self._machine.get_status(listing.owned).phase in (Phase.PENDING, Phase.READY)
        if is_live and listing.deadline is None:
            self._log("This machine has no watchdog. It is billed until this command deletes it.")
            return
        if is_live and listing.deadline and not listing.deadline.is_due:
            self._deadline = listing.deadline
        elif listing.owned:
            self._stop_job_and_delete_machine()
        self._log(
            f"The deadline is {self._deadline}. {watchdog.describe_enforcement(self._machine)}"
        )

    def _raise_unless_preempted(self, job: CloudJob) -> None:
        """Explains why the machine was deleted before `job` finished."""
        config = self._machine.config
        statuses = outcomes.read_exit_statuses(config, job, self._deadline)
        for status in sorted(set(statuses) - _RESUMABLE_STATES - _NON_FAILURE_STATES):
            error_type = InputError if status == _BAD_INPUT_STATE else RunError
            log_url = f"{outcomes.get_worker_url(config, job, '*')}.job.log"
            raise error_type(f"The job exited with status {status}. Its output is in {log_url}.")
        if self._deadline.is_due:
            raise RunError(
                f"The job did not finish within max_hours={config.max_hours:g}. "
                "Repeat the command to resume from the last checkpoint."
            )
        if not self._machine.is_deleted_on_preemption:
            raise RunError(
                "The machine was deleted externally, or deleted itself while idle. "
                "Repeat the command to resume."
            )

    def _run_attempt(self, job: CloudJob, record: LaunchRecord) -> None:
        self._create_machine(record)
        workers = make_workers(self._machine, self._wait_until_ready().worker_names)
        workers_with_job: set[Worker] = set()

        def start_or_poll_task(task: Task, worker: Worker) -> TaskStatus:
            self._raise_if_interrupted()
            if worker not in workers_with_job:
                worker.upload_job(job, record.archive_path)
                workers_with_job.add(worker)
            status = worker.poll_task(task)
            if status.state == TaskState.NEW:
                gcloud.run_command(worker.build_start_command(task, job))
            return status

        # Setup completes on all workers first, because a run's hosts must join within minutes.
        self._log(f"Setting up {self._machine}.")
        self._monitor_task(Task.SETUP, workers, start_or_poll_task, fail_fast=True)
        self._log("Monitoring the job. Ctrl-C leaves it running.")
        self._monitor_task(Task.JOB, workers, start_or_poll_task, fail_fast=job.is_single_run)

    def _create_machine(self, record: LaunchRecord) -> None:
        """Creates the missing resources."""
        if self._deadline.is_due:
            raise _DeadlineError
        name = self._machine.config.name
        resources, name_conflicts = self._machine.list_resources()
        if name_conflicts:
            raise InputError(
                f"The {name_conflicts[0]} {name} exists, and was not created by a launch "
                "with these settings. It was not modified: choose another name."
            )
        commands = self._machine.build_create_commands(self._deadline, record.script_path)
        try:
            for kind, command in commands.items():
                if kind not in resources:
                    self._raise_if_interrupted()
                    self._log_if_changed(f"Creating the {kind} {name}.")
                    self._has_created_resource = True
                    self._has_reached_workers = False
                    gcloud.run_command(command)
        except GcloudError as error:
            self._raise_if_interrupted()
            if _CAPACITY_ERROR.search(str(error)):
                raise _CapacityError(error) from None
            raise _FatalError(RunError(f"Could not create the machine: {error}")) from None

    def _wait_until_ready(self) -> MachineStatus:
        while (status := self._check_machine()).phase is not Phase.READY:
            self._log_if_changed(f"Waiting for the machine: {status.detail}")
            self._wait_poll_interval()
        return status

    def _check_machine(self) -> MachineStatus:
        """Returns the status if the machine is pending or ready, and raises otherwise."""
        status = self._fetch_status_with_retries()
        if self._deadline.is_due:
            raise _DeadlineError
        match status.phase:
            case Phase.REJECTED:
                raise _FatalError(RunError(f"Google Cloud rejected the request: {status.detail}"))
            case Phase.NO_CAPACITY:
                raise _CapacityError(status.detail)
            case Phase.ABSENT:
                raise _AbsentError
            case Phase.TERMINATED:
                raise _RetryableError(status.detail)
        return status

    def _fetch_status_with_retries(self) -> MachineStatus:
        for _ in range(_MAX_FAILED_POLLS):
            try:
                return self._machine.fetch_status()
            except GcloudError as error:
                self._raise_if_interrupted()
                self._log_if_changed(f"The status query failed, and will be retried: {error}")
                self._wait_poll_interval()
        raise RunError(
            f"Google Cloud was unreachable for {_MAX_FAILED_POLLS} polls. "
            "Repeat the command to reattach."
        )

    def _monitor_task(
        self,
        task: Task,
        workers: list[Worker],
        poll_task: Callable[[Task, Worker], TaskStatus],
        *,
        fail_fast: bool,
    ) -> None:
        """Logs the output of `task` until it has succeeded on all workers.

        A failure is raised once all workers have exited, or at once if `fail_fast` is true or a
        worker was interrupted.
        """
        last_lines = [""] * len(workers)
        reached_time = time.monotonic()
        while True:
            statuses = map_workers(functools.partial(poll_task, task), workers)
            self._raise_if_interrupted()
            for index, status in enumerate(statuses):
                last_lines[index] = self._log_output(index, status) or last_lines[index]
            states = [status.state for status in statuses]
            if set(states) == {TaskState.SUCCEEDED}:
                return
            self._wait_poll_interval()
            # This precedes the handling of failures: a preempted host makes the others fail.
            self._check_machine()

            if TaskState.UNREACHABLE in states:
                has_timed_out = time.monotonic() - reached_time >= _MAX_UNREACHABLE_SECONDS
                if has_timed_out and not self._is_running_without_ssh(states):
                    ssh_error = last_lines[states.index(TaskState.UNREACHABLE)]
                    raise self._make_unreachable_error(ssh_error)
                continue
            self._has_reached_workers = True
            reached_time = time.monotonic()
            has_failure = not _NON_FAILURE_STATES.issuperset(states)
            was_interrupted = not _RESUMABLE_STATES.isdisjoint(states)
            have_all_exited = _UNFINISHED_STATES.isdisjoint(states)
            if has_failure and (fail_fast or was_interrupted or have_all_exited):
                raise _make_task_error(task, states, last_lines)

    def _log_output(self, worker_index: int, status: TaskStatus) -> str:
        """Logs the non-blank lines of `status.output`, and returns the last one, if any."""
        log = self._log_if_changed if status.state == TaskState.UNREACHABLE else self._log
        lines = [line for line in status.output.splitlines() if line.strip()]
        for line in lines:
            log(f"[worker {worker_index}] {line}")
        return lines[-1] if lines else ""

    def _is_running_without_ssh(self, states: list[str]) -> bool:
        """Returns whether only this computer's ssh has failed, as after a change of network.

        All hosts share one heartbeat, so it cannot tell whether one unreachable host is running.
        """
        if not self._has_reached_workers or set(states) != {TaskState.UNREACHABLE}:
            return False
        heartbeat_age = time.time() - outcomes.read_heartbeat_time(self._machine.config)
        return heartbeat_age < _MAX_HEARTBEAT_SECONDS

    def _make_unreachable_error(self, ssh_error: str) -> Exception:
        if self._has_reached_workers:
            return _RetryableError("a worker no longer responds")
        error = RunError(
            f"Cannot reach the workers by ssh. Check the firewall and ssh_flags. {ssh_error}"
        )
        # A machine that an earlier process created may be running the job, so it is kept.
        return _FatalError(error) if self._has_created_resource else error

    def _log_if_changed(self, message: str) -> None:
        if message != self._last_message:
            self._log(message)
        self._last_message = message

    def _wait_poll_interval(self) -> None:
        self._stop_event.wait(POLL_SECONDS)
        self._raise_if_interrupted()

    def _raise_if_interrupted(self) -> None:
        if self._stop_event.is_set():
            raise Interrupted


def _make_task_error(task: Task, states: list[str], last_lines: list[str]) -> Exception:
    """Classifies a failure, given each worker's state and last log line."""
    if TaskState.STOPPED in states:
        message = "The job was stopped by --delete. Repeat the command to resume."
        return _FatalError(RunError(message))
    if not _RESUMABLE_STATES.isdisjoint(states):
        return _RetryableError("a worker was interrupted")
    index = next(index for index, state in enumerate(states) if state not in _NON_FAILURE_STATES)
    state = states[index]
    error_type = InputError if task is Task.JOB and state == _BAD_INPUT_STATE else RunError
    message = f"The {task} exited with status {state} on worker {index}: {last_lines[index]}"
    return _FatalError(error_type(message))
