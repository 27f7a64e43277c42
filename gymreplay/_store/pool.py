"""The pool of blocks, with the lanes and the books that point into it, and how they grow."""

import sys
from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store import ledger
from gymreplay._store.grid import (
    BLOCK,
    BLOCK_BITS,
    LANE,
    MOST_LANES,
    POSITION_BITS,
    STORED_HEADER,
    Grid,
)
from gymreplay._store.ledger import COUNTS, EPISODE, NO_LIMIT, Ledger
from gymreplay._store.memory import Region
from gymreplay._store.rows import BARE_RECORD, HEADER_SIZE, Array, Ints

# Kernels are compiled for headers that lie apart, so even these do.
NARROWEST_ROW = HEADER_SIZE + 1
_NO_ROWS = np.zeros((2, NARROWEST_ROW), np.uint8)
_FIRST_RING = 2
_FIRST_SLOTS = 4

# Enough for any usual stack, so that one can be asked for after rows have been evicted.
_HISTORY = 31


def padded(array: Array, size: int, fill: float = 0) -> Array:
    """A longer copy."""
    longer = np.zeros(size, array.dtype)
    longer[: len(array)] = array
    if fill:
        longer[len(array) :] = fill
    return longer


class Pool:
    """Rows' headers and small leaves, side by side, so that a step is a cache line or two."""

    def __init__(self, capacity: int | None, max_episodes: int | None) -> None:
        self.region = Region(HEADER_SIZE)
        counts = np.zeros(1, COUNTS)
        counts["capacity"] = capacity or NO_LIMIT
        counts["max_episodes"] = max_episodes or NO_LIMIT
        counts["history"] = _HISTORY
        self.counts = counts[0]
        none = np.zeros(0, np.int64)
        self.grid = Grid(_headers_in(_NO_ROWS), np.zeros(0, LANE), none, none)
        self.ledger = Ledger(counts, np.zeros(16, EPISODE), none, none, none, np.zeros(0, bool))
        self._table_used = 0
        self._expected_slots, self._slots_that_fit = 0, NO_LIMIT
        self._growth = 2.0
        self.add_lanes(1)

    @property
    def room(self) -> int:
        """How many rows every column must have room for."""
        return len(self.grid.block_keys) * BLOCK

    @property
    def used_rows(self) -> int:
        return int(self.counts["used_slots"]) * BLOCK

    @property
    def nbytes(self) -> int:
        by_slot = 4 * 8 * int(self.counts["used_slots"])
        fixed = self.grid.lanes.nbytes + self.ledger.episodes.nbytes + self.ledger.oldest.nbytes
        return self.used_rows * self.region.width + by_slot + fixed

    def set_region(self, region: Region, rows_that_fit: float) -> None:
        """Say where rows go, before the first one, and how many fit in memory uncompressed."""
        self.region = region
        if type(region) is not Region:  # A file takes its room at once, so it grows in small steps.
            self._growth = 1.125
            return
        self._slots_that_fit = int(min(rows_that_fit, NO_LIMIT)) // BLOCK
        # Addresses are free until they are written, and reserving saves moving pages later.
        # Windows charges for them as if they were in use.
        if self.counts["capacity"] < NO_LIMIT and sys.platform != "win32":
            rows = min(1.125 * self.counts["capacity"], rows_that_fit / 2, 2**24)
            self._expected_slots = int(rows) // BLOCK

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"grid": self.grid._replace(headers=_NO_ROWS), "counts": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, counts=state["ledger"].counts[0])
        self._view_headers()

    def _view_headers(self) -> None:
        rows = self.region.data if len(self.region.data) else _NO_ROWS
        self.grid = self.grid._replace(headers=_headers_in(rows))

    def append(self, records: Array, keys: Ints, rows: Ints) -> None:
        """Run the ledger over contiguous records, from its cursor on."""
        # The second axis keeps even one record from looking contiguous, which is another type.
        shape, strides = (len(records), 2), (records.itemsize, 0)
        headers = np.ndarray(shape, BARE_RECORD, records.view(np.uint8), 0, strides)
        while lack := ledger.append(self.grid, self.ledger, headers, keys, rows):
            if lack == ledger.NEEDS_RING:
                self.grow_ring(int(records["lane"][self.counts["cursor"]]))
            elif lack == ledger.NEEDS_SLOTS:
                self.add_slots(self._more_slots())
            else:
                self._grow_episodes()

    def _more_slots(self) -> int:
        """Small steps near the end of the memory, where a limit may count addresses too."""
        held = len(self.grid.block_keys)
        grown = min(int(self._growth * held), max(self._slots_that_fit, held + held // 64))
        return max(grown + _FIRST_SLOTS, self._expected_slots)

    def add_lanes(self, count: int) -> None:
        """Make sure that the first `count` lanes exist."""
        old = len(self.grid.lanes)
        if count <= old:
            return
        if count > MOST_LANES:
            raise InvalidInput(f"a buffer has at most {MOST_LANES:,} lanes; close some recorders")
        count = 1 << (count - 1).bit_length()
        lanes = padded(self.grid.lanes, count)
        new = lanes[old:]
        new["floor"] = new["head"] = new["tail"] = np.arange(old, count) << POSITION_BITS
        new["run"] = new["episode"] = -1
        new["ring"] = self._take_table(_FIRST_RING * len(new)) + _FIRST_RING * np.arange(len(new))
        new["ring_mask"] = _FIRST_RING - 1
        oldest = np.full(2 * count, NO_LIMIT)
        oldest[count : count + old] = self.ledger.oldest[old:]
        level = count
        while level := level // 2:
            oldest[level : 2 * level] = oldest[2 * level : 4 * level].reshape(-1, 2).min(axis=1)
        self.grid, self.ledger = (
            self.grid._replace(lanes=lanes),
            self.ledger._replace(oldest=oldest),
        )

    def add_slots(self, count: int) -> None:
        """Make room for `count` blocks in all."""
        count = max(count, _FIRST_SLOTS, len(self.grid.block_keys))
        self.grid = self.grid._replace(headers=_headers_in(_NO_ROWS))
        try:
            self.region.grow(count * BLOCK)
        finally:
            self._view_headers()
        books = self.ledger
        self.ledger = books._replace(
            free=padded(books.free, count),
            freed=padded(books.freed, count),
            is_freed=padded(books.is_freed, count),
        )
        self.grid = self.grid._replace(block_keys=padded(self.grid.block_keys, count))

    def freed_slots(self) -> Ints:
        """The slots that were freed since `forget_freed`. Some may be in use again."""
        return self.ledger.freed[: self.counts["freed_slots"]]

    def forget_freed(self) -> None:
        self.ledger.is_freed[self.freed_slots()] = False
        self.counts["freed_slots"] = 0

    def finished_episodes(self) -> Array:
        """The finished episodes whose first step is held, in the order in which they finished."""
        ring = self.ledger.episodes
        numbers = np.arange(self.counts["oldest_episode"], self.counts["next_episode"])
        episodes = ring[numbers % len(ring)]
        heads = self.grid.lanes["head"][episodes["first"] >> POSITION_BITS]
        held: Array = episodes[episodes["first"] >= heads]
        return held

    def _take_table(self, size: int) -> int:
        start = self._table_used
        if start + size > len(self.grid.table):
            self.grid = self.grid._replace(table=padded(self.grid.table, 2 * (start + size)))
        self._table_used += size
        return start

    def grow_ring(self, number: int) -> None:
        """Rings only double, so the ones left behind add up to less than those in use."""
        lane = self.grid.lanes[number].copy()
        old_ring, old_mask = lane["ring"], lane["ring_mask"]
        lane["ring_mask"] = 2 * old_mask + 1
        lane["ring"] = self._take_table(int(lane["ring_mask"]) + 1)
        blocks = (lane["floor"] >> BLOCK_BITS) + np.arange(old_mask + 1)
        table = self.grid.table
        table[lane["ring"] + (blocks & lane["ring_mask"])] = table[old_ring + (blocks & old_mask)]
        self.grid.lanes[number] = lane

    def _grow_episodes(self) -> None:
        # An episode's place is its number modulo the size, which two copies of the ring keep true.
        self.ledger = self.ledger._replace(episodes=np.tile(self.ledger.episodes, 2))


def _headers_in(rows: Array) -> Array:
    return rows[:, :HEADER_SIZE].view(STORED_HEADER)[:, 0]
