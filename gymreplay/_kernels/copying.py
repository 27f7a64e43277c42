"""Copying frames at the speed of memory."""

from typing import Any

from gymreplay._kernels.compiling import inlined
from gymreplay._kernels.machine import LINE, copy_bytes, prefetch

_PIECE = 512


@inlined
def paired_place(turn: int, count: int) -> int:
    """Visits range(count) as 0, half, 1, half + 1 and so on.

    Transitions gather all `obs` and then all `next_obs`. In this order the frames that a pair
    shares are read one after the other, from the nearest cache.
    """
    return (turn >> 1) + (turn & 1) * ((count + 1) >> 1)


@inlined
def copy_ahead(target: Any, source: Any, size: int, upcoming: Any) -> None:
    """Copy, and meanwhile fetch the next source: the processor's own prefetch stops at a page."""
    for start in range(0, size, _PIECE):
        piece = min(_PIECE, size - start)
        for line in range(start, start + piece, LINE):
            prefetch(upcoming + line)
        copy_bytes(target + start, source + start, piece)
