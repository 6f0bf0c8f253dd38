"""The three ways to provision a TPU: a queued resource, an instance, and an instance group.

Every resource's description is its launch's owner tag, followed by its deadline. A resource without
that tag is never modified.
"""

import abc
import enum
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxtransfer.cloud import gcloud
from jaxtransfer.cloud.deadline import Deadline, format_time
from jaxtransfer.cloud.gcloud import Command
from jaxtransfer.config.launch import LaunchConfig

type Resource = dict[str, Any]
"""One item of the JSON output of a `list` command."""

_QUEUED_RESOURCE = "queued resource"
_TPU_NODE = "TPU node"
_INSTANCE = "instance"
_INSTANCE_GROUP = "instance group"
_ABSENT = "absent"
_DEADLINE_SEPARATOR = " deadline="
_CAPACITY_ERROR_CODES = (8, 13, 14)  # RESOURCE_EXHAUSTED, INTERNAL and UNAVAILABLE.
# Without these, ssh waits for TCP's timeouts, and `tpu-vm ssh` tries ten times.
_SSH_OPTIONS = ("-oConnectTimeout=10", "-oServerAliveInterval=20")


class Phase(enum.Enum):
    ABSENT = enum.auto()
    PENDING = enum.auto()
    READY = enum.auto()
    TERMINATED = enum.auto()
    """Preempted or stopped. The machine can be replaced."""
    NO_CAPACITY = enum.auto()
    """The request failed, and may succeed later."""
    REJECTED = enum.auto()
    """The request failed, and would fail again."""


class MachineStatus(NamedTuple):
    phase: Phase
    detail: str
    """The state or the error message from Google Cloud."""
    worker_names: Sequence[str] = ()
    """The names for ssh, in a stable order. Empty unless the phase is `READY`."""


class ResourceSpec(NamedTuple):
    """The commands for one of a machine's resources.

    A resource that is created and deleted with another has only `list_command`.
    """

    kind: str
    list_command: Command
    create_command: Command = ()
    delete_command: Command = ()
    configures_hosts: bool = False
    """Whether `create_command` takes the startup script and the time limit."""


class ResourceListing(NamedTuple):
    """The existing resources that have the launch's name."""

    owned: dict[str, Resource]
    """Those with the launch's owner tag, by kind."""
    name_conflicts: list[str]
    """The kinds of the others."""

    @property
    def deadline(self) -> Deadline | None:
        """None if no resource exists, or if version 0.3 created them."""
        for resource in self.owned.values():
            if timestamp := _get_description(resource).partition(_DEADLINE_SEPARATOR)[2]:
                return Deadline(int(timestamp))
        return None


