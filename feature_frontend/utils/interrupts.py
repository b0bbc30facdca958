"""Deferral of SIGINT and SIGTERM around steps that must not be interrupted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Postpone SIGINT and SIGTERM until the block ends.

    Yields:
        An event that is set when a signal has arrived, so that a loop can stop early.

    Raises:
        KeyboardInterrupt: At the end of the block, if a signal arrived during it.
    """
    interrupted = threading.Event()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only it runs handlers.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, lambda *_: interrupted.set())
                stack.callback(signal.signal, signal_number, previous_handler)
        yield interrupted
    if interrupted.is_set():
        raise KeyboardInterrupt
