"""The command line. Commands import their workflows when they run, so `--help` is fast."""

import json
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

import typer

from jaxtransfer.cli.commands import app
from jaxtransfer.errors import (
    BAD_INPUT_STATUS,
    FAILED_STATUS,
    INTERRUPTED_STATUS,
    InputError,
    RunError,
)

_BROKEN_PIPE_STATUS = 128 + signal.SIGPIPE

_EXIT_TIMEOUT_SECONDS = 10


def run(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    command = typer.main.get_command(app)
    try:
        with command.make_context("jaxtransfer", list(arguments) or ["--help"]) as context:
            command.invoke(context)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except typer.Exit as request:
        return request.exit_code
    except typer.TyperException as error:
        return _report_error(arguments, BAD_INPUT_STATUS, f"{error.format_message()} See --help.")
    except InputError as error:
        return _report_error(arguments, BAD_INPUT_STATUS, str(error))
    except (RunError, OSError) as error:
        return _report_error(arguments, FAILED_STATUS, str(error))
    except KeyboardInterrupt as error:
        return _report_error(arguments, INTERRUPTED_STATUS, str(error) or "Interrupted.")
    except Exception as error:
        _report_error(arguments, FAILED_STATUS, f"{type(error).__name__}: {error}")
        raise  # This is a bug, so its traceback is printed.
    return 0


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # As Ctrl-C: the exit status is 75.
    exit_status = FAILED_STATUS
    try:
        exit_status = run(sys.argv[1:])
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            _start_exit_timer(exit_status)
    sys.exit(exit_status)


def _report_error(arguments: Sequence[str], exit_status: int, message: str) -> int:
    print(message if exit_status == INTERRUPTED_STATUS else f"Error: {message}", file=sys.stderr)
    if "--json" in arguments:
        print(json.dumps({"error": message}))
    return exit_status


def _start_exit_timer(exit_status: int) -> None:
    """At exit JAX waits for all hosts. If one has died, it would abort only after minutes."""
    sys.stdout.flush()
    timer = threading.Timer(_EXIT_TIMEOUT_SECONDS, os._exit, [exit_status])
    timer.daemon = True
    timer.start()
