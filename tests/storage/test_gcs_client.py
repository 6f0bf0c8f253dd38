"""`gs://` directories, through the real gcsfs client and a local Cloud Storage emulator."""

import pytest

from tests.storage import emulated_gcs


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return emulated_gcs.run_scenarios(
        tmp_path_factory.mktemp("home"),
        "count_lease_owners",  # First, since it forks, and the others start gcsfs's thread.
        "renew_lease_during_takeover",
        "run_file_operations",
        "list_fetched_objects",
        "collect_http_errors",
        "check_missing_bucket",
    )


def test_eight_racing_processes_get_one_lease_owner(results):
    assert results["count_lease_owners"] == [1] * 9


def test_renewal_does_not_overwrite_new_owner(results):
    message = "Another process has taken over gs://emulated/takeover."
    assert results["renew_lease_during_takeover"] == [message, "another"]


def test_bucket_behaves_like_local_directory(results, tmp_path):
    assert results["run_file_operations"] == emulated_gcs.run_file_operations(tmp_path / "my run")


def test_listing_fetches_no_replay_chunk(results):
    assert results["list_fetched_objects"] == ["listed/state.json"]


def test_http_errors_name_the_path(results):
    expected = "[Errno 5] Anonymous caller has no access, 401: 'gs://emulated/a'"
    assert results["collect_http_errors"] == [expected] * 12


def test_missing_bucket_is_refused(results):
    assert results["check_missing_bucket"].startswith("Cannot reach gs://missing: No such file")


@pytest.mark.slow
def test_run_trains_and_resumes_in_bucket(tmp_path):
    results = emulated_gcs.run_scenarios(tmp_path, "train_and_extend_run")
    assert results["train_and_extend_run"] == "done"
