"""Loading a long dataset into a small buffer, skipping the values that it would evict anyway.

Every row's header still goes through the store, so keys, totals and episodes match a full read.
Only observations, actions and extras are skipped, and they are nearly all of the work.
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
from gymreplay._datasets.parts import SegmentReader, read_part
from gymreplay._store.extras import PRIORITY
from gymreplay._store.layout import Layout
from gymreplay._store.rows import BARE_RECORD, START, Array, Bools, Ints, Rows, Sparse
from gymreplay._store.store import Store

# Finding the retained rows reads their headers twice, which pays only if many rows are skipped.
_MIN_ROWS_PER_CAPACITY = 2


class Retention(NamedTuple):
    """What a store keeps: the newest `steps`, plus `history` earlier rows per lane for stacks."""

    steps: int
    history: int

    @classmethod
    def of(cls, store: Store) -> Retention | None:
        """None if the store may need every row: it streams them, or is not plain FIFO."""
        if store.capacity is None or store.sink is not None or store.max_episodes:
            return None
        return cls(store.capacity, store.pool.history)


def partial_reader(
    parts: Mapping[Location, Sequence[Segment]], layout: Layout, retention: Retention | None
) -> SegmentReader:
    """A reader for these parts that skips the values which a store would not retain."""
    if (
        retention is None
        or sum(map(rows_in, parts.values())) < _MIN_ROWS_PER_CAPACITY * retention.steps
    ):
        return partial(read_groups, layout=layout)
    needed = _needed_rows(parts, retention)

    def read(part: Location, segment: Segment, span: range) -> Iterator[Rows]:
        done, stop = span.start, min(span.stop, segment.stop)
        for rows in needed[part]:
            if whole := range(max(rows.start, done), min(rows.stop, stop)):
                yield from _headers_only(part, segment, layout, range(done, whole.start))
                yield from read_groups(part, segment, layout, whole)
                done = whole.stop
        yield from _headers_only(part, segment, layout, range(done, stop))

    return read


def _needed_rows(
    parts: Mapping[Location, Sequence[Segment]], retention: Retention
) -> dict[Location, list[range]]:
    """Ascending ranges, at most one per segment, that cover every row that the store will keep."""
    needed: dict[Location, list[range]] = {part: [] for part in parts}
    steps = retention.steps
    for part, segments in reversed(list(parts.items())):
        # One more, for the observation that a lane's oldest or next step leaves.
        history = np.full(lanes_in(segments), retention.history + 1)
        for segment in reversed(segments):
            if steps <= 0 and (history <= 0).all():
                break
            groups = read_part(part, segments, read_headers, range(segment.start, segment.stop))
            headers = np.concatenate([rows.records for rows in groups])
            positions = np.flatnonzero(_is_retained(headers[::-1], steps, history)[::-1])
            steps -= int(np.count_nonzero(is_step(headers)))
            if len(positions):
                needed[part].insert(0, _covering_range(positions, headers["flags"], segment.start))
    return needed


def _is_retained(newest_first: Array, steps: int, history: Ints) -> Bools:
    """`history` has the rows that each lane still needs beyond `steps`, and is counted down."""
    has_step = is_step(newest_first)
    retained: Bools = has_step.cumsum() - has_step < steps
    older = np.flatnonzero(~retained)
    older = older[np.argsort(newest_first["lane"][older], kind="stable")]
    lanes = newest_first["lane"][older]
    retained[older] = np.arange(len(lanes)) - lanes.searchsorted(lanes) < history[lanes]
    history -= np.bincount(lanes, minlength=len(history))
    return retained


def _covering_range(positions: Ints, flags: Array, first_row: int) -> range:
    """The range that covers `positions`, without separating a start row from its first step."""
    start, stop = int(positions[0]), int(positions[-1]) + 1
    start -= bool(start and flags[start - 1] & START)
    stop += bool(flags[stop - 1] & START)
    return range(first_row + start, first_row + stop)


def _headers_only(part: Location, segment: Segment, layout: Layout, span: range) -> Iterator[Rows]:
    if not span:
        return
    # Batches have a field for each extra that was ever recorded, so its column must exist.
    placeholders = {
        column.name: Sparse(np.zeros(1, np.int64), np.zeros((1, *column.shape), column.dtype))
        for column in read_sparse_columns(part, segment, layout)
    }
    # New items get the highest priority so far, which an evicted step may have set.
    for rows in read_headers(part, segment, sparse=[PRIORITY], span=span):
        records = np.zeros(len(rows), BARE_RECORD)
        records[list(rows.records.dtype.names or ())] = rows.records
        yield Rows(records, placeholders | rows.sparse)
