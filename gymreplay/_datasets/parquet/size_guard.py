"""Estimating a Parquet row group's memory before Arrow decompresses it.

Arrow reads as many rows as the footer says, but takes the lengths of lists and strings from the
pages, so both are read here. Field numbers are those of parquet.thrift.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gymreplay._datasets import limits
from gymreplay._datasets.parquet.thrift import Struct, read_struct

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_OFFSET_BYTES = 8
_TRAILER_BYTES = 8  # The footer's length, and PAR1.

_ROW_GROUPS, _ENCRYPTION, _CHUNKS, _CHUNK_METADATA = 4, 8, 1, 3
# Field numbers of a page's header, and then of a data page's own.
_KIND, _UNPACKED_SIZE, _STORED_SIZE = 1, 2, 3
_DATA_HEADERS = {0: (5, 2), 3: (8, 4)}  # By kind: where it is, and where its encoding is.
_VALUES = 1
_DICTIONARY_PAGE = 2
_DICTIONARY_ENCODINGS = (2, 8)
_DELTA_BYTE_ARRAY = 7


class _Chunk(NamedTuple):
    """One column of one row group."""

    values: int
    unpacked: int
    stored: int
    start: int

    @classmethod
    def of(cls, metadata: dict[int, int]) -> _Chunk:
        data_start, dictionary_start = metadata[9], metadata.get(11)
        return cls(
            metadata[5], metadata[6], metadata[7], min(data_start, dictionary_start or data_start)
        )


class SizeEstimator:
    """Estimates the sizes of the row groups of one open file."""

    def __init__(self, opened: pa.NativeFile, parquet: pq.ParquetFile, size: int) -> None:
        self._opened, self._metadata, self._size = opened, parquet.metadata, size
        limits.at_most(self._metadata.num_columns, limits.COLUMNS, "columns")
        self._schema = parquet.schema
        opened.seek(size - _TRAILER_BYTES)
        length = int.from_bytes(opened.read(4), "little")
        opened.seek(size - _TRAILER_BYTES - length)
        self._chunks = _chunks_in(opened.read(length))

    def estimate(
        self, groups: Iterable[int], columns: Iterable[int], without_nulls: Collection[int] = ()
    ) -> tuple[int, int]:
        """The bytes that these chunks take in memory, and in the file."""
        described = [(position, self._schema.column(position)) for position in columns]
        unpacked = stored = 0
        for number in groups:
            chunks, rows = self._chunks[number], self._metadata.row_group(number).num_rows
            if len(chunks) != self._metadata.num_columns:
                raise ValueError(f"row group {number} lacks columns")
            for position, column in described:
                chunk = chunks[position]
                stored += chunk.stored
                if stored > self._size:
                    raise ValueError("its columns declare more bytes than the file has")
                is_flat = column.max_repetition_level == 0
                if is_flat and chunk.values != rows:
                    raise ValueError(f"row group {number} is incomplete")
                if (
                    is_flat
                    and column.physical_type != "BYTE_ARRAY"
                    and position not in without_nulls
                ):
                    unpacked += max(chunk.values * _width(column), chunk.unpacked)
                else:
                    unpacked += self._by_pages(number, chunk, column, position in without_nulls)
        return unpacked, stored

    def _by_pages(
        self, group: int, chunk: _Chunk, column: pq.ColumnSchema, without_nulls: bool
    ) -> int:
        is_text = column.physical_type == "BYTE_ARRAY"
        size = values = looked_up = dictionary = 0
        for page in self._pages(chunk):
            size += page[_UNPACKED_SIZE]
            if page[_KIND] == _DICTIONARY_PAGE:
                dictionary += page[_UNPACKED_SIZE]
            elif page[_KIND] in _DATA_HEADERS:
                header_at, encoding_at = _DATA_HEADERS[page[_KIND]]
                count, encoding = page[header_at][_VALUES], page[header_at][encoding_at]
                values += count
                looked_up += count * (encoding in _DICTIONARY_ENCODINGS)
                if encoding == _DELTA_BYTE_ARRAY:
                    size += count * (page[_UNPACKED_SIZE] if is_text else _width(column))
        if values != chunk.values:
            raise ValueError(f"row group {group} has other values than it declares")
        if not is_text:
            return max(size, (looked_up if without_nulls else values) * _width(column))
        size += values * _OFFSET_BYTES
        if size <= limits.UNPACKED_BYTES < size + looked_up * dictionary:
            dictionary = self._longest_entry(group, column.path)
        return size + looked_up * dictionary

    def _pages(self, chunk: _Chunk) -> Iterator[Struct]:
        self._opened.seek(chunk.start)
        data, at = self._opened.read(chunk.stored), 0
        try:
            while at < len(data):
                page, at = read_struct(data, at)
                at += page[_STORED_SIZE]
                yield page
        except LookupError:
            raise ValueError("a page's header is incomplete") from None

    def _longest_entry(self, group: int, path: str) -> int:
        import pyarrow.compute as pc

        parquet = pq.ParquetFile(self._opened, metadata=self._metadata, read_dictionary=[path])
        pending, longest = list(parquet.read_row_group(group, [path]).column(0).chunks), 0
        for array in pending:
            if pa.types.is_dictionary(array.type):
                longest = max(longest, pc.max(pc.binary_length(array.dictionary)).as_py() or 0)
            else:
                pending += array.flatten() if pa.types.is_struct(array.type) else [array.values]
        return longest


def _width(column: pq.ColumnSchema) -> int:
    return int(_WIDTHS.get(column.physical_type) or column.length)


@lru_cache(maxsize=4)  # The viewer opens one segment again for each window of an episode.
def _chunks_in(footer: bytes) -> list[list[_Chunk]]:
    """By row group and column."""
    try:
        fields, _ = read_struct(footer, 0)
        if _ENCRYPTION in fields:
            raise ValueError("it is encrypted")
        groups = fields[_ROW_GROUPS]
        return [[_Chunk.of(chunk[_CHUNK_METADATA]) for chunk in group[_CHUNKS]] for group in groups]
    except LookupError:
        raise ValueError("its footer is incomplete") from None
