"""Whether each row follows from the one before it in its lane, across groups and segments."""

import numpy as np

from gymreplay._datasets.folder import reading
from gymreplay._locations.locations import Location
from gymreplay._store.pool import padded
from gymreplay._store.rows import DONE, FIRST, SPENT, START, Array

_LANE = np.dtype([("seen", bool), ("running", bool), ("may_spend", bool), ("step", "i8")])


class LaneOrder:
    """Takes a part's groups in order. After a hole, a lane's first row may be anything."""

    def __init__(self, *, after_hole: bool = False) -> None:
        self._lanes = np.zeros(0, _LANE)
        self._after_hole = after_hole

    def check(self, records: Array, file: Location) -> None:
        """Raises `Damaged` for rows that no buffer could have held."""
        order = np.argsort(records["lane"], kind="stable")
        lanes, flags, steps = (records[name][order] for name in ("lane", "flags", "step"))
        opens, spent, done = (flags & each != 0 for each in (START, SPENT, DONE))
        is_last = np.append(lanes[1:] != lanes[:-1], True)
        is_first = np.roll(is_last, 1)
        if lanes[-1] >= len(self._lanes):
            self._lanes = padded(self._lanes, 2 * int(lanes[-1]) + 1)
        earlier = self._lanes[lanes[is_first]]

        def before(values: Array, name: str) -> Array:
            shifted = np.roll(values, 1)
            shifted[is_first] = earlier[name]
            return shifted

        # Spent rows come straight after the row that opens their episode.
        may_spend = (flags & FIRST != 0) | spent

        follows = opens | (steps == before(steps.astype(np.int64), "step") + 1)
        follows = (flags & FIRST != 0) | (before(~done, "running") & follows)
        is_placed = ~spent | before(may_spend, "may_spend")
        if self._after_hole:
            is_placed[is_first] |= ~earlier["seen"]
            follows[is_first] |= ~earlier["seen"]
        # An opening row stands just before its step.
        has_its_step = ~is_last & (np.roll(order, -1) == order + 1) & ~np.roll(opens, -1)
        is_sound = follows & np.where(opens, has_its_step & ~done & ~spent, is_placed)
        if not is_sound.all():
            lane = lanes[np.argmin(is_sound)]
            with reading(file):
                raise ValueError(f"a row does not follow from the row before it in lane {lane}")

        ends, own = self._lanes, lanes[is_last]
        ends["seen"][own], ends["running"][own] = True, ~done[is_last]
        ends["may_spend"][own], ends["step"][own] = may_spend[is_last], steps[is_last]
