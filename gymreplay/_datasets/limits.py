"""Limits on the sizes that a dataset may declare. docs/limits.md lists them.

Readers check them before allocating, and writers before writing.
"""

import math
from collections.abc import Iterable

DOCUMENT_BYTES = 1 << 30
FILE_BYTES = 64 << 30
DEPTH = 200  # Python copies and prints a level in up to three of its 1,000 frames.
PARTS = 1 << 16

AXES = 32
ELEMENTS = 1 << 28
LEAVES = 1 << 14
ROW_BYTES = 2**31 - 1  # NumPy has no larger record.
TRANSFORMS = 32

COLUMNS = 1 << 16
ROWS_AT_ONCE = 1 << 20
UNPACKED_BYTES = 4 << 30
BEST_RATIO = 1100  # Deflate cannot shrink anything more than 1,032 times.
NULL_BYTES = 256 << 30


class PastLimit(ValueError):
    """A size exceeds its limit. The code that catches this adds the file's name."""


def at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise PastLimit(f"{count:,} {what}, where the limit is {most:,}")


def check_unpacked(unpacked: int, stored: int, what: str) -> None:
    """Refuse a decompression bomb: data that is small on disk but huge in memory."""
    at_most(unpacked, max(UNPACKED_BYTES, BEST_RATIO * stored), f"bytes in {what} once unpacked")


def extent(shape: Iterable[int]) -> int:
    """The number of elements, counting an empty axis as 1 so that it cannot hide the others."""
    return math.prod(max(length, 1) for length in shape)


def check_shape(shape: tuple[int, ...]) -> None:
    at_most(len(shape), AXES, "axes in an array")
    at_most(extent(shape), ELEMENTS, "elements in an array")
