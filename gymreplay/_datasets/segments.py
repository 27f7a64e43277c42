"""Segments: Parquet files in which each row group is one group of rows, sorted by lane."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gymreplay._datasets.checks import check_group
from gymreplay._datasets.columns import Column, decode, encode
from gymreplay._datasets.folder import checksum, put, reading
from gymreplay._datasets.groups import size_of
from gymreplay._datasets.index import Segment
from gymreplay._store.layout import Layout
from gymreplay._store.rows import FIRST, GAP, SPENT, TERMINATED, TRUNCATED, Array, Loose, Rows

_FLAGS = {
    "first": FIRST,
    "gap": GAP,
    "terminated": TERMINATED,
    "truncated": TRUNCATED,
    "spent": SPENT,
}
_NUMBERS = np.dtype([("lane", "i8"), ("step", "i4"), ("reward", "f8")])
HEADER = np.dtype([*_NUMBERS.descr, ("flags", "u1")])
_HEADER_COLUMNS = (
    Column("row", "number", np.dtype("i8")),
    *(Column(name, "number", _NUMBERS[name]) for name in _NUMBERS.names or ()),
    *(Column(name, "number", np.dtype(bool)) for name in _FLAGS),
)
_PAGE_BYTES = 2 << 20
_COLUMNS_KEY = b"gymreplay.columns"


def widened(loose: Sequence[Column], rows: Rows) -> tuple[Column, ...]:
    """The loose columns that hold both what `loose` holds and the loose values of `rows`."""
    columns = {column.name: column for column in loose}
    for name, given in rows.loose.items():
        needed = Column.of_values(name, given.values)
        held = columns.setdefault(name, needed)
        if held.holds(needed):
            continue
        dtype = np.result_type(held.dtype, needed.dtype)
        if dtype.hasobject:
            columns[name] = Column(name, "json", dtype)
        else:
            columns[name] = Column.of_numbers(name, dtype, needed.shape)
    return tuple(columns.values())


class Draft:
    """A segment that is being built, compressed and in memory until `put` writes it whole."""

    def __init__(self, layout: Layout, loose: Sequence[Column], start: int) -> None:
        self._leaves = [
            Column.of_numbers(leaf.name, np.dtype(leaf.dtype), tuple(leaf.shape))
            for leaf in layout.leaves
            if leaf.fixed
        ]
        self._loose = loose
        self.start = self.stop = start
        self._lanes = self._raw_size = 0

        columns = [*_HEADER_COLUMNS, *self._leaves, *loose]
        listing = json.dumps([column.to_data() for column in columns])
        self._schema = pa.schema([column.field for column in columns], {_COLUMNS_KEY: listing})
        self._output = pa.BufferOutputStream()
        self._writer = pq.ParquetWriter(
            self._output,
            self._schema,
            compression="zstd",
            compression_level=3,
            data_page_version="1.0",
            write_page_checksum=True,
            # A page's size is checked once a batch, and the default batch of frames is huge.
            data_page_size=_PAGE_BYTES,
            write_batch_size=max(1, min(1024, _PAGE_BYTES // layout.record.itemsize)),
            # A dictionary would hide from zstd how alike consecutive frames are.
            use_dictionary=False,
            column_encoding=dict.fromkeys(["row", "lane", "step"], "DELTA_BINARY_PACKED"),
            write_statistics=["row", "lane"],
        )

    @property
    def size(self) -> int:
        return int(self._output.tell())

    def add(self, rows: Rows) -> None:
        """Adds `rows` as one row group."""
        records, count = rows.records, len(rows.records)
        order = np.argsort(records["lane"], kind="stable")
        flags = records["flags"][order]
        fixed = {"row": self.stop + order}
        fixed |= {name: (flags & flag) != 0 for name, flag in _FLAGS.items()}

        arrays = []
        for column in (*_HEADER_COLUMNS, *self._leaves):
            values = fixed[column.name] if column.name in fixed else records[column.name][order]
            arrays.append(encode(column, values))
        arrays += [_encode_loose(each, rows.loose.get(each.name), order) for each in self._loose]
        self._writer.write_table(pa.Table.from_arrays(arrays, schema=self._schema), count)

        self.stop += count
        self._lanes = max(self._lanes, int(records["lane"].max()) + 1)
        self._raw_size += size_of(rows)

    def put(self, part: Path) -> Segment:
        self._writer.close()
        data = memoryview(self._output.getvalue())
        sizes = (self._lanes, self._raw_size, len(data))
        segment = Segment(self.start, self.stop, *sizes, checksum(data))
        put(part / segment.file, data)
        return segment


def read_checked(part: Path, segment: Segment) -> bytes:
    """The file's bytes, if they are those that were written."""
    file = part / segment.file
    with reading(file):
        _check_size(file, segment)
        data = file.read_bytes()
        if checksum(data) != segment.sha256:
            raise ValueError("its checksum does not match")
        return data


