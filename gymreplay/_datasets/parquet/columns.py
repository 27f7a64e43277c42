"""Converting between a named array and a Parquet column.

Arrow arrays are built straight from buffers: `pyarrow.array` would import pandas.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gymreplay._datasets import json_codec, limits
from gymreplay._datasets.json_codec import JSONObject
from gymreplay._store.rows import Array, objects

# Longer arrays are written as bytes, since Parquet handles a list one element at a time.
_LONGEST_LIST = 512
_ENCODINGS = ("number", "list", "bytes", "empty", "text", "json")


@dataclass(frozen=True)
class Column:
    """How the values under one name are written. `dtype` and `shape` are those of one row."""

    name: str
    encoding: str
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...] = ()

    @classmethod
    def of_numbers(cls, name: str, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Column:
        size = math.prod(shape)
        native = dtype.kind in "biu" or dtype in (np.float32, np.float64)
        frame = dtype == np.uint8 and len(shape) >= 2
        if size == 0:
            encoding = "empty"
        elif frame or size > _LONGEST_LIST or not native:
            encoding = "bytes"
        else:
            encoding = "list" if shape else "number"
        return cls(name, encoding, dtype.newbyteorder("="), shape)

    @classmethod
    def of_values(cls, name: str, values: Array) -> Column:
        if values.dtype != object:
            return cls.of_numbers(name, values.dtype, values.shape[1:])
        text = all(map(json_codec.is_utf8, values))
        return cls(name, "text" if text else "json", values.dtype)

    @classmethod
    def from_data(cls, data: JSONObject) -> Column:
        name, encoding = json_codec.decode(data["name"]), data["encoding"]
        if not isinstance(name, str) or encoding not in _ENCODINGS:
            raise ValueError(f"column {name!r} has the encoding {encoding!r}")
        if encoding in ("text", "json"):
            return cls(name, encoding, np.dtype(object))
        shape = tuple(json_codec.counted(length) for length in data["shape"])
        column = cls(name, encoding, json_codec.numeric_dtype(data["dtype"]), shape)
        column.check_size()
        is_misshapen = (encoding == "empty") != (0 in shape) or (encoding == "number" and shape)
        if is_misshapen or not column.dtype.isnative:
            raise ValueError(f"column {name!r} cannot hold {column.dtype} {shape} as {encoding}")
        return column

    def check_size(self) -> None:
        limits.at_most(len(self.shape), limits.AXES, "axes in an array")
        size = limits.extent(self.shape) * self.dtype.itemsize
        limits.at_most(size, limits.ROW_BYTES, "bytes in a value")

    def to_data(self) -> JSONObject:
        data: JSONObject = {"name": json_codec.encode(self.name), "encoding": self.encoding}
        if self.dtype == object:
            return data
        return {**data, "dtype": self.dtype.name, "shape": list(self.shape)}

    def holds(self, other: Column) -> bool:
        """Whether values of the column `other` can be written here and read back unchanged."""
        return other == self or (self.encoding, other.encoding) == ("json", "text")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def field(self) -> pa.Field:
        return pa.field(self.name.encode("utf-8", "backslashreplace").decode(), self.arrow_type)

    @property
    def arrow_type(self) -> pa.DataType:
        match self.encoding:
            case "number":
                return pa.from_numpy_dtype(self.dtype)
            case "list":
                return pa.list_(pa.from_numpy_dtype(self.dtype))
            case "bytes":
                return pa.binary(self.nbytes)
            case "empty":
                return pa.bool_()
        return pa.large_string()


def encode(column: Column, values: Array, present: Array | None = None) -> pa.Array:
    """`values` has a row for each true in `present`; the other rows are null."""
    if present is None:
        present = np.ones(len(values), bool)
    length = len(present)
    validity = None if len(values) == length else _bits(present)

    if column.dtype == object:
        texts = values if column.encoding == "text" else map(_to_json, values)
        pieces = [text.encode() for text in texts]
        sizes = np.zeros(length + 1, np.int64)
        sizes[1:][present] = [len(piece) for piece in pieces]
        buffers = [validity, pa.py_buffer(sizes.cumsum()), pa.py_buffer(b"".join(pieces))]
        return pa.Array.from_buffers(column.arrow_type, length, buffers)
    if column.encoding == "empty":
        return pa.Array.from_buffers(pa.bool_(), length, [validity, _bits(present)])

    values = np.ascontiguousarray(values, column.dtype)
    if column.encoding == "list":
        offsets = np.zeros(length + 1, np.int32)
        offsets[1:] = present.cumsum() * column.size
        items = encode(Column(column.name, "number", column.dtype), values.reshape(-1))
        buffers = [validity, pa.py_buffer(offsets)]
        return pa.Array.from_buffers(column.arrow_type, length, buffers, children=[items])

    if validity is not None:
        spread = np.zeros((length, *column.shape), column.dtype)
        spread[present] = values
        values = spread
    if column.arrow_type == pa.bool_():
        data = _bits(values)
    else:
        data = pa.py_buffer(values.reshape(-1).view(np.uint8))
    return pa.Array.from_buffers(column.arrow_type, length, [validity, data])


def decode(column: Column, chunks: pa.ChunkedArray) -> tuple[Array, Array]:
    """Which rows have a value, and those values. They may be a read-only view of `chunks`."""
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    present = np.ones(len(array), bool)
    if array.null_count:
        present = _flat(array.is_valid(), np.dtype(bool), len(array))
        array = array.drop_null()
    count = len(array)

    if column.dtype == object:
        items = array.to_pylist()
        if column.encoding == "json":
            items = [json_codec.decode(json.loads(text)) for text in items]
        return present, objects(items)
    if column.encoding == "empty":
        return present, np.zeros(0, column.dtype).reshape(count, *column.shape)
    if column.encoding == "list" and count:
        lengths = np.diff(_flat(array.offsets, np.dtype(np.int32), count + 1))
        array = array.flatten()
        if array.null_count or (lengths != column.size).any():
            raise ValueError(f"column {column.name!r} has a row that is not {column.shape}")
    return present, _flat(array, column.dtype, count * column.size).reshape(count, *column.shape)


def _flat(array: pa.Array, dtype: np.dtype[np.generic], count: int) -> Array:
    if count == 0:
        return np.zeros(0, dtype)
    data = np.frombuffer(array.buffers()[1], np.uint8)
    if array.type == pa.bool_():
        bits = np.unpackbits(data, bitorder="little")
        return bits[array.offset : array.offset + count].view(bool)
    values = np.frombuffer(data, dtype, count, array.offset * array.type.byte_width)
    # A bool whose byte is neither 0 nor 1 is undefined in compiled code.
    return values.view(np.uint8) != 0 if dtype.kind == "b" else values


def _bits(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _to_json(value: object) -> str:
    return json.dumps(json_codec.encode(value), ensure_ascii=False)
