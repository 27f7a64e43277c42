"""Allocation of lanes to writers."""

import itertools
from collections.abc import Sequence

from gymreplay._store.store import Store

_MOST_PREFERRED = 4096  # Lanes are dense, so a high number would allocate all those below it.


class Lanes:
    """Ensures that each lane has at most one writer."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.taken: set[int] = set()
        self.released: set[int] = set()  # Lanes that have had a writer, now closed.

    def take(self, count: int, *, empty: bool = False) -> list[int]:
        """The lowest free lanes; with `empty`, only those with no rows."""
        with self._store.lock:
            in_use = self._store.pool.occupied_lanes().tolist() if empty else ()
            unavailable = self.taken.union(in_use)
            free = (lane for lane in itertools.count() if lane not in unavailable)
            return self._claim(list(itertools.islice(free, count)))

    def take_preferred(self, lanes: Sequence[int]) -> list[int]:
        """For each of these lanes: itself if it is free, else an empty one."""
        with self._store.lock:
            free = set(self._claim([lane for lane in lanes if self._is_free(lane)]))
            missing = len(lanes) - len(free)
            others = iter(self.take(missing, empty=True) if missing else ())
            return [lane if lane in free else next(others) for lane in lanes]

    def _is_free(self, lane: int) -> bool:
        pool = self._store.pool
        if lane in self.taken or lane >= max(_MOST_PREFERRED, pool.lane_count):
            return False
        return not (lane in self.released and pool.is_running(lane))

    def release(self, lanes: Sequence[int]) -> None:
        with self._store.lock:
            self.taken.difference_update(lanes)
            self.released.update(lanes)

    def _claim(self, lanes: list[int]) -> list[int]:
        self._store.add_lanes(max(lanes, default=0) + 1)
        self.taken.update(lanes)
        return lanes
