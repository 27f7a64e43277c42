"""Ctrl-C as a request to stop, so that it never lands in the middle of a step or a write."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Slurm and Kubernetes send SIGKILL 30 s after SIGTERM, by default.
_STOP_SECONDS = 20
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


@contextmanager
def interrupting_if_stuck(stop: threading.Event, tell: Callable[[str], None]) -> Iterator[None]:
    """Stands in for the second Ctrl-C, which a scheduler does not send."""
    is_over, main_thread = threading.Event(), threading.get_ident()

    def watch() -> None:
        waited = 0
        while not is_over.wait(1):
            waited += stop.is_set()
            if waited > _STOP_SECONDS:
                tell(f"The run has not stopped after {_STOP_SECONDS} s; interrupting it.")
                if sys.platform == "win32":
                    signal.raise_signal(signal.SIGINT)
                else:  # Only that thread's own signal ends a system call that it waits in.
                    signal.pthread_kill(main_thread, signal.SIGINT)
                return

    thread = threading.Thread(target=watch, name="gymreplay-stop", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _is_ignored(number: signal.Signals) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN
