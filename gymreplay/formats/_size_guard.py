"""Guards against decompression bombs in imported files. docs/limits.md states the rule."""

import zipfile
from collections.abc import Sequence

from gymreplay._datasets.limits import AXES, BEST_RATIO, COLUMNS, at_most, extent

_FREE_BYTES = 64 << 20


def check_size(name: str, shape: tuple[int, ...], itemsize: int, stored: int) -> int:
    """The bytes of an array. Refuses one that declares far more than the file holds for it."""
    at_most(len(shape), AXES, f"axes in {name}")
    declared = extent(shape) * max(itemsize, 1)
    if min(shape, default=0) < 0 or declared > max(_FREE_BYTES, stored * BEST_RATIO):
        raise ValueError(f"{name} declares the shape {shape}, but holds only {stored:,} bytes")
    return declared


class SizeBudget:
    """Limits the total size of a file's arrays, since any number of them can share its bytes."""

    def __init__(self, file_size: int) -> None:
        self.file_size = file_size
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        most = _FREE_BYTES + BEST_RATIO * self.file_size
        at_most(self._spent, most, f"bytes unpacked from a file of {self.file_size:,}")

    def admit(self, name: str, shape: tuple[int, ...], itemsize: int, stored: int) -> None:
        self.spend(check_size(name, shape, itemsize, stored))


def check_members(entries: Sequence[zipfile.ZipInfo]) -> None:
    """Python unpacks bzip2 and LZMA without a bound, and NumPy and torch write neither."""
    at_most(len(entries), COLUMNS, "arrays")
    for entry in entries:
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{entry.filename} is compressed, but not with deflate")
