"""Row groups of bounded size: the unit that is compressed, written and read."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from gymreplay._store.rows import CUT, DONE, START, TRUNCATED, Array, Rows, Sparse, selected

GROUP_BYTES = 8 << 20
GROUP_ROWS = 1 << 16


class GroupBuilder:
    """Accumulates rows into one row group.

    `add` appends their bytes to a few bytearrays. If the writer thread joined thousands of small
    arrays instead, it would wait for the GIL once for each of them.
    """

    def __init__(self) -> None:
        self.count = 0
        self.nbytes = 0
        self._records = bytearray()
        self._record = np.dtype(np.void)
        self._sparse: dict[str, list[_Run]] = {}

    @property
    def full(self) -> bool:
        return self.nbytes >= GROUP_BYTES or self.count >= GROUP_ROWS

    def add(self, rows: Rows) -> None:
        for name, sparse in rows.sparse.items():
            if len(sparse.index) == 0:
                continue
            runs = self._sparse.setdefault(name, [])
            if not runs or runs[-1].dtype != sparse.values.dtype:
                runs.append(_Run(sparse.values.dtype, sparse.values.shape[1:]))
            runs[-1].add(sparse.index + self.count, sparse.values)
        self._record = rows.records.dtype
        self._records += _raw(rows.records)
        self.nbytes += size_of(rows)
        # Last, so that an add that Ctrl-C interrupts has no effect.
        self.count += len(rows.records)

    def rows(self) -> Rows:
        """The rows added so far. Nothing may be added afterwards."""
        sparse = {}
        for name, runs in self._sparse.items():
            if runs:
                indices, values = zip(*(run.arrays() for run in runs), strict=True)
                sparse[name] = Sparse(np.concatenate(indices), np.concatenate(values))
        return sliced(Rows(np.frombuffer(self._records, self._record), sparse), 0, self.count)


@dataclass
class _Run:
    """Consecutive values of one sparse column that share a dtype."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    index: bytearray = field(default_factory=bytearray)
    numbers: bytearray = field(default_factory=bytearray)
    objects: list[object] = field(default_factory=list)

    def add(self, index: Array, values: Array) -> None:
        if self.dtype == object:
            self.objects.extend(values)
        else:
            self.numbers += _raw(values)
        self.index += _raw(index.astype(np.int64, copy=False))

    def arrays(self) -> tuple[Array, Array]:
        index = np.frombuffer(self.index, np.int64)
        if self.dtype == object:
            return index, np.fromiter(self.objects, object, len(index))
        return index, np.ndarray((len(index), *self.shape), self.dtype, self.numbers)


def grouped(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Regroup `chunks` into row groups of bounded size."""
    builder = GroupBuilder()
    for chunk in chunks:
        for piece in _pieces(chunk):
            builder.add(piece)
            if builder.full:
                yield builder.rows()
                builder = GroupBuilder()
    if builder.count:
        yield builder.rows()


def _pieces(rows: Rows) -> Iterator[Rows]:
    """Split `rows` into slices of about a quarter of a group."""
    count = len(rows)
    row_bytes = rows.records.itemsize + sum(each.values[:1].nbytes for each in rows.sparse.values())
    length = max(1, min(GROUP_ROWS, GROUP_BYTES // row_bytes) // 4)
    start = 0
    while start < count:
        stop = min(start + length, count)
        if rows.records["flags"][stop - 1] & START:
            stop += 1  # A start row stays with its first step.
        yield sliced(rows, start, stop)
        start = stop


def sliced(rows: Rows, start: int, stop: int) -> Rows:
    sparse = {}
    for name, column in rows.sparse.items():
        low, high = np.searchsorted(column.index, [start, stop])
        if low < high:
            sparse[name] = Sparse(column.index[low:high] - start, column.values[low:high])
    return Rows(rows.records[start:stop], sparse)


def size_of(rows: Rows) -> int:
    """About how many bytes `rows` take."""
    size: int = rows.records.nbytes
    for sparse in rows.sparse.values():
        size += sparse.values.nbytes
        if sparse.values.dtype == object:
            size += sum(map(sys.getsizeof, sparse.values))
    return size


def without_cuts(rows: Rows) -> Rows:
    """Drop CUT markers, setting TRUNCATED on the steps that they end.

    Where that step is in an earlier group, the lane's next FIRST row, or the end of the dataset,
    implies the cut.
    """
    is_cut = (rows.records["flags"] & CUT) != 0
    if not is_cut.any():
        return rows
    flags, lanes = rows.records["flags"].copy(), rows.records["lane"]
    order = np.argsort(lanes, kind="stable")
    before, after = order[:-1], order[1:]
    ended = before[is_cut[after] & (lanes[before] == lanes[after])]
    flags[ended[(flags[ended] & DONE) == 0]] |= TRUNCATED

    kept = selected(rows, ~is_cut)
    kept.records["flags"] = flags[~is_cut]
    return kept


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