class Machine(abc.ABC):
    """A TPU VM or pod, which may or may not exist."""

    _ssh_command_group = "compute"

    def __init__(self, config: LaunchConfig) -> None:
        self.config = config
        self.owner_tag = _compute_owner_tag(config)
        self._zone_flag = f"--zone={config.zone}"
        self.resource_specs = self._build_resource_specs()
        """In order of creation."""

    def __str__(self) -> str:
        config = self.config
        return f"{config.name} ({config.accelerator} in {config.zone}, project {config.project})"

    @property
    def is_deleted_on_preemption(self) -> bool:
        return False

    @property
    def has_termination_time(self) -> bool:
        """Whether Google Cloud deletes the hosts at the deadline."""
        return False

    @property
    def delete_hosts_command(self) -> Command:
        """The command that ends the billing. Any remaining resource is free."""
        return [spec.delete_command for spec in self.resource_specs if spec.delete_command][-1]

    def build_create_commands(self, deadline: Deadline, script_path: Path) -> dict[str, Command]:
        """Returns the commands by kind of resource, in order. `script_path` runs at each boot."""
        description_flag = (
            f"--description={self.owner_tag}{_DEADLINE_SEPARATOR}{deadline.timestamp}"
        )
        host_flags = [
            f"--metadata-from-file=startup-script={script_path}",
            *self._build_deadline_flags(deadline),
        ]
        return {
            spec.kind: [
                *spec.create_command,
                description_flag,
                *(host_flags if spec.configures_hosts else ()),
            ]
            for spec in self.resource_specs
            if spec.create_command
        }

    def list_resources(self) -> ResourceListing:
        resources = {
            spec.kind: resource
            for spec in self.resource_specs
            for resource in gcloud.run_list_command(spec.list_command)
            if _get_basename(resource["name"]) == self.config.name
            and _get_basename(resource.get("region", self.config.region)) == self.config.region
        }
        owned = {
            kind: resource
            for kind, resource in resources.items()
            if _get_description(resource).partition(_DEADLINE_SEPARATOR)[0] == self.owner_tag
        }
        return ResourceListing(owned, [kind for kind in resources if kind not in owned])

    def fetch_status(self) -> MachineStatus:
        return self.get_status(self.list_resources().owned)

    @abc.abstractmethod
    def get_status(self, resources: dict[str, Resource]) -> MachineStatus:
        """Returns the status for the owned `resources` from `list_resources`."""

    @abc.abstractmethod
    def predict_worker_names(self) -> list[str]:
        """Returns the workers' names, with placeholders for any that Google Cloud assigns."""

    def build_ssh_command(self, worker_name: str, script: str) -> Command:
        host, flags = self._get_ssh_target(worker_name)
        flags += [f"--ssh-flag={option}" for option in _SSH_OPTIONS]
        subcommand = f"{self._ssh_command_group} ssh"
        return gcloud.build_command(self.config, subcommand, host, *flags, f"--command={script}")

    def build_scp_command(self, worker_name: str, path: str) -> Command:
        """Returns the command that copies `path` into the worker's home directory."""
        host, flags = self._get_ssh_target(worker_name)
        flags += [f"--scp-flag={option}" for option in _SSH_OPTIONS]
        subcommand = f"{self._ssh_command_group} scp"
        return gcloud.build_command(self.config, subcommand, path, f"{host}:", *flags)

    @abc.abstractmethod
    def _build_resource_specs(self) -> list[ResourceSpec]: ...

    def _build_deadline_flags(self, deadline: Deadline) -> list[str]:
        return [f"--termination-time={deadline}"] if self.has_termination_time else []

    def _get_ssh_target(self, worker_name: str) -> tuple[str, list[str]]:
        """Returns the host and the flags for ssh and scp."""
        return worker_name, [*self.config.ssh_flags, self._zone_flag]

    def _build_list_command(self, command_group: str, *flags: str) -> Command:
        subcommand = f"compute {command_group} list"
        name_filter = f"--filter=name~{self.config.name}"
        return gcloud.build_command(self.config, subcommand, *flags, name_filter)

    def _build_resource_command(self, subcommand: str, *flags: str) -> Command:
        return gcloud.build_command(self.config, f"compute {subcommand}", self.config.name, *flags)


