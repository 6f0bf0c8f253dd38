"""The paths and hashes by which a launch finds a machine that version 0.3.0 created."""

import json
from pathlib import Path

from jaxtransfer.cloud.bundle import CloudJob
from jaxtransfer.cloud.launch_record import LaunchRecord

STORED_RECORD = {
    "name": "pong",
    "project": "my-project",
    "zone": "us-east5-b",
    "accelerator": "v5litepod-4",
    "out": "gs://my-bucket/pong",
    "spot": False,
    "api": None,
    "max_restarts": 20,
    "create_flags": [],
    "ssh_flags": [],
    "train": {},
    "study": None,
}


def test_launch_record_keeps_location_fields_and_owner_tag(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    record_path = tmp_path / ".local/state/jaxtransfer/c820748b72ef6286/machine.json"
    record_path.parent.mkdir(parents=True)
    record_path.write_text(json.dumps(STORED_RECORD))

    record = LaunchRecord(Path("/launches/pong.toml"))
    assert record.machine.owner_tag == "jaxtransfer-f0e2c0df534e6aaf"

    record_path.unlink()
    record.save_machine(record.machine)
    new_fields = {"max_hours": 24, "allow_idle_chips": False}
    assert json.loads(record_path.read_text()) == STORED_RECORD | new_fields


def test_job_digest_is_stable():
    assert CloudJob(["train"], {"a": b"b"}).digest == "9bf3a272bd14e60e"
