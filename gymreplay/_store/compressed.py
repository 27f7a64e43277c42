"""A column of images that are compressed, without loss, a block at a time.

A block is raw while it fills. Once full it gets the smallest form that is worth its decoding, so
data that does not compress costs no more than raw.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gymreplay._extras import require
from gymreplay._kernels import hot_kernel, inlined, kernel
from gymreplay._kernels.copying import copy_ahead, paired_place
from gymreplay._kernels.machine import copy_bytes, zero_bytes
from gymreplay._kernels.threads import BYTES_A_THREAD, share_out
from gymreplay._store import patches
from gymreplay._store.grid import BLOCK, BLOCK_BITS, IN_BLOCK
from gymreplay._store.memory import Recycler, Slabs
from gymreplay._store.pool import padded
from gymreplay._store.rows import Array, Ints

_ABSENT, _RAW, _PATCHED, _ZSTD = range(4)
_BLOCK = np.dtype([("address", "i8"), ("codec", "i8")])

# The largest share of the raw size at which each codec is worth having.
_PATCHES_PAY = 0.5
_PATCHES_BEAT_ZSTD = 0.25  # zstd is still smaller here, but decodes fifty times slower.
_ZSTD_PAYS = 0.9
# Frames compressed together: on DMC pixels four save 26% over one, and sixty-four only 35%.
_GROUP = 4
_BLOCK_OVERHEAD = 160  # The array object, its malloc header and its table entries.


class _Squeezed(NamedTuple):
    data: Array
    ends: tuple[int, ...]  # Where each group of frames ends in `data`, after a leading 0.


class CompressedColumn:
    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], recycler: Recycler, use_zstd: bool
    ) -> None:
        self._shape, self._dtype, self._recycler = shape, dtype, recycler
        self._width = math.prod(shape) * dtype.itemsize
        self._zstd = require("zstandard", "zstd") if use_zstd else None
        self._table = np.zeros(0, _BLOCK)  # By slot, for the kernels.
        self._blocks: dict[int, Any] = {}  # Owns the memory that the table points to.
        self._spare: Array | None = None
        self._slabs = Slabs()

    def grow(self, rows: int) -> None:
        if rows > len(self._table) * BLOCK:
            self._table = padded(self._table, rows // BLOCK)

    def write(self, rows: Ints, values: Array) -> None:
        if not len(rows):
            return
        first = values[:1].reshape(-1).view(np.uint8)  # Rows are contiguous, but lie apart.
        source, done = (first.ctypes.data, values.strides[0], self._width), 0
        while (done := _copy_in(self._table, rows, *source, done)) < len(rows):
            slot = int(rows[done]) >> BLOCK_BITS
            if self._table["codec"][slot] == _ABSENT:
                self._open(slot)
            else:
                self._seal(slot)
                done += 1

    def _open(self, slot: int) -> None:
        frames, self._spare = self._spare, None
        if frames is None:
            frames = np.zeros((BLOCK, self._width), np.uint8)
        self._hold(slot, _RAW, frames)

    def _seal(self, slot: int) -> None:
        frames = self._blocks[slot]
        patched = patches.encode(frames, frames.nbytes * _PATCHES_PAY)
        size = frames.nbytes if patched is None else patched.nbytes
        squeezed = self._squeeze(frames) if size > frames.nbytes * _PATCHES_BEAT_ZSTD else None
        if squeezed is not None and len(squeezed.data) < size * _ZSTD_PAYS:
            self._hold(slot, _ZSTD, squeezed._replace(data=self._slabs.keep(squeezed.data)))
        elif patched is not None:
            self._hold(slot, _PATCHED, self._slabs.keep(patched))
        else:
            return
        self._spare = frames

    def _squeeze(self, frames: Array) -> _Squeezed | None:
        if self._zstd is None:
            return None
        compress = self._zstd.ZstdCompressor(level=3).compress
        groups = [compress(group) for group in frames.reshape(BLOCK // _GROUP, -1)]
        ends = tuple(accumulate(map(len, groups), initial=0))
        return _Squeezed(np.frombuffer(b"".join(groups), np.uint8), ends)

    def _hold(self, slot: int, codec: int, block: Any) -> None:
        entry = 0 if codec == _ZSTD else block.ctypes.data, codec
        # No call comes between these, so Ctrl-C cannot leave the table pointing at freed memory.
        self._table[slot] = entry
        self._blocks[slot] = block

    def gather(self, rows: Ints, batch_axis: int = 0) -> Array:
        flat, width = rows.ravel(), self._width
        out = self._recycler.take(len(flat) * width)
        if len(out) < 2 * BYTES_A_THREAD:
            self._decode(flat, out)
        else:

            def decode(start: int, stop: int) -> None:
                self._decode(flat[start:stop], out[start * width : stop * width])

            share_out(decode, len(flat), len(out))
        return np.ndarray(rows.shape + self._shape, self._dtype, out)

    def _decode(self, rows: Ints, out: Array) -> None:
        if _copy_out(self._table, rows, self._width, out):
            self._unsqueeze(rows, out.reshape(len(rows), self._width))

    def _unsqueeze(self, rows: Ints, out: Array) -> None:
        assert self._zstd is not None
        places = np.flatnonzero((rows >= 0) & (self._table["codec"][rows >> BLOCK_BITS] == _ZSTD))
        places = places[np.argsort(rows[places])]  # So that each group is decoded once.
        decompress, last, frames = self._zstd.ZstdDecompressor().decompress, -1, out[:0]
        for place, row in zip(places.tolist(), rows[places].tolist(), strict=True):
            if row // _GROUP != last:
                data, ends = self._blocks[row >> BLOCK_BITS]
                last, group = row // _GROUP, (row & IN_BLOCK) // _GROUP
                decoded = decompress(data[ends[group] : ends[group + 1]])
                frames = np.frombuffer(decoded, np.uint8).reshape(_GROUP, self._width)
            out[place] = frames[row % _GROUP]

    def release(self, slots: Ints) -> None:
        self._table[slots] = 0, _ABSENT
        for slot in slots.tolist():
            block = self._blocks.pop(slot, None)
            if isinstance(block, np.ndarray) and block.ndim == 2:
                self._spare = block

    def nbytes(self, rows: int) -> int:
        blocks = [*self._blocks.values(), *([] if self._spare is None else [self._spare])]
        sizes = (len(b.data) if isinstance(b, _Squeezed) else b.nbytes for b in blocks)
        return sum(sizes) + len(blocks) * _BLOCK_OVERHEAD


@kernel
def _copy_in(table: Array, rows: Ints, source: int, stride: int, width: int, start: int) -> int:
    """Stops at a row whose block must first be opened, or that has just filled its block."""
    for place in range(start, len(rows)):
        block, row = table[rows[place] >> BLOCK_BITS], rows[place] & IN_BLOCK
        if block.codec == _ABSENT:
            return place
        if block.codec == _RAW:  # Otherwise this write is a repeat, after Ctrl-C.
            copy_bytes(block.address + row * width, source + place * stride, width)
            if row == IN_BLOCK:
                return place
    return len(rows)


@hot_kernel
def _copy_out(table: Array, rows: Ints, width: int, out: Array) -> bool:
    """Gives whether any rows are left for zstd."""
    count, any_left = len(rows), False
    for row in rows:
        if row >= 0 and table[row >> BLOCK_BITS].codec == _PATCHED:
            patches.prefetch_row(table[row >> BLOCK_BITS].address, width, row & IN_BLOCK)
    for turn in range(count):
        place = paired_place(turn, count)
        row, target = rows[place], np.int64(out.ctypes.data) + place * width
        block = table[max(row, 0) >> BLOCK_BITS]
        source = _frame_address(table, row, width)
        upcoming = _frame_address(table, rows[paired_place(min(turn + 2, count - 1), count)], width)
        if row < 0 or block.codec == _ABSENT:
            zero_bytes(target, width)
        elif block.codec == _ZSTD:
            any_left = True
        else:
            if upcoming in (source, 0):
                copy_bytes(target, source, width)
            else:
                copy_ahead(target, source, width, upcoming)
            if block.codec == _PATCHED:
                patches.apply(target, block.address, width, row & IN_BLOCK)
    return any_left


@inlined
def _frame_address(table: Array, row: Any, width: int) -> Any:
    """Of a raw frame, or of the key frame that it is patched from."""
    block = table[max(row, 0) >> BLOCK_BITS]
    return block.address + (row & IN_BLOCK) * width * (block.codec == _RAW)
