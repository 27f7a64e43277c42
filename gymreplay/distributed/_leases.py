"""Which lanes of which shard each recorder writes to."""

import time
from collections.abc import Callable, Mapping, Sequence

# By shard and then by a lease's first lane: the seconds since that recorder last sent steps.
Silences = Mapping[int, Mapping[int, float]]

# Treat a recorder as dead after this long without data. One that steps sends four times a second.
_SILENT_SECONDS = 10.0
_STARTING_SECONDS = 120.0


class Leases:
    """`used` has, for each shard, how many lanes earlier runs took. No lane is given twice."""

    def __init__(self, used: Sequence[int], clock: Callable[[], float] = time.monotonic) -> None:
        self._next_lanes, self._clock = list(used), clock
        self._open: list[dict[range, float]] = [{} for _ in used]  # With when each was given.

    def take(self, count: int, silences: Silences) -> tuple[int, range]:
        """Lanes on the shard with the fewest envs at work.

        Of equals it is the one whose recorder has been silent longest, since a new recorder often
        replaces one that has just died. A shard left without any would serve old steps for ever.
        """

        def load(shard: int) -> tuple[int, float, int]:
            at_work = self._at_work(shard, silences.get(shard))
            quietest = max(at_work.values(), default=0.0)
            return sum(map(len, at_work)), -quietest, self._next_lanes[shard]

        shard = min(range(len(self._open)), key=load)
        lanes = range(self._next_lanes[shard], self._next_lanes[shard] + count)
        self._next_lanes[shard] = lanes.stop
        self._open[shard][lanes] = self._clock()
        return shard, lanes

    def release(self, shard: int, lanes: range) -> None:
        self._open[shard].pop(lanes, None)

    def release_all(self) -> None:
        for leased in self._open:
            leased.clear()

    def open_lanes(self, shard: int) -> list[int]:
        return [lane for lanes in self._open[shard] for lane in lanes]

    def _at_work(self, shard: int, heard: Mapping[int, float] | None) -> dict[range, float]:
        """The leases that count, each with its silence. All do, of a shard that is away."""
        at_work = {}
        for lanes, since in self._open[shard].items():
            if heard is not None and lanes.start in heard:
                if heard[lanes.start] < _SILENT_SECONDS:
                    at_work[lanes] = heard[lanes.start]
            elif heard is None or self._clock() - since < _STARTING_SECONDS:
                at_work[lanes] = 0.0
        return at_work
