"""The `launch` command: its dry run, reattachment, deletion and billing messages."""

import re
import shlex
import signal
import subprocess

import pytest

from jaxtransfer import cli
from jaxtransfer.cloud import gcloud
from jaxtransfer.cloud.launch_record import LaunchRecord
from jaxtransfer.storage import files
from jaxtransfer.workflows import launching
from tests.cloud import fake_gcloud
from tests.cloud.harness import BILLED, NOT_BILLED, REPOSITORY_ROOT, parametrize_machine_types

READ_ONLY_COMMAND = re.compile(r" (cat|list|ls|list-instances) |worker.sh show|jaxtransfer-digest")


@parametrize_machine_types
@pytest.mark.parametrize("spot", [True, False])
def test_launch_runs_commands_of_dry_run(harness, accelerator, host_count, spot):
    harness.write_launch_file(accelerator=accelerator, spot=spot)
    lines = harness.run_launch("--dry-run")["commands"]
    planned = [shlex.split(line.replace("HOST", "x")) for line in lines]
    assert harness.cloud.calls == []
    assert not (harness.directory / "state").exists()
    assert ("spot" in str(planned[0]).lower()) == spot

    result = harness.run_launch()

    calls = harness.cloud.calls
    assert [call for call in calls if not READ_ONLY_COMMAND.search(" ".join(call))] == planned
    assert (result["state"], result["billed"]) == ("done", [])
    assert harness.cloud.list_resources() == []
    expected = ["train", "Pong", "--config=settings.toml", "--out=gs://my-bucket/pong"]
    if host_count > 1:
        expected.append("--distributed")
    assert harness.read_job_arguments() == [expected] * host_count
    assert harness.stderr.count("started on") == host_count


def test_launch_skips_finished_job_until_budget_increases(harness):
    harness.run_launch()
    assert harness.run_launch()["state"] == "done"
    assert harness.cloud.count_calls("create") == 1
    harness.write_launch_file(train={"game": "Pong", "steps": 1e9})
    harness.run_launch()
    assert harness.cloud.count_calls("create") == 2


def test_launch_quotes_shell_metacharacters(harness):
    out = (
        'gs://my-bucket/it\'s  "a" $(mkdir $TEST_DIRECTORY/a); `mkdir $TEST_DIRECTORY/b` & \\ é !x'
    )
    harness.write_launch_file(
        out=out, create_flags=["--network=a b;'c"], ssh_flags=["--ssh-key-file=/a b"]
    )
    harness.run_launch()
    count_calls = harness.cloud.count_calls
    assert harness.read_job_arguments()[0][-1] == f"--out={out}"
    assert count_calls("--network=a b;'c") == 1
    assert count_calls("--ssh-key-file=/a b") == count_calls("ssh") + count_calls("scp")


@parametrize_machine_types
def test_launch_shows_billing_on_sigint_and_reattaches(harness, accelerator, host_count):
    harness.write_launch_file(accelerator=accelerator)
    error = harness.launch_and_interrupt(host_count)
    assert f"{BILLED}: pong ({accelerator} in us-east5-b" in error
    delete_command = shlex.split(error.rpartition(": ")[2])
    assert delete_command == ["jaxtransfer", "launch", str(harness.launch_path), "--delete"]
    status = harness.run_launch("--status")
    assert [worker["state"] for worker in status["workers"]] == ["running"] * host_count
    assert [machine["name"] for machine in status["billed"]] == ["pong"]

    call_counts = [harness.cloud.count_calls(verb) for verb in ("create", "scp")]
    harness.unblock_job()
    assert harness.run_launch()["billed"] == []
    assert [harness.cloud.count_calls(verb) for verb in ("create", "scp")] == call_counts
    assert harness.stderr.count("started on") == harness.stderr.count("all done") == host_count


def test_launch_shows_billing_on_sigterm_while_queued(harness):
    def terminate_on_create(subcommand):
        if "create" in subcommand:
            signal.raise_signal(signal.SIGTERM)

    harness.cloud.pending_states = ["WAITING_FOR_RESOURCES"] * 9
    harness.cloud.before_command = terminate_on_create
    error = harness.run_failing_launch(expected_status=75)
    assert re.search(f"{BILLED}.*WAITING_FOR_RESOURCES", error)


def test_launch_shows_billing_on_unexpected_exception(harness):
    harness.call_when_running(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError, match=BILLED):
        launching.launch(harness.launch_path)


def test_delete_checkpoints_job_even_if_launch_file_is_invalid(harness):
    harness.launch_and_interrupt()
    harness.launch_path.write_text("no longer a launch file")
    assert BILLED in harness.run_failing_launch(expected_status=2)
    assert harness.run_launch("--delete")["billing"] == NOT_BILLED
    assert (harness.directory / "checkpoints").read_text() == "saved\n"
    assert harness.cloud.list_resources() == []


@pytest.mark.parametrize(
    "overrides",
    [{"zone": "us-west4-a"}, {"accelerator": "v6e-4"}, {"train": {"game": "Pong", "seed": 1}}],
)
def test_launch_rejects_edited_file_while_machine_exists(harness, overrides):
    harness.launch_and_interrupt()
    harness.write_launch_file(**overrides)
    error = harness.run_failing_launch(expected_status=2)
    assert re.search(f"changed.*\n{BILLED}: pong .v5litepod-4 in us-east5-b", error)
    assert (harness.cloud.count_calls("create"), harness.cloud.count_calls("delete")) == (1, 0)


def test_launch_rejects_concurrent_process(harness):
    with files.lock_directory(LaunchRecord(harness.launch_path).directory):
        for options in ([], ["--delete"]):
            error = harness.run_failing_launch(*options, expected_status=2)
            assert "Another process is supervising" in error


def test_dry_run_of_examples_gives_valid_commands(harness):
    manual = (REPOSITORY_ROOT / "docs/cloud.md").read_text()
    (example,) = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    harness.launch_path.write_text(example)
    example_paths = [REPOSITORY_ROOT / f"launch/{name}.toml" for name in ("run", "pod", "sweep")]
    for path in [harness.launch_path, *example_paths]:
        lines = launching.plan_launch(path)["commands"]
        commands = [fake_gcloud.parse_command(shlex.split(line)) for line in lines]
        assert commands[0].subcommand.endswith(" create")
        assert commands[-1].subcommand.endswith(" delete")


def test_status_text_ends_with_billing(harness, capsys):
    harness.launch_and_interrupt()
    assert cli.run(["launch", str(harness.launch_path), "--status"]) == 0
    assert re.search(f"Worker 0: running\n(.*\n)*{BILLED}.*\n$", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("script", "expected_status", "message"),
    [
        (None, 2, "gcloud is not on the PATH"),
        ("echo 'ERROR: Run gcloud auth login.' >&2; exit 1", 2, "gcloud auth login"),
        ("[[ $1 == storage ]] || echo 'Some requests did not succeed.' >&2", 1, "may still be"),
    ],
)
def test_launch_explains_gcloud_process_failure(
    harness, bin_directory, monkeypatch, script, expected_status, message
):
    monkeypatch.setattr(gcloud, "subprocess", subprocess)
    if script:
        (bin_directory / "gcloud").write_text(f"#!/usr/bin/env bash\n{script}")
        (bin_directory / "gcloud").chmod(0o755)
    assert message in harness.run_failing_launch(expected_status=expected_status)
