"""Which kind of column holds each leaf."""

from dataclasses import dataclass
from typing import Any, Literal

from gymreplay._checks import choice, flag, settle
from gymreplay._errors import InvalidInput
from gymreplay._extras import require
from gymreplay._store.budget import Budget
from gymreplay._store.columns import ArrayColumn, Column
from gymreplay._store.compressed import CompressedColumn
from gymreplay._store.device import DeviceColumn
from gymreplay._store.disk import FileRegion
from gymreplay._store.grid import BLOCK
from gymreplay._store.layout import Layout, Leaf
from gymreplay._store.memory import Recycler, Region


@dataclass(frozen=True)
class Storage:
    kind: Literal["ram", "device", "disk"] = "ram"
    compress: bool | Literal["auto"] = "auto"
    device: Any = "cpu"

    def __post_init__(self) -> None:
        choice("storage", self.kind, ("ram", "device", "disk"))
        if not isinstance(self.compress, str):
            settle(self, compress=flag("compress", self.compress))
        elif self.compress != "auto":
            raise InvalidInput(f"compress must be True, False or 'auto', not {self.compress!r}")
        if self.compress is True:
            if self.kind != "ram":
                raise InvalidInput(f"compress=True needs storage='ram', not {self.kind!r}")
            require("zstandard", "zstd")

    def apart(self, layout: Layout) -> tuple[Leaf, ...]:
        """The fixed leaves that are not packed beside the rows' headers: the last of a record."""
        return (*layout.small, *layout.large) if self.kind == "device" else layout.large

    def make_column(self, leaf: Leaf, capacity: int | None, recycler: Recycler) -> Column:
        if self.kind == "device":
            return DeviceColumn(leaf.shape, leaf.dtype, self.device, capacity)
        if self._compresses(leaf):
            return CompressedColumn(leaf.shape, leaf.dtype, recycler, self.compress is True)
        return ArrayColumn(leaf.shape, leaf.dtype, recycler, self.make_region(leaf.nbytes))

    def make_region(self, width: int) -> Region:
        return FileRegion(width) if self.kind == "disk" else Region(width)

    def budget(self, layout: Layout) -> Budget | None:
        """None where a device or a disk has errors of its own."""
        if self.kind != "ram":
            return None
        compressed = sum(leaf.nbytes for leaf in layout.large if self._compresses(leaf))
        size = layout.record.itemsize
        # At the very best, a block is its key frame. zstd has no such floor.
        return Budget(size - compressed + (compressed // BLOCK) * (self.compress is not True), size)

    def _compresses(self, leaf: Leaf) -> bool:
        return self.kind == "ram" and bool(self.compress) and len(leaf.shape) >= 2
