"""Columns hold one leaf or extra for every row. They only write and gather."""

import copy
import math
from typing import Any, Protocol

import numpy as np

from gymreplay._kernels import hot_kernel, inlined
from gymreplay._kernels.intrinsics import (
    LINE,
    copy_ahead,
    copy_bytes,
    paired_place,
    prefetch,
    zero_bytes,
)
from gymreplay._kernels.parallel import BYTES_A_THREAD, parallel_for
from gymreplay._store.addressing import BLOCK, BLOCK_BITS
from gymreplay._store.compression import CompressedColumn
from gymreplay._store.layout import LARGE_LEAF_BYTES
from gymreplay._store.memory import BatchAllocator, Region, sparse_bytes
from gymreplay._store.reservation import ColumnReservation
from gymreplay._store.rows import Array, Bools, Ints, objects

_ROWS_AHEAD = 16
_MOST_BYTES_AHEAD = 256 << 20  # Of an extra, beyond doubling.


class Column(Protocol):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    width: int  # A value's bytes, uncompressed.

    def reserve(self, need: ColumnReservation) -> None:
        """Take the memory for the next writes. If that fails, the values are as they were."""

    def write(self, rows: Ints, values: Array) -> None:
        """Store one value for each row. A block's rows are written in order."""

    def gather(self, rows: Ints, batch_axis: int = 0) -> Any:
        """A fresh array of shape (*rows.shape, ...), with zeros for negative rows.

        `batch_axis` is ignored: with it, this is the first link of a chain of transforms.
        """

    def release(self, slots: Ints) -> None:
        """Forget these blocks."""

    def give_back(self, starts: Ints, stops: Ints) -> None:
        """Nobody will read what these ranges of rows hold now. Each lies in one block."""

    def nbytes(self, filled: Ints) -> int:
        """The memory held. `filled` has, for each slot ever used, its rows not given back."""


