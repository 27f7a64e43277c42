"""A dataset that is open for reading."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gymreplay._datasets.description import DESCRIPTION_FILE, FORMAT_VERSION, read_description
from gymreplay._datasets.episodes import episode_table, finished
from gymreplay._datasets.folder import Damaged, Missing, as_folder
from gymreplay._datasets.index import INDEX_FILE, Segment, read_index
from gymreplay._datasets.parts import read_part
from gymreplay._datasets.segments import read_groups, read_headers
from gymreplay._datasets.state import STATE_FILE, read_state
from gymreplay._errors import DatasetError
from gymreplay._store.rows import RESETS, SPENT, Array, Rows

_Read = Callable[[Path, Segment], Iterator[Rows]]


class Dataset:
    """A dataset as it was when it was opened. Its writer may go on meanwhile."""

    format_version = FORMAT_VERSION

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_folder(path)
        try:
            self._open()
        except Damaged:
            # A writer may have replaced dataset.json between our reading it and the indexes.
            self._open()
        self.kind = self.description.kind
        self.layout = self.description.layout
        self.found = self.description.found
        self.settings = self.description.settings
        self.provenance = self.description.provenance

    def _open(self) -> None:
        self.description = description = read_description(self.path)
        if description.kind == "save" and description.state is None:
            raise DatasetError(f"{self.path} is a save that never finished; save the buffer again")
        self._parts = {self.path / name: read_index(self.path / name) for name in description.parts}
        if description.layout is None and any(self._parts.values()):
            raise Damaged(f"{self.path / DESCRIPTION_FILE} has no spaces for the dataset's rows")

    @property
    def size_on_disk(self) -> int:
        """The bytes of all the files that count."""
        size = sum(segment.size for segment in self._segments())
        others = [part / name for part in self._parts for name in (INDEX_FILE, STATE_FILE)]
        for file in (self.path / DESCRIPTION_FILE, *others):
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
        return size

    def read(self) -> Iterator[Rows]:
        """Every row, in bounded groups: part by part, and in arrival order within a part."""
        for groups in self.read_parts():
            yield from groups

    def read_parts(self) -> Iterator[Iterator[Rows]]:
        """The groups of each part. No lane is in two parts."""
        if self.layout is not None:
            yield from self._read_parts(partial(read_groups, layout=self.layout))

    def state(self) -> dict[str, Array]:
        """What a saved buffer knew beside its rows."""
        assert self.description.state is not None
        return read_state(next(iter(self._parts)), self.description.state)

    def stats(self) -> dict[str, Any]:
        """The keys of a buffer's `stats`, without reading observations. `nbytes` is an estimate."""
        table = episode_table(rows.records for rows in self._read(read_headers))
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
        } | self.description.totals

    def resets(self) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """The lane and the `reset` calls of each episode that had a seed, options or several."""
        for rows in self._read(partial(read_headers, loose=[RESETS])):
            if RESETS in rows.loose:
                index, calls = rows.loose[RESETS]
                yield from zip(rows.records["lane"][index].tolist(), calls, strict=True)

    def _segments(self) -> list[Segment]:
        return [segment for segments in self._parts.values() for segment in segments]

    def _read(self, read: _Read) -> Iterator[Rows]:
        for groups in self._read_parts(read):
            yield from groups

    def _read_parts(self, read: _Read) -> Iterator[Iterator[Rows]]:
        first_lane = 0
        for part, segments in self._parts.items():
            yield self._read_part(part, first_lane, read)
            first_lane += max((segment.lanes for segment in segments), default=0)

    def _read_part(self, part: Path, first_lane: int, read: _Read) -> Iterator[Rows]:
        try:
            for rows in read_part(part, self._parts[part], read):
                rows.records["lane"] += first_lane
                yield rows
        except Missing as error:
            if part.name in read_description(self.path).parts:
                raise
            raise DatasetError(
                f"{self.path} was saved over while it was being read; open it again"
            ) from error
