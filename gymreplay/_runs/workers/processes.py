"""The local engine: a spawned process for each worker, with a pipe to it."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from gymreplay._runs.loop import Tally
from gymreplay._runs.workers import watchdog
from gymreplay._runs.workers.protocol import Failure, Finished, Message, Ready, Result, Share
from gymreplay._runs.workers.worker import work

_GO, _STOP = "go", "stop"
_INTERRUPTED_SECONDS = 3.0  # for a stuck worker to write what it has
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    result: Result | None = None
    aborted_as: Failure | None = None
    kill_at: float = math.inf

    def send(self, command: str) -> None:
        with suppress(OSError):  # its death will be noticed
            self.pipe.send(command)

    def messages(self) -> Iterator[Message]:
        """Pending messages, except the result, which is kept until the process is gone."""
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, Ready | Tally):
                    yield message
                else:
                    self.result = message

    def interrupt(self) -> None:
        if sys.platform != "win32" and self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, signal.SIGINT)

    def kill(self) -> None:
        """Kill the process, and any that its envs started."""
        if sys.platform != "win32" and self.process.pid:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Processes:
    """An `Engine`."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self._shares = shares
        self._workers: dict[int, _Worker] = {}
        self._retries: Counter[int] = Counter()
        self._is_stopping = False
        try:
            for share in shares:
                self._start(share)
        except BaseException:
            self.close()
            raise

    @property
    def is_running(self) -> bool:
        return bool(self._workers)

    def receive(self, seconds: float) -> Iterator[tuple[int, Message]]:
        workers = self._workers.values()
        # A pipe that has been closed is always ready.
        pipes = [worker.pipe for worker in workers if worker.result is None]
        wait([*pipes, *(worker.process.sentinel for worker in workers)], seconds)
        for number, worker in list(self._workers.items()):
            if time.monotonic() > worker.kill_at:
                worker.process.kill()
            is_gone = not worker.process.is_alive()  # asked first, so that no message is missed
            for message in worker.messages():
                yield number, message
            if is_gone:
                worker.kill()
                del self._workers[number]
                share = self._shares[number]
                result = self._result_of(worker, share)
                yield number, result
                if isinstance(result, Failure):
                    self._retries[number] += 1
                    retries = share.config.settings.run.retries
                    if not self._is_stopping and self._retries[number] <= retries:
                        self._start(share)

    def admit(self, worker: int) -> None:
        self._workers[worker].send(_GO)

    def abort(self, worker: int, failure: Failure) -> None:
        stuck = self._workers[worker]
        stuck.aborted_as, stuck.kill_at = failure, time.monotonic() + _INTERRUPTED_SECONDS
        stuck.send(_STOP)
        stuck.interrupt()

    def stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            for worker in self._workers.values():
                worker.send(_STOP)

    def close(self) -> None:
        try:
            self.stop()
            for worker in self._workers.values():
                worker.interrupt()
            deadline = time.monotonic() + _INTERRUPTED_SECONDS
            for worker in self._workers.values():
                wait([worker.process.sentinel], max(deadline - time.monotonic(), 0))
        finally:
            while self._workers:
                self._workers.popitem()[1].kill()

    def _start(self, share: Share) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        # Not a daemon, since those may not start an async env's processes.
        process = context.Process(target=_serve, args=(share, theirs), name="gymreplay-worker")
        with _one_thread_each(), _sigint_blocked(), theirs:
            process.start()
            self._workers[share.worker] = _Worker(process, ours)

    def _result_of(self, worker: _Worker, share: Share) -> Result:
        result, code = worker.result, worker.process.exitcode or 0
        is_short = isinstance(result, Finished) and not share.is_met_by(result.done)
        if worker.aborted_as and (result is None or is_short):
            return worker.aborted_as
        if result is None and code >= 0:
            return Failure(f"exited with status {code}")
        if result is None:
            names = {each.value: each.name for each in signal.Signals}
            return Failure(f"was killed by {names.get(-code, f'signal {-code}')}")
        return Failure("was stopped by a signal") if is_short and not self._is_stopping else result


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """As on Ray. A thread count that varied by machine could also change a policy's rounding."""
    is_chosen = "OMP_NUM_THREADS" in os.environ
    unset = [] if is_chosen else [name for name in _THREAD_COUNTS if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "1"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """A child inherits this, so that Ctrl-C does not interrupt its imports."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # starting it would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _PipeChannel:
    """A `Channel`. The parent's death counts as a request to stop."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._is_stopped = False
        self._is_closing = False  # It is writing its last steps, which must not be interrupted.

    def wait_for_start(self, ready: Ready) -> bool:
        self.send(ready)
        try:
            return not self._is_stopped and self._pipe.recv() == _GO
        except (EOFError, OSError):
            return False

    def report(self, done: Tally) -> bool:
        self.send(done)
        self._is_closing = self._is_stopped or self._pipe.poll()
        return not self._is_closing

    def send(self, message: Message) -> None:
        try:
            self._pipe.send(message)
        except OSError:
            self._is_stopped = True

    def on_signal(self, number: int, frame: object) -> None:
        """SIGINT after an unanswered request to stop means that the worker is stuck."""
        if number == signal.SIGINT and self._pipe.poll() and not self._is_closing:
            self._is_closing = True
            raise KeyboardInterrupt
        self._is_stopped = True


def _serve(share: Share, pipe: Connection) -> None:
    channel = _PipeChannel(pipe)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        # Leave the terminal's process group, and lead one that includes the envs' processes.
        os.setsid()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, channel.on_signal)
    _end_with_parent()
    with suppress(KeyboardInterrupt):
        channel.send(work(share, channel))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch_on_a_thread() -> None:
        parent.join()
        time.sleep(watchdog.KILL_SECONDS)
        os._exit(1)

    if sys.platform == "win32":  # It has no process groups for the watchdog to end.
        threading.Thread(target=watch_on_a_thread, daemon=True).start()
    else:
        command = [sys.executable, "-I", "-S", watchdog.__file__, str(os.getpid())]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)  # It is meant to outlive this process.
            subprocess.Popen(command, stdin=parent.sentinel, stdout=subprocess.DEVNULL)
