"""Calls a function in a new process in which JAX uses only the CPU.

A process holds every accelerator that it has initialized, so one that starts workers must not
compute with JAX itself.
"""

import functools
import pickle
import pkgutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxtransfer.errors import InputError, RunError
from jaxtransfer.executors.base import run_commands
from jaxtransfer.executors.processes import LocalProcess, stop_with_parent
from jaxtransfer.executors.serialization import serialize_by_value
from jaxtransfer.runtime import accelerators, resources


def call_on_cpu(
    function: str, *arguments: Any, on_poll: Callable[[], object] = lambda: None
) -> Any:
    """Calls `function` in a subprocess, and returns its result, which must be picklable.

    Args:
        function: A qualified name, as `module:function`.
        *arguments: Positional arguments, which may hold the user's code.
        on_poll: Called several times a second until the subprocess exits.

    Raises:
        InputError: `function` raised it.
        RunError: The subprocess failed in any other way.
    """
    worker = functools.partial(
        LocalProcess,
        cores=resources.get_usable_cores(),
        environment=accelerators.get_platform_environment(accelerators.CPU)
        | resources.get_thread_environment(),
    )
    # multiprocessing would execute the caller's main script again.
    with tempfile.TemporaryDirectory() as directory:
        exchange_path = Path(directory, "call")
        exchange_path.write_bytes(
            pickle.dumps((sys.path, serialize_by_value((function, arguments))))
        )
        command = [sys.executable, "-m", __name__, str(exchange_path)]
        [(status, output)] = run_commands([command], [worker], lambda _: on_poll())
        if status:
            raise RunError(f"{function} exited with status {status}.\n{output}".strip())
        result = pickle.loads(exchange_path.read_bytes())
    if isinstance(result, InputError):
        raise result
    return result


def _execute_call(exchange_path: Path) -> None:
    """Replaces the pickled call in `exchange_path` with its pickled result."""
    stop_with_parent()
    search_path, call = pickle.loads(exchange_path.read_bytes())
    sys.path[:] = search_path  # As multiprocessing does, so that the same modules are found.
    function, arguments = pickle.loads(call)
    try:
        result = pkgutil.resolve_name(function)(*arguments)
    except InputError as error:
        result = error
    exchange_path.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _execute_call(Path(sys.argv[1]))
