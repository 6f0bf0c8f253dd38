"""Coordinates the hosts of one run, which all run the same program. One host needs no setup.

The first host writes the run's directory. Its results, and an error on any host, are broadcast,
because a host that took another branch would leave the others blocked in a collective.
"""

import contextlib
import functools
import pickle
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxtransfer.config import tables
from jaxtransfer.errors import InputError, RunError, check_range, join_phrases
from jaxtransfer.storage import files

_LOST_HOST_PATTERN = "(UNKNOWN|UNAVAILABLE|INTERNAL|ABORTED|DEADLINE_EXCEEDED): "


def join_hosts(
    coordinator: str | None, host_count: int | None, host_index: int | None, timeout_seconds: int
) -> None:
    """Connects this process to the other hosts.

    Args:
        coordinator: The first host's `HOST:PORT`. If this and the next two arguments are None,
            JAX detects the cluster.
        host_count: The number of hosts.
        host_index: This host's index.
        timeout_seconds: How long to wait for all hosts.
    """
    options = _make_cluster_options(coordinator, host_count, host_index)
    # JAX's preemption handler would swallow a SIGTERM that arrives before training begins.
    jax.config.update("jax_enable_preemption_service", False)
    future = Future[None]()

    def initialize_jax() -> None:
        try:
            # JAX aborts the process at its own timeout, so that must be the later one.
            jax.distributed.initialize(initialization_timeout=timeout_seconds + 60, **options)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=initialize_jax, daemon=True).start()
    try:
        future.result(timeout_seconds)
    except TimeoutError:
        raise RunError(
            f"Not all hosts joined within --join-seconds={timeout_seconds}. Start the command on "
            "each host, and check that each can reach the coordinator's port."
        ) from None
    except ValueError as error:
        raise InputError(
            f"JAX detects no cluster: {error} Pass --coordinator, --hosts and --host-index."
        ) from None
    except RuntimeError as error:
        raise RunError(f"Cannot join the other hosts: {error}") from error


def _make_cluster_options(
    coordinator: str | None, host_count: int | None, host_index: int | None
) -> dict[str, Any]:
    """Validates the flags, and returns them as arguments of `jax.distributed.initialize`."""
    flags = {"--coordinator": coordinator, "--hosts": host_count, "--host-index": host_index}
    missing_flags = [name for name, value in flags.items() if value is None]
    if len(missing_flags) == len(flags):
        return {}
    if coordinator is None or host_count is None or host_index is None:
        raise InputError(
            "Pass --coordinator, --hosts and --host-index together. "
            f"Missing: {', '.join(missing_flags)}."
        )
    address = re.fullmatch(r"(?P<host>[^\s/]+):(?P<port>\d{1,5})", coordinator)
    if not address:
        raise InputError(f"--coordinator={coordinator} must be HOST:PORT, as in 10.0.0.1:8476.")
    check_range("--coordinator's port", int(address["port"]), 1, 65_535)
    check_range("--hosts", host_count, 1, 4096)
    check_range("--host-index", host_index, 0, host_count - 1)
    is_loopback = address["host"] in ("127.0.0.1", "localhost")
    return {
        "coordinator_address": coordinator,
        # Without a bind address, JAX listens on every interface.
        "coordinator_bind_address": coordinator if is_loopback else None,
        "num_processes": host_count,
        "process_id": host_index,
        "cluster_detection_method": "deactivate",
    }


def is_first_host() -> bool:
    return jax.process_index() == 0


def gather_values[T](value: T) -> list[T]:
    """Returns every host's `value`, in host order. It must be small and picklable."""
    if jax.process_count() == 1:
        return [value]
    message = pickle.dumps(value)
    length = 0 if value is None else len(message)
    max_length = int(multihost_utils.process_allgather(np.int32(length)).max())
    if not max_length:
        return [value] * jax.process_count()
    # Padding to a power of two limits the number of compilations.
    padded_message = message.ljust(max(1 << max_length.bit_length(), 1024))
    messages = multihost_utils.process_allgather(np.frombuffer(padded_message, np.uint8))
    return [pickle.loads(row.tobytes()) for row in messages]


@contextlib.contextmanager
def synchronize_hosts() -> Iterator[None]:
    """Ends the block with a barrier. If the block raises on one host, it raises on all."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, InputError | RunError | OSError | KeyboardInterrupt):
            gather_values(error)
        else:  # An arbitrary exception may not be picklable.
            gather_values(RunError(f"Host {jax.process_index()} failed: {error!r}"))
        raise
    for remote_error in gather_values(None):
        if remote_error is not None:
            raise remote_error


def run_on_first_host[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Wraps `function` so that all hosts call it, the first runs it, and all get the outcome."""

    @functools.wraps(function)
    def run_and_broadcast(*args: P.args, **kwargs: P.kwargs) -> T:
        with synchronize_hosts():
            result = function(*args, **kwargs) if is_first_host() else None
        return cast(T, gather_values(result)[0])

    return run_and_broadcast


def check_equal_configs(settings: tables.Table) -> None:
    """Raises an `InputError` on all hosts if their flat `settings` differ."""
    first_settings, *other_settings = gather_values(settings)
    for index, host_settings in enumerate(other_settings, 1):
        labels = ("host 0", f"host {index}")
        differences = tables.describe_differences(first_settings, host_settings, labels)
        if differences:
            raise InputError(
                f"Config mismatch between hosts: {join_phrases(differences)}. "
                "Run the same command on every host."
            )


@contextlib.contextmanager
def lock_shared_directory(directory: Path) -> Iterator[None]:
    """Locks `directory` for all hosts, and checks that they share it."""
    with contextlib.ExitStack() as stack:
        run_on_first_host(lambda: stack.enter_context(files.lock_directory(directory)))()
        if jax.process_count() > 1:
            stack.enter_context(_wrap_lost_host_errors())
            _check_directory_is_shared(directory)
        yield


@contextlib.contextmanager
def _wrap_lost_host_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Reading a result raises the latter.
        if not re.match(_LOST_HOST_PATTERN, str(error)):
            raise
        hint = "Repeat the command on all hosts to resume from the last checkpoint."
        raise RunError(f"A host has failed or disconnected. {hint}\n{error}") from error


def _check_directory_is_shared(directory: Path) -> None:
    # The name is unique, so no network file system has a cached negative lookup for it.
    marker_path = directory / gather_values(f".{uuid.uuid4().hex}")[0]
    run_on_first_host(files.write_atomically)(marker_path, b"")
    with synchronize_hosts():
        directory.mkdir(parents=True, exist_ok=True)
    exists_by_host = gather_values(marker_path.exists())
    run_on_first_host(marker_path.unlink)()
    if not all(exists_by_host):
        raise InputError(
            f"Host {exists_by_host.index(False)} does not share the directory {directory} with "
            "host 0. Use a directory on gs://, or on a file system that all hosts mount."
        )
