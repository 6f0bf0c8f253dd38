"""Queueing, preemption, job failures, name conflicts and network outages."""

import re

import pytest

from jaxtransfer.cloud.workers import Worker
from tests.cloud import fake_gcloud
from tests.cloud.harness import (
    BILLED,
    BLOCKING_SCRIPT,
    NOT_BILLED,
    REPOSITORY_ROOT,
    parametrize_machine_types,
)


def test_launch_waits_for_queued_resource(harness):
    harness.cloud.pending_states = ["WAITING_FOR_RESOURCES"] * 100 + ["PROVISIONING", "ACTIVE"]
    harness.run_launch()
    logged_states = re.findall("Waiting for the machine: (.*)", harness.stderr)
    assert logged_states == ["WAITING_FOR_RESOURCES", "PROVISIONING"]


def test_launch_logs_why_instance_group_is_pending(harness):
    harness.write_launch_file(accelerator="v5p-16")
    harness.cloud.pending_states = ["The zone is full."] * 3
    harness.run_launch()
    assert "Waiting for the machine: The zone is full." in harness.stderr


@pytest.mark.parametrize(
    ("accelerator", "message"),
    [
        ("v6e-1", "code: ZONE_RESOURCE_POOL_EXHAUSTED"),
        ("v5e-1", '{\n  "code": 13,\n  "message": "an internal error has occurred"\n}'),
    ],
)
def test_launch_retries_creation_without_capacity(harness, accelerator, message):
    harness.write_launch_file(accelerator=accelerator)
    harness.fail_commands("create", message, count=2)
    assert harness.run_launch()["restarts"] == 0
    assert harness.cloud.count_calls("create") == 3


@pytest.mark.parametrize("code", [8, 13, 14])
def test_launch_repeats_request_that_failed_for_capacity(harness, code):
    harness.write_launch_file(max_restarts=0)
    harness.cloud.failure = {"code": code, "message": "The zone is full."}
    harness.cloud.pending_states = ["FAILED"] * 2
    assert harness.run_launch()["restarts"] == 0
    assert harness.cloud.count_calls("create") == 2
    assert "Retrying. The zone is full." in harness.stderr


def test_launch_deletes_failed_request(harness):
    harness.cloud.pending_states = ["WAITING_FOR_RESOURCES", "FAILED"]
    error = harness.run_failing_launch(expected_status=1)
    assert error.endswith(f"Permission denied on the subnetwork.\n{NOT_BILLED}")
    assert harness.cloud.list_resources() == []


def test_launch_deletes_partially_created_pod(harness):
    harness.write_launch_file(accelerator="tpu7x-16")
    harness.fail_commands("managed create", "Permission denied.")
    assert "Permission denied" in harness.run_failing_launch(expected_status=1)
    assert harness.cloud.count_calls("delete") == 2
    assert harness.cloud.list_resources() == []


@parametrize_machine_types
def test_launch_replaces_preempted_machine(harness, accelerator, host_count):
    harness.write_launch_file(accelerator=accelerator)
    harness.call_when_running(
        harness.cloud.preempt_machines, harness.unblock_job, host_count=host_count
    )
    result = harness.run_launch()
    assert (result["restarts"], result["billed"]) == (1, [])
    assert harness.cloud.list_resources() == []
    assert harness.stderr.count("all done") == host_count


def test_launch_retries_failure_caused_by_preemption(harness, monkeypatch):
    poll_task = Worker.poll_task

    def preempt_on_failure(worker, task):
        status = poll_task(worker, task)
        if status.state == "1":
            harness.set_job_script("true")
            harness.cloud.preempt_machines()
        return status

    harness.set_job_script("exit 1")
    monkeypatch.setattr(Worker, "poll_task", preempt_on_failure)
    assert harness.run_launch()["restarts"] == 1


def test_launch_replaces_rebooted_worker(harness):
    def reboot_worker():
        host = harness.cloud.hosts["pong0"]
        while not (host.job_directory / "job.pid").read_text().strip():
            pass
        host.kill_job()

    harness.call_when_running(reboot_worker, harness.unblock_job)
    assert harness.run_launch()["restarts"] == 1


def test_launch_stops_after_max_restarts(harness):
    harness.write_launch_file(max_restarts=1)
    harness.set_job_script("exit 75")
    assert "max_restarts=1" in harness.run_failing_launch(expected_status=1)
    assert harness.cloud.count_calls("create") == 2
    assert harness.cloud.list_resources() == []


