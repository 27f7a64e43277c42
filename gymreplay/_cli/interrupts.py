"""Ctrl-C as a request to stop, so that it never lands in the middle of a step or a write."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first signal sets the event. A further Ctrl-C interrupts, in case the env is stuck."""
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    # Under nohup, a hangup is meant to be ignored.
    wanted = [each for each in _SIGNALS if each.name != "SIGHUP" or not _is_ignored(each)]
    previous = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_ignored(number: signal.Signals) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN
