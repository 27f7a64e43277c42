"""Lanes that a buffer used again after it had evicted all their steps.

`extend` copies a partly evicted episode, spent rows first, to a lane that holds nothing. A buffer
that loads the stream may still hold that lane's earlier steps, so there it needs another.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from gymreplay._store.rows import SPENT, START, Rows


def in_fresh_lanes(groups: Iterable[Rows], lanes: int) -> Iterator[Rows]:
    """The same rows, but such episodes and what follows them get lanes from `lanes` on."""
    fresh = itertools.count(lanes)
    moved: dict[int, int] = {}
    used: set[int] = set()
    for rows in groups:
        given, flags = rows.records["lane"].copy(), rows.records["flags"]
        numbers, firsts = np.unique(given, return_index=True)
        for lane in moved.keys() & numbers.tolist():
            rows.records["lane"][given == lane] = moved[lane]
        for at in np.flatnonzero((flags[:-1] & START != 0) & (flags[1:] & SPENT != 0)).tolist():
            lane = int(given[at])
            if lane in used or firsts[numbers.searchsorted(lane)] < at:
                moved[lane] = next(fresh)
                rows.records["lane"][at:][given[at:] == lane] = moved[lane]
        used.update(numbers.tolist())
        yield rows
