"""How much room a commit can need, worked out before it changes anything."""

from typing import NamedTuple

from gymreplay._kernels import hot_kernel
from gymreplay._store.addressing import BLOCK, BLOCK_BITS, IN_BLOCK, BlockTable, slot_of
from gymreplay._store.rows import CUT, SPENT, START, Array, Ints


class ColumnReservation(NamedTuple):
    """What every column must be ready for."""

    rows: int  # Row numbers stay below this.
    room: int  # The pool's size in rows. Growing this far at once saves growing again.
    blocks: int  # The most blocks whose first rows are written.
    continued: Ints  # The slots of the partly filled blocks that get more rows.
    lanes: int  # In use.
    frees_pages: bool  # See `Pool.frees_pages`.


@hot_kernel
def count_needs(
    table: BlockTable, totals: Array, records: Array, rings: Ints, continued: Ints, ahead: int
) -> tuple[int, int, int, int, int, int, int, bool]:
    """Upper bounds for appending these records, and then `ahead` rows to any lane.

    Fills `rings` with the blocks that each lane's ring must hold, and `continued`.
    Gives: the rows; the slots in use; the blocks begun; by how many those can outnumber the blocks
    freed; the count of `continued`; the lanes in use; the episodes; whether a ring is too small.
    """
    counts = totals[0]
    rows = starts = spent = 0
    for number in range(len(rings)):
        rings[number] = 0
    for place in range(len(records)):
        record = records[place, 0]
        if not record.flags & CUT:
            rings[record.lane] += 1
            rows += 1
            starts += (record.flags & START) != 0
            spent += (record.flags & SPENT) != 0

    taken = begun = continuing = in_use = running = 0
    for number in range(len(rings)):
        lane = table.lanes[number]
        running += lane.episode >= 0
        in_use += rings[number] > 0 or lane.placed > lane.floor
        if rings[number]:
            end = ((lane.tail + rings[number] - 1) >> BLOCK_BITS) + 1
            taken += max(end - (max(lane.placed, lane.tail) >> BLOCK_BITS), 0)
            begun += end - (lane.tail >> BLOCK_BITS)
            if lane.tail & IN_BLOCK and lane.tail < lane.placed:
                continued[continuing] = slot_of(table, lane.tail)
                continuing += 1
                begun -= 1

    # Eviction keeps up with a long commit. Every episode held has a step, and one row more than its
    # steps; and a lane adds its history, and the blocks at its two ends.
    most_episodes = min(counts.capacity, counts.steps + rows) + 2 * in_use + 2
    more_rows = min(rows, counts.capacity - counts.steps) + min(starts, most_episodes) + 2 * spent
    growth = min(begun, more_rows // BLOCK + 1 + in_use * (counts.history // BLOCK + 3))
    taken = min(taken, growth)
    most_blocks = counts.used_slots - counts.free_slots + taken
    episodes = min(counts.next_episode - counts.oldest_episode + running + starts, most_episodes)

    is_short, longest = False, most_blocks + ahead // BLOCK + 1
    for number in range(len(rings)):
        lane = table.lanes[number]
        last = lane.tail + rings[number] + ahead - 1
        rings[number] = min((last >> BLOCK_BITS) - (lane.floor >> BLOCK_BITS) + 1, longest)
        is_short |= rings[number] > lane.ring_mask + 1
    return (
        rows,
        most_blocks,
        min(begun, most_blocks),
        growth,
        continuing,
        in_use,
        episodes,
        is_short,
    )
