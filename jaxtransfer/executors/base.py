"""The executor interface, and the loop that dispatches commands to an executor's workers."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from jaxtransfer.errors import Interrupted
from jaxtransfer.runtime import signals

type Command = Sequence[str]

_POLL_SECONDS = 0.1


class CommandResult(NamedTuple):
    status: int
    """The exit status, or the negated number of the signal that killed the process."""
    output: str
    """The tail of standard output and standard error."""


class RunningCommand(Protocol):
    def poll(self) -> CommandResult | None:
        """Returns the result if the command has exited, without blocking."""

    def stop(self) -> None:
        """Requests that the command save a checkpoint and exit."""

    def wait(self) -> None:
        """Blocks until the command has exited."""


type Worker = Callable[[Command], RunningCommand]
"""Starts a command. It is called only after the worker's previous command has exited."""


@runtime_checkable
class _Closable(Protocol):
    def close(self) -> None: ...


class Capacity(NamedTuple):
    """The workers that can run at the same time."""

    worker_count: int
    cores_per_accelerator: int = 0
    """The cores of a worker that has an accelerator, or 0 if workers train on the CPU."""


class Executor(Protocol):
    """Provides the workers for a set of commands.

    In both methods, `requested_count` is the user's `workers`, or `None` for the default, and
    `memory_bytes` has the estimated memory of each command.
    """

    def get_capacity(self, requested_count: int | None, memory_bytes: Sequence[int]) -> Capacity:
        """Returns how many commands run at once. It validates nothing, and starts nothing."""

    def make_workers(
        self, requested_count: int | None, memory_bytes: Sequence[int]
    ) -> Sequence[Worker]:
        """Returns the workers, or raises `InputError` if the commands do not fit in memory."""


class _Assignment(NamedTuple):
    command_index: int
    command: RunningCommand


def run_commands(
    commands: Iterable[Command],
    workers: Sequence[Worker],
    on_poll: Callable[[list[int]], object] = lambda _: None,
    on_end: Callable[[int, CommandResult], object] = lambda *_: None,
) -> list[CommandResult]:
    """Runs every command, regardless of failures.

    Args:
        commands: Started in order. The next one is consumed only when a worker is idle.
        workers: Each runs one command at a time. Its `close`, if any, is called at the end.
        on_poll: Called several times a second with the indices of the running commands.
        on_end: Called with the index and result of each command that exits without a stop request.

    Returns:
        The results, in the order of `commands`.

    Raises:
        Interrupted: After SIGINT or SIGTERM, once every running command has been stopped.
    """
    pending = enumerate(commands)
    results: dict[int, CommandResult] = {}
    running: dict[int, _Assignment] = {}  # By worker index.
    with signals.catch_stop_signals() as stop_event:
        try:
            while not stop_event.is_set():
                for worker_index, start_command in enumerate(workers):
                    assignment = running.get(worker_index)
                    result = assignment.command.poll() if assignment else None
                    if stop_event.is_set():
                        break
                    if result is not None:
                        command_index = running.pop(worker_index).command_index
                        results[command_index] = result
                        on_end(command_index, result)
                    if worker_index not in running and (item := next(pending, None)):
                        command_index, command = item
                        running[worker_index] = _Assignment(command_index, start_command(command))
                on_poll([assignment.command_index for assignment in running.values()])
                if not running:
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            for assignment in running.values():
                assignment.command.stop()
            for assignment in running.values():
                assignment.command.wait()
            for worker in workers:
                if isinstance(worker, _Closable):
                    worker.close()
    if stop_event.is_set():
        raise Interrupted("Stopped, with every run saved. Repeat the command to resume.")
    return [results[index] for index in sorted(results)]
