import os

import jax
import pytest

import jaxtransfer as jt
from tests import buckets, studies, support


def configure_jax(**options):
    """Sets JAX options in this process and its subprocesses."""
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


# Compilation dominates the time of most tests.
configure_jax(jax_platforms="cpu", jax_disable_most_optimizations=True)
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
buckets.register_fake_file_system()


@pytest.fixture(scope="session", autouse=True)
def enable_compilation_cache(tmp_path_factory):
    """One cache serves all xdist workers, whose temporary directories have a common parent."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    configure_jax(
        jax_compilation_cache_dir=str(directory / "xla"),
        jax_persistent_cache_min_compile_time_secs=0.02,
    )


@pytest.fixture
def xla_optimizations():
    """Enables the optimizations, for tests whose time is dominated by training."""
    configure_jax(jax_disable_most_optimizations=False)
    yield
    configure_jax(jax_disable_most_optimizations=True)


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def pong_run(tmp_path_factory):
    """A short finished run on a real game."""
    config = support.make_tiny_config("fast", "Pong", {"eval.episodes": 2})
    return jt.train(config, tmp_path_factory.mktemp("pong"), progress=False)


@pytest.fixture
def workers(monkeypatch):
    """Trains an experiment's runs in this process, and records them."""
    return studies.FakeWorkers(monkeypatch)


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    """The URL of an empty fake bucket, whose leases last one second."""
    monkeypatch.setenv(buckets.ROOT, str(tmp_path_factory.mktemp("bucket")))
    monkeypatch.setattr("jaxtransfer.storage.gcs.LEASE_SECONDS", 1.0)
    return f"gs://{buckets.BUCKET}"
