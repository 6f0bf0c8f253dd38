"""The bounds on billing. Each host runs its real startup script, on the fake cloud's clock."""

import re

import pytest

from jaxtransfer.cloud import watchdog
from jaxtransfer.cloud.machines import make_machine
from jaxtransfer.config.launch import LaunchConfig
from tests.cloud import fake_gcloud
from tests.cloud.harness import (
    BLOCKING_SCRIPT,
    NOT_BILLED,
    REPOSITORY_ROOT,
    kill_launcher,
    parametrize_machine_types,
)

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR
WATCHDOG_POLL_SECONDS = watchdog._POLL_SECONDS  # The harness lengthens it.


def read_checkpoints(harness):
    return (harness.directory / "checkpoints").read_text().split()


def read_job_objects(harness, suffix):
    objects = harness.cloud.objects
    return [objects[url] for url in sorted(objects) if url.endswith(f".job.{suffix}")]


def kill_launcher_at(harness, suffix):
    """Kills the launcher before its first gcloud command whose subcommand ends with `suffix`."""
    harness.cloud.before_command = lambda name: name.endswith(suffix) and kill_launcher()


@parametrize_machine_types
def test_machine_deletes_itself_after_job_without_launcher(harness, accelerator, host_count):
    harness.write_launch_file(accelerator=accelerator)
    harness.call_when_running(kill_launcher, host_count=host_count)
    harness.launch_until_killed()
    harness.cloud.advance_time(40 * MINUTE)
    harness.finish_job()
    job_seconds = harness.cloud.billed_seconds

    harness.cloud.advance_time(DAY)

    assert harness.cloud.hosts == {}
    assert job_seconds >= 40 * MINUTE
    assert 5 * MINUTE <= harness.cloud.billed_seconds - job_seconds <= 10 * MINUTE
    assert ["all done" in log for log in read_job_objects(harness, "log")] == [True] * host_count
    create_count = harness.cloud.count_calls("create")
    assert harness.run_launch()["state"] == "done"
    assert harness.cloud.count_calls("create") == create_count
    assert harness.cloud.list_resources() == []


@parametrize_machine_types
def test_machine_checkpoints_before_max_hours_without_launcher(harness, accelerator, host_count):
    harness.write_launch_file(accelerator=accelerator, max_hours=1)
    harness.call_when_running(kill_launcher, host_count=host_count)
    harness.launch_until_killed()

    harness.cloud.advance_time(DAY)

    assert harness.cloud.billed_seconds == 55 * MINUTE
    assert read_checkpoints(harness) == ["saved"] * host_count
    deadline = fake_gcloud.START_TIME + HOUR
    assert read_job_objects(harness, "status") == [f"75 {deadline}\n"] * host_count
    # A new command gets a new deadline, also where the first has left a template.
    harness.unblock_job()
    assert harness.run_launch()["restarts"] == 0
    assert "The deadline is 2027-01-16T09:" in harness.stderr


def test_machine_deletes_itself_if_job_ignores_sigterm(harness, monkeypatch):
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", WATCHDOG_POLL_SECONDS)
    harness.write_launch_file(max_hours=0.5)
    (harness.directory / "ignores_sigterm").touch()
    harness.call_when_running(kill_launcher, script=f"trap '' TERM; {BLOCKING_SCRIPT}")
    harness.launch_until_killed()
    harness.cloud.advance_time(DAY)
    assert harness.cloud.billed_seconds == 25 * MINUTE


@pytest.mark.parametrize(
    ("accelerator", "spot", "enforcer"),
    [
        ("v6e-4", True, "google"),
        ("v6e-4", False, "google"),
        ("v5p-16", False, "google"),
        ("v5p-16", True, "machine"),
        ("v5e-4", False, "machine"),
    ],
)
def test_plan_says_whether_google_enforces_max_hours(harness, accelerator, spot, enforcer):
    harness.write_launch_file(accelerator=accelerator, spot=spot, max_hours=0.5)
    plan = harness.run_launch("--dry-run")
    assert plan["enforced_by"] == enforcer
    assert ("cannot enforce" in plan["enforcement"]) == (enforcer == "machine")
    assert ("boot disks" in plan["enforcement"]) == (spot and accelerator == "v5p-16")
    harness.cloud.can_hosts_delete = False
    kill_launcher_at(harness, "ssh")
    harness.launch_until_killed()

    harness.cloud.advance_time(40 * MINUTE)

    assert harness.cloud.billed_seconds == (30 if enforcer == "google" else 40) * MINUTE


def test_launch_logs_enforcement_before_creating_machine(harness):
    harness.run_launch()
    expected = "The deadline is 2027-01-16T08:00:00Z. Google Cloud cannot enforce max_hours=24"
    assert harness.stderr.startswith(expected)


def test_launch_deletes_machine_that_cannot_delete_itself(harness):
    harness.cloud.can_hosts_delete = False
    error = harness.run_failing_launch(expected_status=1)
    assert re.search(f"roles/tpu.admin.*PERMISSION_DENIED.*\n{NOT_BILLED}", error)
    assert harness.read_job_arguments() == []


@parametrize_machine_types
def test_launcher_deletes_firewalled_machine(harness, accelerator, host_count):
    harness.write_launch_file(accelerator=accelerator)
    harness.cloud.is_firewalled = True
    assert re.search(f"firewall.*\n{NOT_BILLED}", harness.run_failing_launch(expected_status=1))
    assert 10 * MINUTE <= harness.cloud.billed_seconds <= 15 * MINUTE


