"""`gs://` directories, against the fake file system of tests/buckets.py."""

import signal

import pytest

import jaxtransfer as jt
from jaxtransfer.storage import files, gcs
from tests import processes
from tests.buckets import FakeBucketFileSystem
from tests.storage.emulated_gcs import run_file_operations, write_foreign_lease
from tests.training.invariants import CONFIG, assert_run_is_consistent, train_to_completion


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gs://", "gs://BUCKET/DIRECTORY"),
        ("gs:/fake/run", "gs://BUCKET/DIRECTORY"),
        ("gs://fake/run[1]", r"none of \*"),
        ("gs://fake/runs/../run", "gs://BUCKET/DIRECTORY"),
        ("gs://missing/run", "Cannot reach gs://missing: No such file"),
        ("s3://fake/run", "not a local path or on gs://"),
    ],
)
def test_invalid_url_is_refused(text, cause, bucket):
    with pytest.raises(jt.InputError, match=cause):
        files.check_writable(files.as_path(text))


def test_bucket_behaves_like_local_directory(bucket, tmp_path):
    expected = run_file_operations(tmp_path / "my run")
    assert run_file_operations(files.as_path(f"{bucket}/my run/")) == expected


def test_client_errors_name_the_path(bucket, monkeypatch):
    def raise_credentials_error(*_, **__):
        raise Exception("Invalid Credentials, 401")

    for method in ("exists", "info", "cat_file", "pipe_file"):
        monkeypatch.setattr(FakeBucketFileSystem, method, raise_credentials_error)
    with pytest.raises(jt.InputError, match=r"Cannot reach gs://fake: Invalid Credentials.*log in"):
        train_to_completion(CONFIG, f"{bucket}/run")
    with pytest.raises(jt.RunError, match="Cannot write gs://fake/a: Invalid Credentials"):
        files.write_atomically(files.as_path(f"{bucket}/a"), b"")
    with pytest.raises(OSError, match=r"Invalid Credentials.*gs://fake/run"):
        jt.load_model(f"{bucket}/run")


def test_failed_lease_write_is_not_reported_as_another_owner(bucket, monkeypatch):
    def raise_permission_error(*_, **__):
        raise OSError("Forbidden")

    monkeypatch.setattr(FakeBucketFileSystem, "pipe_file", raise_permission_error)
    with pytest.raises(OSError, match=r"Forbidden.*gs://fake/lock"):
        gcs.Lease(files.as_path(f"{bucket}/lock")).acquire()


def test_live_lease_blocks_and_expired_lease_does_not(bucket):
    directory = files.as_path(f"{bucket}/run")
    write_foreign_lease(directory, age=0)
    with files.lock_directory(directory):
        with pytest.raises(jt.InputError, match="Another process"), files.lock_directory(directory):
            pass
        assert files.is_locked(directory)
    assert not files.is_locked(directory)


def test_lease_is_acquired_if_retried_write_fails_its_precondition(bucket, monkeypatch):
    pipe_file = FakeBucketFileSystem.pipe_file

    def write_twice(*arguments, **options):
        """As gcsfs does when the first response is lost."""
        pipe_file(*arguments, **options)
        pipe_file(*arguments, **options)

    monkeypatch.setattr(FakeBucketFileSystem, "pipe_file", write_twice)
    assert gcs.Lease(files.as_path(f"{bucket}/lock")).acquire()


def test_replaced_owner_cannot_write(bucket):
    directory = files.as_path(f"{bucket}/run")
    with files.lock_directory(directory):
        files.write_atomically(directory / "file", "before")
        (lease,) = gcs._held_leases
        with lease._renewal_lock:  # As if its machine had been suspended.
            write_foreign_lease(directory, age=0)
            lease._renewal_time -= gcs.LEASE_SECONDS
        with pytest.raises(jt.RunError, match="taken over"):
            files.write_atomically(directory / "file", "after")
        with pytest.raises(jt.RunError, match="taken over"):
            (directory / "file").unlink()
    assert (directory / "file").read_text() == "before"
    assert "another" in (directory / files.LOCK).read_text()


@pytest.mark.slow
def test_run_survives_kill_during_upload_and_loads_as_model(bucket, tmp_path):
    out = f"{bucket}/run"
    metadata_pattern = r"checkpoints/4\d\d/default/_METADATA$"
    killed = processes.start_training(
        CONFIG,
        out,
        before=[processes.make_rename_hook(metadata_pattern, processes.kill_current_process)],
    )
    assert killed.wait().status == -signal.SIGKILL
    assert len(list((jt.load_run(out).path / "checkpoints").iterdir())) == 2
    run = train_to_completion(CONFIG, out)
    assert run.status.resumed_from // 100 == 2
    assert run.summary()["model"] == f"{out}/model.safetensors"
    assert_run_is_consistent(out)
    finetuned = jt.train(jt.load_config(f"{out}/config.toml"), tmp_path, init=out, progress=False)
    assert finetuned.model.card.parents == (run.model.hash,)
