"""The books of a store: which rows are held, in which blocks, and which episodes they make.

One kernel appends and evicts, a row at a time. So the outcome depends only on the order of the
rows, never on how they were grouped into commits.
"""

from typing import Any, NamedTuple

import numpy as np

from gymreplay._kernels import hot_kernel, inlined
from gymreplay._kernels.intrinsics import copy_bytes
from gymreplay._store.addressing import (
    BLOCK,
    BLOCK_BITS,
    IN_BLOCK,
    MOST_LANES,
    PADDING,
    POSITION_BITS,
    BlockTable,
    header_of,
    lane_of,
    prefetch_row,
    row_of,
    table_place,
)
from gymreplay._store.rows import (
    CUT,
    DONE,
    FIRST,
    GAP,
    SPENT,
    START,
    STEPPED,
    TRUNCATED,
    WHOLE,
    Array,
    Bools,
    Ints,
)

NO_LIMIT = 2**63 - 1
_RECORDS_AHEAD = 8

COUNTS = np.dtype(
    [
        (name, "i8")
        for name in (
            "capacity",
            "max_episodes",
            "history",  # Rows kept before a lane's head, for its oldest step's stack.
            "steps",
            "episodes",  # Finished, with their first step still held.
            "total_steps",
            "total_episodes",
            "serial",
            "oldest_episode",  # The ring of episodes holds [oldest_episode, next_episode).
            "next_episode",
            "used_slots",
            "free_slots",
            "freed_slots",
            "cursor",  # How much of the commit in hand is done, so that it can be taken up again.
            "dropped",  # Rows of the commit in hand that follow on from no stored row.
        )
    ]
)
EPISODE = np.dtype([("first", "i8"), ("last", "i8"), ("length", "i8"), ("score", "f8")])


class EvictionState(NamedTuple):
    counts: Array  # One COUNTS.
    episodes: Array  # A ring of EPISODE, in the order in which they finished.
    oldest: Ints  # A tournament over lanes, whose root names the lane with the oldest step.
    free: Ints  # A stack of slots.
    freed: Ints  # Slots freed in this commit, each once, for columns to release.
    is_freed: Bools


@hot_kernel
def append(
    table: BlockTable, eviction_state: EvictionState, records: Array, keys: Ints, rows: Ints
) -> bool:
    """Store the records' headers and small leaves, and evict what then no longer fits.

    Gives each record's key and row; the row is PADDING for a CUT, for a record whose episode is not
    running, and for one that the same call evicted again. Returns False if it ran out of room.
    """
    counts = eviction_state.counts[0]
    while counts.cursor < len(records):
        record = records[counts.cursor, 0]
        lane = table.lanes[record.lane]
        later = records[min(counts.cursor + _RECORDS_AHEAD, len(records) - 1), 0]
        if later.lane != record.lane:
            _prefetch_ends(table, table.lanes[later.lane])
        if not record.flags & CUT and _lacks_room(table, eviction_state, lane):
            return False
        if record.flags & (CUT | FIRST) and lane.episode >= 0:
            header_of(table, lane.tail - 1).flags |= TRUNCATED
            _finish_episode(table, eviction_state, lane)
        keys[counts.cursor] = -1
        if not record.flags & (CUT | FIRST) and (lane.lost or lane.episode < 0):
            lane.lost = True
            counts.dropped += 1
        elif not record.flags & CUT:
            record.flags |= GAP * lane.lost
            lane.lost = False
            keys[counts.cursor] = lane.tail
            address = np.int64(records.ctypes.data) + counts.cursor * records.strides[0]
            _append_row(table, eviction_state, lane, record, address, records.strides[0])
        _evict(table, eviction_state)
        counts.cursor += 1
    for place, key in enumerate(keys):
        is_there = key >= 0 and key >= lane_of(table, key).floor
        rows[place] = row_of(table, key) if is_there else PADDING
    return True


@inlined
def _lacks_room(table: BlockTable, eviction_state: EvictionState, lane: Any) -> bool:
    counts = eviction_state.counts[0]
    if (lane.tail >> BLOCK_BITS) - (lane.floor >> BLOCK_BITS) > lane.ring_mask:
        return True
    if counts.next_episode - counts.oldest_episode == len(eviction_state.episodes):
        return True
    is_full = counts.free_slots == 0 and counts.used_slots == len(table.block_keys)
    return bool(is_full and lane.tail >= lane.placed)


@inlined
def _prefetch_ends(table: BlockTable, lane: Any) -> None:
    """Envs that step together each append at their tail and evict at their head, far apart."""
    if lane.head + 1 < lane.tail:
        prefetch_row(table, row_of(table, lane.head))
        prefetch_row(table, row_of(table, lane.head + 1))
        last = row_of(table, lane.tail - 1)
        for row in range(last, last + 3):
            prefetch_row(table, row)


