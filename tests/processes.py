"""Starts real processes quickly, as forks of a server that has only imported the modules."""

import contextlib
import functools
import multiprocessing
import os
import re
import signal
import socket
import sys
import time
from typing import NamedTuple
from urllib.parse import unquote

import jax

from jaxtransfer import cli
from jaxtransfer.config import tables
from jaxtransfer.storage import gcs
from tests import buckets

WAIT_SECONDS = 240

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [__name__, "envpool", "jaxtransfer.workflows.training", "pytest", "tests.support"]
)


class ProcessResult(NamedTuple):
    status: int
    """The exit status, or the negated number of the signal that killed the process."""
    stdout: str
    stderr: str


class Process:
    """Calls `main(*arguments)` in a new process with `devices` CPU devices, after `before`."""

    def __init__(self, main, *arguments, before=(), devices=1):
        pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(2)]
        self._readers, writers = zip(*pipes, strict=True)
        jax_options = {
            "jax_platforms": "cpu",
            "jax_num_cpu_devices": devices,
            "jax_compilation_cache_dir": jax.config.jax_compilation_cache_dir,
            "jax_disable_most_optimizations": jax.config.read("jax_disable_most_optimizations"),
            "jax_persistent_cache_min_compile_time_secs": 0,
        }
        functions = [*before, functools.partial(main, *arguments)]
        child_arguments = (dict(os.environ), jax_options, gcs.LEASE_SECONDS, writers, functions)
        self._process = _CONTEXT.Process(target=_run_child, args=child_arguments, daemon=True)
        self._process.start()
        for writer in writers:
            writer.close()

    def send_signal(self, signal_number):
        if self._process.is_alive():
            os.kill(self._process.pid, signal_number)

    def wait_until(self, condition):
        deadline = time.monotonic() + WAIT_SECONDS
        while not condition():
            assert self._process.is_alive() or condition(), self.wait()
            assert time.monotonic() < deadline, self.wait(0)
            time.sleep(0.02)

    def wait(self, timeout_seconds=WAIT_SECONDS):
        """Waits for the process to exit, and kills it after the timeout."""
        self._process.join(timeout_seconds)
        self._process.kill()
        self._process.join()
        outputs = (os.read(reader.fileno(), 1 << 16).decode() for reader in self._readers)
        return ProcessResult(self._process.exitcode, *outputs)


def _run_child(environment, jax_options, lease_seconds, writers, functions):
    for descriptor, writer in enumerate(writers, 1):
        os.dup2(writer.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(
        {name: value for name, value in environment.items() if "_proxy" not in name.lower()}
    )
    for name, value in jax_options.items():
        jax.config.update(name, value)
    buckets.register_fake_file_system()
    gcs.LEASE_SECONDS = lease_seconds
    # Gloo, which connects CPU hosts, would otherwise resolve the host name and listen on it.
    jaxlib = jax._src.lib._jax
    gloo = functools.partial(jaxlib.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jaxlib.make_gloo_tcp_collectives = gloo
    try:
        for function in functions:
            function()
    finally:
        jax.distributed.shutdown()  # A forked process skips the `atexit` hook that does this.


def _run_command(*arguments):
    sys.argv = ["jaxtransfer", *map(str, arguments)]
    cli.main()


def start_training(config, output_directory, *arguments, **options):
    """Starts `jaxtransfer train` with `config`."""
    return Process(_run_train_command, config, output_directory, *arguments, **options)


def _run_train_command(config, output_directory, *arguments):
    # The config is passed through a pipe, so that tests can simulate a full disk.
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(write_descriptor, "w") as file:
        file.write(tables.dump_toml(config.to_dict()))
    _run_command(
        "train",
        config.game,
        "--config",
        f"/dev/fd/{read_descriptor}",
        "--out",
        output_directory,
        *arguments,
    )


def find_free_loopback_address():
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def make_rename_hook(pattern, action):
    """Returns a function for `before` that calls `action` before each rename to `pattern`."""
    return functools.partial(_install_rename_hook, pattern, action)


def _install_rename_hook(pattern, action):
    def audit_hook(event, arguments):
        if event == "os.rename" and re.search(pattern, unquote(str(arguments[1]))):
            action()

    sys.addaudithook(audit_hook)


def kill_current_process():
    os.kill(os.getpid(), signal.SIGKILL)
