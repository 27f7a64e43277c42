"""A dataset that is open for reading."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gymreplay._datasets.episodes import episode_table, finished
from gymreplay._datasets.filesystem.files import Damaged, Missing
from gymreplay._datasets.filesystem.locations import Location, LocationLike, as_location
from gymreplay._datasets.manifest import FORMAT_VERSION, MANIFEST_FILE, read_manifest
from gymreplay._datasets.parquet.columns import Column
from gymreplay._datasets.parquet.segments import read_groups, read_headers, read_sparse_columns
from gymreplay._datasets.part_index import INDEX_FILE, Segment, lanes_in, read_index, rows_in
from gymreplay._datasets.partial_load import Retention, partial_reader
from gymreplay._datasets.parts import Read, read_part
from gymreplay._datasets.row_checks import LaneOrder
from gymreplay._datasets.save_state import STATE_FILE, read_state
from gymreplay._errors import DatasetError
from gymreplay._store.layout import Leaf, Space
from gymreplay._store.rows import RESETS, SPENT, START, Array, Rows
from gymreplay._transforms.chain import transformed_space


class Extent(NamedTuple):
    """The numbers that a part's lanes and rows have when the parts are read one after another."""

    lanes: range
    rows: range


class Dataset:
    """A dataset as it was when it was opened. Its writer may go on meanwhile."""

    format_version = FORMAT_VERSION

    def __init__(self, path: LocationLike) -> None:
        self.path = as_location(path)
        try:
            self._open()
        except Damaged:
            # A writer may have replaced dataset.json between our reading it and the indexes.
            self._open()
        self.kind = self.manifest.kind
        self.layout = self.manifest.schema.layout
        self.found = self.manifest.schema.found
        self.settings = self.manifest.settings
        self.provenance = self.manifest.schema.provenance
        self.extents: dict[Location, Extent] = {}
        self.lanes = self.rows = 0
        for part, segments in self.parts.items():
            lanes, rows = self.lanes + lanes_in(segments), self.rows + rows_in(segments)
            self.extents[part] = Extent(range(self.lanes, lanes), range(self.rows, rows))
            self.lanes, self.rows = lanes, rows

    def _open(self) -> None:
        self.manifest = manifest = read_manifest(self.path)
        if manifest.kind == "save" and manifest.state is None:
            raise DatasetError(f"{self.path} is a save that never finished; save the buffer again")
        self.parts = {self.path / name: read_index(self.path / name) for name in manifest.parts}
        if manifest.schema.layout is None and any(self.parts.values()):
            raise Damaged(f"{self.path / MANIFEST_FILE} has no spaces for the dataset's rows")

    @property
    def size_on_disk(self) -> int:
        """The bytes of all the files that count."""
        size = sum(segment.size for segment in self._segments())
        others = [part / name for part in self.parts for name in (INDEX_FILE, STATE_FILE)]
        for file in (self.path / MANIFEST_FILE, *others):
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
        return size

    @property
    def seen_space(self) -> Space | None:
        """The space of the observations that the agent saw."""
        return None if self.layout is None else transformed_space(self.layout.obs.space, self.found)

    def read(self) -> Iterator[Rows]:
        """Every row, in bounded groups: part by part, and in arrival order within a part."""
        for groups in self.read_parts():
            yield from groups

    def read_for_buffer(self, room: Retention | None = None) -> Iterator[Rows]:
        """As `read`, in lanes that a buffer of any capacity can take.

        Given the buffer's `room`, rows that it would only evict again may come as bare headers.
        """
        if self.layout is not None:
            read = partial_reader(self.parts, self.layout, room)
            yield from in_fresh_lanes(self._read(read), self.lanes)

    def read_parts(self) -> Iterator[Iterator[Rows]]:
        """The groups of each part. No lane is in two parts."""
        if self.layout is not None:
            yield from self._read_parts(partial(read_groups, layout=self.layout))

    def read_columns(
        self, leaves: Sequence[Leaf] = (), sparse: Collection[str] = ()
    ) -> Iterator[Rows]:
        """As `read`, with only lane, step, reward, flags, these leaves and these loose columns."""
        return self._read(partial(read_headers, sparse=sparse, leaves=leaves))

    def sparse_columns(self, part: Location) -> tuple[Column, ...]:
        """A part's text leaves and extras. Its last segment has all, each in its widest type."""
        if self.layout is None or not self.parts[part]:
            return ()
        try:
            return read_sparse_columns(part, self.parts[part][-1], self.layout)
        except Missing:  # A live writer has merged it into another.
            return read_sparse_columns(part, read_index(part)[-1], self.layout)

    def state(self) -> dict[str, Array]:
        """What a saved buffer knew beside its rows."""
        assert self.manifest.state is not None
        return read_state(next(iter(self.parts)), self.manifest.state)

    def read_episodes(self) -> Array:
        """The dataset's `episode_table`. Reads rewards and flags, but no observations."""
        return episode_table(rows.records for rows in self.read_columns())

    def stats(self, episodes: Array | None = None) -> dict[str, float]:
        """The keys of a buffer's `stats`. `nbytes` is an estimate.

        Pass the result of `read_episodes` to avoid reading it again.
        """
        table = self.read_episodes() if episodes is None else episodes
        ended = finished(table, cut_at_end=self.kind == "stream")
        held = table[ended & ((table["flags"] & SPENT) == 0)]
        steps, lengths, any_held = int(table["length"].sum()), held["length"], len(held) > 0
        with np.errstate(all="ignore"):
            mean_return = float(held["score"].mean()) if any_held else 0.0
        return {
            "steps": steps,
            "episodes": len(held),
            "total_steps": steps,
            "total_episodes": int(ended.sum()),
            "min_length": int(lengths.min()) if any_held else 0,
            "mean_length": float(lengths.mean()) if any_held else 0.0,
            "max_length": int(lengths.max()) if any_held else 0,
            "mean_return": mean_return,
            "nbytes": sum(segment.raw_size for segment in self._segments()),
        } | self.manifest.totals

    def resets(self) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """The lane and the `reset` calls of each episode that had a seed, options or several."""
        for rows in self.read_columns(sparse=[RESETS]):
            if RESETS in rows.sparse:
                index, calls = rows.sparse[RESETS]
                yield from zip(rows.records["lane"][index].tolist(), calls, strict=True)

    def _segments(self) -> list[Segment]:
        return [segment for segments in self.parts.values() for segment in segments]

    def _read(self, read: Read) -> Iterator[Rows]:
        for groups in self._read_parts(read):
            yield from groups

    def _read_parts(self, read: Read) -> Iterator[Iterator[Rows]]:
        for part, extent in self.extents.items():
            yield self._read_part(part, extent.lanes.start, read)

    def _read_part(self, part: Location, first_lane: int, read: Read) -> Iterator[Rows]:
        order = LaneOrder()

        def in_order(part: Location, segment: Segment, span: range) -> Iterator[Rows]:
            for rows in read(part, segment, span=span):
                order.check(rows.records, part / segment.file)
                yield rows

        try:
            for rows in read_part(part, self.parts[part], in_order):
                rows.records["lane"] += first_lane
                yield rows
        except Missing as error:
            if part.name in read_manifest(self.path).parts:
                raise
            raise DatasetError(
                f"{self.path} was saved over while it was being read; open it again"
            ) from error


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