@pytest.mark.parametrize(("job_status", "expected_status"), [(1, 1), (2, 2), (137, 1)])
def test_run_fails_when_one_host_fails(harness, job_status, expected_status):
    harness.write_launch_file(accelerator="v4-16")
    failure = f'echo "Error: too big."; exit {job_status}'
    harness.set_job_script(f"[[ $worker == pong0 ]] || {{ {failure}; }}; {BLOCKING_SCRIPT}")
    error = harness.run_failing_launch(expected_status=expected_status)
    message = f"The job exited with status {job_status} on worker 1: Error: too big."
    assert error == f"{message}\n{NOT_BILLED}"
    assert harness.cloud.list_resources() == []


def test_study_continues_when_one_part_fails(harness):
    harness.write_launch_file(accelerator="v4-16", study=str(REPOSITORY_ROOT / "launch/study.toml"))
    harness.set_job_script('[[ $worker == pong0 ]] && exit 1; sleep 0.3; echo "all done"')
    assert "status 1 on worker 0" in harness.run_failing_launch(expected_status=1)
    assert "[worker 1] all done" in harness.stderr


def test_launch_starts_no_job_after_failed_setup(harness):
    (harness.directory / "fail_setup").touch()
    assert "No space left on device" in harness.run_failing_launch(expected_status=1)
    assert harness.read_job_arguments() == []
    assert harness.cloud.list_resources() == []


@pytest.mark.parametrize(
    ("accelerator", "kind"),
    [
        ("v5e-4", fake_gcloud.QUEUED_RESOURCE),
        ("v5e-4", fake_gcloud.NODE),
        ("v6e-4", fake_gcloud.INSTANCE),
        ("v6e-16", fake_gcloud.TEMPLATE),
        ("v6e-16", fake_gcloud.POLICY),
        ("v6e-16", fake_gcloud.GROUP),
    ],
)
@pytest.mark.parametrize("fields", [{}, {"description": "jaxtransfer-0123456789abcdef"}])
def test_launch_preserves_conflicting_resource(harness, accelerator, kind, fields):
    harness.write_launch_file(accelerator=accelerator)
    harness.cloud.resources[kind]["pong"] = {"name": "pong", **fields}
    assert "choose another name" in harness.run_failing_launch(expected_status=2)
    assert harness.run_launch("--delete")["billed"] == []
    assert harness.run_launch("--status")["workers"] == []
    for verb in ("create", "delete", "ssh", "scp"):
        assert harness.cloud.count_calls(verb) == 0


def test_launch_preserves_concurrently_created_instance(harness):
    conflicting_instances = {"pong": {"name": "pong"}, "pong-2": {"name": "pong-2"}}

    def create_conflicting_instances(subcommand):
        if "create" in subcommand:
            harness.cloud.resources[fake_gcloud.INSTANCE].update(conflicting_instances)

    harness.write_launch_file(accelerator="v6e-4")
    harness.cloud.before_command = create_conflicting_instances
    assert "already exists" in harness.run_failing_launch(expected_status=1)
    assert harness.cloud.resources[fake_gcloud.INSTANCE] == conflicting_instances


def test_launch_does_not_recreate_externally_deleted_machine(harness):
    harness.call_when_running(
        lambda: harness.cloud.delete_resource(fake_gcloud.QUEUED_RESOURCE, "pong", force=True)
    )
    assert "deleted externally" in harness.run_failing_launch(expected_status=1)
    assert harness.cloud.count_calls("create") == 1


def test_launch_tolerates_short_outage(harness):
    harness.call_when_running(
        lambda: harness.fail_commands("", "No network.", count=9), harness.unblock_job
    )
    assert harness.run_launch()["restarts"] == 0


def test_launch_keeps_machine_after_long_outage(harness):
    harness.call_when_running(lambda: harness.fail_commands("", "No network."))
    assert "may still be billed: pong" in harness.run_failing_launch(expected_status=1)
    assert harness.cloud.count_calls("delete") == 0


def test_launch_fails_if_deletion_fails(harness):
    def revoke_permissions():
        harness.fail_commands("delete", "Permission denied.")
        harness.cloud.can_hosts_delete = False

    harness.call_when_running(revoke_permissions, harness.unblock_job)
    error = harness.run_failing_launch(expected_status=1)
    assert re.search(f"Permission denied.\n{BILLED}", error)


def test_launch_deletes_unreachable_machine_only_if_newly_created(harness):
    harness.cloud.is_firewalled = True
    assert re.search(f"firewall.*\n{NOT_BILLED}", harness.run_failing_launch(expected_status=1))
    harness.cloud.is_firewalled = False
    harness.launch_and_interrupt()
    harness.cloud.is_firewalled = True
    assert re.search(f"firewall.*\n{BILLED}", harness.run_failing_launch(expected_status=1))
