"""Reading a long dataset for a small buffer, without the values that it would only evict again.

Every row's header still goes through the store, so keys, totals and episodes are those of a full
read. Only observations, actions and extras are spared, and they are nearly all of the work.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gymreplay._datasets.episodes import is_step
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.parquet.segments import read_groups, read_headers, read_sparse_columns
from gymreplay._datasets.part_index import Segment, lanes_in, rows_in
from gymreplay._datasets.parts import Read, read_part
from gymreplay._store.extras import PRIORITY
from gymreplay._store.layout import Layout
from gymreplay._store.rows import BARE_RECORD, START, Array, Bools, Ints, Rows, Sparse
from gymreplay._store.store import Store

# Finding the rows that stay reads their headers once more, which pays only if many do not.
_PAYS_FROM = 2


class Retention(NamedTuple):
    """A store keeps the newest `steps`, and before each lane's oldest `history` rows for stacks."""

    steps: int
    history: int

    @classmethod
    def of(cls, store: Store) -> Retention | None:
        """None if it may need any row: it passes them all on, or does not evict by age alone."""
        if store.capacity is None or store.sink is not None or store.max_episodes:
            return None
        return cls(store.capacity, store.pool.history)


def partial_reader(
    parts: Mapping[Location, Sequence[Segment]], layout: Layout, room: Retention | None
) -> Read:
    """A way to read these parts, one after another, for a store with that room."""
    if room is None or sum(map(rows_in, parts.values())) < _PAYS_FROM * room.steps:
        return partial(read_groups, layout=layout)
    needed = _needed_rows(parts, room)

    def read(part: Location, segment: Segment, span: range) -> Iterator[Rows]:
        done, stop = span.start, min(span.stop, segment.stop)
        for rows in needed[part]:
            if whole := range(max(rows.start, done), min(rows.stop, stop)):
                yield from _bare(part, segment, layout, range(done, whole.start))
                yield from read_groups(part, segment, layout, whole)
                done = whole.stop
        yield from _bare(part, segment, layout, range(done, stop))

    return read


def _needed_rows(
    parts: Mapping[Location, Sequence[Segment]], room: Retention
) -> dict[Location, list[range]]:
    """Ascending stretches, at most one in a segment, with every row that the store will keep."""
    needed: dict[Location, list[range]] = {part: [] for part in parts}
    steps = room.steps
    for part, segments in reversed(list(parts.items())):
        # One more, for the observation that a lane's oldest or next step leaves.
        history = np.full(lanes_in(segments), room.history + 1)
        for segment in reversed(segments):
            if steps <= 0 and (history <= 0).all():
                break
            groups = read_part(part, segments, read_headers, range(segment.start, segment.stop))
            headers = np.concatenate([rows.records for rows in groups])
            places = np.flatnonzero(_stays(headers[::-1], steps, history)[::-1])
            steps -= int(np.count_nonzero(is_step(headers)))
            if len(places):
                needed[part].insert(0, _around(places, headers["flags"], segment.start))
    return needed


def _stays(newest_first: Array, steps: int, history: Ints) -> Bools:
    """`history` has the rows that each lane still needs beyond `steps`, and is counted down."""
    is_own = is_step(newest_first)
    stays: Bools = is_own.cumsum() - is_own < steps
    older = np.flatnonzero(~stays)
    older = older[np.argsort(newest_first["lane"][older], kind="stable")]
    lanes = newest_first["lane"][older]
    stays[older] = np.arange(len(lanes)) - lanes.searchsorted(lanes) < history[lanes]
    history -= np.bincount(lanes, minlength=len(history))
    return stays


def _around(places: Ints, flags: Array, first_row: int) -> range:
    """From the first place to the last, never between an opening row and its step."""
    start, stop = int(places[0]), int(places[-1]) + 1
    start -= bool(start and flags[start - 1] & START)
    stop += bool(flags[stop - 1] & START)
    return range(first_row + start, first_row + stop)


def _bare(part: Location, segment: Segment, layout: Layout, span: range) -> Iterator[Rows]:
    if not span:
        return
    # Batches have a field for each extra that was ever recorded, so its column must come to be.
    blanks = {
        column.name: Sparse(np.zeros(1, np.int64), np.zeros((1, *column.shape), column.dtype))
        for column in read_sparse_columns(part, segment, layout)
    }
    # New items get the highest priority so far, which an evicted step may have given.
    for rows in read_headers(part, segment, sparse=[PRIORITY], span=span):
        records = np.zeros(len(rows), BARE_RECORD)
        records[list(rows.records.dtype.names or ())] = rows.records
        yield Rows(records, blanks | rows.sparse)
