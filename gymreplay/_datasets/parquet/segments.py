"""Segments: Parquet files whose row groups each hold consecutive rows, sorted by lane."""

import itertools
import json
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gymreplay._datasets import limits
from gymreplay._datasets.filesystem.files import checksum, get, put, reading
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.retry import retried
from gymreplay._datasets.parquet.columns import Column, decode, encode
from gymreplay._datasets.parquet.size_guard import SizeEstimator
from gymreplay._datasets.part_index import Segment
from gymreplay._datasets.row_checks import check_group, check_values
from gymreplay._datasets.row_groups import GROUP_BYTES, GROUP_ROWS, size_of, sliced
from gymreplay._store.addressing import MOST_LANES
from gymreplay._store.layout import Layout, Leaf
from gymreplay._store.rows import (
    FIRST,
    GAP,
    SPENT,
    START,
    TERMINATED,
    TRUNCATED,
    Array,
    Rows,
    Sparse,
)
from gymreplay._store.rows import HEADER as STORED_HEADER

EVERY_ROW = range(2**63 - 1)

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
# In Arrow a null takes as much memory as a value, so rare large extras can make a small group huge.
_MOST_ARROW_BYTES = 16 * GROUP_BYTES
_COLUMNS_KEY = b"gymreplay.columns"


