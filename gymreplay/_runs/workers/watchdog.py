"""A tiny process beside each local worker, which ends the worker if the command is killed.

A thread could not do this: an env that is stuck in C code may hold the GIL forever. This file is
run as a script, in the worker's process group, and imports only the standard library.
"""

import os
import signal
import sys
import time

INTERRUPT_SECONDS = 2.0  # for the worker to finish its step
KILL_SECONDS = 6.0  # for it to write its steps too


def watch(worker: int) -> None:
    """Standard input is a pipe that only the command holds open."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    if not _ends_within(worker, INTERRUPT_SECONDS):
        os.kill(worker, signal.SIGINT)
        _ends_within(worker, KILL_SECONDS - INTERRUPT_SECONDS)
    os.killpg(worker, signal.SIGKILL)  # with the processes of its envs, and this one


def _ends_within(worker: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while os.getppid() == worker and time.monotonic() < deadline:
        time.sleep(0.05)
    return os.getppid() != worker


if __name__ == "__main__":
    watch(int(sys.argv[1]))
