"""The rows on either side of a hole, in a form that nothing can read across.

An episode that touches a hole is made to look like one whose start was evicted: it gets a new
lane, and its first steps are spent. Its other steps then serve every view but `Episodes`, it
counts in no statistic of episodes, and all that stays true when the buffer is saved or closed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from gymreplay._datasets.episodes import episode_table, finished
from gymreplay._datasets.integrity import Stretch
from gymreplay._datasets.parquet.segments import read_groups, read_headers
from gymreplay._datasets.row_groups import sliced
from gymreplay._store.layout import Layout
from gymreplay._store.rows import DONE, FIRST, GAP, SPENT, START, Rows, Sparse, join_sparse


def rescued_rows(stretches: Sequence[Stretch], layout: Layout, history: int) -> Iterator[Rows]:
    """`history` is how many rows a frame stack reaches back."""
    new_lanes = itertools.count()
    for stretch in stretches:
        mender = _Mender(new_lanes, _unfinished(stretch), history)
        for segment in stretch.segments:
            for rows in read_groups(stretch.part, segment, layout):
                yield mender.mend(rows)


def _unfinished(stretch: Stretch) -> set[int]:
    """The first rows of the episodes that run into the hole, counted from the stretch's start."""
    if not stretch.ends_in_hole:
        return set()
    groups = (rows for each in stretch.segments for rows in read_headers(stretch.part, each))
    table = episode_table(rows.records for rows in groups)
    return set(table["first_row"][~finished(table, cut_at_end=False)].tolist())


class _Mender:
    """Takes the groups of one stretch, in order."""

    def __init__(self, new_lanes: Iterator[int], unfinished: set[int], history: int) -> None:
        self._new_lanes, self._unfinished, self._history = new_lanes, unfinished, history
        self._rows_seen = 0
        self._lanes: dict[int, int] = {}  # from the dataset's to ours
        self._to_spend: dict[int, int] = {}
        self._waiting: dict[int, Rows] = {}  # an opening row must stand just before its step

    def mend(self, rows: Rows) -> Rows:
        lanes, flags = rows.records["lane"], rows.records["flags"]
        pieces, kept_from = [], 0
        for at, (lane, own) in enumerate(zip(lanes.tolist(), flags.tolist(), strict=True)):
            is_new = lane not in self._lanes
            if own & START:
                self._waiting.pop(lane, None)
                self._to_spend[lane] = 0
                runs_into_hole = own & FIRST and self._rows_seen + at in self._unfinished
                if is_new or runs_into_hole or flags[at + 1] & SPENT:
                    self._lanes[lane] = next(self._new_lanes)
                    self._to_spend[lane] = int(bool(runs_into_hole or not own & FIRST))
                    flags[at] = FIRST | GAP
            elif is_new:
                # The step that led here started in the hole; only its observation is of use.
                pieces.append(sliced(rows, kept_from, at))
                kept_from = at + 1
                if lane not in self._waiting:
                    if not own & DONE:
                        self._waiting[lane] = _copied(sliced(rows, at, at + 1))
                    continue
                pieces.append(self._open(lane))
                kept_from = at
            if not own & START and self._to_spend[lane]:
                self._to_spend[lane] -= 1
                flags[at] |= SPENT
            lanes[at] = self._lanes[lane]
        self._rows_seen += len(rows)
        return _joined([*pieces, sliced(rows, kept_from, len(rows))]) if pieces else rows

    def _open(self, lane: int) -> Rows:
        opening = self._waiting.pop(lane)
        self._lanes[lane] = next(self._new_lanes)
        # One more than stacks need, so that the store refuses a deeper stack later on.
        self._to_spend[lane] = self._history + 1
        records = opening.records
        records["lane"], records["flags"], records["reward"] = self._lanes[lane], FIRST | GAP, 0
        return opening


def _copied(piece: Rows) -> Rows:
    """So that one row does not keep its whole group in memory."""
    sparse = {name: Sparse(index, values.copy()) for name, (index, values) in piece.sparse.items()}
    return Rows(piece.records.copy(), sparse)


def _joined(pieces: Sequence[Rows]) -> Rows:
    starts = itertools.accumulate((len(piece) for piece in pieces), initial=0)
    sparse = join_sparse(
        [(start, each.sparse) for start, each in zip(starts, pieces, strict=False)]
    )
    return Rows(np.concatenate([piece.records for piece in pieces]), sparse)
