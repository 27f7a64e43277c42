"""Keeps a dataset in step with a store: the lock, the timer, and what exit and fork need."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable

from gymreplay._datasets.claims import claim
from gymreplay._datasets.folder import WriteFailed, writing
from gymreplay._datasets.lock import Busy, Lock
from gymreplay._datasets.outbox import Outbox
from gymreplay._datasets.parts import PartWriter
from gymreplay._errors import DatasetError, NotEnoughMemory
from gymreplay._locations.locations import Location
from gymreplay._store.disk import SharedFilesLock
from gymreplay._store.layout import Layout
from gymreplay._store.rows import CUT, Rows
from gymreplay._store.store import Store

_open: list[Streamer] = []
_forking = threading.local()


def claim_for_stream(folder: Location) -> Lock:
    """Locks the folder, even if a buffer that the program has let go of was writing there."""
    with writing(folder):
        try:
            return claim(folder)
        except Busy:
            gc.collect()
            close_abandoned()
            return claim(folder)


def close_abandoned() -> None:
    """Finishes now the datasets of buffers that were dropped without a `close`."""
    for streamer in list(_open):
        if streamer.abandoned:
            streamer.close_or_report()


class Streamer:
    """Appends all that a store commits to one part of a dataset.

    The store's lock guards this object too. `owner` is held weakly: when it is gone, the dataset
    is finished. `before_rows` may raise `WriteFailed`.
    """

    def __init__(
        self,
        folder: Location,
        lock: Lock,
        writer: PartWriter,
        store: Store,
        owner: object,
        flush_seconds: float,
        before_rows: Callable[[Layout], None] = lambda _: None,
    ) -> None:
        self._folder = folder
        self._lock = lock
        self._store = store
        # The timer and the fork hooks need the bare lock: it can time out, and never raises.
        self._mutex = store.lock.threads if isinstance(store.lock, SharedFilesLock) else store.lock
        self._owner = weakref.ref(owner)
        self._before_rows = before_rows
        self.closed = self._failure_told = False
        self._outbox = Outbox(folder, writer, self._on_failure)
        self._stopping = threading.Event()
        self._timer = threading.Thread(
            target=self._tick, args=(flush_seconds,), name="gymreplay-timer", daemon=True
        )
        store.sink = self._accept
        _open.append(self)
        self._timer.start()

    @property
    def abandoned(self) -> bool:
        return self._owner() is None

    def flush(self) -> None:
        if self.closed:
            return
        try:
            self._store.commit()
            self._outbox.flush()
        except WriteFailed:
            self._failure_told = True
            raise

    def close(self) -> None:
        """Flushes and lets go of the folder. Raises a failure that nobody has been told of."""
        with self._store.lock:
            if self.closed:
                return
            told = self._failure_told
            try:
                try:
                    with contextlib.suppress(NotEnoughMemory):  # The rows are stored and sent.
                        self._store.commit()
                finally:
                    self._outbox.flush()
            except WriteFailed:
                self._finish()
                if not told:
                    raise
            else:
                self._finish()

    def close_or_report(self) -> None:
        """Closes where there is no caller to raise to."""
        try:
            self.close()
        except DatasetError as error:
            print(f"gymreplay: {error}", file=sys.stderr)

    def _finish(self) -> None:
        self._stopping.set()
        self._outbox.stop()
        self.closed = True
        self._store.sink = None
        self._store.sink_failed = False
        self._lock.release()
        _open.remove(self)

    def _accept(self, rows: Rows) -> None:
        layout = self._store.layout
        assert layout is not None
        if self._outbox.failed and _only_cuts(rows):
            return  # No step is lost: the end of the dataset implies these cuts.
        try:
            self._prepare_for_rows(layout)
            self._outbox.add(layout, rows)
        except WriteFailed:
            self._failure_told |= threading.current_thread() is not self._timer
            raise

    def _prepare_for_rows(self, layout: Layout) -> None:
        self._outbox.check()
        try:
            self._before_rows(layout)
        except WriteFailed as error:
            self._outbox.fail(error.__cause__ or error)
            self._outbox.check()

    def _on_failure(self) -> None:
        self._store.sink_failed = True

    def _tick(self, seconds: float) -> None:
        spent = 0.0
        while not self._stopping.wait(seconds - spent):
            began = time.monotonic()
            if self.abandoned:
                self.close_or_report()
            elif not self._outbox.failed:
                # The recording loop meets either again, where it can be caught.
                with contextlib.suppress(WriteFailed, NotEnoughMemory):
                    self._flush_on_time(patience=seconds / 10)
            spent = min(time.monotonic() - began, seconds / 2)

    def _flush_on_time(self, patience: float) -> None:
        while not self._mutex.acquire(timeout=patience):
            # A long save has the store. The steps before it must not wait for its end.
            self._outbox.flush()
        try:
            self._store.commit()
        finally:
            self._mutex.release()
        self._outbox.flush()

    def _hold_for_fork(self) -> None:
        # Else the child could inherit the lock from our timer, which does not run there.
        self._mutex.acquire()
        _forking.held.append(self)
        if not self._outbox.failed:
            told = self._failure_told
            with contextlib.suppress(WriteFailed):
                self._store.commit()
            self._failure_told = told

    def _leave_to_parent(self) -> None:
        self.closed = True
        self._store.sink = self._refuse

    def _refuse(self, rows: Rows) -> None:
        if not self._store.sink_failed and not _only_cuts(rows):
            raise DatasetError(
                f"{self._folder} is written by the process that this one was forked from; "
                "make a buffer with another path in this process"
            )


def _only_cuts(rows: Rows) -> bool:
    return bool((rows.records["flags"] == CUT).all())


@atexit.register
def _close_all() -> None:
    # A stack runs every callback, whatever an earlier one raised.
    with contextlib.ExitStack() as stack:
        for streamer in _open:
            stack.callback(streamer.close_or_report)


def _before_fork() -> None:
    _forking.held = []
    # In the order in which `extend` takes two stores' locks.
    for streamer in sorted(_open, key=lambda streamer: id(streamer._store)):
        streamer._hold_for_fork()


def _after_fork() -> None:
    for streamer in _forking.held:
        streamer._mutex.release()
    _forking.held = []


def _after_fork_in_child() -> None:
    _after_fork()
    while _open:
        _open.pop()._leave_to_parent()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