class QueuedResource(Machine):
    """A request to the Cloud TPU API, which creates a node of any size once it has capacity."""

    _ssh_command_group = "compute tpus tpu-vm"

    def get_status(self, resources: dict[str, Resource]) -> MachineStatus:
        request = resources.get(_QUEUED_RESOURCE, {}).get("state", {"state": _ABSENT})
        request_state = request["state"]
        node_state = resources.get(_TPU_NODE, {}).get("state", _ABSENT)
        if request_state in (_ABSENT, "DELETING"):
            return MachineStatus(Phase.ABSENT, request_state)
        if request_state == "FAILED":
            error = request.get("failedData", {}).get("error", {})
            is_transient = error.get("code") in _CAPACITY_ERROR_CODES
            phase = Phase.NO_CAPACITY if is_transient else Phase.REJECTED
            return MachineStatus(phase, error.get("message", request_state))
        if request_state in ("SUSPENDING", "SUSPENDED"):
            phase = Phase.ABSENT if request.get("stateInitiator") == "USER" else Phase.TERMINATED
            return MachineStatus(phase, request_state)
        if request_state != "ACTIVE":
            return MachineStatus(Phase.PENDING, request_state)
        if node_state == "READY":
            return MachineStatus(Phase.READY, request_state, self.predict_worker_names())
        if node_state in ("PREEMPTED", "TERMINATED", "STOPPED"):
            return MachineStatus(Phase.TERMINATED, node_state)
        return MachineStatus(Phase.PENDING, node_state)

    def predict_worker_names(self) -> list[str]:
        return [str(index) for index in range(self.config.hosts)]

    def _build_resource_specs(self) -> list[ResourceSpec]:
        command_group = "tpus queued-resources"
        flags = [
            f"--runtime-version={self.config.generation.runtime_version}",
            *self.config.create_flags,
            f"--accelerator-type={self.config.accelerator}",
            f"--node-id={self.config.name}",
        ]
        if self.config.spot:
            flags.append("--spot")
        request = ResourceSpec(
            _QUEUED_RESOURCE,
            self._build_list_command(command_group, self._zone_flag),
            self._build_resource_command(f"{command_group} create", *flags, self._zone_flag),
            self._build_resource_command(f"{command_group} delete", "--force", self._zone_flag),
            configures_hosts=True,
        )
        node = ResourceSpec(_TPU_NODE, self._build_list_command("tpus tpu-vm", self._zone_flag))
        return [request, node]

    def _build_deadline_flags(self, deadline: Deadline) -> list[str]:
        # This only expires a request that is still queued. The API limits no node's run time.
        return [f"--valid-until-time={format_time(deadline.stop_time)}"]

    def _get_ssh_target(self, worker_name: str) -> tuple[str, list[str]]:
        # One worker per command: --worker=all needs an ssh-agent, and interleaves the output.
        flags = [*self.config.ssh_flags, f"--worker={worker_name}", self._zone_flag]
        return self.config.name, flags


class Instance(Machine):
    """A single host on Compute Engine."""

    @property
    def is_deleted_on_preemption(self) -> bool:
        return self.config.spot

    @property
    def has_termination_time(self) -> bool:
        return True

    def get_status(self, resources: dict[str, Resource]) -> MachineStatus:
        if _INSTANCE not in resources:
            return MachineStatus(Phase.ABSENT, _ABSENT)
        return _combine_instance_states({self.config.name: resources[_INSTANCE]["status"]}, 1)

    def predict_worker_names(self) -> list[str]:
        return [self.config.name]

    def _build_resource_specs(self) -> list[ResourceSpec]:
        flags = _build_instance_flags(self.config, self.has_termination_time)
        instance = ResourceSpec(
            _INSTANCE,
            self._build_list_command("instances", f"--zones={self.config.zone}"),
            self._build_resource_command("instances create", *flags, self._zone_flag),
            self._build_resource_command("instances delete", self._zone_flag),
            configures_hosts=True,
        )
        return [instance]


