"""The operations on a launch file: run, plan, query and delete."""

import contextlib
import shlex
from collections.abc import Callable
from pathlib import Path

from jaxtransfer.cloud import bundle, gcloud, outcomes, sizing, watchdog
from jaxtransfer.cloud.billing import Summary, track_billing
from jaxtransfer.cloud.bundle import CloudJob
from jaxtransfer.cloud.deadline import Deadline
from jaxtransfer.cloud.gcloud import GcloudError
from jaxtransfer.cloud.job_packaging import package_job
from jaxtransfer.cloud.launch_record import LaunchRecord
from jaxtransfer.cloud.machines import Phase, make_machine
from jaxtransfer.cloud.supervisor import Supervisor
from jaxtransfer.cloud.workers import Task, TaskState, TaskStatus, Worker, make_workers, map_workers
from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.runtime import signals

_LOG_TAIL_LINES = 20


def run_job(launch_path: Path, log: Callable[[str], None]) -> Summary:
    """Creates or reattaches to the machine, supervises the job, and deletes the machine."""
    record = LaunchRecord(launch_path)
    with track_billing(record) as summary:
        config, job, _ = _read_launch(launch_path)
        machine = make_machine(config)
        is_finished = outcomes.is_job_finished(config, job)
        record.machine = record.machine or machine
        status = machine.fetch_status()
        with record.acquire_lock(), signals.catch_stop_signals() as stop_event:
            record.save_machine(machine)
            supervisor = Supervisor(machine, log, stop_event)
            restart_count = 0
            # A running machine may have another job, which reattaching rejects.
            if not is_finished or status.phase is Phase.READY:
                bundle.write_archive(job, record.archive_path)
                restart_count = supervisor.run_job(job, record)
                # Without the marker, a repeated launch only creates a machine unnecessarily.
                with contextlib.suppress(GcloudError):
                    gcloud.run_command(outcomes.build_marker_command(config, job))
            log(f"The job is done. Its results are in {config.out}.")
            supervisor.delete_machine()
        summary |= {"state": "done", "out": config.out, "restarts": restart_count}
    return summary


def plan_commands(launch_path: Path) -> Summary:
    """Returns the job's use of the machine and the mutating commands of `run_job`, in order.

    It does not call gcloud.
    """
    record = LaunchRecord(launch_path)
    config, job, usage = _read_launch(launch_path)
    machine = make_machine(config)
    workers = make_workers(machine, machine.predict_worker_names())
    deadline = Deadline.from_hours(config.max_hours)
    commands = list(machine.build_create_commands(deadline, record.script_path).values())
    for worker in workers:
        commands += worker.build_upload_commands(record.archive_path)
        commands.append(worker.build_start_command(Task.SETUP, job))
    commands += [worker.build_start_command(Task.JOB, job) for worker in workers]
    commands.append(outcomes.build_marker_command(config, job))
    commands += [spec.delete_command for spec in reversed(machine.resource_specs)]
    return {
        "machine": str(machine),
        "spot": config.spot,
        "hosts": config.hosts,
        "chips": config.chips,
        **usage,
        "max_hours": config.max_hours,
        "max_chip_hours": config.max_hours * config.chips,
        "enforced_by": "google" if machine.has_termination_time else "machine",
        "enforcement": watchdog.describe_enforcement(machine),
        "out": config.out,
        "inputs": list(job.inputs),
        "input_bytes": sum(map(len, job.inputs.values())),
        "commands": [shlex.join(command) for command in commands if command],
    }


def query_status(launch_path: Path) -> Summary:
    """Returns the machine's status, and each worker's task state and log tail."""
    record = LaunchRecord(launch_path)
    with track_billing(record) as summary:
        machine = record.resolve_machine()
        status = machine.fetch_status()
        task_statuses = map_workers(_poll_current_task, make_workers(machine, status.worker_names))
        workers = [
            {"state": str(state), "log": output.splitlines()[-_LOG_TAIL_LINES:]}
            for state, output in task_statuses
        ]
        summary |= {"state": status.detail, "out": machine.config.out, "workers": workers}
    return summary


def delete_machine(launch_path: Path, log: Callable[[str], None]) -> Summary:
    """Stops the job, which saves a checkpoint, and deletes the machine."""
    record = LaunchRecord(launch_path)
    with track_billing(record) as summary:
        machine = record.resolve_machine()
        with record.acquire_lock(), signals.catch_stop_signals() as stop_event:
            supervisor = Supervisor(machine, log, stop_event)
            supervisor.stop_job(machine.fetch_status())
            supervisor.delete_machine()
        summary |= {"state": "absent", "out": machine.config.out}
    return summary


def _poll_current_task(worker: Worker) -> TaskStatus:
    job_status = worker.poll_task(Task.JOB)
    if job_status.state != TaskState.NEW:
        return job_status
    return TaskStatus("setting up", worker.poll_task(Task.SETUP).output)


def _read_launch(launch_path: Path) -> tuple[LaunchConfig, CloudJob, Summary]:
    """Returns the validated config, its job, and that job's use of the slice."""
    config = LaunchConfig.from_file(launch_path)
    config.check_create_flags()
    job, workload = package_job(config, launch_path.parent)
    return config, job, sizing.check_workload(workload, config)._asdict()
