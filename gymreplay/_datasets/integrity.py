"""Checking every file of a dataset, and going on past those that are damaged."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gymreplay._datasets.filesystem.files import (
    Damaged,
    Missing,
    checksum,
    get,
    get_document,
    reading,
)
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.manifest import (
    MANIFEST_FILE,
    Manifest,
    parts_present,
    read_manifest,
)
from gymreplay._datasets.parquet.segments import read_checked, read_groups
from gymreplay._datasets.part_index import INDEX_FILE, SEGMENT_NAME, Segment, read_index
from gymreplay._datasets.row_checks import LaneOrder
from gymreplay._datasets.save_state import read_state
from gymreplay._errors import DatasetError
from gymreplay._store.addressing import MOST_LANES
from gymreplay._store.layout import Layout
from gymreplay._store.rows import SPENT, START


@dataclass(frozen=True)
class Stretch:
    """Sound segments of one part that follow on from each other."""

    part: Location
    segments: tuple[Segment, ...]
    ends_in_hole: bool


@dataclass(frozen=True)
class Survey:
    manifest: Manifest | None  # None if dataset.json is itself damaged
    runs: tuple[Stretch, ...]
    damage: tuple[str, ...]  # a sentence for each file
    steps: int  # in the sound segments


def check_integrity(folder: Location, on_steps: Callable[[int], None] = lambda _: None) -> Survey:
    """Reads and decodes all that the dataset lists. `on_steps` hears the count so far."""
    while True:
        surveyor = _Surveyor(folder, on_steps)
        found = surveyor.run()
        if not found.damage or not surveyor.was_saved_over():
            return found


class _Surveyor:
    def __init__(self, folder: Location, on_steps: Callable[[int], None]) -> None:
        self._folder, self._on_steps = folder, on_steps
        self._manifest: Manifest | None = None
        self._stretches: list[Stretch] = []
        self._damage: list[str] = []
        self._steps = 0

    def run(self) -> Survey:
        names = self._read_manifest()
        for name in names:
            self._check_part(self._folder / name)
        manifest = self._manifest
        if manifest is not None and manifest.kind == "save":
            try:
                if manifest.state is None:
                    raise Damaged(f"{self._folder} is a save that never finished")
                read_state(self._folder / names[0], manifest.state)
            except Damaged as error:
                self._note(error)
        return Survey(manifest, tuple(self._stretches), tuple(self._damage), self._steps)

    def was_saved_over(self) -> bool:
        """A new save deletes the old one's files, which is no damage."""
        if self._manifest is None or self._manifest.kind != "save":
            return False
        return read_manifest(self._folder).parts != self._manifest.parts

    def _read_manifest(self) -> Sequence[str]:
        """The parts' names: without a description, those of the folders that are there."""
        present = parts_present(self._folder)
        file = self._folder / MANIFEST_FILE
        if present and not file.exists():
            self._damage.append(f"{file} is missing")
            return present
        try:
            self._manifest = read_manifest(self._folder)
        except Damaged as error:
            self._note(error)
            return present
        return self._manifest.parts

    def _check_part(self, part: Location) -> None:
        try:
            segments, knows_end = read_index(part), True
        except Damaged as error:
            self._note(error)
            segments, knows_end = _vouched_for(part), False
        before = self._steps, len(self._damage)
        sound: list[Segment] = []
        order = LaneOrder()
        for segment in segments:
            if segment.start != (sound[-1].stop if sound else 0):
                order = LaneOrder(after_hole=True)
            if self._is_sound(part, segment, order):
                sound.append(segment)
        if knows_end and len(sound) < len(segments):
            listed = set(read_index(part))
            if any(each not in listed for each in set(segments) - set(sound)):
                # A live writer has merged them into another file.
                self._steps, self._damage = before[0], self._damage[: before[1]]
                self._check_part(part)
                return
        runs: list[list[Segment]] = []
        for segment in sound:
            if not runs or runs[-1][-1].stop != segment.start:
                runs.append([])
            runs[-1].append(segment)
        for run in runs:
            is_complete = knows_end and run[-1] == segments[-1]
            self._stretches.append(Stretch(part, tuple(run), ends_in_hole=not is_complete))

    def _is_sound(self, part: Location, segment: Segment, order: LaneOrder) -> bool:
        try:
            if self._manifest is None:
                read_checked(part, segment)
            else:
                self._steps += _count_steps(part, segment, self._manifest.schema.layout, order)
        except Damaged as error:
            self._note(error, f"; it held {segment.rows:,} rows")
            return False
        self._on_steps(self._steps)
        return True

    def _note(self, error: DatasetError, detail: str = "") -> None:
        self._damage.append(str(error).partition("; restore it from")[0] + detail)


def _count_steps(part: Location, segment: Segment, layout: Layout | None, order: LaneOrder) -> int:
    if layout is None:
        raise Damaged(f"{part.parent / MANIFEST_FILE} has no spaces for {segment.file}")
    steps = 0
    for rows in read_groups(part, segment, layout):
        order.check(rows.records, part / segment.file)
        steps += int(np.sum(rows.records["flags"] & (START | SPENT) == 0))
    return steps


def _vouched_for(part: Location) -> tuple[Segment, ...]:
    """The files whose checksum can still be found in a damaged index: they are as written."""
    segments = []
    with contextlib.suppress(Damaged), reading(part / INDEX_FILE):
        index = get_document(part / INDEX_FILE)
        for name in sorted(each.name for each in part.iterdir()):
            if SEGMENT_NAME.fullmatch(name):
                file = part / name
                with contextlib.suppress(Missing), reading(file):
                    data = get(file)
                    if (sha256 := checksum(data)).encode() in index:
                        start, stop = map(int, name.removesuffix(".parquet").split("-")[1:])
                        segments.append(Segment(start, stop, MOST_LANES, 0, len(data), sha256))
    return tuple(segments)
