"""The state that restores a store exactly, besides its rows: positions, totals and slots."""

from collections.abc import Iterable, Mapping

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store.addressing import BLOCK, BLOCK_BITS, POSITION_BITS
from gymreplay._store.export import export_starts
from gymreplay._store.pool import Pool
from gymreplay._store.rows import Array, Ints, Rows
from gymreplay._store.store import Store

_DAMAGED = "the saved positions and totals are damaged"
_MOST_HISTORY = 1 << 20  # These rows are never freed. The deepest stack needs 4,095.


def snapshot(store: Store) -> dict[str, Array]:
    pool, counts = store.pool, store.pool.counts
    history = min(counts["history"], store.history_held)
    totals = [counts["total_steps"], counts["total_episodes"], history]
    return {
        "starts": export_starts(pool) % (1 << POSITION_BITS),
        "totals": np.array(totals, np.int64),
        "blocks": pool.table.block_keys[: counts["used_slots"]].copy(),
        "free": pool.eviction_state.free[: counts["free_slots"]].copy(),
    }


def restore(
    store: Store, state: Mapping[str, Array], chunks: Iterable[Rows], same_slots: bool
) -> None:
    """Fill an empty store. Priorities are drawn in slot order, which `same_slots` keeps."""
    starts = _checked_array(state, "starts", 0, 1 << POSITION_BITS - 1)
    totals = _checked_array(state, "totals", 0, 2**62)
    if len(totals) != 3 or totals[2] > _MOST_HISTORY:
        raise InvalidInput(_DAMAGED)
    if starts.any():
        store.expect_history(int(totals[2]))
    store.add_lanes(len(starts))
    store.pool.skip_positions(slice(len(starts)), starts)
    counts = store.pool.counts
    counts["history"] = max(counts["history"], totals[2])
    if same_slots:
        blocks = _checked_array(state, "blocks", -1, len(starts) << POSITION_BITS)
        _place_blocks(store.pool, blocks, _checked_array(state, "free", 0, len(blocks)))
    for rows in chunks:
        store.append(rows)
    counts["total_steps"], counts["total_episodes"] = totals[:2]


def _place_blocks(pool: Pool, blocks: Ints, free: Ints) -> None:
    if not np.array_equal(np.sort(free), np.flatnonzero(blocks < 0)):
        raise InvalidInput(_DAMAGED)
    pool.add_slots(len(blocks))
    slots = np.argsort(blocks)[len(free) :]
    numbers, firsts = np.unique(blocks[slots] >> POSITION_BITS, return_index=True)
    for number, own in zip(numbers.tolist(), np.split(slots, firsts[1:]), strict=False):
        keys, tail = blocks[own], pool.tails[number]
        are_consecutive = keys[0] % BLOCK == 0 and (np.diff(keys) == BLOCK).all()
        if not are_consecutive or not keys[0] <= tail <= keys[-1] + BLOCK:
            raise InvalidInput(_DAMAGED)
        if pool.table.lanes["ring_mask"][number] < len(own):
            pool.grow_ring(number, len(own) + 1)
        lane = pool.table.lanes[number]
        lane["floor"], lane["placed"] = keys[0], keys[-1] + BLOCK
        pool.table.slots[lane["ring"] + ((keys >> BLOCK_BITS) & lane["ring_mask"])] = own
    pool.table.block_keys[: len(blocks)] = blocks
    pool.eviction_state.free[: len(free)] = free
    pool.counts["used_slots"], pool.counts["free_slots"] = len(blocks), len(free)


def _checked_array(state: Mapping[str, Array], name: str, least: int, bound: int) -> Ints:
    array = state.get(name)
    if array is None or array.dtype != np.int64 or array.ndim != 1:
        raise InvalidInput(_DAMAGED)
    if not ((array >= least) & (array < bound)).all():
        raise InvalidInput(_DAMAGED)
    return array