@parametrize_machine_types
def test_firewalled_machine_deletes_itself_without_launcher(harness, accelerator, host_count):
    harness.write_launch_file(accelerator=accelerator)
    harness.cloud.is_firewalled = True
    kill_launcher_at(harness, "ssh")
    harness.launch_until_killed()
    harness.cloud.advance_time(DAY)
    assert harness.cloud.billed_seconds == 30 * MINUTE


def test_launcher_that_loses_ssh_keeps_a_running_job(harness):
    def finish_job_after_40_minutes(_):
        if harness.cloud.billed_seconds >= 40 * MINUTE:
            harness.finish_job()

    def block_ssh():
        harness.cloud.is_firewalled = True
        harness.cloud.before_command = finish_job_after_40_minutes

    harness.call_when_running(block_ssh)
    result = harness.run_launch()
    assert (result["state"], result["restarts"]) == ("done", 0)
    assert harness.cloud.list_resources() == []


def test_idle_host_keeps_machine_while_another_is_busy(harness):
    harness.write_launch_file(accelerator="v4-16", study=str(REPOSITORY_ROOT / "launch/study.toml"))
    script = f"[[ $worker == pong0 ]] && exit 0; {BLOCKING_SCRIPT}"
    harness.call_when_running(kill_launcher, host_count=2, script=script)
    harness.launch_until_killed()
    harness.wait_for_exit("pong0")
    harness.cloud.advance_time(HOUR)
    assert len(harness.cloud.hosts) == 2
    harness.finish_job()
    harness.cloud.advance_time(10 * MINUTE)
    assert harness.cloud.hosts == {}


@pytest.mark.parametrize(("wait_hours", "billed_minutes"), [(0.5, 25), (0.75, 0)])
def test_request_without_launcher_is_billed_within_max_hours(harness, wait_hours, billed_minutes):
    harness.write_launch_file(max_hours=1)
    harness.cloud.pending_states = ["WAITING_FOR_RESOURCES"] * 9
    harness.cloud.before_command = lambda _: harness.cloud.list_resources() and kill_launcher()
    harness.launch_until_killed()
    harness.cloud.advance_time(int(wait_hours * HOUR))
    harness.cloud.set_request_state("ACTIVE")
    harness.cloud.advance_time(DAY)
    assert harness.cloud.billed_seconds == billed_minutes * MINUTE


@pytest.mark.parametrize("state", ["WAITING_FOR_RESOURCES", "FAILED"])
def test_launch_without_capacity_ends_at_max_hours(harness, state):
    harness.write_launch_file(max_hours=0.5)
    harness.cloud.failure = {"code": 8, "message": "There is no more capacity in the zone."}
    harness.cloud.pending_states = [state] * 999
    assert "within max_hours=0.5" in harness.run_failing_launch(expected_status=1)
    assert harness.cloud.time() == fake_gcloud.START_TIME + 15 * MINUTE
    assert (harness.cloud.billed_seconds, harness.cloud.list_resources()) == (0, [])


def test_reattached_launch_and_replacement_keep_deadline(harness):
    harness.write_launch_file(accelerator="v6e-4", max_hours=1)
    assert "Its deadline is 2027-01-15T09:00:00Z." in harness.launch_and_interrupt()
    harness.cloud.advance_time(fake_gcloud.START_TIME + 20 * MINUTE - harness.cloud.time())

    def preempt_once(subcommand):
        if subcommand.endswith("ssh"):
            harness.cloud.preempt_machines()
            harness.cloud.before_command = lambda _: None

    harness.cloud.before_command = preempt_once
    error = harness.run_failing_launch(expected_status=1)
    assert re.search(f"within max_hours=1.*\n{NOT_BILLED}", error)
    assert harness.cloud.count_calls("--termination-time=2027-01-15T09:00:00Z") == 2
    assert harness.cloud.billed_seconds <= 45 * MINUTE
    assert read_checkpoints(harness) == ["saved"]


@pytest.mark.parametrize("accelerator", ["v5e-4", "v6e-4"])
@pytest.mark.parametrize(("job_status", "expected_status"), [(0, 0), (2, 2), (137, 1)])
def test_suspended_launcher_reads_outcome(harness, accelerator, job_status, expected_status):
    harness.write_launch_file(accelerator=accelerator)
    harness.call_when_running(
        harness.finish_job,
        lambda: harness.cloud.advance_time(HOUR),
        script=f"{BLOCKING_SCRIPT}; exit {job_status}",
    )
    result = harness.run_launch(expected_status=expected_status)
    assert harness.cloud.count_calls("create") == 1
    if job_status:
        url_pattern = r"gs://my-bucket/pong/\.launch/\w+/worker-\*-of-1\.job\.log"
        assert re.search(f"status {job_status}. Its output is in {url_pattern}", result["error"])


def test_launch_reattaches_to_machine_without_deadline(harness):
    harness.write_launch_file(accelerator="v6e-4")
    harness.launch_and_interrupt()
    owner_tag = make_machine(LaunchConfig.from_file(harness.launch_path)).owner_tag
    harness.cloud.resources[fake_gcloud.INSTANCE]["pong"]["description"] = owner_tag
    assert "It has no deadline." in harness.run_launch("--status")["billing"]
    harness.unblock_job()
    assert harness.run_launch()["billed"] == []
    assert "This machine has no watchdog" in harness.stderr
    assert harness.cloud.count_calls("create") == 1


@pytest.mark.parametrize(
    "flag", ["--metadata=a=b,startup-script=c", "--max-run-duration=9d", "--no-service-account"]
)
def test_launch_rejects_flag_that_defeats_max_hours(harness, flag):
    harness.write_launch_file(create_flags=[flag])
    assert f"cannot contain {flag}" in harness.run_failing_launch(expected_status=2)
    assert harness.cloud.count_calls("create") == 0