class ArrayColumn:
    """Values of one shape and dtype, in a region of their own or at an offset in a shared one."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocator: BatchAllocator,
        region: Region,
        offset: int = 0,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.width = math.prod(shape) * dtype.itemsize
        self.region = region
        self.offset = offset
        self._allocator = allocator

    def reserve(self, need: ColumnReservation) -> None:
        if need.frees_pages and self.width >= LARGE_LEAF_BYTES:
            self.region.make_sparse()
        self.region.reserve(need.rows, need.room)

    def write(self, rows: Ints, values: Array) -> None:
        self.values()[rows] = values

    def values(self) -> Array:
        """The whole column, as a view that is good until it grows."""
        data = self.region.data
        own = data[:, self.offset : self.offset + self.width]
        return own.view(self.dtype).reshape(len(data), *self.shape)

    def gather(self, rows: Ints, batch_axis: int = 0) -> Array:
        flat, width = rows.ravel(), self.width
        out = self._allocator.take(len(flat) * width)
        if len(out) < 2 * BYTES_A_THREAD:
            _copy_rows(self.region.data, self.offset, width, flat, out)
        else:

            def copy_part(start: int, stop: int) -> None:
                part = out[start * width :]
                _copy_rows(self.region.data, self.offset, width, flat[start:stop], part)

            parallel_for(copy_part, len(flat), len(out))
        return np.ndarray(rows.shape + self.shape, self.dtype, out)

    def release(self, slots: Ints) -> None:
        """The next rows overwrite them."""
        if self.region.is_sparse:
            self.give_back(slots * BLOCK, (slots + 1) * BLOCK)

    def clear(self, slots: Ints) -> None:
        """Release these blocks, and set them to zero."""
        data, own = self.region.data, slice(self.offset, self.offset + self.width)
        blocks = data[: len(data) // BLOCK * BLOCK]
        blocks.reshape(len(data) // BLOCK, BLOCK, self.region.width)[slots, :, own] = 0
        self.release(slots)

    def give_back(self, starts: Ints, stops: Ints) -> None:
        if self.region.is_sparse:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                self.region.give_back(start, stop)

    def nbytes(self, filled: Ints) -> int:
        if self.region.is_sparse:
            return sparse_bytes(filled, self.width)
        return len(filled) * BLOCK * self.width


class MaskedColumn:
    """Numbers that only some rows have. Absent ones are gathered as zeros."""

    def __init__(self, values: ArrayColumn | CompressedColumn, present: ArrayColumn) -> None:
        self.shape, self.dtype, self.width = values.shape, values.dtype, values.width
        self.values, self._present = values, present

    def reserve(self, need: ColumnReservation) -> None:
        # The pool's room was chosen for the size of the leaves, and an extra may be far larger.
        ahead = max(need.rows, _MOST_BYTES_AHEAD // max(self.width, 1))
        self.values.reserve(need._replace(room=min(need.room, need.rows + ahead)))
        self._present.reserve(need)

    def write(self, rows: Ints, values: Array) -> None:
        """In any order."""
        self.values.write(rows, values)
        self._present.region.data[rows, self._present.offset] = True

    def gather(self, rows: Ints, batch_axis: int = 0) -> Array:
        return self.values.gather(rows)

    def present(self, rows: Ints) -> Bools:
        return self._present.gather(rows)

    def release(self, slots: Ints) -> None:
        self.values.clear(slots)
        self._present.clear(slots)

    def give_back(self, starts: Ints, stops: Ints) -> None:
        self.values.give_back(starts, stops)

    def nbytes(self, filled: Ints) -> int:
        return self.values.nbytes(filled) + self._present.nbytes(filled)


class ObjectColumn:
    """Text and other plain data. Absent values are gathered as None."""

    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(object)
    width = 70  # An estimate: a dict's entry, without the object.

    def __init__(self) -> None:
        self._blocks: dict[int, dict[int, Any]] = {}
        self._last: Any = None

    def reserve(self, need: ColumnReservation) -> None:
        """Dicts grow by themselves."""

    def write(self, rows: Ints, values: Array) -> None:
        for row, value in zip(rows.tolist(), values, strict=True):
            # A mission is the same for a whole episode: share one copy.
            if type(value) is not str or type(self._last) is not str or value != self._last:
                self._last = value
            self._blocks.setdefault(row >> BLOCK_BITS, {})[row] = self._last

    def gather(self, rows: Ints, batch_axis: int = 0) -> Array:
        values = [value if type(value) is str else copy.deepcopy(value) for value in self._at(rows)]
        return objects(values).reshape(rows.shape)

    def present(self, rows: Ints) -> Bools:
        return np.array([value is not None for value in self._at(rows)], bool).reshape(rows.shape)

    def _at(self, rows: Ints) -> list[Any]:
        blocks, empty = self._blocks, dict[int, Any]()
        return [blocks.get(row >> BLOCK_BITS, empty).get(row) for row in rows.ravel().tolist()]

    def release(self, slots: Ints) -> None:
        for slot in slots.tolist():
            self._blocks.pop(slot, None)

    def give_back(self, starts: Ints, stops: Ints) -> None:
        """They go with their blocks."""

    def nbytes(self, filled: Ints) -> int:
        return self.width * sum(map(len, self._blocks.values()))


@hot_kernel
def _copy_rows(source: Array, offset: int, width: int, rows: Ints, out: Array) -> None:
    if width < LARGE_LEAF_BYTES:
        _copy(source, offset, width, rows, out)
        return
    start, stride, count = np.int64(source.ctypes.data) + offset, source.shape[1], len(rows)
    for turn in range(count):
        place, upcoming = paired_place(turn, count), paired_place(min(turn + 2, count - 1), count)
        target = np.int64(out.ctypes.data) + place * width
        if rows[place] < 0:
            zero_bytes(target, width)
        else:
            copy_ahead(target, start + rows[place] * stride, width, start + rows[upcoming] * stride)


@inlined
def _copy(source: Array, offset: int, width: int, rows: Ints, out: Array) -> None:
    """Small rows. With a width that the compiler knows, a copy is one instruction, not a call."""
    start, target = np.int64(source.ctypes.data) + offset, np.int64(out.ctypes.data)
    if width == 1:
        _copy_each(start, source.shape[1], 1, rows, target)
    elif width == 4:
        _copy_each(start, source.shape[1], 4, rows, target)
    elif width == 8:
        _copy_each(start, source.shape[1], 8, rows, target)
    elif width == 16:
        _copy_each(start, source.shape[1], 16, rows, target)
    else:
        _copy_each(start, source.shape[1], width, rows, target)


@inlined
def _copy_each(start: Any, stride: int, width: int, rows: Ints, target: Any) -> None:
    place, count = 0, len(rows)
    while place < count:
        row, end = rows[place], place + 1
        if row < 0:
            while end < count and rows[end] < 0:
                end += 1
            zero_bytes(target + place * width, (end - place) * width)
        elif stride == width and end < count and rows[end] == row + 1:
            while end < count and rows[end] == row + end - place:
                end += 1
            copy_bytes(target + place * width, start + row * stride, (end - place) * width)
        else:
            if place + _ROWS_AHEAD < count:
                ahead = start + rows[place + _ROWS_AHEAD] * stride
                prefetch(ahead)
                prefetch(ahead + min(width - 1, LINE))
            copy_bytes(target + place * width, start + row * stride, width)
        place = end
