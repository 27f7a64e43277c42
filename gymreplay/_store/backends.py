"""Which kind of column holds each leaf."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gymreplay._checks import check_bool, check_choice, set_fields
from gymreplay._errors import InvalidInput
from gymreplay._optional import require
from gymreplay._store.addressing import BLOCK
from gymreplay._store.columns import ArrayColumn, Column, MaskedColumn
from gymreplay._store.compression import CompressedColumn
from gymreplay._store.device import DeviceColumn
from gymreplay._store.disk import FileRegion
from gymreplay._store.layout import LARGE_LEAF_BYTES, Layout, Leaf
from gymreplay._store.memory import BatchAllocator, Region, Shelves
from gymreplay._store.memory_budget import Budget

# Smaller matrices of floats are usually recurrent states, which every batch updates.
_FLOAT_IMAGE_BYTES = 16 << 10


@dataclass(frozen=True)
class Storage:
    kind: Literal["ram", "device", "disk"] = "ram"
    compress: bool | Literal["auto"] = "auto"
    device: Any = "cpu"

    def __post_init__(self) -> None:
        check_choice("storage", self.kind, ("ram", "device", "disk"))
        if not isinstance(self.compress, str):
            set_fields(self, compress=check_bool("compress", self.compress))
        elif self.compress != "auto":
            raise InvalidInput(f"compress must be True, False or 'auto', not {self.compress!r}")
        if self.compress is True:
            if self.kind != "ram":
                raise InvalidInput(f"compress=True needs storage='ram', not {self.kind!r}")
            require("zstandard", "zstd")

    def apart(self, layout: Layout) -> tuple[Leaf, ...]:
        """The fixed leaves that are not packed beside the rows' headers: the last of a record."""
        return (*layout.small, *layout.large) if self.kind == "device" else layout.large

    def make_column(
        self, leaf: Leaf, capacity: int | None, allocator: BatchAllocator, shelves: Shelves
    ) -> Column:
        if self.kind == "device":
            return DeviceColumn(leaf.shape, leaf.dtype, self.device, capacity)
        if self._compresses(leaf.shape):
            return CompressedColumn(leaf.shape, leaf.dtype, allocator, self.compress is True)
        return ArrayColumn(leaf.shape, leaf.dtype, allocator, *shelves.place(leaf.nbytes))

    def make_extra(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocator: BatchAllocator,
        shelves: Shelves,
    ) -> MaskedColumn:
        width = math.prod(shape) * dtype.itemsize
        is_large = width >= (_FLOAT_IMAGE_BYTES if dtype.kind == "f" else LARGE_LEAF_BYTES)
        values: ArrayColumn | CompressedColumn
        if is_large and self._compresses(shape):
            values = CompressedColumn(shape, dtype, allocator, self.compress is True, has_gaps=True)
        else:
            values = ArrayColumn(shape, dtype, allocator, *shelves.place(width))
        return MaskedColumn(values, ArrayColumn((), np.dtype(bool), allocator, *shelves.place(1)))

    def make_shelves(self) -> Shelves:
        is_on_disk = self.kind == "disk"
        return Shelves(FileRegion if is_on_disk else Region, are_shared=is_on_disk)

    def make_region(self, width: int) -> Region:
        return FileRegion(width) if self.kind == "disk" else Region(width)

    def budget(self, layout: Layout) -> Budget | None:
        """None where a device or a disk has errors of its own."""
        if self.kind != "ram":
            return None
        compressed = sum(leaf.nbytes for leaf in layout.large if self._compresses(leaf.shape))
        size = layout.record.itemsize
        # At the very best, a block is its key frame. zstd has no such floor.
        return Budget(size - compressed + (compressed // BLOCK) * (self.compress is not True))

    def _compresses(self, shape: tuple[int, ...]) -> bool:
        """With storage="device", this is asked only of extras, which stay in RAM."""
        return self.kind != "disk" and bool(self.compress) and len(shape) >= 2
