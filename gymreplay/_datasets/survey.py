"""Checking every file of a dataset, and going on past those that are damaged."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gymreplay._datasets.description import (
    DESCRIPTION_FILE,
    PART_NAME,
    Description,
    read_description,
)
from gymreplay._datasets.folder import Damaged, Missing, checksum, reading
from gymreplay._datasets.index import INDEX_FILE, SEGMENT_NAME, Segment, read_index
from gymreplay._datasets.segments import read_checked, read_groups
from gymreplay._datasets.state import read_state
from gymreplay._errors import DatasetError
from gymreplay._store.grid import MOST_LANES
from gymreplay._store.layout import Layout
from gymreplay._store.rows import SPENT, START


@dataclass(frozen=True)
class Stretch:
    """Sound segments of one part that follow on from each other."""

    part: Path
    segments: tuple[Segment, ...]
    ends_in_hole: bool


@dataclass(frozen=True)
class Survey:
    description: Description | None  # None if dataset.json is itself damaged
    stretches: tuple[Stretch, ...]
    damage: tuple[str, ...]  # a sentence for each file
    steps: int  # in the sound segments


def survey(folder: Path, on_steps: Callable[[int], None] = lambda _: None) -> Survey:
    """Reads and decodes all that the dataset lists. `on_steps` hears the count so far."""
    while True:
        surveyor = _Surveyor(folder, on_steps)
        found = surveyor.run()
        if not found.damage or not surveyor.was_saved_over():
            return found


class _Surveyor:
    def __init__(self, folder: Path, on_steps: Callable[[int], None]) -> None:
        self._folder, self._on_steps = folder, on_steps
        self._description: Description | None = None
        self._stretches: list[Stretch] = []
        self._damage: list[str] = []
        self._steps = 0

    def run(self) -> Survey:
        names = self._read_description()
        for name in names:
            self._check_part(self._folder / name)
        description = self._description
        if description is not None and description.kind == "save":
            try:
                if description.state is None:
                    raise Damaged(f"{self._folder} is a save that never finished")
                read_state(self._folder / names[0], description.state)
            except Damaged as error:
                self._note(error)
        return Survey(description, tuple(self._stretches), tuple(self._damage), self._steps)

    def was_saved_over(self) -> bool:
        """A new save deletes the old one's files, which is no damage."""
        if self._description is None or self._description.kind != "save":
            return False
        return read_description(self._folder).parts != self._description.parts

    def _read_description(self) -> Sequence[str]:
        """The parts' names: without a description, those of the folders that are there."""
        indexes = self._folder.glob(f"part-*/{INDEX_FILE}")
        present = sorted(each.parent.name for each in indexes)
        present = [name for name in present if PART_NAME.fullmatch(name)]
        file = self._folder / DESCRIPTION_FILE
        if present and not file.exists():
            self._damage.append(f"{file} is missing")
            return present
        try:
            self._description = read_description(self._folder)
        except Damaged as error:
            self._note(error)
            return present
        return self._description.parts

    def _check_part(self, part: Path) -> None:
        try:
            segments, knows_end = read_index(part), True
        except Damaged as error:
            self._note(error)
            segments, knows_end = _vouched_for(part), False
        before = self._steps, len(self._damage)
        sound = [segment for segment in segments if self._is_sound(part, segment)]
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

    def _is_sound(self, part: Path, segment: Segment) -> bool:
        try:
            if self._description is None:
                read_checked(part, segment)
            else:
                self._steps += _count_steps(part, segment, self._description.layout)
        except Damaged as error:
            self._note(error, f"; it held {segment.rows:,} rows")
            return False
        self._on_steps(self._steps)
        return True

    def _note(self, error: DatasetError, detail: str = "") -> None:
        self._damage.append(str(error).partition("; restore it from")[0] + detail)


def _count_steps(part: Path, segment: Segment, layout: Layout | None) -> int:
    if layout is None:
        raise Damaged(f"{part.parent / DESCRIPTION_FILE} has no spaces for {segment.file}")
    groups = read_groups(part, segment, layout)
    return sum(int(np.sum(rows.records["flags"] & (START | SPENT) == 0)) for rows in groups)


def _vouched_for(part: Path) -> tuple[Segment, ...]:
    """The files whose checksum can still be found in a damaged index: they are as written."""
    segments = []
    with contextlib.suppress(Damaged), reading(part / INDEX_FILE):
        index = (part / INDEX_FILE).read_bytes()
        for file in sorted(part.iterdir()):
            if SEGMENT_NAME.fullmatch(file.name):
                with contextlib.suppress(Missing), reading(file):
                    data = file.read_bytes()
                    if (sha256 := checksum(data)).encode() in index:
                        start, stop = map(int, file.stem.split("-")[1:])
                        segments.append(Segment(start, stop, MOST_LANES, 0, len(data), sha256))
    return tuple(segments)
