"""Runs a large batch's kernel on several cores. It uses threads: kernels release the GIL."""

import functools
import os
import sys
from collections.abc import Callable

from gymreplay._threads import Task, Worker

# Waking a thread takes about as long as writing a tenth of this.
BYTES_A_THREAD = 4 << 20
_MOST_THREADS = 16  # Memory bandwidth runs out long before.


def parallel_for(work: Callable[[int, int], None], count: int, nbytes: int) -> None:
    """Call `work(start, stop)` on parts of range(count), which together write `nbytes`.

    Uses as many threads as torch does, so OMP_NUM_THREADS and DataLoader workers are respected.
    """
    torch = sys.modules.get("torch")
    threads = torch.get_num_threads() if hasattr(torch, "get_num_threads") else 1  # type: ignore[union-attr]
    parts = max(1, min(threads, nbytes // BYTES_A_THREAD, count, _MOST_THREADS))
    bounds = [count * part // parts for part in range(parts + 1)]
    others: list[Task[None]] = []
    try:
        for part in range(1, parts):
            call = functools.partial(work, bounds[part], bounds[part + 1])
            others.append(_worker(os.getpid(), part).submit(call))
        work(bounds[0], bounds[1])
        for other in others:
            other.result()
    except BaseException:
        for part in range(1, parts):  # They read the store, which is only safe under its lock.
            _worker(os.getpid(), part).wait()
        raise


@functools.lru_cache(maxsize=_MOST_THREADS)
def _worker(process: int, number: int) -> Worker:
    """Each process has its own, since threads do not survive a fork."""
    return Worker(f"gymreplay-kernel-{number}")
