"""Builds the startup script with which a machine deletes itself. `watchdog.sh` is its body."""

import shlex
from pathlib import Path

from jaxtransfer.cloud import bundle, gcloud, outcomes
from jaxtransfer.cloud.deadline import Deadline
from jaxtransfer.cloud.machines import Machine, make_machine

BOOT_MINUTES = 30
"""A machine on which no task has started is deleted this long after it boots."""
IDLE_MINUTES = 10
"""A machine is deleted this long after the last task on any of its hosts has exited."""

_POLL_SECONDS = 60
_SCRIPT_BODY = Path(__file__).with_name("watchdog.sh")


def build_startup_script(machine: Machine, deadline: Deadline) -> str:
    config = machine.config
    missing_name = f"{machine.owner_tag}-probe"
    missing_machine = make_machine(config.model_copy(update={"name": missing_name}))
    commands = {
        "delete_command": machine.delete_hosts_command,
        "probe_command": missing_machine.delete_hosts_command,
        "copy_command": gcloud.build_command(config, "storage cp"),
        "cat_command": gcloud.build_command(config, "storage cat"),
    }
    values = {
        "deadline": deadline.timestamp,
        "stop_time": deadline.stop_time,
        "delete_time": deadline.delete_time,
        "boot_seconds": BOOT_MINUTES * 60,
        "idle_seconds": IDLE_MINUTES * 60,
        "poll_seconds": _POLL_SECONDS,
        "job_directory": bundle.JOB_DIRECTORY,
        "heartbeat_url": outcomes.get_heartbeat_url(config),
    }
    lines = [
        "#!/bin/bash",
        *(f"{name}=({shlex.join(command)})" for name, command in commands.items()),
        *(f"{name}={shlex.quote(str(value))}" for name, value in values.items()),
        _SCRIPT_BODY.read_text(),
    ]
    return "\n".join(lines)


def describe_enforcement(machine: Machine) -> str:
    """Returns what ends the billing if the launcher is not running."""
    max_hours = f"max_hours={machine.config.max_hours:g}"
    idle_limits = (
        f"{IDLE_MINUTES} minutes after the job ends, or {BOOT_MINUTES} minutes after it boots if "
        "no job arrives"
    )
    if machine.has_termination_time:
        return (
            f"Google Cloud deletes the machine at {max_hours}. It deletes itself earlier: "
            f"{idle_limits}."
        )
    text = (
        f"Google Cloud cannot enforce {max_hours} on this kind of machine. Only the machine does: "
        f"it deletes itself by then, {idle_limits}. If its service account may not delete it, "
        "it is billed until this command does, so keep the command running until the setup ends."
    )
    if not machine.config.is_queued:
        text += (
            " Preempted hosts are stopped, and their boot disks are billed until this command or "
            "--delete deletes them."
        )
    return text
