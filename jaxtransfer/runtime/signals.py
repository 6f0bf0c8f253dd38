"""Converts SIGINT and SIGTERM into a request to stop at the next safe point."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that either signal sets. A second SIGINT raises `KeyboardInterrupt`.

    Python installs handlers only on the main thread, so on any other the event is never set.
    """
    stop_event = threading.Event()

    def handle_signal(signal_number: int, _frame: object) -> None:
        stop_event.set()
        if signal_number == signal.SIGINT:
            signal.signal(signal_number, signal.default_int_handler)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
