"""Runs `jaxtransfer launch` from the command line to the workers' shells, against a fake gcloud."""

import fcntl
import itertools
import json
import math
import signal
from pathlib import Path

import pytest

from jaxtransfer import cli
from jaxtransfer.config import tables
from tests.cloud import fake_gcloud

REPOSITORY_ROOT = Path(__file__).parents[2]
NOT_BILLED = "No machine of this launch is billed."
BILLED = "Still billed, or billed once it starts"

FAKE_SETUP_SCRIPT = """
[[ ! -e $TEST_DIRECTORY/fail_setup ]] || { echo "No space left on device"; exit 1; }
echo "${@:2}" >setup_arguments
mkdir -p env/bin && cp "$TEST_DIRECTORY/jaxtransfer" env/bin/ && chmod +x env/bin/jaxtransfer
"""
# The workers' `jaxtransfer`. It records its arguments and files, then runs the test's job script.
_FAKE_PROGRAM = """#!/usr/bin/env bash
trap 'echo saved >>"$TEST_DIRECTORY/checkpoints"; exit 75' TERM
worker=${HOME##*/}
printf '%s\\0' "$@" >"$TEST_DIRECTORY/arguments/$worker"
echo "$PYTHONPATH" >python_path
cp -r . "$TEST_DIRECTORY/uploads/$worker"
echo "started on $worker"
source "$TEST_DIRECTORY/job_script"
"""
# `read` from an empty pipe sleeps without starting a process.
BLOCKING_SCRIPT = (
    "exec 7<> <(:); while [[ ! -e $TEST_DIRECTORY/unblock ]]; do read -t 0.01 -u 7; done; "
    'echo "all done"'
)

parametrize_machine_types = pytest.mark.parametrize(
    ("accelerator", "host_count"), [("v4-16", 2), ("v6e-4", 1), ("v5p-16", 2)]
)


class LauncherKilled(BaseException):
    """Ends the launcher with no further gcloud command, as SIGKILL would."""


def kill_launcher():
    raise LauncherKilled


class LaunchHarness:
    """A launch file, a fake cloud, and a scripted job, all in `directory`."""

    def __init__(self, directory, capsys):
        self.directory = directory
        self.cloud = fake_gcloud.FakeCloud(directory)
        self.launch_path = directory / "my launch.toml"
        self.stderr = ""
        """Of the last `run_launch`."""
        self._capsys = capsys
        (directory / "arguments").mkdir()
        (directory / "uploads").mkdir()
        (directory / "jaxtransfer").write_text(_FAKE_PROGRAM)
        self.set_job_script("true")
        self.write_launch_file()

    def write_launch_file(self, **overrides):
        table = {
            "name": "pong",
            "project": "my-project",
            "zone": "us-east5-b",
            "spot": True,
            "accelerator": "v5e-4",
            "out": "gs://my-bucket/pong",
        }
        if "study" not in overrides:
            table["train"] = {"game": "Pong"}
        self.launch_path.write_text(tables.dump_toml(table | overrides))

    def set_job_script(self, script):
        (self.directory / "job_script").write_text(script)

    def run_launch(self, *options, expected_status=0):
        """Returns the command's JSON output."""
        status = cli.run(["launch", str(self.launch_path), "--json", *options])
        stdout, self.stderr = self._capsys.readouterr()
        assert status == expected_status, self.stderr
        return json.loads(stdout)

    def run_failing_launch(self, *options, expected_status):
        """Returns the command's error message."""
        return self.run_launch(*options, expected_status=expected_status)["error"]

    def read_job_arguments(self):
        """Returns the arguments that each worker's job received."""
        paths = sorted((self.directory / "arguments").iterdir())
        return [path.read_text().split("\0")[:-1] for path in paths]

    def call_when_running(self, *callbacks, host_count=1, script=BLOCKING_SCRIPT):
        """Blocks the job, and calls `callbacks` at the first status query after it has started."""

        def call_if_running(subcommand):
            started_count = len(list(self.directory.glob("uploads/*")))
            if subcommand.endswith("list") and started_count == host_count:
                self.cloud.before_command = lambda _: None
                for callback in callbacks:
                    callback()

        self.set_job_script(script)
        self.cloud.before_command = call_if_running

    def unblock_job(self):
        (self.directory / "unblock").touch()

    def finish_job(self):
        """Unblocks the job, and waits until it has exited on every host."""
        self.unblock_job()
        for name in self.cloud.hosts:
            self.wait_for_exit(name)

    def wait_for_exit(self, host_name):
        with (self.cloud.hosts[host_name].job_directory / "job.lock").open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH)

    def launch_until_killed(self):
        with pytest.raises(LauncherKilled):
            self.run_launch()
        self.cloud.before_command = lambda _: None

    def launch_and_interrupt(self, host_count=1):
        """Sends SIGINT once the job is running, and returns the error message."""
        self.call_when_running(lambda: signal.raise_signal(signal.SIGINT), host_count=host_count)
        return self.run_failing_launch(expected_status=75)

    def fail_commands(self, suffix, message, count=math.inf):
        """Fails the next `count` gcloud commands whose subcommand ends with `suffix`."""
        match_indices = itertools.count()

        def fail_if_matching(subcommand):
            if subcommand.endswith(suffix) and next(match_indices) < count:
                raise fake_gcloud.CommandError(message)

        self.cloud.before_command = fail_if_matching
