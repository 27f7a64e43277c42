"""Spreads a large batch's kernel over several cores. Kernels release the GIL, so threads do."""

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

# Waking a thread takes about as long as writing a tenth of this.
BYTES_A_THREAD = 4 << 20
_MOST_THREADS = 16  # Memory bandwidth runs out long before.


def share_out(work: Callable[[int, int], None], count: int, nbytes: int) -> None:
    """Call `work(start, stop)` on parts of range(count), which together write `nbytes`.

    Uses as many threads as torch does, so OMP_NUM_THREADS and DataLoader workers are respected.
    """
    torch = sys.modules.get("torch")
    threads = torch.get_num_threads() if hasattr(torch, "get_num_threads") else 1  # type: ignore[union-attr]
    parts = max(1, min(threads, nbytes // BYTES_A_THREAD, count, _MOST_THREADS))
    bounds = [count * part // parts for part in range(parts + 1)]
    others = [_pool(os.getpid()).submit(work, *bounds[p : p + 2]) for p in range(1, parts)]
    try:
        work(bounds[0], bounds[1])
    finally:
        wait(others)  # They read the store, which is only safe while the caller holds its lock.
    for other in others:
        other.result()


@functools.lru_cache(maxsize=1)
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "gymreplay-kernel")
