"""A minimal reader of Thrift's compact protocol, in which Parquet's metadata is written.

pyarrow does not expose page headers, and it aborts the process if it is asked about a column
chunk whose statistics are malformed.
"""

from typing import Any

Struct = dict[int, Any]  # By field number: integers, structs and lists of either.

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = *range(1, 10), 12


def read_struct(data: bytes, at: int) -> tuple[Struct, int]:
    """The fields by their numbers, and where they end. Negative integers are left out."""
    fields: Struct = {}
    number = 0
    while byte := data[at]:
        at, kind = at + 1, byte & 15
        if byte < 16:
            raise ValueError("its metadata has fields out of order")
        number += byte >> 4
        if kind not in (_TRUE, _FALSE):
            value, at = _read_value(data, at, kind)
            if value is not None:
                fields[number] = value
    return fields, at + 1


def _read_value(data: bytes, at: int, kind: int) -> tuple[object, int]:
    if _I16 <= kind <= _I64:
        zigzag, at = _read_varint(data, at)
        if kind == _I32 and zigzag >> 32:
            raise ValueError("its metadata has a number that is too long")
        return None if zigzag & 1 else zigzag >> 1, at
    if kind == _STRUCT:
        return read_struct(data, at)
    if kind == _BINARY:
        length, at = _read_varint(data, at)
        return None, at + length
    if kind == _LIST:
        count, kind, at = data[at] >> 4, data[at] & 15, at + 1
        if count == 15:
            count, at = _read_varint(data, at)
        entries = []
        for _ in range(min(count, len(data))):
            entry, at = _read_value(data, at, kind)
            entries.append(entry)
        return entries, at
    if kind in (_BYTE, _DOUBLE):
        return None, at + (1 if kind == _BYTE else 8)
    raise ValueError("its metadata has a field of an unknown type")


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 127:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
        if shift > 63:
            raise ValueError("its metadata has a number that is too long")
    return value | byte << shift, at + 1
