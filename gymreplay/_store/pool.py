"""The pool of blocks, with the lanes and the books that point into it, and how they grow."""

import sys
from typing import Any, Literal, NamedTuple, SupportsIndex

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store import eviction
from gymreplay._store.addressing import (
    BLOCK,
    BLOCK_BITS,
    IN_BLOCK,
    LANE,
    MOST_LANES,
    POSITION_BITS,
    STORED_HEADER,
    BlockTable,
    rows_of,
    step_rows,
)
from gymreplay._store.eviction import COUNTS, EPISODE, NO_LIMIT, EvictionState
from gymreplay._store.memory import CAN_GIVE_BACK, Region
from gymreplay._store.reservation import ColumnReservation, count_needs
from gymreplay._store.rows import BARE_RECORD, HEADER_SIZE, Array, Bools, Ints

# Kernels are compiled for headers that lie apart, so even these do.
NARROWEST_ROW = HEADER_SIZE + 1
_NO_ROWS = np.zeros((2, NARROWEST_ROW), np.uint8)
_NO_SLOTS = np.zeros(0, np.int64)
CURSOR, DROPPED, _FREED = map(
    tuple(COUNTS.fields or ()).index, ("cursor", "dropped", "freed_slots")
)
_FIRST_RING = 2
_FIRST_SLOTS = 4

# Enough for any usual stack, so that one can be asked for after rows have been evicted.
_HISTORY = 31
_LEAST_SPARE_ROWS = 1024  # Of all lanes' histories together.

# Beside its steps, a lane holds its history and the unused parts of its first and last block.
_LANE_OVERHEAD = _HISTORY + 2 * BLOCK
_OVERHEAD_THAT_MATTERS = 32 << 20

_FEW_LANES, _MANY_LANES = 8, 128

HeaderField = Literal["reward", "serial", "step", "age", "flags"]


class Plan(NamedTuple):
    """The room for one commit, and for `ahead` more rows."""

    rows: int
    ahead: int
    rows_gained: int  # The most by which the rows that take memory can grow.
    rows_gained_ahead: int
    slots: int
    episodes: int
    rings: Ints | None  # The blocks of each lane, if some ring is too small for them.
    blocks: int
    continued: Ints
    lanes: int
    frees_pages: bool


def zero_padded(array: Array, size: int, fill: float = 0) -> Array:
    """A copy of at least this size."""
    longer = np.zeros(max(size, len(array)), array.dtype)
    longer[: len(array)] = array
    if fill:
        longer[len(array) :] = fill
    return longer


class LaneState(NamedTuple):
    """Keys that describe one lane."""

    head: int  # The oldest row held.
    tail: int  # The next row to be written.
    episode: int  # The running episode's first row; -1 between episodes.
    run: int  # The first row since the running episode's last gap; -1 between episodes.


