"""Runs commands sequentially, as function calls in this process."""

import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtransfer.errors import BAD_INPUT_STATUS, FAILED_STATUS, InputError, RunError
from jaxtransfer.executors.base import Capacity, Command, CommandResult, Worker
from jaxtransfer.runtime import resources


class _FinishedCall(NamedTuple):
    result: CommandResult

    def poll(self) -> CommandResult:
        return self.result

    def stop(self) -> None: ...

    def wait(self) -> None: ...


class InProcessExecutor:
    """A single worker, with all of this process's devices and imported modules.

    Args:
        run_command: The in-process equivalent of running a command in a subprocess.
        has_accelerator: Whether this process trains on an accelerator.
    """

    def __init__(self, run_command: Callable[[Command], object], has_accelerator: bool) -> None:
        self._run_command = run_command
        self._has_accelerator = has_accelerator

    def get_capacity(self, requested_count: int | None, memory_bytes: Sequence[int]) -> Capacity:
        core_count = resources.count_usable_cores() if self._has_accelerator else 0
        return Capacity(min(1, len(memory_bytes)), core_count)

    def make_workers(
        self, requested_count: int | None, memory_bytes: Sequence[int]
    ) -> list[Worker]:
        if requested_count not in (None, 1):
            raise InputError(f"workers={requested_count} must be 1 for executor=in-process.")
        return [self._call_command]

    def _call_command(self, command: Command) -> _FinishedCall:
        """Converts an exception to an exit status. `KeyboardInterrupt` propagates."""
        try:
            self._run_command(command)
        except InputError as error:
            return _FinishedCall(CommandResult(BAD_INPUT_STATUS, f"Error: {error}"))
        except (RunError, OSError) as error:
            return _FinishedCall(CommandResult(FAILED_STATUS, f"Error: {error}"))
        except Exception:
            return _FinishedCall(CommandResult(FAILED_STATUS, traceback.format_exc()))
        return _FinishedCall(CommandResult(0, ""))
