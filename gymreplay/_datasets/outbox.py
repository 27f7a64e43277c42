"""Writes a part on a thread of its own, so that the env's thread only copies rows."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from gymreplay._datasets.folder import WriteFailed
from gymreplay._datasets.groups import GROUP_BYTES, GROUP_ROWS, Pile, grouped, without_cuts
from gymreplay._datasets.parts import PartWriter
from gymreplay._locations.locations import Location
from gymreplay._store.layout import Layout
from gymreplay._store.rows import Rows

# With this many groups waiting, recording waits for the disk. That is what bounds memory.
_BACKLOG = 2


class Outbox:
    """Takes rows in order, and gets them to disk in that order.

    Its thread takes no lock but the outbox's own, so callers may wait for it while they hold
    theirs. After a failure nothing more is written: the part stays an exact prefix.
    """

    def __init__(
        self, folder: Location, writer: PartWriter, on_failure: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._writer = writer
        self._on_failure = on_failure
        self._layout: Layout | None = None
        self._changed = threading.Condition()
        self._pile = Pile()
        self._taken: Rows | None = None
        self._jobs: deque[Pile | Rows | None] = deque()  # None asks for a seal
        self._seals_asked = self._seals_done = 0
        self._closing = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="gymreplay-writer", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def add(self, layout: Layout, rows: Rows) -> None:
        with self._changed:
            self.check()
            self._layout = layout
            # After a Ctrl-C in here the store offers the same rows again.
            if rows is not self._taken:
                self._take(rows)
            while len(self._jobs) > _BACKLOG and not self.failed:
                self._changed.wait()

    def flush(self) -> None:
        """Returns when all that was added is on disk."""
        with self._changed:
            self.check()
            if self._closing:
                return
            self._hand_over()
            self._jobs += [None]
            self._seals_asked += 1
            self._changed.notify_all()
            asked = self._seals_asked
            while self._seals_done < asked and not self.failed:
                self._changed.wait()
            self.check()

    def stop(self) -> None:
        """Ends the thread, once it has done what it was asked."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()

    def fail(self, error: BaseException) -> None:
        """Takes no more rows from now on."""
        with self._changed:
            self._failure = error
            self._on_failure()
            self._changed.notify_all()

    def check(self) -> None:
        """Raises if a write has failed."""
        if self._failure is not None:
            raise WriteFailed(
                f"could not write the dataset {self._folder} ({self._failure}). It is sound up to "
                "its last flush, and the buffer still holds its steps: close() it to go on "
                "without the dataset, and save() it elsewhere"
            ) from self._failure

    def _take(self, rows: Rows) -> None:
        if rows.records.nbytes >= GROUP_BYTES or len(rows) >= GROUP_ROWS:
            self._hand_over()
            self._taken = rows
            self._jobs += [rows]
            self._changed.notify_all()
            return
        pile, count = self._pile, self._pile.count
        try:
            pile.add(rows)
        except BaseException:
            self._hand_over()  # Nothing may follow a half-made addition.
            raise
        finally:
            if pile.count > count:
                self._taken = rows
        if pile.full:
            self._hand_over()

    def _hand_over(self) -> None:
        if self._pile.count:
            pile, self._pile = self._pile, Pile()
            self._jobs += [pile]
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            merging = False
            while True:
                with self._changed:
                    while not (self._jobs or merging or self._closing):
                        self._changed.wait()
                    if self._closing and not self._jobs:
                        return
                if self._jobs:
                    self._do_next_job()
                merging = self._layout is not None and self._writer.compact(self._layout)
        except BaseException as error:
            self.fail(error)
            self._jobs.clear()

    def _do_next_job(self) -> None:
        job = self._jobs[0]
        if job is None:
            self._writer.seal()
        else:
            assert self._layout is not None
            for group in [job.rows()] if isinstance(job, Pile) else grouped([job]):
                self._writer.write(self._layout, without_cuts(group))
        with self._changed:
            self._jobs.popleft()
            self._seals_done += job is None
            self._changed.notify_all()
