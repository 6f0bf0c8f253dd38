"""An in-memory Google Cloud with its own clock. ssh and startup scripts run in real shells.

`_COMMAND_SPECS` lists flags of the GA commands as gcloud 588.0.0 defines them. `=` marks one that
takes a value, followed by any choices. `!` marks one that gcloud would prompt for or infer.
"""

import datetime
import fnmatch
import json
import re
import shutil
import subprocess
import threading
from pathlib import Path
from typing import NamedTuple

from tests.cloud.fake_hosts import FakeHost

START_TIME = 1_800_000_000
"""2027-01-15T08:00:00Z."""

# The resource kinds, named by their command groups.
QUEUED_RESOURCE = "compute tpus queued-resources"
NODE = "compute tpus tpu-vm"
INSTANCE = "compute instances"
TEMPLATE = "compute instance-templates"
POLICY = "compute resource-policies"
GROUP = "compute instance-groups managed"

_INSTANCE_FLAGS = (
    "boot-disk-size= description= image-family= image-project= labels= machine-type= network= "
    "instance-termination-action=DELETE|STOP maintenance-policy=MIGRATE|TERMINATE no-address "
    "provisioning-model=FLEX_START|RESERVATION_BOUND|SPOT|STANDARD scopes= service-account= "
    "subnet= metadata-from-file= termination-time="
)
_TCP_TIMEOUT_SECONDS = 127  # Linux's, for a connection whose packets a firewall drops.
_LIST_FLAGS = "filter= limit="
_SSH_FLAGS = "!zone= internal-ip plain ssh-key-file="
_COMMAND_SPECS = {  # The number of positional arguments, and the flags.
    f"{QUEUED_RESOURCE} create": (
        1,
        "!accelerator-type= !node-id= !runtime-version= !zone= async description= internal-ips "
        "labels= metadata-from-file= network= reserved scopes= service-account= spot "
        "valid-until-time=",
    ),
    f"{QUEUED_RESOURCE} delete": (1, "!zone= async force"),
    f"{QUEUED_RESOURCE} list": (0, f"!zone= {_LIST_FLAGS}"),
    "compute tpus tpu-vm list": (0, f"!zone= {_LIST_FLAGS}"),
    "compute tpus tpu-vm ssh": (1, f"{_SSH_FLAGS} command= ssh-flag= worker="),
    "compute tpus tpu-vm scp": (2, f"{_SSH_FLAGS} recurse scp-flag= worker="),
    "compute instances create": (1, f"!zone= async {_INSTANCE_FLAGS}"),
    "compute instances delete": (1, "!zone="),
    "compute instances list": (0, f"zones= {_LIST_FLAGS}"),
    "compute instance-templates create": (1, _INSTANCE_FLAGS),
    "compute instance-templates delete": (1, "global region="),
    "compute instance-templates list": (0, f"global regions= {_LIST_FLAGS}"),
    "compute resource-policies create workload-policy": (
        1,
        "!region= !type=HIGH_AVAILABILITY|HIGH_THROUGHPUT accelerator-topology= description=",
    ),
    "compute resource-policies delete": (1, "!region="),
    "compute resource-policies list": (0, _LIST_FLAGS),
    f"{GROUP} create": (
        1,
        "!size= !template= !zone= default-action-on-vm-failure=do-nothing|repair description= "
        "target-size-policy-mode=bulk|individual workload-policy=",
    ),
    f"{GROUP} delete": (1, "!zone="),
    f"{GROUP} list": (0, f"zones= {_LIST_FLAGS}"),
    f"{GROUP} list-instances": (1, f"!zone= {_LIST_FLAGS}"),
    "compute ssh": (1, f"{_SSH_FLAGS} command= ssh-flag= tunnel-through-iap"),
    "compute scp": (2, f"{_SSH_FLAGS} recurse scp-flag= tunnel-through-iap"),
    "storage cat": (1, "display-url"),
    "storage cp": (2, "no-clobber"),
    "storage ls": (1, "long"),
}
_GLOBAL_FLAGS = "!project= !quiet format=json"


