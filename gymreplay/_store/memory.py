"""Memory for columns, and for the batches that are gathered from them."""

import contextlib
import mmap
import sys
import threading

import numpy as np

from gymreplay._errors import NotEnoughMemory
from gymreplay._store.rows import Array

_HUGE_PAGES_FROM = 16 << 20  # Below this, rounding up to 2 MB pages would waste too much.
_RECYCLE_FROM = 128 << 10  # From here on malloc hands out fresh pages, which fault when touched.
_MOST_RECYCLED = 16
_SLAB_BYTES = 1 << 20


class Region:
    """A zeroed byte matrix that takes memory only where it is written, and grows in place."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.data: Array = np.zeros((0, width), np.uint8)
        self._pages: mmap.mmap | None = None

    def grow(self, rows: int) -> None:
        """Make room for `rows`. Views of the old `data` must not be used again."""
        old_rows = len(self.data)
        if rows <= old_rows:
            return
        size = max(rows * self.width, 1)
        self.data = np.zeros((0, self.width), np.uint8)  # A map cannot move while it is viewed.
        try:
            self._pages = self._remap(size)
            old_rows = rows
        finally:
            if self._pages is not None:
                flat = np.frombuffer(self._pages, np.uint8, old_rows * self.width)
                self.data = flat.reshape(old_rows, self.width)

    def _remap(self, size: int) -> mmap.mmap:
        pages = self._pages
        if pages is None:
            pages = _map(size)
        elif not _resize(pages, size):
            larger = _map(size)
            larger.write(pages)
            pages = larger
        if size >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # Random reads miss the TLB far less with them.
                pages.madvise(mmap.MADV_HUGEPAGE)
        return pages


def _map(size: int) -> mmap.mmap:
    try:
        if sys.platform == "win32":
            return mmap.mmap(-1, size)
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise NotEnoughMemory(f"cannot take {size / 1e9:.1f} GB; lower the capacity") from error


def _resize(pages: mmap.mmap, size: int) -> bool:
    """Move the pages rather than copy them, where the system can."""
    if sys.platform != "linux":
        return False
    try:
        pages.resize(size)
    except (BufferError, OSError):
        return False
    return True


class Slabs:
    """Packs small arrays that live long into pages of their own, freed with their last array.

    On the heap they would lie between large passing arrays, whose room could then never go back to
    the system: loading a dataset took twice the buffer's memory that way.
    """

    def __init__(self) -> None:
        self._room: Array = np.zeros(0, np.uint8)

    def keep(self, data: Array) -> Array:
        """A copy of these bytes."""
        size = len(data)
        if size > len(self._room):
            self._room = np.frombuffer(_map(max(_SLAB_BYTES, 8 * size)), np.uint8)
        kept, self._room = self._room[:size], self._room[size + -size % 64 :]
        kept[:] = data
        return kept


class Recycler:
    """Hands out bytes for batches, and reuses those that nobody refers to any more.

    Faulting in fresh pages costs more than filling them. Every view of an array, and every tensor
    made from one, holds a reference to it, so a batch that is still in use is never touched.
    """

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._lock = threading.Lock()
        self._unused = _references([np.empty(0)], 0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recycler, ()

    def take(self, size: int) -> Array:
        if size < _RECYCLE_FROM:
            return np.empty(size, np.uint8)
        with self._lock:
            arrays, misfit = self._arrays, None
            for place in range(len(arrays)):
                if _references(arrays, place) == self._unused:
                    if size <= len(arrays[place]) <= 2 * size:
                        return arrays[place][:size]
                    if len(arrays[place]) < size or misfit is None:
                        misfit = place
            if len(arrays) == _MOST_RECYCLED or (misfit is not None and size > 64 << 20):
                del arrays[misfit or 0]
            arrays.append(np.empty(size, np.uint8))
            return arrays[-1][:size]


def _references(arrays: list[Array], place: int) -> int:
    return sys.getrefcount(arrays[place])