class Pool:
    """Rows' headers and small leaves, side by side, so that a step is a cache line or two."""

    def __init__(self, capacity: int | None, max_episodes: int | None) -> None:
        self.region = Region(HEADER_SIZE)
        counts = np.zeros(1, COUNTS)
        counts["capacity"] = capacity or NO_LIMIT
        counts["max_episodes"] = max_episodes or NO_LIMIT
        counts["history"] = _HISTORY
        self._view_counts(counts)
        none = np.zeros(0, np.int64)
        self.table = BlockTable(_headers_in(_NO_ROWS), np.zeros(0, LANE), none, none)
        self.eviction_state = EvictionState(
            counts, np.zeros(16, EPISODE), none, none, none, np.zeros(0, bool)
        )
        self._table_used = 0
        self._expected_slots, self._slots_that_fit = 0, NO_LIMIT
        self._growth = 2.0
        self.rows_reserved = 0  # So many can be appended, to any lanes, with nothing growing.
        # Whether lanes are so many, for the capacity, that most of their blocks would be unused.
        # Large columns then hold only the pages of rows that are within reach.
        self.frees_pages = False
        self._steps_at_sweep = 0
        self.add_lanes(1)

    @property
    def steps(self) -> int:
        """The number of steps held."""
        return int(self.counts["steps"])

    @property
    def total_steps(self) -> int:
        """The number of steps ever stored."""
        return int(self.counts["total_steps"])

    def totals(self) -> dict[str, int]:
        return {name: int(self.counts[name]) for name in ("total_steps", "total_episodes")}

    @property
    def history(self) -> int:
        """How many rows each lane keeps before its head, for its oldest step's frame stack."""
        return int(self.counts["history"])

    @property
    def lane_count(self) -> int:
        return len(self.table.lanes)

    @property
    def heads(self) -> Ints:
        """For each lane, the key of the oldest row held."""
        return self.table.lanes["head"]

    @property
    def tails(self) -> Ints:
        """For each lane, the key of the next row to be written."""
        return self.table.lanes["tail"]

    def lane_state(self, lane: int) -> LaneState:
        return LaneState(*(int(self.table.lanes[name][lane]) for name in LaneState._fields))

    def is_running(self, lane: int) -> bool:
        """Whether the lane has an unfinished episode."""
        return bool(self.table.lanes["episode"][lane] >= 0)

    def running_lanes(self) -> Ints:
        return np.flatnonzero(self.table.lanes["episode"] >= 0)

    def occupied_lanes(self) -> Ints:
        """The lanes that hold any rows."""
        return np.flatnonzero(self.heads < self.tails)

    def rows_of(self, keys: Ints) -> Ints:
        """The row numbers of keys that are held."""
        return rows_of(self.table, keys)

    def step_rows(self, keys: Ints) -> tuple[Ints, Ints]:
        """For any keys: each observation's row and the row that its step led to, or PADDING."""
        return step_rows(self.table, keys)

    def header(self, field: HeaderField, rows: Ints) -> Array:
        """A copy of one header field of these rows."""
        values: Array = self.table.headers[field][rows]
        return values

    def skip_positions(self, lanes: SupportsIndex | slice, counts: int | Ints) -> None:
        """Start empty lanes at later positions, so that restored rows get their old keys."""
        for name in ("floor", "head", "tail"):
            self.table.lanes[name][lanes] += counts

    @property
    def allocated_rows(self) -> int:
        """How many rows every column must have room for."""
        return len(self.table.block_keys) * BLOCK

    @property
    def used_rows(self) -> int:
        return int(self.counts["used_slots"]) * BLOCK

    @property
    def nbytes(self) -> int:
        by_slot = 4 * 8 * int(self.counts["used_slots"])
        fixed = (
            self.table.lanes.nbytes
            + self.eviction_state.episodes.nbytes
            + self.eviction_state.oldest.nbytes
        )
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
        return vars(self) | {
            "table": self.table._replace(headers=_NO_ROWS),
            "counts": None,
            "progress": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._view_counts(self.eviction_state.counts)
        self._view_headers()

    def _view_counts(self, counts: Array) -> None:
        self.counts = counts[0]
        # Every commit uses three of them, and a memoryview is several times faster than fields.
        self.progress = counts.view(np.int64).data

    def _view_headers(self) -> None:
        rows = self.region.data if len(self.region.data) else _NO_ROWS
        self.table = self.table._replace(headers=_headers_in(rows))

    def append(self, records: Array, keys: Ints, rows: Ints) -> None:
        """Run the ledger over contiguous records, from its cursor on."""
        had_room = eviction.append(
            self.table, self.eviction_state, _headers_of(records), keys, rows
        )
        assert had_room, "the commit needs more room than was reserved"

    def plan(self, records: Array, large_bytes: int, is_in_ram: bool) -> Plan:
        """What these records can need. `large_bytes` is a row's size in columns of their own."""
        count = len(self.table.lanes)
        ahead, blocks_ahead = _ahead(count, large_bytes)
        rings, continued = np.empty(count, np.int64), np.empty(count, np.int64)
        rows, slots, begun, growth, continuing, lanes, episodes, is_short = count_needs(
            self.table, self.eviction_state.counts, _headers_of(records), rings, continued, ahead
        )
        overhead = lanes * _LANE_OVERHEAD
        frees_pages = self.frees_pages or (
            CAN_GIVE_BACK
            and is_in_ram
            and overhead * large_bytes > _OVERHEAD_THAT_MATTERS
            and overhead > self.counts["capacity"]
        )
        gained = min(rows, (growth + continuing) * BLOCK) if frees_pages else growth * BLOCK
        return Plan(
            rows,
            ahead,
            gained,
            ahead if frees_pages else blocks_ahead * BLOCK,
            slots + blocks_ahead,
            episodes + ahead + 1,
            rings if is_short else None,
            begun + blocks_ahead,
            continued[:continuing],
            lanes,
            bool(frees_pages),
        )

    def need(self, plan: Plan) -> ColumnReservation:
        rows = max(plan.slots * BLOCK, self.used_rows)
        return ColumnReservation(
            rows, self.allocated_rows, plan.blocks, plan.continued, plan.lanes, plan.frees_pages
        )

    def present_need(self) -> ColumnReservation:
        """What a new column needs to hold the rows so far."""
        rows = max(self.used_rows, BLOCK)
        return ColumnReservation(
            rows, max(self.allocated_rows, rows), 0, np.zeros(0, np.int64), 1, self.frees_pages
        )

    def grow_rings(self, plan: Plan) -> None:
        """Of the lanes, and of the episodes."""
        if plan.rings is not None:
            for number in np.flatnonzero(plan.rings > self.table.lanes["ring_mask"] + 1).tolist():
                self.grow_ring(number, int(plan.rings[number]))
        while len(self.eviction_state.episodes) < plan.episodes:
            # An episode's place is its number modulo the size, which two copies keep true.
            self.eviction_state = self.eviction_state._replace(
                episodes=np.tile(self.eviction_state.episodes, 2)
            )

    def ample_slots(self) -> int:
        """Small steps near the end of the memory, where a limit may count addresses too."""
        held = len(self.table.block_keys)
        grown = min(int(self._growth * held), max(self._slots_that_fit, held + held // 64))
        return max(grown + _FIRST_SLOTS, self._expected_slots)

    def crowd(self, lanes: int, history_needed: int) -> None:
        """Give back rows from now on, and keep at most half the capacity as spare history."""
        self.frees_pages = True
        spare = max(int(self.counts["capacity"]) // 2, _LEAST_SPARE_ROWS) // lanes
        if spare < _HISTORY:
            self.counts["history"] = max(min(self.counts["history"], spare), history_needed, 1)

    def sweep(self) -> tuple[Ints, Ints] | None:
        """Now and then: the starts and stops of the ranges of rows that fell out of reach."""
        steps = int(self.counts["total_steps"])
        if abs(steps - self._steps_at_sweep) <= self.counts["capacity"] // 8:
            return None
        lanes = self.table.lanes
        firsts = lanes["floor"] & ~IN_BLOCK
        reach = np.minimum(lanes["head"] - self.counts["history"], firsts + BLOCK)
        own = np.flatnonzero(reach > np.maximum(lanes["floor"], lanes["resident"]))
        lanes["resident"][own], self._steps_at_sweep = reach[own], steps
        starts = rows_of(self.table, firsts[own])
        return starts, starts + reach[own] - firsts[own]

    def unwritten(self) -> tuple[Ints, Ints]:
        """The starts and stops of the ranges of rows that are free, or beyond a lane's tail."""
        keys = self.table.block_keys[: self.counts["used_slots"]]
        written = np.where(keys < 0, 0, self.table.lanes["tail"][keys >> POSITION_BITS] - keys)
        slots = np.flatnonzero(written < BLOCK).astype(np.int64)
        return slots * BLOCK + np.maximum(written[slots], 0), (slots + 1) * BLOCK

    def filled(self) -> Ints:
        """For each slot ever used, how many of its rows take memory in a large column."""
        keys = self.table.block_keys[: self.counts["used_slots"]]
        if not self.frees_pages:
            return np.broadcast_to(np.int64(BLOCK), len(keys))
        lanes = self.table.lanes[keys >> POSITION_BITS]
        rows = np.minimum(lanes["tail"], keys + BLOCK) - np.maximum(lanes["resident"], keys)
        return np.where(keys < 0, 0, np.maximum(rows, 0))

    def is_in_memory(self, rows: Ints) -> Bools:
        """Of rows in slots that are in use: whether they have not been given back."""
        keys = self.table.block_keys[rows >> BLOCK_BITS] | (rows & IN_BLOCK)
        found: Bools = keys >= self.table.lanes["resident"][keys >> POSITION_BITS]
        return found

    def full_slots(self, slots: Ints) -> Ints:
        """Those of these slots, which are in use, that have all their rows."""
        keys = self.table.block_keys[slots]
        is_written = keys + BLOCK <= self.table.lanes["tail"][keys >> POSITION_BITS]
        full: Ints = slots[is_written & self.is_in_memory(slots << BLOCK_BITS)]
        return full

    def add_lanes(self, count: int) -> None:
        """Make sure that the first `count` lanes exist."""
        old = len(self.table.lanes)
        if count <= old:
            return
        if count > MOST_LANES:
            raise InvalidInput(f"a buffer has at most {MOST_LANES:,} lanes; close some recorders")
        count = 1 << (count - 1).bit_length()
        lanes = zero_padded(self.table.lanes, count)
        new = lanes[old:]
        numbers = np.arange(old, count, dtype=np.int64)
        new["floor"] = new["head"] = new["tail"] = numbers << POSITION_BITS
        new["run"] = new["episode"] = -1
        new["ring"] = self._take_table(_FIRST_RING * len(new)) + _FIRST_RING * (numbers - old)
        new["ring_mask"] = _FIRST_RING - 1
        oldest = np.full(2 * count, NO_LIMIT, np.int64)
        oldest[count : count + old] = self.eviction_state.oldest[old:]
        level = count
        while level := level // 2:
            oldest[level : 2 * level] = oldest[2 * level : 4 * level].reshape(-1, 2).min(axis=1)
        table, books = self.table._replace(lanes=lanes), self.eviction_state._replace(oldest=oldest)
        self.table, self.eviction_state, self.rows_reserved = table, books, 0

    def add_slots(self, count: int) -> None:
        """Make room for `count` blocks in all."""
        count = max(count, _FIRST_SLOTS, len(self.table.block_keys))
        try:
            self.table = self.table._replace(headers=_headers_in(_NO_ROWS))
            self.region.grow(count * BLOCK)
            self._view_headers()
        except BaseException:  # Unlike `finally`, this also covers Ctrl-C in the line above.
            self._view_headers()
            raise
        books = self.eviction_state
        self.eviction_state = books._replace(
            free=zero_padded(books.free, count),
            freed=zero_padded(books.freed, count),
            is_freed=zero_padded(books.is_freed, count),
        )
        self.table = self.table._replace(block_keys=zero_padded(self.table.block_keys, count))

    def withdraw_slots(self, count: int) -> None:
        """Go back to `count` slots, before any of the others was used."""
        self.table = self.table._replace(block_keys=self.table.block_keys[:count])

    def freed_slots(self) -> Ints:
        """The slots that were freed since `forget_freed`. Some may be in use again."""
        count = self.progress[_FREED]
        return self.eviction_state.freed[:count] if count else _NO_SLOTS

    def forget_freed(self) -> None:
        self.eviction_state.is_freed[self.freed_slots()] = False
        self.counts["freed_slots"] = 0

    def finished_episodes(self) -> Array:
        """The finished episodes whose first step is held, in the order in which they finished."""
        ring = self.eviction_state.episodes
        first, stop = self.counts["oldest_episode"], self.counts["next_episode"]
        numbers = np.arange(first, stop, dtype=np.int64)
        episodes = ring[numbers % len(ring)]
        heads = self.table.lanes["head"][episodes["first"] >> POSITION_BITS]
        held: Array = episodes[episodes["first"] >= heads]
        return held

    def _take_table(self, size: int) -> int:
        start = self._table_used
        if start + size > len(self.table.slots):
            self.table = self.table._replace(
                slots=zero_padded(self.table.slots, 2 * (start + size))
            )
        self._table_used += size
        return start

    def grow_ring(self, number: int, blocks_wanted: int) -> None:
        """Rings at least double, so the ones left behind add up to less than those in use."""
        lane = self.table.lanes[number].copy()
        old_ring, old_mask = lane["ring"], lane["ring_mask"]
        lane["ring_mask"] = (1 << (blocks_wanted - 1).bit_length()) - 1
        lane["ring"] = self._take_table(int(lane["ring_mask"]) + 1)
        blocks = (lane["floor"] >> BLOCK_BITS) + np.arange(old_mask + 1, dtype=np.int64)
        table = self.table.slots
        table[lane["ring"] + (blocks & lane["ring_mask"])] = table[old_ring + (blocks & old_mask)]
        self.table.lanes[number] = lane


def _ahead(lanes: int, large_bytes: int) -> tuple[int, int]:
    """Rows to reserve in advance, so that most small commits need no plan; and their blocks.

    In each lane they may touch the block that is filling, and begin another.
    """
    if not large_bytes and lanes <= _MANY_LANES:
        return 4 * BLOCK, 2 * lanes + 4
    return (BLOCK, 2 * lanes) if lanes <= _FEW_LANES else (2 * _FEW_LANES, 2 * _FEW_LANES)


def _headers_of(records: Array) -> Array:
    # The second axis keeps even one record from looking contiguous, which is another type.
    shape, strides = (len(records), 2), (records.itemsize, 0)
    return np.ndarray(shape, BARE_RECORD, records.view(np.uint8), 0, strides)


def _headers_in(rows: Array) -> Array:
    return rows[:, :HEADER_SIZE].view(STORED_HEADER)[:, 0]
