"""The workers' archive, with the real wheel, constraints and setup script."""

import json
import os
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jaxtransfer.cloud import bundle, distribution
from tests.cloud.harness import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    """An extracted archive."""
    directory = tmp_path_factory.mktemp("bundle")
    bundle.write_archive(bundle.CloudJob(["train"], {"a/b.toml": b"c"}), directory / "job.tar")
    with tarfile.open(directory / "job.tar") as archive:
        archive.extractall(directory / "my home", filter="data")
    return directory / "my home" / bundle.JOB_DIRECTORY


def test_archive_contains_inputs_and_setup_script(job_directory):
    assert (job_directory / "a/b.toml").read_bytes() == b"c"
    expected = (REPOSITORY_ROOT / "launch/setup.sh").read_bytes()
    assert (job_directory / "setup.sh").read_bytes() == expected


def test_wheel_contains_package_data(job_directory):
    with zipfile.ZipFile(job_directory / distribution.get_wheel_name()) as wheel:
        for name in ("cloud/worker.sh", "config/games.toml", "zoo/Pong.safetensors"):
            path = f"jaxtransfer/{name}"
            assert wheel.read(path) == (REPOSITORY_ROOT / path).read_bytes()
        assert not any(name.endswith(".pyc") for name in wheel.namelist())


def test_wheel_declares_installed_requirements_and_script(job_directory):
    installed = metadata.distribution("jaxtransfer")
    wheel_path = job_directory / distribution.get_wheel_name()
    [built] = metadata.distributions(path=[str(wheel_path)])
    assert built.version == installed.version
    assert set(map(Requirement, built.requires)) == set(map(Requirement, installed.requires))
    assert "tpu" in built.metadata.get_all("Provides-Extra")
    assert built.entry_points["jaxtransfer"].value == "jaxtransfer.cli:main"


def test_constraints_pin_transitive_dependencies(job_directory):
    constraints = set((job_directory / "constraints.txt").read_text().split())
    # distrax is a dependency of rlax, and gcsfs one of the extra etils[epath-gcs].
    for name in ("jax", "jaxlib", "distrax", "gcsfs"):
        assert f"{name}=={metadata.version(name)}" in constraints
    assert not any(constraint.startswith("pytest") for constraint in constraints)


@pytest.mark.slow
def test_setup_script_installs_for_cpu(job_directory):
    """Downloads every dependency. The first `python3` outside this venv acts as the image's."""
    executable = Path(sys.executable)
    system_path = [entry for entry in os.get_exec_path() if entry != str(executable.parent)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "JAXTRANSFER_ENV": "env",
        "JAXTRANSFER_PYTHON": f"{sys.version_info.major}.{sys.version_info.minor}",
        "PATH": os.pathsep.join([*system_path, str(executable.resolve().parent)]),
        "UV_PYTHON_DOWNLOADS": "never",
        "JAX_PLATFORMS": "cpu",
    }
    pip = subprocess.run(["python3", "-m", "pip", "-V"], env=environment, capture_output=True)
    if pip.returncode or sys.platform != "linux":
        pytest.skip("Without Linux and pip, the script would call sudo.")

    def run_command(*command):
        result = subprocess.run(
            command, cwd=job_directory, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    for _ in range(2):
        output = run_command("bash", "setup.sh", distribution.get_wheel_name())
        assert "Installed jaxtransfer" in output
    versions = json.loads(run_command("env/bin/jaxtransfer", "doctor", "--json"))["versions"]
    assert versions["jax"] == metadata.version("jax")
    assert versions["python"].startswith(environment["JAXTRANSFER_PYTHON"])
    # An installation without a checkout can write an archive too.
    script = (
        "from jaxtransfer.cloud import bundle as b; b.write_archive(b.CloudJob([], {}), 'b.tar')"
    )
    run_command("env/bin/python", "-c", script)
    with tarfile.open(job_directory / "b.tar") as archive:
        assert f"{bundle.JOB_DIRECTORY}/worker.sh" in archive.getnames()


def test_constraints_pin_extras_and_requirements():
    constraints = distribution.list_constraints(["tpu", "tensorboard"], ["pytest"])
    # Werkzeug is a dependency of TensorBoard, and pluggy one of pytest.
    for name in ("tensorboard", "Werkzeug", "pytest", "pluggy"):
        assert f"{name}=={metadata.version(name)}" in constraints


def test_setup_script_waits_for_apt_lock(tmp_path):
    """Shell functions replace every program that would install anything."""
    functions = """
    python3() { [[ $* == "-m pip --version" ]] && return 1; exit 42; }
    sleep() { :; }
    sudo() { echo "$*"; [[ $* != *update ]] || ((++attempt_count > 2)); }
    source "$0" .
    """
    command = ["bash", "-c", functions, REPOSITORY_ROOT / "launch/setup.sh"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "attempt_count": "0"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 42
    assert [line.split()[-1] for line in result.stdout.splitlines()] == [
        *["update"] * 3,
        "python3-pip",
    ]
