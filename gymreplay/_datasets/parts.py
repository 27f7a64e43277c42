"""A part: the rows of one writer, in a folder that no other writer touches."""

from __future__ import annotations

import itertools
import json
import secrets
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Protocol

from gymreplay._datasets.filesystem.files import (
    UNFINISHED,
    Damaged,
    Missing,
    get_document,
    get_document_if_present,
    reading,
    remove,
)
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.lock import require_lock, taken_over
from gymreplay._datasets.filesystem.remote import RemotePath
from gymreplay._datasets.parquet.columns import Column
from gymreplay._datasets.parquet.segments import (
    EVERY_ROW,
    Draft,
    read_groups,
    read_sparse_columns,
    widened,
)
from gymreplay._datasets.part_index import (
    INDEX_FILE,
    SEGMENT_NAME,
    Segment,
    part_id_in,
    read_index,
    rows_in,
    write_index,
)
from gymreplay._datasets.row_groups import grouped
from gymreplay._errors import DatasetError
from gymreplay._store.layout import Layout
from gymreplay._store.rows import Rows

SEGMENT_BYTES = 16 << 20

_MERGE_COUNT = 8
_MERGE_RAW_BYTES = 1 << 30


class SegmentReader(Protocol):
    """Reads the rows of a segment whose numbers are in `span`."""

    def __call__(self, part: Location, segment: Segment, *, span: range) -> Iterator[Rows]: ...


class PartWriter:
    """Appends segments to a part.

    A file is written before the index lists it, and deleted only after the index has dropped it,
    so the part is valid at every moment.
    """

    def __init__(self, part: Location) -> None:
        self._part = part
        # Read the bytes first, so that a write between the two reads is detected later.
        with reading(part / INDEX_FILE):
            self._index = get_document(part / INDEX_FILE)
            self._segments = read_index(part)
            self._id = part_id_in(json.loads(self._index))
        require_lock(part / INDEX_FILE)
        self._draft: Draft | None = None
        self._sparse: tuple[Column, ...] | None = None
        self._merging: Iterator[None] | None = None
        # Without a lock, an unlisted file may belong to a live writer that is about to list it.
        # So at a URI, clean up only after our first write of the index, which stops that writer.
        self._needs_cleanup = True
        if not isinstance(part, RemotePath):
            self._remove_unlisted()

    @classmethod
    def create(cls, part: Location) -> PartWriter:
        part.mkdir()
        write_index(part, [], secrets.token_hex(16))
        return cls(part)

    @property
    def is_empty(self) -> bool:
        return not self._segments

    def write(self, layout: Layout, group: Rows) -> None:
        """Add one row group. It is on disk after `seal` at the latest."""
        if len(group.records) == 0:
            return
        # Columns are only ever added or widened, so extras that come and go cost no new files.
        held = self._sparse_columns(layout)
        self._sparse = widened(held, group)
        if self._sparse != held:
            self.seal()
        if self._draft is None:
            self._draft = Draft(layout, self._sparse, rows_in(self._segments))
        self._draft.add(group)
        if self._draft.size >= SEGMENT_BYTES:
            self.seal()

    def seal(self) -> None:
        """Finish the current segment and write it to disk."""
        if self._draft is not None:
            self._write_index([*self._segments, self._put(self._draft)])
            self._draft = None

    def compact(self, layout: Layout) -> bool:
        """Merge small segments by one row group. Return False if there is nothing to merge."""
        if self._merging is None:
            small = mergeable(self._segments)
            if not small:
                return False
            self._merging = self._merge(layout, small)
        try:
            next(self._merging)
        except StopIteration:
            self._merging = None
        except DatasetError:
            self._require_own_index()  # Another dataset's files would look like damage.
            raise
        return True

    def _merge(self, layout: Layout, small: Sequence[Segment]) -> Iterator[None]:
        draft = Draft(layout, self._sparse_columns(layout), small[0].start)
        chunks = (read_groups(self._part, segment, layout) for segment in small)
        for group in grouped(itertools.chain.from_iterable(chunks)):
            draft.add(group)
            if draft.stop < small[-1].stop:
                yield
        merged = self._put(draft)
        at = self._segments.index(small[0])
        self._write_index([*self._segments[:at], merged, *self._segments[at + len(small) :]])
        for segment in small:
            remove(self._part / segment.file)

    def _sparse_columns(self, layout: Layout) -> tuple[Column, ...]:
        if self._sparse is None:
            self._sparse = ()
            if self._segments:
                self._require_own_index()
                self._sparse = read_sparse_columns(self._part, self._segments[-1], layout)
        return self._sparse

    def _put(self, draft: Draft) -> Segment:
        self._require_own_index()
        return draft.put(self._part)

    def _write_index(self, segments: Sequence[Segment]) -> None:
        self._require_own_index()
        self._index = write_index(self._part, segments, self._id)
        self._segments = tuple(segments)
        if self._needs_cleanup:
            self._remove_unlisted()

    def _remove_unlisted(self) -> None:
        self._needs_cleanup = False
        listed = {segment.file for segment in self._segments}
        for file in self._part.iterdir():
            is_ours = SEGMENT_NAME.fullmatch(file.name) or file.name.endswith(UNFINISHED)
            if is_ours and file.name not in listed:
                remove(file)

    def _require_own_index(self) -> None:
        """The lock is not enough: its file can be deleted, and some file systems have none."""
        if get_document_if_present(self._part / INDEX_FILE) != self._index:
            raise taken_over(self._part / INDEX_FILE)


def mergeable(segments: Sequence[Segment]) -> Sequence[Segment]:
    """The newest segments, if they are many and small enough to become one.

    The oldest of them must be at most a quarter of the result. So a row is rewritten only a
    logarithmic number of times, and only a logarithmic number of small files remain.
    """
    best = size = raw_size = rows = 0
    for count, segment in enumerate(reversed(segments), start=1):
        size += segment.size
        raw_size += segment.raw_size
        rows += segment.rows
        if size > SEGMENT_BYTES or raw_size > _MERGE_RAW_BYTES:
            break
        if count >= _MERGE_COUNT and 4 * segment.rows <= rows:
            best = count
    return segments[len(segments) - best :]


def read_part(
    part: Location, segments: Sequence[Segment], read: SegmentReader, span: range = EVERY_ROW
) -> Iterator[Rows]:
    """Read the listed rows, even if a live writer has merged those files since."""
    done, stop = span.start, min(span.stop, rows_in(segments))
    while done < stop:
        segment = segments[bisect_right(segments, done, key=lambda each: each.stop)]
        try:
            for rows in read(part, segment, span=range(done, stop)):
                done += len(rows)
                yield rows
        except Damaged as error:
            segments = read_index(part)
            if not segments or segments[0].part_id != segment.part_id:
                raise DatasetError(
                    f"{part.parent} was deleted and written again while it was being read; "
                    "open it again"
                ) from error
            if not isinstance(error, Missing) or segment in segments or rows_in(segments) < stop:
                raise