class ParsedCommand(NamedTuple):
    subcommand: str
    positionals: list[str]
    flags: dict[str, str]


def parse_command(command):
    """Parses `command`, and asserts that gcloud would accept it."""
    assert command[0] == "gcloud"
    matches = [
        name for name in _COMMAND_SPECS if command[1 : 1 + len(name.split())] == name.split()
    ]
    assert matches, f"unknown command {command}"
    subcommand = matches[0]
    positionals = []
    flags = {}
    for argument in command[1 + len(subcommand.split()) :]:
        if argument.startswith("--"):
            name, _, value = argument.removeprefix("--").partition("=")
            is_repeated = name in ("ssh-flag", "scp-flag") and name in flags
            flags[name] = f"{flags[name]} {value}" if is_repeated else value
        else:
            positionals.append(argument)
    positional_count, flag_specs = _COMMAND_SPECS[subcommand]
    assert len(positionals) == positional_count, command
    value_patterns = {}
    for spec in f"{flag_specs} {_GLOBAL_FLAGS}".split():
        name, takes_value, choices = spec.lstrip("!").partition("=")
        value_patterns[name] = choices or (".+" if takes_value else "")
        assert name in flags or not spec.startswith("!"), f"--{name} is missing from {command}"
    for name, value in flags.items():
        assert name in value_patterns, f"{subcommand} has no --{name}"
        assert re.fullmatch(value_patterns[name], value), f"--{name} cannot be {value!r}"
    return ParsedCommand(subcommand, positionals, flags)


class CommandError(Exception):
    """Makes the gcloud command exit with status 1 and this message."""


def _parse_time(text):
    return datetime.datetime.fromisoformat(text).timestamp()


