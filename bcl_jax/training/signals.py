"""Turns the signals that announce a pre-emption into a request to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGUSR1")]


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the signals set. A second SIGINT interrupts at once."""
    requested, interrupted = threading.Event(), False

    def request(number: int, frame: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        requested.set()

    with contextlib.ExitStack() as stack:
        # Python lets only the main thread handle signals.
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, request) or signal.SIG_DFL)
        yield requested
