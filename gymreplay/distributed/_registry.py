"""The actor that holds what all shards share: the schema, the lane leases and the rate limit.

No rows pass through it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gymreplay._buffer.core import Settings
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.manifest import Manifest, stamped
from gymreplay._datasets.multi_writer import SharedDataset
from gymreplay._datasets.reader import Dataset
from gymreplay._errors import DatasetError, InvalidInput
from gymreplay._schema import Schema, Source
from gymreplay._store.layout import Layout
from gymreplay._transforms.chain import Transforms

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


@dataclass
class RateLimit:
    """Recorders may get `slack` steps ahead of the ratio, and learners as far.

    Each side is judged before its block or batch is counted. So one of them may always go on,
    however large those are.
    """

    samples_per_insert: float | None
    min_steps: int
    slack: int
    inserted: int = 0
    sampled: int = 0

    def may_insert(self) -> bool:
        return self._lead() <= self.slack

    def may_sample(self) -> bool:
        return self.inserted >= self.min_steps and self._lead() >= -self.slack

    def _lead(self) -> float:
        """By how many steps the recorders are ahead."""
        if self.samples_per_insert is None:
            return 0.0
        return self.inserted - self.min_steps - self.sampled / self.samples_per_insert


@dataclass(frozen=True)
class Lease:
    """One recorder's lanes. They are never given to another."""

    shard: int
    lanes: range
    layout: Layout


@dataclass(frozen=True)
class Briefing:
    """What a shard must know when it starts, or starts again."""

    schema: Schema
    part: Location | None
    open_lanes: list[int]
    is_closed: bool


class Registry:
    def __init__(self, shards: int, settings: Settings, pace: RateLimit) -> None:
        self._schema, self._settings = Schema(), settings
        self._dataset: SharedDataset | None = None
        self._shards, self._leases = shards, Leases([0] * shards)
        self._is_closed = False
        self._pace, self._changed = pace, asyncio.Condition()

    async def open_dataset(self, folder: Location) -> None:
        self._dataset = SharedDataset(folder, self._shards)
        held = Dataset(folder)
        if len(held.parts) > self._shards:
            raise DatasetError(
                f"{folder} has {len(held.parts)} parts, and each needs a shard; "
                f"give shards={len(held.parts)} or more"
            )
        self._leases = Leases([len(extent.lanes) for extent in held.extents.values()])
        self._accept(held.manifest.schema)

    async def attach(self, source: Source) -> Transforms:
        self._require_open()
        before = self._schema
        self._accept(before.with_source(source))
        if self._dataset is not None and self._schema.sources != before.sources:
            self._schema = self._schema.with_provenance(stamped(self._schema.provenance))
            self._dataset.describe(Manifest("stream", (), self._schema, self._settings))
        return self._schema.found

    def _accept(self, schema: Schema) -> None:
        schema.observation_space(self._settings["transforms"])  # Raises if one does not apply.
        self._schema = schema

    async def lease(self, count: int, silences: Silences) -> Lease:
        self._require_open()
        shard, lanes = self._leases.take(count, silences)
        assert self._schema.layout is not None
        return Lease(shard, lanes, self._schema.layout)

    async def release(self, lease: Lease) -> None:
        self._leases.release(lease.shard, lease.lanes)

    async def brief(self, shard: int) -> Briefing:
        part = None
        if self._dataset is not None:
            self._dataset.require_own()
            part = self._dataset.parts[shard]
        lanes = self._leases.open_lanes(shard)
        return Briefing(self._schema, part, lanes, self._is_closed)

    async def close(self) -> None:
        self._is_closed = True
        self._leases.release_all()
        if self._dataset is not None:
            self._dataset.close()
        await self.lift_pace()

    async def wait_to_insert(self, seconds: float) -> bool:
        return await self._wait(self._pace.may_insert, seconds)

    async def wait_to_sample(self, count: int, seconds: float) -> RateLimit | None:
        """Counts the batch. If its time runs out, gives the counts that stand in its way."""
        if not await self._wait(self._pace.may_sample, seconds):
            return self._pace
        await self.count(0, count)
        return None

    async def count(self, inserted: int, sampled: int) -> None:
        self._pace.inserted += inserted
        self._pace.sampled += sampled
        async with self._changed:
            self._changed.notify_all()

    async def lift_pace(self) -> None:
        self._pace.samples_per_insert, self._pace.min_steps = None, 0
        await self.count(0, 0)

    async def _wait(self, is_allowed: Callable[[], bool], seconds: float) -> bool:
        async def until_allowed() -> None:
            async with self._changed:
                await self._changed.wait_for(is_allowed)

        if is_allowed():
            return True
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(until_allowed(), seconds)
            return True
        return False

    def _require_open(self) -> None:
        if self._is_closed:
            raise InvalidInput("the sharded buffer is closed; make another with the same path")
