"""Rows on the wire.

A block says where in each lane it starts. A shard knows how many rows each lane has, in memory and
after a restart from its dataset alike, so it can tell exactly which rows of any block it lacks.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from gymreplay._datasets.episodes import is_step
from gymreplay._store.rows import CUT, Array, Ints, Rows, Sparse

# Its window holds a whole block, so each frame costs about what is new in it.
_CODEC = "zstd"


@dataclass(frozen=True)
class Block:
    """Rows of one recorder, whose lanes are numbered from 0."""

    starts: Ints
    stops: Ints
    steps: int = 0
    size: int = 0
    data: bytes = b""
    sparse: dict[str, Sparse] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Rows, starts: Ints) -> "Block":
        records = rows.records
        real = records["flags"] != CUT
        added = np.bincount(records["lane"][real], minlength=len(starts))
        steps = int(np.count_nonzero(real & is_step(records)))
        data = pa.compress(records.view(np.uint8), _CODEC, asbytes=True)
        return cls(starts, starts + added, steps, records.nbytes, data, rows.sparse)

    def rows(self, record: np.dtype[Any]) -> Rows:
        data = pa.decompress(self.data, self.size, _CODEC)
        return Rows(np.frombuffer(data, np.uint8).copy().view(record), dict(self.sparse))


def positions(records: Array, starts: Ints) -> Ints:
    """Each row's position in its lane. A CUT has that of the row that will follow it."""
    order = np.argsort(records["lane"], kind="stable")
    lanes, is_row = records["lane"][order], records["flags"][order] != CUT
    before = np.cumsum(is_row, dtype=np.int64) - is_row
    found = np.empty(len(records), np.int64)
    found[order] = starts[lanes] + before - before[np.searchsorted(lanes, lanes)]
    return found
