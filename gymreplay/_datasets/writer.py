"""Writes a part on a thread of its own, so that the env's thread only copies rows."""

import queue
import threading
from collections.abc import Callable

from gymreplay._datasets.filesystem.files import WriteFailed
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.row_groups import (
    GROUP_BYTES,
    GROUP_ROWS,
    GroupBuilder,
    grouped,
    without_cuts,
)
from gymreplay._store.layout import Layout
from gymreplay._store.rows import Rows
from gymreplay._threads import Task

# With this many groups waiting, recording waits for the disk. That is what bounds memory.
_MAX_BACKLOG = 2


class BackgroundWriter:
    """Writes rows to disk in the order in which they are added.

    Its thread takes only this object's lock, so callers may wait for it while they hold
    their own. After a failure nothing more is written: the part stays an exact prefix.

    Only that thread dequeues groups. So `flush` changes nothing on the caller's thread,
    and a signal handler may call it in the middle of another `flush`.
    """

    def __init__(
        self, folder: Location, writer: PartWriter, on_failure: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._writer = writer
        self._on_failure = on_failure
        self._layout: Layout | None = None
        self._failure: BaseException | None = None
        self._lock = threading.RLock()
        self._groups: list[GroupBuilder | Rows] = []  # The last may still be filling.
        # The last rows added, their builder, and its row count before them.
        self._last_add: tuple[Rows, GroupBuilder, int] | None = None
        self._last_large: Rows | None = None
        self._tasks = queue.SimpleQueue[Task[None] | None]()
        self._is_stopped, self._may_compact = False, True
        threading.Thread(target=self._run, name="gymreplay-writer", daemon=True).start()

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def add(self, layout: Layout, rows: Rows) -> None:
        self.check()
        self._layout = layout
        with self._lock:
            self._enqueue(rows)
            groups = len(self._groups)
            has_filled = groups and not _has_room(self._groups[-1])
        if has_filled:
            task = self._submit(self._write_full)
            if groups >= _MAX_BACKLOG:
                task.wait()

    def flush(self) -> None:
        """Block until every added row is on disk."""
        self.check()
        self._submit(self._write_all).wait()
        self.check()

    def stop(self) -> None:
        """End the thread, once it has finished its pending tasks."""
        self._submit(self._stop).wait()
        self._is_stopped = True
        self._tasks.put(None)

    def fail(self, error: BaseException) -> None:
        """Record a failure, and refuse all further rows."""
        self._failure = error
        self._on_failure()

    def check(self) -> None:
        """Raise if a write has failed."""
        if self._failure is not None:
            raise WriteFailed(
                f"could not write the dataset {self._folder} ({self._failure}). It is sound up to "
                "its last flush, and the buffer still holds its steps: close() it to go on "
                "without the dataset, and save() it elsewhere"
            ) from self._failure

    def _enqueue(self, rows: Rows) -> None:
        """Idempotent: after a Ctrl-C in here, the store passes the same rows again."""
        last = self._groups[-1] if self._groups else None
        if self._last_add is not None and self._last_add[0] is rows:
            _, builder, count_before = self._last_add
            if builder.count > count_before:
                return
            last = None  # Never append to a builder after an interrupted add.
        if rows.records.nbytes >= GROUP_BYTES or len(rows) >= GROUP_ROWS:
            if rows is not self._last_large:
                self._last_large, self._groups = rows, [*self._groups, rows]
            return
        if not isinstance(last, GroupBuilder) or last.full:
            self._groups.append(last := GroupBuilder())
        self._last_add = rows, last, last.count
        last.add(rows)

    def _submit(self, work: Callable[[], None]) -> Task[None]:
        task = Task(lambda: self._attempt(work))
        self._tasks.put(task)
        if self._is_stopped:  # Everything was written before the stop.
            task.cancel()
            task.run()
        return task

    def _run(self) -> None:
        while task := self._tasks.get():
            task.run()
            del task
            self._attempt(self._compact)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            if not self.failed:
                work()
        except BaseException as error:
            self.fail(error)
            with self._lock:
                self._groups = []

    def _compact(self) -> None:
        """Merge at least one row group, so that compaction keeps up with frequent flushes."""
        while self._may_compact and self._layout and self._writer.compact(self._layout):
            if not self._tasks.empty():
                return

    def _stop(self) -> None:
        """The folder is about to be unlocked, so nothing may be written after this."""
        self._may_compact = False

    def _write_all(self) -> None:
        self._write(len(self._groups))
        self._writer.seal()

    def _write_full(self) -> None:
        with self._lock:
            count = len(self._groups) - bool(self._groups and _has_room(self._groups[-1]))
        self._write(count)

    def _write(self, count: int) -> None:
        for _ in range(count):
            with self._lock:
                queued = self._groups.pop(0)
            assert self._layout is not None
            if isinstance(queued, GroupBuilder) and not queued.count:
                continue
            for group in [queued.rows()] if isinstance(queued, GroupBuilder) else grouped([queued]):
                self._writer.write(self._layout, without_cuts(group))


def _has_room(group: GroupBuilder | Rows) -> bool:
    return isinstance(group, GroupBuilder) and not group.full
