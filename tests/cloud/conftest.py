import functools
import shutil

import pytest
import typer.main

from jaxtransfer.cloud import bundle, deadline, distribution, gcloud, sizing, supervisor, watchdog
from tests.cloud.harness import FAKE_SETUP_SCRIPT, LaunchHarness

_WORKER_PROGRAMS = "bash cat chmod cp dd dirname env flock mkdir mv rm setsid sleep tar true wc"
# Most tests launch the same config. Tracing its network and building the CLI would dominate them.
_plan_run = functools.cache(sizing.plan_run)
_get_command = functools.cache(typer.main.get_command)


@pytest.fixture
def bin_directory(tmp_path, monkeypatch):
    """The only entry of PATH. It has just what workers need, so no test can run a real gcloud."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for name in _WORKER_PROGRAMS.split():
        (directory / name).symlink_to(shutil.which(name) or pytest.skip(f"Workers need {name}."))
    monkeypatch.setenv("PATH", str(directory))
    return directory


@pytest.fixture
def harness(tmp_path, bin_directory, monkeypatch, capsys):
    harness = LaunchHarness(tmp_path, capsys)
    (tmp_path / "setup.sh").write_text(FAKE_SETUP_SCRIPT)
    monkeypatch.setenv("TEST_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    # test_bundle.py covers the real script, wheel and constraints.
    monkeypatch.setattr(bundle, "_SETUP_SCRIPT", tmp_path / "setup.sh")
    monkeypatch.setattr(distribution, "build_wheel", bytes)
    monkeypatch.setattr(distribution, "list_constraints", lambda *_: [])
    monkeypatch.setattr(sizing, "plan_run", _plan_run)
    monkeypatch.setattr(typer.main, "get_command", _get_command)
    monkeypatch.setattr(gcloud, "subprocess", harness.cloud)
    monkeypatch.setattr(deadline, "time", harness.cloud)
    monkeypatch.setattr(supervisor, "time", harness.cloud)
    # Each poll of a watchdog starts several processes. Its limits are multiples of this interval.
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 300)
    poll_seconds = supervisor.POLL_SECONDS
    wait_poll_interval = supervisor.Supervisor._wait_poll_interval

    def wait_on_fake_clock(self):
        harness.cloud.advance_time(int(poll_seconds))
        wait_poll_interval(self)

    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0)
    monkeypatch.setattr(supervisor.Supervisor, "_wait_poll_interval", wait_on_fake_clock)
    yield harness
    harness.cloud.destroy_hosts()
