"""What must be true of rows from disk. A checksum shows only that they are as someone wrote them.

The order of each lane's rows spans groups, so `order.py` checks that.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gymreplay._store.layout import Layout, Leaf
from gymreplay._store.rows import EXTRAS, OBS_EXTRAS, RESETS, START, Loose, Rows
from gymreplay._store.values import fit


def check_group(rows: Rows, layout: Layout) -> None:
    """Raises ValueError for a group that no writer of ours makes."""
    if rows.records["flags"][-1] & START:
        raise ValueError("it has an episode that opens without a step")
    texts = {leaf.name for leaf in layout.leaves if not leaf.fixed}
    for name in rows.loose:
        if name not in texts and name != RESETS and not name.startswith((EXTRAS, OBS_EXTRAS)):
            raise ValueError(f"column {name!r} is not in the dataset's spaces")
    check_values(rows, layout.leaves)


def check_values(rows: Rows, leaves: Iterable[Leaf]) -> None:
    """As `check_group`, for rows that were read with only these leaves."""
    if rows.records["step"].min() < 0:
        raise ValueError("it has a negative step")
    opens = (rows.records["flags"] & START) != 0
    for name, leaf in {leaf.name: leaf for leaf in leaves if not leaf.fixed}.items():
        # No action led to an opening row.
        covered = opens.copy() if name.startswith("action") else np.zeros(len(rows), bool)
        if name in rows.loose:
            index, values = rows.loose[name]
            # Also gives graphs their class back, which plain data lacks.
            rows.loose[name] = Loose(index, fit(leaf, values, len(values)))
            covered[index] = True
        if not covered.all():
            raise ValueError(f"column {name!r} has a row without a value")
    if RESETS in rows.loose:
        for calls in rows.loose[RESETS].values:
            if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
                raise ValueError(f"column {RESETS!r} has a row that is no list of calls")