def widened(sparse: Sequence[Column], rows: Rows) -> tuple[Column, ...]:
    """The `sparse` columns, added to or widened so that they also hold the values of `rows`."""
    columns = {column.name: column for column in sparse}
    for name, given in rows.sparse.items():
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

    def __init__(self, layout: Layout, sparse: Sequence[Column], start: int) -> None:
        self._leaves = [
            Column.of_numbers(leaf.name, np.dtype(leaf.dtype), tuple(leaf.shape))
            for leaf in layout.leaves
            if leaf.fixed
        ]
        self._sparse = sparse
        self.start = self.stop = start
        self._lanes = self._raw_size = 0

        columns = [*_HEADER_COLUMNS, *self._leaves, *sparse]
        limits.at_most(len(columns), limits.COLUMNS, "columns")
        for column in sparse:
            column.check_size()
        self._row_bytes = sum(column.nbytes for column in columns)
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
        """Add `rows` as one row group, or as several if they are very large."""
        records, count = rows.records, len(rows.records)
        lanes = int(records["lane"].max()) + 1
        limits.at_most(lanes, MOST_LANES, "lanes in a part")
        if count * self._row_bytes > _MOST_ARROW_BYTES and self._add_halves(rows):
            return
        order = np.argsort(records["lane"], kind="stable")
        flags = records["flags"][order]
        fixed = {"row": self.stop + order.astype(np.int64)}
        fixed |= {name: (flags & flag) != 0 for name, flag in _FLAGS.items()}

        arrays = []
        for column in (*_HEADER_COLUMNS, *self._leaves):
            values = fixed[column.name] if column.name in fixed else records[column.name][order]
            arrays.append(encode(column, values))
        arrays += [_encode_sparse(each, rows.sparse.get(each.name), order) for each in self._sparse]
        size = sum(array.get_total_buffer_size() for array in arrays)
        if size > _MOST_ARROW_BYTES and self._add_halves(rows):
            return
        # Below the reader's limit, which also counts Parquet's overhead.
        limits.at_most(size, limits.UNPACKED_BYTES // 4 * 3, "bytes in a step")
        self._writer.write_table(pa.Table.from_arrays(arrays, schema=self._schema), count)

        self.stop += count
        self._lanes = max(self._lanes, lanes)
        self._raw_size += size_of(rows)

    def _add_halves(self, rows: Rows) -> bool:
        """Add `rows` in two halves. Return False if they are a single step."""
        middle = (len(rows) + 1) // 2
        middle += bool(rows.records["flags"][middle - 1] & START)
        if middle >= len(rows):
            middle -= 2
        if middle < 1 or rows.records["flags"][middle - 1] & START:
            return False
        self.add(sliced(rows, 0, middle))
        self.add(sliced(rows, middle, len(rows)))
        return True

    def put(self, part: Location) -> Segment:
        self._writer.close()
        data = memoryview(self._output.getvalue())
        sizes = (self._lanes, self._raw_size, len(data))
        segment = Segment(self.start, self.stop, *sizes, checksum(data))
        put(part / segment.file, data)
        return segment


def read_checked(part: Location, segment: Segment) -> bytes:
    """The file's bytes, verified against its size and checksum."""
    file = part / segment.file
    with reading(file):
        _check_size(file, segment)
        data = get(file)
        if checksum(data) != segment.sha256:
            raise ValueError("its checksum does not match")
        return data


def read_groups(
    part: Location, segment: Segment, layout: Layout, span: range = EVERY_ROW
) -> Iterator[Rows]:
    """A segment's groups, in arrival order, once the whole file has matched its checksum."""
    data = read_checked(part, segment)
    with reading(part / segment.file):
        opened = pa.BufferReader(data)
        parquet = pq.ParquetFile(opened, pre_buffer=False)
        for rows in _groups(opened, parquet, segment, _columns(parquet), layout.record, span):
            check_group(rows, layout)
            yield rows


def read_headers(
    part: Location,
    segment: Segment,
    sparse: Collection[str] = (),
    leaves: Sequence[Leaf] = (),
    span: range = EVERY_ROW,
) -> Iterator[Rows]:
    """A segment's rows with only the `HEADER` fields, these leaves and these sparse columns.

    The other columns are not read, so the pages' own checksums stand in for the file's.
    """
    file = part / segment.file
    fields = [(leaf.name, leaf.dtype, leaf.shape) for leaf in leaves if leaf.fixed]
    record = np.dtype([*HEADER.descr, *fields])
    names = {*sparse, *(leaf.name for leaf in leaves)}
    with reading(file), _open(file) as opened:
        _check_size(file, segment)
        parquet = pq.ParquetFile(opened, pre_buffer=False, page_checksum_verification=True)
        others = _columns(parquet)[len(_HEADER_COLUMNS) :]
        chosen = [*_HEADER_COLUMNS, *(each for each in others if each.name in names)]
        # Groups of frames have few rows, and one read of many such groups' numbers is far quicker.
        is_narrow = len(chosen) == len(_HEADER_COLUMNS) + len(fields)
        merge_rows = min(GROUP_ROWS, GROUP_BYTES // record.itemsize) if is_narrow else 0
        for rows in _groups(opened, parquet, segment, chosen, record, span, merge_rows):
            check_values(rows, leaves)
            yield rows


def read_sparse_columns(part: Location, segment: Segment, layout: Layout) -> tuple[Column, ...]:
    file = part / segment.file
    with reading(file), _open(file) as opened:
        columns = _columns(pq.ParquetFile(opened))[len(_HEADER_COLUMNS) :]
    fixed = {leaf.name for leaf in layout.leaves if leaf.fixed}
    return tuple(column for column in columns if column.name not in fixed)


def _encode_sparse(column: Column, sparse: Sparse | None, order: Array) -> pa.Array:
    if sparse is None:
        return encode(column, np.zeros((0, *column.shape), column.dtype), order < 0)
    positions = np.full(len(order), -1)
    positions[sparse.index] = np.arange(len(sparse.index))
    positions = positions[order]
    present = positions >= 0
    return encode(column, sparse.values[positions[present]], present)


def _open(file: Location) -> pa.NativeFile:
    return retried(lambda: file.open("rb"))


def _check_size(file: Location, segment: Segment) -> None:
    size = retried(lambda: file.stat().st_size)
    if size != segment.size:
        raise ValueError(f"it has {size:,} bytes, and should have {segment.size:,}")


def _columns(parquet: pq.ParquetFile) -> list[Column]:
    limits.at_most(parquet.metadata.num_columns, limits.COLUMNS, "columns")
    schema = parquet.schema_arrow
    columns = [Column.from_data(data) for data in json.loads(schema.metadata[_COLUMNS_KEY])]
    names = [column.field.name for column in columns]
    if names != schema.names or tuple(columns[: len(_HEADER_COLUMNS)]) != _HEADER_COLUMNS:
        raise ValueError("its columns are not those that it lists")
    if len({column.name for column in columns}) < len(columns):
        raise ValueError("it has two columns of one name")
    for column, held in zip(columns, schema.types, strict=True):
        if held != column.arrow_type:
            raise ValueError(f"column {column.name!r} holds {held}, not {column.arrow_type}")
    return columns


def _groups(
    opened: pa.NativeFile,
    parquet: pq.ParquetFile,
    segment: Segment,
    columns: Sequence[Column],
    record: np.dtype[np.void],
    span: range,
    merge_rows: int = 0,
) -> Iterator[Rows]:
    """The rows numbered as in `span`. Small row groups are merged, up to `merge_rows` rows."""
    counts = [parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups)]
    if sum(counts) != segment.rows or min(counts) < 1:
        raise ValueError(f"it has {sum(counts):,} rows, and should have {segment.rows:,}")
    limits.at_most(max(counts), limits.ROWS_AT_ONCE, "rows in a row group")
    leaves = set(record.names or ()) - {name for name, _ in STORED_HEADER}
    if absent := leaves - {column.name for column in columns}:
        raise ValueError(f"it has no column {min(absent)!r}")
    for column in (column for column in columns if column.name in leaves):
        field = record[column.name]
        if (column.dtype, column.shape) != (field.base.newbyteorder("="), field.shape):
            raise ValueError(f"column {column.name!r} does not fit the dataset's spaces")
    estimator = SizeEstimator(opened, parquet, segment.size)
    numbered = {name: position for position, name in enumerate(parquet.schema_arrow.names)}
    positions = {numbered[column.field.name]: column for column in columns}

    bounds = list(itertools.accumulate(counts, initial=segment.start))
    at, end = max(bisect_right(bounds, span.start) - 1, 0), bisect_left(bounds[:-1], span.stop)
    while at < end:
        after = min(max(bisect_right(bounds, bounds[at] + merge_rows) - 1, at + 1), end)
        start, count = bounds[at], bounds[after] - bounds[at]
        arrays = _read_columns(parquet, estimator, range(at, after), count, positions, leaves)
        rows = _to_rows(arrays, columns, record, leaves, start)
        lanes = rows.records["lane"]
        if lanes.min() < 0 or lanes.max() >= segment.lanes:
            raise ValueError("it has a lane that the index does not allow")
        del arrays
        yield sliced(rows, max(span.start - start, 0), min(span.stop - start, count))
        at = after


def _read_columns(
    parquet: pq.ParquetFile,
    estimator: SizeEstimator,
    groups: range,
    count: int,
    columns: dict[int, Column],
    leaves: set[str],
) -> list[tuple[Array, Array]]:
    """For each column, which of the `count` rows have a value, and those values."""
    # Large sparse columns are read in batches, so that their nulls are never all in memory.
    batched = {
        position: column
        for position, column in columns.items()
        if column.encoding == "bytes" and column.name not in leaves
    }
    null_bytes = count * sum(column.nbytes for column in batched.values())
    if null_bytes <= _MOST_ARROW_BYTES:
        batched = {}
    limits.at_most(null_bytes, limits.NULL_BYTES, "bytes in a row group with its nulls")
    limits.check_unpacked(*estimator.estimate(groups, columns, batched), "a row group")

    # By number, since to Arrow the name "obs/a" also means a column "obs/a.b".
    whole = [position for position in columns if position not in batched]
    table = parquet.reader.read_row_groups(list(groups), whole, use_threads=False)
    arrays = {
        position: decode(columns[position], chunks)
        for position, chunks in zip(whole, table.columns, strict=True)
    }
    for position, column in batched.items():
        length = max(1, GROUP_BYTES // column.nbytes)
        batches = parquet.reader.iter_batches(length, list(groups), [position], use_threads=False)
        pieces = [decode(column, pa.chunked_array(batch.columns)) for batch in batches]
        present, values = map(np.concatenate, zip(*pieces, strict=True))
        arrays[position] = present, values
    if any(len(present) != count for present, _ in arrays.values()):
        raise ValueError(f"row group {groups[0]} is incomplete")
    return [arrays[position] for position in columns]


def _to_rows(
    arrays: Sequence[tuple[Array, Array]],
    columns: Sequence[Column],
    record: np.dtype[np.void],
    leaves: set[str],
    start: int,
) -> Rows:
    count, positions = len(arrays[0][0]), arrays[0][1] - start
    if not np.array_equal(np.sort(positions), np.arange(count)):
        raise ValueError(f"the rows from {start:,} on are misnumbered")

    records = np.zeros(count, record)
    sparse = {}
    for column, (present, values) in zip(columns[1:], arrays[1:], strict=True):
        if column.name not in leaves and column not in _HEADER_COLUMNS:
            if len(values):
                index = positions[present]
                order = np.argsort(index)
                sparse[column.name] = Sparse(index[order], values[order])
        elif len(values) < count:
            raise ValueError(f"column {column.name!r} has empty rows")
        elif column.name in _FLAGS:
            records["flags"][positions[values]] |= _FLAGS[column.name]
        else:
            records[column.name][positions] = values
    return Rows(records, sparse)
