"""A column of images that are compressed, without loss, a block at a time.

A block is raw while it fills. Once full it gets the smallest form that is worth its decoding, so
data that does not compress costs no more than raw. Without the memory to compress, it stays raw.
"""

import contextlib
import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gymreplay._kernels import hot_kernel, inlined, kernel
from gymreplay._kernels.intrinsics import copy_ahead, copy_bytes, paired_place, zero_bytes
from gymreplay._kernels.parallel import BYTES_A_THREAD, parallel_for
from gymreplay._optional import require
from gymreplay._store import keyframe_codec
from gymreplay._store.addressing import BLOCK, BLOCK_BITS, IN_BLOCK
from gymreplay._store.memory import BatchAllocator, Region, Slabs, sparse_bytes
from gymreplay._store.pool import zero_padded
from gymreplay._store.reservation import ColumnReservation
from gymreplay._store.rows import Array, Ints

_ABSENT, _RAW, _PATCHED, _ZSTD = range(4)
_BLOCK = np.dtype([("address", "i8"), ("codec", "i8"), ("nbytes", "i8")])

# The largest share of the raw size at which each codec is worth having.
_PATCHES_PAY = 0.5
_PATCHES_BEAT_ZSTD = 0.25  # zstd is still smaller here, but decodes fifty times slower.
_ZSTD_PAYS = 0.9
# Frames compressed together: on DMC pixels four save 26% over one, and sixty-four only 35%.
_GROUP = 4
_BLOCK_OVERHEAD = 160  # The array object, its malloc header and its table entries.
_HUGE_PAGES_FROM = 4 << 20


class _Squeezed(NamedTuple):
    data: Array
    ends: tuple[int, ...]  # Where each group of frames ends in `data`, after a leading 0.


