"""The actor that knows what all shards share: the spaces, who writes to which lanes, and the pace.

No rows pass through it.
"""

import asyncio
import contextlib
from collections.abc import Callable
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
from gymreplay.distributed._leases import Leases, Silences
from gymreplay.distributed._rate_limit import RateLimit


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
