"""Where rows lie. Kernels find them through a `BlockTable`.

Each lane is a queue of blocks, all drawn from one pool. A *key* is a lane and a position in it.
Positions never wrap, so the row after `key` is `key + 1`, and a stale key is one below its lane's
head. A *row* number is a place in the pool, which is what columns are indexed by.
"""

from typing import Any, NamedTuple

import numpy as np

from gymreplay._kernels import inlined, kernel
from gymreplay._kernels.intrinsics import prefetch
from gymreplay._store.rows import HEADER, HEADER_SIZE, STEPPED, Array, Ints

BLOCK_BITS = 6
BLOCK = 1 << BLOCK_BITS  # So that one int64 has a bit for each row of a block.
IN_BLOCK = BLOCK - 1
POSITION_BITS = 40
MOST_LANES = 1 << 20

# Row numbers that columns gather as zeros.
PADDING = -1
ABSORBED = -2

# In the pool a row's lane is known, so that field holds its place among all rows ever stored.
STORED_HEADER = np.dtype([("serial" if name == "lane" else name, kind) for name, kind in HEADER])

LANE = np.dtype(
    [
        ("ring", "i8"),  # Where the lane's ring of block slots starts in the table.
        ("ring_mask", "i8"),
        ("floor", "i8"),  # The oldest row that is still there, for stacks to reach back to.
        ("resident", "i8"),  # Large columns have given back the memory of rows before this.
        ("head", "i8"),  # The oldest row that is held.
        ("tail", "i8"),  # The next row to be written.
        ("placed", "i8"),  # Rows before this have a block. Ahead of the tail while restoring.
        ("run", "i8"),  # Since which row steps follow on without a break; -1 between episodes.
        ("episode", "i8"),  # The running episode's first row; -1 between episodes.
        ("length", "i8"),
        ("score", "f8"),
        ("lost", "i8"),  # Rows were dropped, and more are until the next episode.
    ]
)


class BlockTable(NamedTuple):
    headers: Array  # STORED_HEADER, by row.
    lanes: Array  # LANE, by lane.
    slots: Ints  # The lanes' rings: which slot of the pool holds each of their blocks.
    block_keys: Ints  # By slot: the key of the block's first row, or -1 once it is freed.


@inlined
def lane_of(table: BlockTable, key: Any) -> Any:
    return table.lanes[key >> POSITION_BITS]


@inlined
def table_place(lane: Any, key: Any) -> Any:
    return lane.ring + ((key >> BLOCK_BITS) & lane.ring_mask)


@inlined
def slot_of(table: BlockTable, key: Any) -> Any:
    return table.slots[table_place(lane_of(table, key), key)]


@inlined
def row_of(table: BlockTable, key: Any) -> Any:
    return (slot_of(table, key) << BLOCK_BITS) | (key & IN_BLOCK)


@inlined
def key_of(table: BlockTable, row: Any) -> Any:
    return table.block_keys[row >> BLOCK_BITS] | (row & IN_BLOCK)


@inlined
def header_of(table: BlockTable, key: Any) -> Any:
    return table.headers[row_of(table, key)]


@inlined
def prefetch_row(table: BlockTable, row: Any) -> None:
    """Start loading a row's header, which may lie across two cache lines."""
    start = np.int64(table.headers.ctypes.data) + row * table.headers.strides[0]
    prefetch(start)
    prefetch(start + HEADER_SIZE - 1)


@inlined
def clipped(reward: Any, low: float, high: float) -> Any:
    """Unlike min and max, this leaves NaN as it is."""
    return low if reward < low else high if reward > high else reward


@inlined
def is_held(table: BlockTable, key: Any) -> Any:
    """Safe for any int64."""
    if key < 0 or key >> POSITION_BITS >= len(table.lanes):
        return False
    return lane_of(table, key).head <= key < lane_of(table, key).tail


def rows_of(table: BlockTable, keys: Ints) -> Ints:
    """The rows of keys that are there."""
    lanes = keys >> POSITION_BITS
    places = table.lanes["ring"][lanes] + ((keys >> BLOCK_BITS) & table.lanes["ring_mask"][lanes])
    rows: Ints = (table.slots[places] << BLOCK_BITS) | (keys & IN_BLOCK)
    return rows


def step_rows(table: BlockTable, keys: Ints) -> tuple[Ints, Ints]:
    """For any keys: the row of each observation, and the row that its step led to, or PADDING."""
    rows = np.empty((2, keys.size), np.int64)
    _find_step_rows(table, np.ascontiguousarray(keys).ravel(), rows)
    return rows[0].reshape(keys.shape), rows[1].reshape(keys.shape)


@kernel
def _find_step_rows(table: BlockTable, keys: Ints, rows: Ints) -> None:
    for place, key in enumerate(keys):
        rows[0, place] = rows[1, place] = PADDING
        if is_held(table, key):
            rows[0, place] = row_of(table, key)
            if header_of(table, key).flags & STEPPED:
                rows[1, place] = row_of(table, key + 1)