class CompressedColumn:
    """With `has_gaps`, rows that are not written read as zeros, and blocks wait for `seal`."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocator: BatchAllocator,
        use_zstd: bool,
        has_gaps: bool = False,
    ) -> None:
        self.shape, self.dtype, self._allocator = shape, dtype, allocator
        self.width = math.prod(shape) * dtype.itemsize
        self._has_gaps = has_gaps
        self._zstd = require("zstandard", "zstd") if use_zstd else None
        self._table = np.zeros(0, _BLOCK)  # By slot, for the kernels.
        self._blocks: dict[int, Any] = {}  # Owns the memory that the table points to.
        self._slabs = Slabs()
        # Raw blocks to come. Fresh ones hold no pages yet; used ones do, and so fill faster.
        self._fresh: list[Region] = []
        self._used: list[Region] = []
        self._most_used = 1
        self._is_sparse = False
        self._thinned: set[int] = set()  # Raw blocks that have given back some rows.

    def reserve(self, need: ColumnReservation) -> None:
        if need.rows > len(self._table) * BLOCK:
            self._table = zero_padded(self._table, need.room // BLOCK)
        self._is_sparse, self._most_used = need.frees_pages, 0 if need.frees_pages else need.lanes
        del self._used[self._most_used :]
        wanted = need.blocks - len(self._used)
        if len(need.continued):
            wanted += int(np.count_nonzero(self._table["codec"][need.continued] != _RAW))
        del self._fresh[2 * need.blocks + len(need.continued) :]
        while len(self._fresh) < wanted:
            self._fresh.append(self._new_block())

    def _new_block(self) -> Region:
        block = Region(self.width, _HUGE_PAGES_FROM)
        block.is_sparse = self._is_sparse
        block.grow(BLOCK)
        return block

    def write(self, rows: Ints, values: Array) -> None:
        if not len(rows):
            return
        if not values[:1].flags.c_contiguous or values.dtype != self.dtype:
            values = np.ascontiguousarray(values, self.dtype)
        source = values.ctypes.data, values.strides[0], self.width
        last_row, done = -1 if self._has_gaps else IN_BLOCK, 0
        in_sealed: dict[int, list[int]] = {}
        while (done := _copy_in(self._table, rows, *source, last_row, done)) < len(rows):
            slot = int(rows[done]) >> BLOCK_BITS
            codec = self._table["codec"][slot]
            if codec == _ABSENT:
                self._hold(slot, _RAW, self._take_block())
                continue
            if codec == _RAW:
                self.seal(slot)
            elif self._has_gaps:  # Otherwise this write is a repeat, after Ctrl-C.
                in_sealed.setdefault(slot, []).append(done)
            done += 1
        for slot, places in in_sealed.items():
            self._rewrite(slot, rows[places], values[places])

    def _take_block(self) -> Region:
        """Only a write that `reserve` did not precede, such as an update, finds none ready."""
        if not self._used:
            return self._fresh.pop() if self._fresh else self._new_block()
        block = self._used.pop()
        if self._has_gaps:
            block.data.fill(0)
        return block

    def _put_back(self, block: Any) -> None:
        if isinstance(block, Region) and len(self._used) < self._most_used:
            self._used.append(block)

    def _rewrite(self, slot: int, rows: Ints, values: Array) -> None:
        block = self._take_block()
        self._decode(slot * BLOCK + np.arange(BLOCK, dtype=np.int64), block.data.reshape(-1))
        block.data.view(self.dtype)[rows & IN_BLOCK] = values.reshape(len(rows), -1)
        self._hold(slot, _RAW, block)
        self.seal(slot)

    def seal(self, slot: int) -> None:
        """Compress a block that is full, if it is raw and that pays."""
        block = self._blocks.get(slot)
        if not isinstance(block, Region) or slot in self._thinned:
            return
        with contextlib.suppress(MemoryError, *([self._zstd.ZstdError] if self._zstd else [])):
            if compressed := self._compress(block.data):
                self._hold(slot, *compressed)
                self._put_back(block)

    def _compress(self, frames: Array) -> tuple[int, Any] | None:
        patched = keyframe_codec.encode(frames, frames.nbytes * _PATCHES_PAY)
        size = frames.nbytes if patched is None else patched.nbytes
        squeezed = self._squeeze(frames) if size > frames.nbytes * _PATCHES_BEAT_ZSTD else None
        if squeezed is not None and len(squeezed.data) < size * _ZSTD_PAYS:
            return _ZSTD, squeezed._replace(data=self._slabs.keep(squeezed.data))
        return None if patched is None else (_PATCHED, self._slabs.keep(patched))

    def _squeeze(self, frames: Array) -> _Squeezed | None:
        if self._zstd is None:
            return None
        compress = self._zstd.ZstdCompressor(level=3).compress
        groups = [compress(group) for group in frames.reshape(BLOCK // _GROUP, -1)]
        ends = tuple(accumulate(map(len, groups), initial=0))
        return _Squeezed(np.frombuffer(b"".join(groups), np.uint8), ends)

    def _hold(self, slot: int, codec: int, block: Any) -> None:
        data = block if codec == _PATCHED else block.data
        entry = data.ctypes.data, codec, data.nbytes + _BLOCK_OVERHEAD
        # As one, so that Ctrl-C cannot leave the table pointing at freed memory.
        self._table[slot], self._blocks[slot] = entry, block

    def gather(self, rows: Ints, batch_axis: int = 0) -> Array:
        flat, width = rows.ravel(), self.width
        out = self._allocator.take(len(flat) * width)
        if len(out) < 2 * BYTES_A_THREAD:
            self._decode(flat, out)
        else:

            def decode(start: int, stop: int) -> None:
                self._decode(flat[start:stop], out[start * width : stop * width])

            parallel_for(decode, len(flat), len(out))
        return np.ndarray(rows.shape + self.shape, self.dtype, out)

    def _decode(self, rows: Ints, out: Array) -> None:
        if _copy_out(self._table, rows, self.width, out):
            self._unsqueeze(rows, out.reshape(len(rows), self.width))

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
                frames = np.frombuffer(decoded, np.uint8).reshape(_GROUP, self.width)
            out[place] = frames[row % _GROUP]

    def release(self, slots: Ints) -> None:
        self._table[slots] = 0, _ABSENT, 0
        for slot in slots.tolist():
            self._thinned.discard(slot)
            self._put_back(self._blocks.pop(slot, None))

    clear = release

    def give_back(self, starts: Ints, stops: Ints) -> None:
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            slot, first = divmod(start, BLOCK)
            if isinstance(block := self._blocks.get(slot), Region):
                if first == 0:
                    self._thinned.add(slot)  # Compressed, it could not give back the rest.
                block.make_sparse()
                block.give_back(first, first + stop - start)

    def nbytes(self, filled: Ints) -> int:
        table = self._table[: len(filled)]
        nbytes = int(table["nbytes"].sum()) + len(self._used) * BLOCK * self.width
        if self._is_sparse:
            raw = filled[: len(table)][table["codec"] == _RAW]
            nbytes += sparse_bytes(raw, self.width) - len(raw) * BLOCK * self.width
        return nbytes


@kernel
def _copy_in(
    table: Array, rows: Ints, source: int, stride: int, width: int, last_row: int, start: int
) -> int:
    """Stops at a row whose block is not raw, and after writing a block's `last_row`."""
    for place in range(start, len(rows)):
        block, row = table[rows[place] >> BLOCK_BITS], rows[place] & IN_BLOCK
        if block.codec != _RAW:
            return place
        copy_bytes(block.address + row * width, source + place * stride, width)
        if row == last_row:
            return place
    return len(rows)


@hot_kernel
def _copy_out(table: Array, rows: Ints, width: int, out: Array) -> bool:
    """Gives whether any rows are left for zstd."""
    count, any_left = len(rows), False
    for row in rows:
        if row >= 0 and table[row >> BLOCK_BITS].codec == _PATCHED:
            keyframe_codec.prefetch_row(table[row >> BLOCK_BITS].address, width, row & IN_BLOCK)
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
                keyframe_codec.apply(target, block.address, width, row & IN_BLOCK)
    return any_left


@inlined
def _frame_address(table: Array, row: Any, width: int) -> Any:
    """Of a raw frame, or of the key frame that it is patched from."""
    block = table[max(row, 0) >> BLOCK_BITS]
    return block.address + (row & IN_BLOCK) * width * (block.codec == _RAW)