class FakeCloud:
    """Replaces the `subprocess` and `time` modules of `jaxtransfer.cloud`."""

    TimeoutExpired = subprocess.TimeoutExpired

    def __init__(self, directory):
        self.calls = []
        """The launcher's commands."""
        self.resources = {
            kind: {} for kind in (QUEUED_RESOURCE, NODE, INSTANCE, TEMPLATE, POLICY, GROUP)
        }
        self.pending_states = []
        """The next states of a queued resource, or errors of a group. Each query consumes one."""
        self.failure = {"code": 7, "message": "Permission denied on the subnetwork."}
        """The error of a queued resource in the state FAILED."""
        self.before_command = lambda subcommand: None
        """Called before each of the launcher's commands. It may raise `CommandError`."""
        self.is_firewalled = False
        self.can_hosts_delete = True
        self.hosts = {}
        self.objects = {}
        self.billed_seconds = 0
        """The time during which any host has existed."""
        self._now = START_TIME
        self._termination_time = None
        self._clock_lock = threading.RLock()
        self._hosts_directory = directory / "hosts"

    def time(self):
        return self._now

    monotonic = time

    def advance_time(self, seconds):
        """Runs the hosts' startup scripts and Google's time limit. The launcher does nothing."""
        with self._clock_lock:
            end_time = self._now + seconds
            while self.hosts:
                name, host = min(self.hosts.items(), key=lambda item: item[1].wake_time)
                event_time = min(host.wake_time, self._termination_time or end_time, end_time)
                self.billed_seconds += max(event_time - self._now, 0)
                self._now = max(event_time, self._now)
                if self._termination_time and self._now >= self._termination_time:
                    self._terminate_instances()
                elif host.wake_time <= self._now:
                    self.hosts[name].run_until_sleep(self._now, self._run_on_host)
                else:
                    break
            self._now = end_time

    def run(self, command, **_):
        parsed = parse_command(list(command))
        self.calls.append(list(command))
        try:
            self.before_command(parsed.subcommand)
            return subprocess.CompletedProcess(command, 0, self._execute_command(*parsed), "")
        except CommandError as error:
            return subprocess.CompletedProcess(command, 1, "", f"ERROR: (gcloud) {error}\n")

    def list_resources(self):
        return [(kind, name) for kind, resources in self.resources.items() for name in resources]

    def count_calls(self, argument):
        return sum(argument in call for call in self.calls)

    def preempt_machines(self):
        self.destroy_hosts()
        self.resources[NODE].clear()
        self.resources[INSTANCE].clear()
        for request in self.resources[QUEUED_RESOURCE].values():
            request["state"] = {"state": "SUSPENDING", "stateInitiator": "SERVICE"}
            self.pending_states = ["SUSPENDING", "SUSPENDING", "SUSPENDED"]
        for group in self.resources[GROUP].values():
            group["members"][-1]["instanceStatus"] = "TERMINATED"

    def destroy_hosts(self):
        while self.hosts:
            self.hosts.popitem()[1].destroy()

    def set_request_state(self, state):
        """Applies `state` to each queued resource, unless it has expired."""
        for name, request in self.resources[QUEUED_RESOURCE].items():
            flags = request.get("flags", {})
            is_queued = request["state"]["state"] != "ACTIVE"
            if is_queued and self._now >= _parse_time(flags["valid-until-time"]):
                state = "FAILED"
            request["state"]["state"] = state
            if state == "FAILED":
                request["state"]["failedData"] = {"error": self.failure}
            if state == "ACTIVE":
                node = request["tpu"]["nodeSpec"][0]["node"] | {"state": "READY"}
                self.resources[NODE][name] = node | {"name": f"projects/1/nodes/{name}"}
                family, _, count = flags["accelerator-type"].partition("-")
                is_pod = int(count) > 8
                host_count = int(count) // (8 if family in ("v4", "v5p") else 4) if is_pod else 1
                self._boot_hosts([f"{name}{index}" for index in range(host_count)], request)

    def delete_resource(self, kind, name, force):
        if name not in self.resources[kind]:
            raise CommandError(f"The resource '{name}' was not found")
        if kind == QUEUED_RESOURCE:
            state = self.resources[kind][name]["state"]["state"]
            if state in ("PROVISIONING", "SUSPENDING") or (state == "ACTIVE" and not force):
                raise CommandError(f"A queued resource cannot be deleted while it is {state}")
            self.resources[NODE].pop(name, None)
        if kind in (TEMPLATE, POLICY) and name in self.resources[GROUP]:
            raise CommandError("The resource is already being used by an instance group")
        del self.resources[kind][name]
        self.destroy_hosts()

    def _run_on_host(self, command):
        """Returns the exit status and the output of a command that uses the service account."""
        parsed = parse_command(command)
        if parsed.subcommand.endswith("delete") and not self.can_hosts_delete:
            return 1, "ERROR: (gcloud) PERMISSION_DENIED:\nThe caller does not have permission"
        try:
            return 0, self._execute_command(*parsed)
        except CommandError as error:
            return 1, f"ERROR: (gcloud) {error}"

    def _boot_hosts(self, names, resource):
        """Starts hosts with the startup script and the time limit of `resource`."""
        termination_time = resource["flags"].get("termination-time")
        self._termination_time = termination_time and _parse_time(termination_time)
        for name in names:
            self.hosts[name] = FakeHost(self._hosts_directory / name, resource["startup_script"])
        self.advance_time(0)

    def _terminate_instances(self):
        self.destroy_hosts()
        self.resources[INSTANCE].clear()
        for group in self.resources[GROUP].values():
            group["members"] = []

    def _execute_command(self, subcommand, positionals, flags):
        """Returns the standard output."""
        kind, _, verb = subcommand.removesuffix(" workload-policy").rpartition(" ")
        match verb:
            case "ssh":
                return self._run_script(self._connect_host(kind, positionals[0], flags), flags)
            case "scp":
                host = self._connect_host(kind, positionals[1].removesuffix(":"), flags)
                shutil.copy(positionals[0], host.home_directory)
            case "cp":
                source, url = positionals
                self.objects[url] = "" if source == "-" else Path(source).read_text()
            case "ls" | "cat":
                if not positionals[0].startswith("gs://my-bucket/"):
                    raise CommandError("The bucket was not found: 404.")
                if not (urls := fnmatch.filter(sorted(self.objects), positionals[0])):
                    raise CommandError("One or more URLs matched no objects.")
                return "".join(self.objects[url] if verb == "cat" else url for url in urls)
            case "create":
                self._create_resource(kind, positionals[0], flags)
            case "delete":
                self.delete_resource(kind, positionals[0], force="force" in flags)
            case "list":
                if kind == QUEUED_RESOURCE and self.resources[kind] and self.pending_states:
                    self.set_request_state(self.pending_states.pop(0))
                return json.dumps(self._filter_resources(kind, flags))
            case "list-instances":
                return json.dumps(self._list_members(self.resources[GROUP][positionals[0]]))
        return ""

    def _create_resource(self, kind, name, flags):
        if name in self.resources[kind]:
            raise CommandError(f"The resource '{name}' already exists")
        resource = {"name": name, "description": flags.get("description"), "flags": flags}
        if "metadata-from-file" in flags:
            script_path = flags["metadata-from-file"].removeprefix("startup-script=")
            resource["startup_script"] = Path(script_path).read_text()
        if "termination-time" in flags:
            assert flags["instance-termination-action"] == "DELETE"
        if kind == QUEUED_RESOURCE:
            node = {"description": resource.pop("description")}
            resource["name"] = f"projects/1/locations/{flags['zone']}/queuedResources/{name}"
            resource["tpu"] = {"nodeSpec": [{"nodeId": flags["node-id"], "node": node}]}
            resource["state"] = {"state": "ACCEPTED"}
            self.pending_states = self.pending_states or ["ACTIVE"]
        elif kind == INSTANCE:
            resource["status"] = "RUNNING"
        elif kind == POLICY:
            resource["region"] = f"projects/{flags['project']}/regions/{flags['region']}"
        elif kind == GROUP:
            policy_match = re.fullmatch(
                r"projects/.+/regions/.+/resourcePolicies/(.+)", flags["workload-policy"]
            )
            assert policy_match[1] in self.resources[POLICY]
            assert flags["template"] in self.resources[TEMPLATE]
            resource["members"] = [
                {"name": f"{name}-x{index}", "currentAction": "NONE", "instanceStatus": "RUNNING"}
                for index in range(int(flags["size"]))
            ]
        self.resources[kind][name] = resource
        if kind == INSTANCE:
            self._boot_hosts([name], resource)
        elif kind == GROUP:
            names = [member["name"] for member in resource["members"]]
            self._boot_hosts(names, self.resources[TEMPLATE][flags["template"]])

    def _filter_resources(self, kind, flags):
        zone = flags.get("zone", flags.get("zones"))
        name_pattern = flags["filter"].removeprefix("name~")
        return [
            resource
            for resource in self.resources[kind].values()
            if re.search(name_pattern, resource["name"])
            and resource.get("flags", {}).get("zone", zone) == zone
        ]

    def _list_members(self, group):
        members = group["members"]
        if self.pending_states:
            error = {"errors": [{"message": self.pending_states.pop(0)}]}
            group["status"] = {"bulkInstanceOperation": {"lastProgressCheck": {"error": error}}}
            return [{"name": member["name"], "currentAction": "CREATING"} for member in members]
        return members[::-1]  # The launcher must not depend on the order.

    def _connect_host(self, kind, name, flags):
        name += flags.get("worker", "")
        if self.is_firewalled and name in self.hosts:
            options = flags.get("ssh-flag", flags.get("scp-flag", ""))
            timeout = re.search(r"-oConnectTimeout=(\d+)", options)
            attempt_seconds = int(timeout[1]) if timeout else _TCP_TIMEOUT_SECONDS
            # `tpu-vm ssh` makes ten attempts, five seconds apart.
            self.advance_time(10 * (attempt_seconds + 5) if kind == NODE else attempt_seconds)
        if self.is_firewalled or name not in self.hosts:
            raise CommandError("[/usr/bin/ssh] exited with return code [255].")
        return self.hosts[name]

    def _run_script(self, host, flags):
        result = subprocess.run(
            ["bash", "-c", flags["command"]],
            cwd=host.home_directory,
            env=host.environment,
            capture_output=True,
            text=True,
            timeout=30,
        )
        if result.returncode:
            raise CommandError(result.stderr)
        return f"Welcome to Ubuntu.\n{result.stdout}"
