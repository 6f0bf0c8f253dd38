"""Subprocesses that are pinned to cores, and that stop when their parent exits."""

import contextlib
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Self

from jaxtransfer.executors.base import Command, CommandResult

_MAX_OUTPUT_BYTES = 20_000


class LocalProcess:
    """A subprocess that is pinned to `cores`, with `environment` added to this process's."""

    def __init__(self, command: Command, cores: list[int], environment: Mapping[str, str]) -> None:
        self._output_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._output_offset = 0
        self.connection, child_connection = multiprocessing.Pipe()
        """The child's standard input. See `stop_with_parent` and `serve_requests`."""
        with child_connection:
            self._process = subprocess.Popen(
                command,
                stdin=child_connection.fileno(),
                stdout=self._output_file,
                stderr=self._output_file,
                env={**os.environ, **environment},
            )
        if hasattr(os, "sched_setaffinity"):
            # This takes effect long before JAX and EnvPool size their thread pools.
            os.sched_setaffinity(self._process.pid, cores)

    def poll(self) -> CommandResult | None:
        status = self._process.poll()
        if status is None:
            return None
        output = self.read_output()
        self.wait()
        return CommandResult(status, output)

    def read_output(self) -> str:
        """Returns the end of what the process has printed since the previous call."""
        descriptor = self._output_file.fileno()
        size = os.fstat(descriptor).st_size
        start = max(size - _MAX_OUTPUT_BYTES, self._output_offset)
        self._output_offset = size
        # The child shares the file position, so `seek` would make it overwrite its output.
        return os.pread(descriptor, size - start, start).decode(errors="replace")

    def stop(self) -> None:
        self._process.terminate()

    def wait(self) -> None:
        with self._process, self._output_file, self.connection:
            self._process.wait()


class PersistentWorker:
    """Runs commands in one process, which keeps its imports and its compiled programs.

    Its commands differ only in their last argument. That is sent as a request to the process, which
    calls `serve_requests`. If the process exits, the next command starts another.
    """

    def __init__(self, cores: list[int], environment: Mapping[str, str]) -> None:
        self.cores = cores
        self.environment = environment
        self._process: LocalProcess | None = None

    def __call__(self, command: Command) -> Self:
        *program, request = command
        if self._process is None or self._process.poll():
            self._process = LocalProcess(program, self.cores, self.environment)
        with contextlib.suppress(ConnectionError):  # `poll` reports why the process has exited.
            self._process.connection.send(request)
        return self

    def poll(self) -> CommandResult | None:
        process = self._process
        assert process
        with contextlib.suppress(EOFError, ConnectionError):
            if process.connection.poll():
                process.connection.recv()
                return CommandResult(0, process.read_output())
        result = process.poll()
        if result:
            self._process = None
        return result

    def stop(self) -> None:
        if self._process:
            self._process.stop()

    def wait(self) -> None:
        """Makes the process exit after its command, if it has one, and blocks until it has."""
        if self._process:
            with contextlib.suppress(ConnectionError):
                self._process.connection.send(None)
            self._process.wait()
        self._process = None

    def close(self) -> None:
        self.wait()


def serve_requests(handle_request: Callable[[str], object]) -> None:
    """Handles the requests of the `PersistentWorker` that started this process, until it closes.

    This process gets SIGTERM when that worker's process exits.
    """
    connection = Connection(os.dup(sys.stdin.fileno()))
    requests: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def receive_requests() -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                requests.put(connection.recv())
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=receive_requests, daemon=True).start()
    while (request := requests.get()) is not None:
        handle_request(request)
        with contextlib.suppress(ConnectionError):  # SIGTERM follows.
            connection.send(None)


def stop_with_parent() -> None:
    """Sends SIGTERM to this process when the process of its `LocalProcess` exits."""

    def wait_for_parent_exit() -> None:
        os.read(sys.stdin.fileno(), 1)  # The parent never writes, so this returns only at EOF.
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