@inlined
def _append_row(
    table: BlockTable,
    eviction_state: EvictionState,
    lane: Any,
    record: Any,
    address: Any,
    size: int,
) -> None:
    counts, key = eviction_state.counts[0], lane.tail
    if key >= lane.placed:
        _open_block(table, eviction_state, lane, key)
    if not record.flags & START:
        before = header_of(table, key - 1)
        before.flags |= STEPPED
        record.step, record.age = before.step + 1, before.age + 1
    row, width = row_of(table, key), table.headers.strides[0]
    copy_bytes(np.int64(table.headers.ctypes.data) + row * width, address, min(width, size))
    table.headers[row].serial = counts.serial
    counts.serial += 1
    lane.tail += 1
    if record.flags & START:
        if lane.head == key - 1:  # All that was left of the run before is its last observation.
            lane.head = key
        if lane.episode < 0:
            lane.episode, lane.length, lane.score = key, 0, 0.0
        lane.run = key
        return
    if record.flags & SPENT:
        table.headers[row].flags &= ~SPENT
        lane.head = key
    else:
        counts.steps += 1
        counts.total_steps += 1
        if lane.head == key - 1:
            _rank_lane(table, eviction_state, record.lane)
    lane.length += 1
    lane.score += record.reward
    if record.flags & DONE:
        _finish_episode(table, eviction_state, lane)


@inlined
def _open_block(table: BlockTable, eviction_state: EvictionState, lane: Any, key: Any) -> None:
    counts = eviction_state.counts[0]
    if counts.free_slots:
        counts.free_slots -= 1
        slot = eviction_state.free[counts.free_slots]
    else:
        slot = counts.used_slots
        counts.used_slots += 1
    table.slots[table_place(lane, key)] = slot
    table.block_keys[slot] = key & ~IN_BLOCK
    lane.placed = (key | IN_BLOCK) + 1


@inlined
def _finish_episode(table: BlockTable, eviction_state: EvictionState, lane: Any) -> None:
    counts = eviction_state.counts[0]
    counts.total_episodes += 1
    if lane.episode >= lane.head:
        counts.episodes += 1
        first = header_of(table, lane.episode)
        if lane.run == lane.episode and first.step == 0:
            first.flags |= WHOLE
    if lane.head == lane.tail - 1:
        lane.head = lane.tail
    else:
        episode = eviction_state.episodes[counts.next_episode % len(eviction_state.episodes)]
        episode.first, episode.last = lane.episode, lane.tail - 1
        episode.length, episode.score = lane.length, lane.score
        counts.next_episode += 1
    lane.episode = lane.run = -1


@inlined
def _evict(table: BlockTable, eviction_state: EvictionState) -> None:
    counts = eviction_state.counts[0]
    while counts.steps > counts.capacity or counts.episodes > counts.max_episodes:
        lane_number = eviction_state.oldest[1] % MOST_LANES
        until = table.lanes[lane_number].head + 1
        if counts.steps <= counts.capacity:
            until = _oldest_episode(eviction_state).last
            lane_number = until >> POSITION_BITS
        while table.lanes[lane_number].head < until:
            _evict_step(table, eviction_state, lane_number)
        while counts.oldest_episode < counts.next_episode:
            last = _oldest_episode(eviction_state).last
            if last >= lane_of(table, last).head:
                break
            counts.oldest_episode += 1


@inlined
def _oldest_episode(eviction_state: EvictionState) -> Any:
    return eviction_state.episodes[
        eviction_state.counts[0].oldest_episode % len(eviction_state.episodes)
    ]


@inlined
def _evict_step(table: BlockTable, eviction_state: EvictionState, lane_number: Any) -> None:
    counts, lane = eviction_state.counts[0], table.lanes[lane_number]
    if header_of(table, lane.head).flags & FIRST and lane.head != lane.episode:
        counts.episodes -= 1
    counts.steps -= 1
    lane.head += 1
    is_running = lane.run >= 0 and lane.head >= lane.run
    if not is_running and not header_of(table, lane.head).flags & STEPPED:
        lane.head += 1  # A run's last observation goes with its last step.
    _rank_lane(table, eviction_state, lane_number)
    while (lane.floor | IN_BLOCK) < lane.head - counts.history:
        slot = table.slots[table_place(lane, lane.floor)]
        lane.floor = (lane.floor & ~IN_BLOCK) + BLOCK
        table.block_keys[slot] = -1
        eviction_state.free[counts.free_slots] = slot
        counts.free_slots += 1
        if not eviction_state.is_freed[slot]:
            eviction_state.is_freed[slot] = True
            eviction_state.freed[counts.freed_slots] = slot
            counts.freed_slots += 1


@inlined
def _rank_lane(table: BlockTable, eviction_state: EvictionState, lane_number: Any) -> None:
    """Enter the lane's oldest step in the tournament."""
    lane = table.lanes[lane_number]
    node = len(eviction_state.oldest) // 2 + lane_number
    eviction_state.oldest[node] = NO_LIMIT
    if lane.head + 1 < lane.tail:
        eviction_state.oldest[node] = (
            header_of(table, lane.head + 1).serial * MOST_LANES + lane_number
        )
    while node > 1:
        node >>= 1
        eviction_state.oldest[node] = min(
            eviction_state.oldest[2 * node], eviction_state.oldest[2 * node + 1]
        )
