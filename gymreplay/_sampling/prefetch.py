"""Batches that are prepared on a thread while the caller trains on the last one."""

import functools
import os
from collections import deque
from collections.abc import Callable

from gymreplay._checks import check_int
from gymreplay._sampling import Batch, View
from gymreplay._store.locking import is_inside_a_store
from gymreplay._threads import Task, Worker


class BatchStream:
    """An endless iterator of batches. Its thread ends on `close`, or when it is dropped.

    An error, such as `NotEnoughData`, is raised by `next`, and the call after it tries again.
    """

    def __init__(self, sample: Callable[[], Batch], prefetch: int) -> None:
        self._sample, self._prefetch = sample, prefetch
        self._worker: Worker | None = None
        self._ahead: deque[Task[Batch]] = deque()
        self._is_closed = False

    def __iter__(self) -> "BatchStream":
        return self

    def __next__(self) -> Batch:
        if self._is_closed:
            raise StopIteration
        # In a signal handler, the worker could be waiting for the call that was interrupted.
        if not self._prefetch or is_inside_a_store():
            return self._sample()
        if self._worker is None or self._worker.process != os.getpid():
            self._ahead.clear()  # In a forked child, these are the parent's batches.
            self._worker = Worker("gymreplay-stream")
        while len(self._ahead) <= self._prefetch:
            self._ahead.append(self._worker.submit(self._sample))
        try:
            return self._ahead.popleft().result()
        except Exception:
            self._drop_ahead()  # They would raise the same, even once it no longer holds.
            raise

    def close(self) -> None:
        """Stop preparing batches."""
        self._is_closed = True
        self._drop_ahead()
        worker, self._worker = self._worker, None
        if worker is not None and not is_inside_a_store():
            worker.wait()

    def _drop_ahead(self) -> None:
        while self._ahead:
            self._ahead.pop().cancel()

    def __enter__(self) -> "BatchStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream_of(
    sample: Callable[..., Batch], n: int, view: View | None, prefetch: int
) -> BatchStream:
    draw = functools.partial(sample, check_int("n", n), view)
    return BatchStream(draw, check_int("prefetch", prefetch, least=0, most=1024))