def read_groups(part: Path, segment: Segment, layout: Layout) -> Iterator[Rows]:
    """A segment's groups, in arrival order, once the whole file has matched its checksum."""
    data = read_checked(part, segment)
    with reading(part / segment.file):
        parquet = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)
        columns = _columns(parquet)
        fixed = {leaf.name for leaf in layout.leaves if leaf.fixed}
        for rows in _groups(parquet, segment, columns, layout.record, fixed):
            check_group(rows, layout)
            yield rows


def read_headers(part: Path, segment: Segment, loose: Sequence[str] = ()) -> Iterator[Rows]:
    """A segment's groups with only the `HEADER` fields and the named loose columns.

    The other columns are not read, so the pages' own checksums stand in for the file's.
    """
    file = part / segment.file
    with reading(file), file.open("rb") as opened:
        _check_size(file, segment)
        parquet = pq.ParquetFile(opened, pre_buffer=False, page_checksum_verification=True)
        columns = _columns(parquet)
        chosen = [*_HEADER_COLUMNS, *(column for column in columns if column.name in loose)]
        yield from _groups(parquet, segment, chosen, HEADER, set())


def read_loose_columns(part: Path, segment: Segment, layout: Layout) -> tuple[Column, ...]:
    file = part / segment.file
    with reading(file), file.open("rb") as opened:
        columns = _columns(pq.ParquetFile(opened))[len(_HEADER_COLUMNS) :]
    fixed = {leaf.name for leaf in layout.leaves if leaf.fixed}
    return tuple(column for column in columns if column.name not in fixed)


def _encode_loose(column: Column, loose: Loose | None, order: Array) -> pa.Array:
    if loose is None:
        return encode(column, np.zeros((0, *column.shape), column.dtype), order < 0)
    places = np.full(len(order), -1)
    places[loose.index] = np.arange(len(loose.index))
    places = places[order]
    present = places >= 0
    return encode(column, loose.values[places[present]], present)


def _check_size(file: Path, segment: Segment) -> None:
    size = file.stat().st_size
    if size != segment.size:
        raise ValueError(f"it has {size:,} bytes, and should have {segment.size:,}")


def _columns(parquet: pq.ParquetFile) -> list[Column]:
    schema = parquet.schema_arrow
    columns = [Column.from_data(data) for data in json.loads(schema.metadata[_COLUMNS_KEY])]
    names = [column.field.name for column in columns]
    if names != schema.names or tuple(columns[: len(_HEADER_COLUMNS)]) != _HEADER_COLUMNS:
        raise ValueError("its columns are not those that it lists")
    if len({column.name for column in columns}) < len(columns):
        raise ValueError("it has two columns of one name")
    return columns


def _groups(
    parquet: pq.ParquetFile,
    segment: Segment,
    columns: Sequence[Column],
    record: np.dtype[Any],
    leaves: set[str],
) -> Iterator[Rows]:
    counts = [parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups)]
    if sum(counts) != segment.rows or min(counts) < 1:
        raise ValueError(f"it has {sum(counts):,} rows, and should have {segment.rows:,}")
    if absent := leaves - {column.name for column in columns}:
        raise ValueError(f"it has no column {min(absent)!r}")
    names = None
    if len(columns) < len(parquet.schema_arrow):
        names = [column.field.name for column in columns]

    start = segment.start
    for at, count in enumerate(counts):
        table = parquet.read_row_group(at, names, use_threads=False)
        if table.num_rows != count:
            raise ValueError(f"row group {at} is incomplete")
        rows = _to_rows(table, columns, record, leaves, start)
        lanes = rows.records["lane"]
        if lanes.min() < 0 or lanes.max() >= segment.lanes:
            raise ValueError("it has a lane that the index does not allow")
        del table
        yield rows
        start += count


def _to_rows(
    table: pa.Table, columns: Sequence[Column], record: np.dtype[Any], leaves: set[str], start: int
) -> Rows:
    count = table.num_rows
    places = decode(columns[0], table.column(0))[1] - start
    if not np.array_equal(np.sort(places), np.arange(count)):
        raise ValueError(f"the rows from {start:,} on are misnumbered")

    records = np.zeros(count, record)
    loose = {}
    for column, chunks in zip(columns[1:], table.columns[1:], strict=True):
        present, values = decode(column, chunks)
        if column.name not in leaves and column not in _HEADER_COLUMNS:
            if len(values):
                index = places[present]
                order = np.argsort(index)
                loose[column.name] = Loose(index[order], values[order])
        elif len(values) < count:
            raise ValueError(f"column {column.name!r} has empty rows")
        elif column.name in _FLAGS:
            records["flags"][places[values]] |= _FLAGS[column.name]
        else:
            field = record[column.name]
            if (column.dtype, column.shape) != (field.base.newbyteorder("="), field.shape):
                raise ValueError(f"column {column.name!r} does not fit the dataset's spaces")
            records[column.name][places] = values
    return Rows(records, loose)