class InstanceGroup(Machine):
    """A pod on Compute Engine: a managed instance group whose hosts are allocated together."""

    @property
    def has_termination_time(self) -> bool:
        # In a group, a time limit needs the termination action DELETE, and spot hosts need STOP.
        return not self.config.spot

    def get_status(self, resources: dict[str, Resource]) -> MachineStatus:
        if _INSTANCE_GROUP not in resources:
            return MachineStatus(Phase.ABSENT, _ABSENT)
        members = gcloud.run_list_command(
            self._build_resource_command("instance-groups managed list-instances", self._zone_flag)
        )
        states = {member["name"]: _get_member_state(member) for member in members}
        status = _combine_instance_states(states, self.config.hosts)
        operation = resources[_INSTANCE_GROUP].get("status", {}).get("bulkInstanceOperation", {})
        errors = operation.get("lastProgressCheck", {}).get("error", {}).get("errors")
        if errors and status.phase is Phase.PENDING:
            return MachineStatus(Phase.PENDING, errors[0]["message"])
        return status

    def predict_worker_names(self) -> list[str]:
        return [f"{self.config.name}-HOST{index}" for index in range(self.config.hosts)]

    def _build_resource_specs(self) -> list[ResourceSpec]:
        config = self.config
        region_flag = f"--region={config.region}"
        instance_flags = _build_instance_flags(config, self.has_termination_time)
        template = ResourceSpec(
            "instance template",
            self._build_list_command("instance-templates", "--global"),
            self._build_resource_command("instance-templates create", *instance_flags),
            self._build_resource_command("instance-templates delete", "--global"),
            configures_hosts=True,
        )
        policy = ResourceSpec(
            "workload policy",
            self._build_list_command("resource-policies"),
            self._build_resource_command(
                "resource-policies create workload-policy",
                "--type=HIGH_THROUGHPUT",
                f"--accelerator-topology={config.topology}",
                region_flag,
            ),
            self._build_resource_command("resource-policies delete", region_flag),
        )
        region_path = f"projects/{config.project}/regions/{config.region}"
        group = ResourceSpec(
            _INSTANCE_GROUP,
            self._build_list_command("instance-groups managed", f"--zones={config.zone}"),
            self._build_resource_command(
                "instance-groups managed create",
                f"--size={config.hosts}",
                "--target-size-policy-mode=bulk",
                f"--template={config.name}",
                f"--workload-policy={region_path}/resourcePolicies/{config.name}",
                "--default-action-on-vm-failure=do-nothing",
                self._zone_flag,
            ),
            self._build_resource_command("instance-groups managed delete", self._zone_flag),
        )
        return [template, policy, group]


def make_machine(config: LaunchConfig) -> Machine:
    if config.is_queued:
        return QueuedResource(config)
    return Instance(config) if config.hosts == 1 else InstanceGroup(config)


def _compute_owner_tag(config: LaunchConfig) -> str:
    """Returns a hash of the machine's settings. Existing resources store it, so it is stable."""
    identity = (
        config.project,
        config.zone,
        config.name,
        config.accelerator,
        config.is_queued,
        config.spot,
        config.out,
    )
    return f"jaxtransfer-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


def _build_instance_flags(config: LaunchConfig, has_termination_time: bool) -> list[str]:
    """Puts `create_flags` after the defaults that they may override: gcloud uses the last value."""
    generation = config.generation
    flags = [
        "--image-project=ubuntu-os-accelerator-images",
        f"--image-family={generation.image_family}",
        "--boot-disk-size=100GB",
        "--scopes=cloud-platform",  # The default scopes cannot write to a bucket.
        *config.create_flags,
        f"--machine-type={generation.machine_series}-{config.chips_per_host}t",
        "--maintenance-policy=TERMINATE",
        f"--instance-termination-action={'DELETE' if has_termination_time else 'STOP'}",
    ]
    if config.spot:
        flags.append("--provisioning-model=SPOT")
    return flags


def _get_member_state(member: Resource) -> str:
    # While the group applies an action to an instance, `instanceStatus` is stale or missing.
    if member["currentAction"] != "NONE":
        return member["currentAction"]
    return member.get("instanceStatus", "STOPPED")


def _combine_instance_states(states: dict[str, str], host_count: int) -> MachineStatus:
    """Returns the machine's status for `states`, which is keyed by instance name."""
    distinct_states = set(states.values())
    detail = ", ".join(sorted(distinct_states)) or "no hosts yet"
    if distinct_states & {"TERMINATED", "STOPPED", "SUSPENDED"}:
        return MachineStatus(Phase.TERMINATED, detail)
    if distinct_states == {"RUNNING"} and len(states) == host_count:
        return MachineStatus(Phase.READY, detail, sorted(states))
    return MachineStatus(Phase.PENDING, detail)


def _get_basename(resource_path: str) -> str:
    return resource_path.rpartition("/")[2]


def _get_description(resource: Resource) -> str:
    if "tpu" in resource:  # A queued resource stores the description in its node spec.
        resource = resource["tpu"]["nodeSpec"][0]["node"]
    return resource.get("description") or ""
