"""Background work that Ctrl-C and signal handlers cannot deadlock.

`concurrent.futures`, `Event` and `Condition` take their locks in Python code, so an exception at
the wrong line leaks one, and a handler that uses them again deadlocks. `SimpleQueue` and a bare
lock are written in C, and have neither fault.
"""

import atexit
import importlib
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Task(Generic[Result]):
    """A call that one thread runs and others wait for."""

    _result: Result

    def __init__(self, call: Callable[[], Result]) -> None:
        self._call: Callable[[], Result] | None = call
        self._error: BaseException | None = None
        self._is_done = False
        self._wake_ups = queue.SimpleQueue[None]()

    def run(self) -> None:
        call, self._call = self._call, None
        try:
            if call is not None:
                self._result = call()
        except BaseException as error:
            self._error = error
        self._is_done = True
        self._wake_ups.put(None)

    def cancel(self) -> None:
        """Skip the call, unless it has begun."""
        self._call = None

    def wait(self) -> None:
        while not self._is_done:
            self._wake_ups.get()
        self._wake_ups.put(None)  # For any other thread that waits.

    def result(self) -> Result:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._result


class Worker:
    """A thread that runs tasks in order. It ends when this object is dropped."""

    def __init__(self, name: str) -> None:
        self.process = os.getpid()  # A forked child has the object, but not the thread.
        self._tasks = tasks = _Tasks()
        thread = threading.Thread(target=_serve, args=(tasks,), name=name, daemon=True)
        thread.start()
        weakref.finalize(self, tasks.put, None).atexit = False
        _workers.add(self)

    def submit(self, call: Callable[[], Result]) -> Task[Result]:
        task = Task(call)
        self._tasks.put(task.run)
        return task

    def wait(self) -> None:
        """Return when every task so far has run."""
        if self.process == os.getpid():
            self.submit(lambda: None).wait()


_Tasks = queue.SimpleQueue[Callable[[], None] | None]
_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _serve(tasks: _Tasks) -> None:
    while run := tasks.get():
        run()
        del run  # Otherwise this thread would keep the last task's buffer alive.


@atexit.register
def _wait_for_workers() -> None:
    """A daemon thread that is still inside torch when the interpreter ends can crash it."""
    for worker in list(_workers):
        worker.wait()


def uninterrupted(call: Callable[[], Result]) -> Result:
    """Call a function off the main thread, so that it runs to its end even after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    task = Task(call)
    try:
        threading.Thread(target=task.run, name="gymreplay-loading").start()
    except RuntimeError:  # No thread starts at exit, or without memory for its stack.
        task.run()
    return task.result()


def import_uninterrupted(name: str) -> ModuleType:
    """Import a large package. After an interrupted import, it could never be imported again."""
    if name in sys.modules:
        return importlib.import_module(name)  # Waits, if another thread is still importing it.
    return uninterrupted(lambda: importlib.import_module(name))
