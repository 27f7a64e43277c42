"""The table of episodes, worked out from the rows' headers. No file keeps it, so none can disagree
with the rows."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gymreplay._store.rows import DONE, FIRST, SPENT, START, Array

EPISODE = np.dtype(
    [
        ("lane", "i8"),
        ("first_row", "i8"),
        ("last_row", "i8"),
        ("length", "i8"),  # steps that the dataset has
        ("score", "f8"),
        ("flags", "u1"),  # those of all its rows together
    ]
)


def episode_table(groups: Iterable[Array]) -> Array:
    """One `EPISODE` for each, by lane and then by age. Rows are numbered over all of `groups`."""
    pieces, start = [np.zeros(0, EPISODE)], 0
    for headers in groups:
        is_step = (headers["flags"] & (START | SPENT)) == 0
        rows = np.zeros(len(headers), EPISODE)
        rows["lane"], rows["flags"], rows["length"] = headers["lane"], headers["flags"], is_step
        rows["first_row"] = rows["last_row"] = np.arange(start, start + len(headers))
        rows["score"] = np.where(is_step, headers["reward"], 0.0)
        pieces.append(_joined(rows))
        start += len(headers)
    return _joined(np.concatenate(pieces))


def finished(table: Array, *, cut_at_end: bool) -> Array:
    """Which episodes have ended. A lane's next episode cuts the one before it."""
    ended: Array = (table["flags"] & DONE) != 0
    ended[:-1] |= table["lane"][:-1] == table["lane"][1:]
    return ended | cut_at_end


def _joined(pieces: Array) -> Array:
    """Joins each piece that does not open an episode to the one before it in its lane."""
    if len(pieces) == 0:
        return pieces
    pieces = pieces[np.argsort(pieces["lane"], kind="stable")]
    opens = (pieces["flags"] & FIRST) != 0
    opens[0] = True
    opens[1:] |= pieces["lane"][1:] != pieces["lane"][:-1]
    starts = np.flatnonzero(opens)
    joined: Array = pieces[starts]
    joined["last_row"] = np.maximum.reduceat(pieces["last_row"], starts)
    joined["length"] = np.add.reduceat(pieces["length"], starts)
    with np.errstate(all="ignore"):  # Rewards may be infinite.
        joined["score"] = np.add.reduceat(pieces["score"], starts)
    joined["flags"] = np.bitwise_or.reduceat(pieces["flags"], starts)
    return joined
