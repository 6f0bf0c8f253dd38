import json

import jax
import numpy as np
import pytest

from jaxtransfer import cli, envs
from jaxtransfer.envs.envpool_env import EnvPoolVectorEnv
from jaxtransfer.runtime import accelerators, diagnostics, resources
from jaxtransfer.workflows.doctor import diagnose_machine


@pytest.fixture(autouse=True)
def cpu_machine(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(resources, "get_free_memory_bytes", lambda: 8 * 10**9)


def make_frame_patch(transform):
    recv = EnvPoolVectorEnv.recv

    def recv_transformed(self):
        timestep = recv(self)
        return timestep._replace(frame=transform(timestep.frame))

    return EnvPoolVectorEnv, "recv", recv_transformed


def make_error_patch(owner, name, error):
    def raise_error(*_, **__):
        raise error

    return owner, name, raise_error


def make_last_device_patch():
    sum_product_columns = diagnostics._sum_product_columns

    def sum_incorrectly(pixels, weights):
        return sum_product_columns(pixels, weights) + (pixels.device == jax.devices()[-1])

    return diagnostics, "_sum_product_columns", sum_incorrectly


def test_doctor_passes_on_working_machine(capsys):
    assert cli.run(["doctor", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [check["ok"] for check in summary["checks"]] == [True] * 5
    assert summary["versions"]["jax"] == jax.__version__
    assert len(summary["devices"]) == 4
    assert summary["free_memory_bytes"] == 8 * 10**9


@pytest.mark.parametrize(
    ("patch", "check_name", "message"),
    [
        (make_frame_patch(np.zeros_like), "frames", "blank. Reinstall"),
        (
            make_frame_patch(lambda _: np.eye(84, dtype=np.uint8)[None]),
            "frames",
            "1 of 100 frames of Pong are distinct",
        ),
        (
            make_error_patch(envs, "make_envs", ImportError("no libstdc++")),
            "frames",
            "libstdc++. Reinstall",
        ),
        (make_last_device_patch(), "devices", "cpu:3 (cpu) computes"),
        (
            make_error_patch(jax, "local_devices", RuntimeError("busy")),
            "devices",
            "Stop other processes",
        ),
        ((resources, "get_free_memory_bytes", lambda: 10**8), "memory", "100.0 MB is free"),
        ((diagnostics, "_MIN_DISK_BYTES", 10**18), "disk", "another disk"),
    ],
)
def test_doctor_fails_only_affected_check(monkeypatch, capsys, patch, check_name, message):
    monkeypatch.setattr(*patch)
    assert cli.run(["doctor"]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert line.split()[1] == check_name
    assert message in line


def test_doctor_fails_on_unused_accelerator_unless_cpu_is_requested(monkeypatch, capsys):
    monkeypatch.setattr(accelerators, "find_attached_platform", lambda: "tpu")
    assert diagnose_machine()["ok"]
    monkeypatch.delenv("JAX_PLATFORMS")
    assert cli.run(["doctor", "--json"]) == 1
    assert "pip install '.[tpu]'" in json.loads(capsys.readouterr().out)["error"]
