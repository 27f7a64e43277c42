"""Keeps a dataset in step with a store: the lock, the timer, and what exit and fork need."""

from __future__ import annotations

import atexit
import contextlib
import gc
import multiprocessing.util
import os
import queue
import sys
import threading
import time
import weakref

from gymreplay._datasets.directory import claim
from gymreplay._datasets.filesystem.files import WriteFailed, writing
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.lock import Busy, Lock
from gymreplay._datasets.manifest import Manifest
from gymreplay._datasets.manifest_writer import ManifestWriter
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.writer import BackgroundWriter
from gymreplay._errors import DatasetError, GymReplayError
from gymreplay._store.layout import Layout
from gymreplay._store.rows import CUT, Rows
from gymreplay._store.store import Store

_open: list[DatasetStream] = []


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
    for stream in list(_open):
        if stream.abandoned:
            stream.close_or_report()


class DatasetStream:
    """Appends all that a store commits to one part of a dataset.

    The store's lock guards this object too. `owner` is held weakly: when it is gone, the dataset
    is finished. Without a `describer`, another process writes dataset.json.
    """

    def __init__(
        self,
        folder: Location,
        lock: Lock,
        writer: PartWriter,
        store: Store,
        owner: object,
        flush_seconds: float,
        manifest_writer: ManifestWriter | None = None,
    ) -> None:
        self._folder = folder
        self._lock = lock
        self._store = store
        self._owner = weakref.ref(owner)
        self._manifest_writer = manifest_writer
        self.closed = self._failure_told = False
        self._writer = BackgroundWriter(folder, writer, self._on_failure)
        self._stops = queue.SimpleQueue[None]()
        self._timer = threading.Thread(
            target=self._tick, args=(flush_seconds,), name="gymreplay-timer", daemon=True
        )
        store.sink = self._accept
        _open.append(self)
        if multiprocessing.parent_process() is not None:
            # Such a child skips `atexit`, and a Pool kills its workers once they have returned.
            multiprocessing.util.Finalize(owner, self._close_in_child, exitpriority=0)
        self._timer.start()

    @property
    def abandoned(self) -> bool:
        return self._owner() is None

    def describe(self, manifest: Manifest) -> None:
        """Passes on the buffer's new schema and settings."""
        if self._manifest_writer is not None and not self.closed:
            self._manifest_writer.describe(manifest)

    def flush(self) -> None:
        """Returns when all that the store has committed is on disk."""
        if self.closed:
            return
        try:
            self._writer.flush()
        except WriteFailed:
            self._failure_told = True
            raise

    def close(self) -> None:
        """Flushes and lets go of the folder. Raises a failure that nobody has been told of.

        Call it through the store's `persist`. After Ctrl-C it can be called again.
        """
        if self.closed:
            return
        try:
            self._writer.flush()
        except WriteFailed:
            self._finish()
            if not self._failure_told:
                raise
        else:
            self._finish()

    def close_or_report(self) -> None:
        """Closes where there is no caller to raise to."""
        try:
            if not self.closed:
                self._store.persist(self.close)
        except GymReplayError as error:
            print(f"gymreplay: {error}", file=sys.stderr)

    def _close_in_child(self) -> None:
        # The garbage collector may drop the buffer on the very thread that a close waits for.
        if threading.current_thread() is threading.main_thread():
            self.close_or_report()

    def _finish(self) -> None:
        self._stops.put(None)
        self._store.sink = None
        self._writer.stop()
        self._store.is_sink_broken = False
        self._lock.release()
        self.closed = True
        _open.remove(self)

    def _accept(self, rows: Rows) -> None:
        layout = self._store.layout
        assert layout is not None
        if self._writer.failed and _only_cuts(rows):
            return  # No step is lost: the end of the dataset implies these cuts.
        try:
            self._prepare_for_rows(layout)
            self._writer.add(layout, rows)
        except WriteFailed:
            self._failure_told = True
            raise

    def _prepare_for_rows(self, layout: Layout) -> None:
        self._writer.check()
        try:
            if self._manifest_writer is not None:
                self._manifest_writer.before_rows(layout)
        except WriteFailed as error:
            self._writer.fail(error.__cause__ or error)
            self._writer.check()

    def _on_failure(self) -> None:
        self._store.is_sink_broken = True

    def _tick(self, seconds: float) -> None:
        spent = 0.0
        while not self._is_stopped(within=seconds - spent):
            began = time.monotonic()
            if self.abandoned:
                self.close_or_report()
            elif not self._writer.failed:
                # The recording loop meets it again, where it can be caught.
                with contextlib.suppress(WriteFailed):
                    self._flush_on_time(patience=seconds / 10)
            spent = min(time.monotonic() - began, seconds / 2)

    def _is_stopped(self, within: float) -> bool:
        try:
            self._stops.get(timeout=within)
        except queue.Empty:
            return False
        return True

    def _flush_on_time(self, patience: float) -> None:
        while not self._store.lock.acquire(timeout=patience):
            # A long save has the store. The steps before it must not wait for its end.
            self._writer.flush()
        try:
            self._store.commit_in_background()
        finally:
            self._store.lock.release()
        self._writer.flush()

    def leave_to_parent(self) -> None:
        """In a forked child, which has none of the threads."""
        self.closed = True
        self._store.sink = self._refuse

    def _refuse(self, rows: Rows) -> None:
        if not _only_cuts(rows):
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
        for stream in list(_open):
            stack.callback(stream.close_or_report)


def _leave_to_parent() -> None:
    while _open:
        _open.pop().leave_to_parent()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_to_parent)
