"""Batches that are prepared on a thread while the caller trains on the last one."""

import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from gymreplay._checks import whole
from gymreplay._views import Batch, View


class BatchStream:
    """An endless iterator of batches. Its thread ends on `close`, or when it is dropped.

    An error, such as `NotEnoughData`, is raised by `next`, and the call after it tries again.
    """

    def __init__(self, sample: Callable[[], Batch], prefetch: int) -> None:
        self._sample, self._prefetch = sample, prefetch
        self._thread = ThreadPoolExecutor(1, "gymreplay-stream")
        self._ahead: deque[Future[Batch]] = deque()
        self._is_closed = False

    def __iter__(self) -> "BatchStream":
        return self

    def __next__(self) -> Batch:
        if self._is_closed:
            raise StopIteration
        if not self._prefetch:
            return self._sample()
        while len(self._ahead) <= self._prefetch:
            self._ahead.append(self._thread.submit(self._sample))
        try:
            return self._ahead.popleft().result()
        except Exception:
            self._drop_ahead()  # They would raise the same, even once it no longer holds.
            raise

    def close(self) -> None:
        """Stop preparing batches."""
        self._is_closed = True
        self._drop_ahead()
        self._thread.shutdown()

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
    draw = functools.partial(sample, whole("n", n), view)
    return BatchStream(draw, whole("prefetch", prefetch, least=0, most=1024))
