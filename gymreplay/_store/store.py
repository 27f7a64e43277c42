"""The store: recorders stage rows, a commit writes them, and views read them under the lock."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from gymreplay._errors import DatasetError, GymReplayError, InvalidInput, NotEnoughMemory
from gymreplay._store import locking
from gymreplay._store.addressing import POSITION_BITS
from gymreplay._store.backends import Storage
from gymreplay._store.columns import ArrayColumn, Column, ObjectColumn
from gymreplay._store.disk import SharedFiles
from gymreplay._store.export import check_order, export_rows, lanes_named
from gymreplay._store.extras import SparseColumns
from gymreplay._store.layout import LARGE_LEAF_BYTES, Layout, Leaf
from gymreplay._store.locking import Guarded
from gymreplay._store.memory import BatchAllocator, grow_amply
from gymreplay._store.memory_budget import FIXES, Budget, memory_left
from gymreplay._store.pool import CURSOR, DROPPED, NARROWEST_ROW, Plan, Pool
from gymreplay._store.rows import BARE_RECORD, CUT, Array, Ints, Rows, Sparse, join_sparse, selected
from gymreplay._store.stats import Stats, measure

# Records as bytes, with their loose values if they have any.
Staged = bytes | tuple[bytes, dict[str, Sparse]]

_CHUNK_BYTES = 4 << 20  # The most that is staged of extras, or copied on its way to a column.
_ROWS_TO_RECOVER = 4096
_COPIES_TO_SAVE = 5  # A save's arrays of keys and priorities, against the followers' own size.


class CommitListener(Protocol):
    """Something that is derived from the rows, and kept in step with them."""

    def reserve(self) -> None:
        """Take the memory to follow a pool of its present size."""

    def follow(self, freed: Ints) -> None:
        """Rows have been appended and evicted, and the slots in `freed` lost their blocks."""

    def nbytes(self) -> int: ...


class Commit(NamedTuple):
    source: Rows
    keys: Ints
    rows: Ints


class Store(Guarded):
    """Every row held, and the one way in for new ones.

    Recording a step only appends bytes to `staged`, which needs no lock. Whoever reads goes through
    `read`, which commits first, so it sees every step so far and never half of one.
    """

    def __init__(self, capacity: int | None, max_episodes: int | None, storage: Storage) -> None:
        super().__init__()
        self.capacity, self.max_episodes, self.storage = capacity, max_episodes, storage
        self._files = SharedFiles() if storage.kind == "disk" else None
        self.layout: Layout | None = None
        self.budget: Budget | None = None
        self.pool = Pool(capacity, max_episodes)
        self.allocator = BatchAllocator()
        self._shelves = storage.make_shelves()
        extra = functools.partial(
            storage.make_extra, allocator=self.allocator, shelves=self._shelves
        )
        self.sparse = SparseColumns(self.pool, extra, self._check_memory)
        self.columns: dict[str, Column] = {}
        self.listeners: list[CommitListener] = []
        self.sink: Callable[[Rows], None] | None = None
        self.commit_every_step = False  # So that an error reaches the recording loop at once.
        self._is_sink_broken = False
        self.staged: list[Staged] = []
        self.breaks = 0  # How often running episodes were ended behind their feeds' backs.
        self._apart: dict[str, Column] = {}  # The leaves that are not packed into the pool's rows.
        # After a refusal, `commit_every_step` is set so that writers raise and reads do not.
        # That lasts until this many rows have ever been stored.
        self._short_until: int | None = None
        self.unfinished: Commit | None = None
        self._unsent: list[Rows] = []
        self._untold: GymReplayError | None = None
        self._history_needed, self._history_given = 0, math.inf
        locking.register(self)

    def __getstate__(self) -> dict[str, Any]:
        """For a store on disk, on its way to a spawned process."""
        return super().__getstate__() | {"sink": None, "_unsent": []}

    @property
    def is_sink_broken(self) -> bool:
        """Set by the sink's owner when the sink will raise or warn instead of taking rows."""
        return self._is_sink_broken

    @is_sink_broken.setter
    def is_sink_broken(self, is_broken: bool) -> None:
        every_step = is_broken or self._short_until is not None
        self._is_sink_broken, self.commit_every_step = is_broken, every_step

    def become_copy(self) -> None:
        """This is another process's copy of the store: rows recorded here stay here."""
        self.sink, self.is_sink_broken, self._unsent = self._warn_of_copy, True, []
        self._check_read = None if self._files is None else self._files.check

    def _warn_of_copy(self, rows: Rows) -> None:
        if (rows.records["flags"] != CUT).any():
            self.sink, self.is_sink_broken = None, False
            warnings.warn(
                "this process records into its own copy of its parent's buffer, so the parent "
                "will not see these steps. Record in the parent, with RecordVector around "
                "AsyncVectorEnv; or make a buffer with path= here, and gr.load it there",
                stacklevel=1,
            )

    def note_change(self) -> None:
        """Call before writing to the rows or the columns."""
        if self._files is not None:
            self._files.note_change()

    def set_layout(self, layout: Layout) -> None:
        """Make the leaves' columns, once."""
        apart = set(self.storage.apart(layout))
        packed = layout.record.itemsize - sum(leaf.nbytes for leaf in apart)
        region = self.storage.make_region(max(packed, NARROWEST_ROW))
        self.budget = self.storage.budget(layout)
        room = memory_left() if self.budget is None else self.budget.nbytes
        self.pool.set_region(region, room / layout.record.itemsize)
        for leaf in layout.leaves:
            column: Column
            if not leaf.fixed:
                column = self.sparse.columns[leaf.name] = ObjectColumn()
            elif leaf in apart:
                column = self.storage.make_column(
                    leaf, self.capacity, self.allocator, self._shelves
                )
                self._apart[leaf.name] = column
            else:
                place = self.pool.region, layout.offset(leaf)
                column = ArrayColumn(leaf.shape, leaf.dtype, self.allocator, *place)
            self.columns[leaf.name] = column
        self.layout = layout

    def add_lanes(self, count: int) -> None:
        """Make sure that the first `count` lanes exist."""
        with self.lock:
            self._commit()
            if count > len(self.pool.table.lanes):
                try:
                    self._add_lanes(count)
                except BaseException as error:
                    with contextlib.suppress(MemoryError):
                        self._add_lanes(0)  # The followers must see any lanes that were added.
                    if _is_bare_memory_error(error):
                        raise NotEnoughMemory(f"there is no memory for {count:,} lanes") from error
                    raise

    def _add_lanes(self, count: int) -> None:
        self.pool.add_lanes(count)
        for listener in self.listeners:
            listener.follow(self.pool.freed_slots())

    def stage(self, data: bytes, sparse: dict[str, Sparse]) -> None:
        """Stage records, after checking their loose values so that the commit cannot fail."""
        if not sparse:
            self.staged.append(data)
            return
        with self.lock:
            if not self.sparse.fits(sparse):
                sparse = self.change(self.sparse.admit, sparse)
            elif len(self.staged) * self.sparse.width > _CHUNK_BYTES:
                self.commit()
            self.staged.append((data, sparse))

    def check(self, sparse: dict[str, Sparse]) -> None:
        """Raise if these values could not be staged."""
        with self.lock:
            if not self.sparse.fits(sparse):
                self.commit()
                self.sparse.admit(sparse, dry_run=True)

    def gather_on_host(self, leaf: Leaf, rows: Ints) -> Array:
        values = self.columns[leaf.name].gather(rows)
        return np.asarray(values if isinstance(values, np.ndarray) else values.cpu())

    def append(self, rows: Rows, *, copy: bool = True) -> None:
        """Check and store rows that did not come from a recorder. They keep their lanes.

        Rows of `BARE_RECORD` only count: the caller must see that they are evicted before any read.
        Without `copy`, the caller must not change the records afterwards.
        """
        with self.lock:
            self._commit()
            if not len(rows):
                return
            if self.layout is None or rows.records.dtype not in (self.layout.record, BARE_RECORD):
                raise InvalidInput("these rows have other spaces than the buffer")
            self.add_lanes(lanes_named(rows.records))
            columns = self.sparse.columns
            try:
                check_order(self.pool, rows.records)
                sparse = self.sparse.admit(rows.sparse)
                records = rows.records.copy() if copy else np.ascontiguousarray(rows.records)
                self._begin(Rows(records, sparse), 0)
            except (MemoryError, DatasetError) as error:
                if self.unfinished is None:
                    self.sparse.set_columns(columns)
                if _is_bare_memory_error(error):
                    raise _no_memory() from error
                raise
            self._commit()

    def cut_all(self) -> None:
        """Cut every running episode. Any later steps of those episodes are dropped."""
        with self.lock:
            self._commit()
            running = np.flatnonzero(self.pool.table.lanes["episode"] >= 0)
            if self.layout is not None:
                self.breaks += 1
                self.append(Rows(cut_markers(self.layout, running)))

    @property
    def must_defer(self) -> bool:
        return super().must_defer or (self.is_interrupted and bool(self.staged))

    def commit_in_background(self) -> None:
        """Commit where there is no caller to raise to. An error waits for the next call."""
        with self.lock:
            try:
                self.commit()
            except GymReplayError as error:
                self._untold = error

    def _commit(self) -> None:
        """Write what is staged. If Ctrl-C breaks in, the next call takes up where this one was."""
        if self._untold is not None:
            error, self._untold = self._untold, None
            raise error
        if self.unfinished:
            self._finish(self.unfinished)
        if count := len(self.staged):
            self._finish(self._begin(None, count))
        while self._unsent:
            self._send()

    def _join(self, staged: list[Staged]) -> Rows:
        assert self.layout is not None
        record, sparse = self.layout.record, []
        try:
            data = bytearray().join(staged)  # type: ignore[arg-type]
        except TypeError:  # Looking for tuples first would cost as much as the join.
            data = bytearray()
            for entry in staged:
                if isinstance(entry, tuple):
                    sparse.append((len(data) // record.itemsize, entry[1]))
                data += entry[0] if isinstance(entry, tuple) else entry
        return Rows(np.frombuffer(data, record), join_sparse(sparse) if sparse else {})

    def _begin(self, rows: Rows | None, staged_count: int) -> Commit:
        """Of these rows, or else of so many staged entries."""
        try:
            rows = self._join(self.staged[:staged_count]) if rows is None else rows
            self.note_change()
            self._reserve(rows)
            count = len(rows.records)
            commit = Commit(rows, np.empty(count, np.int64), np.empty(count, np.int64))
        except (MemoryError, DatasetError, InvalidInput) as error:
            self._drop(staged_count)
            if _is_bare_memory_error(error):
                raise _no_memory() from error
            raise
        progress = self.pool.progress
        progress[CURSOR] = progress[DROPPED] = 0
        # Python runs signal handlers only at calls and loops, so these two happen as one.
        self.unfinished, self.staged[:staged_count] = commit, ()
        return commit

    def _reserve(self, rows: Rows) -> None:
        """Take all the memory that storing these rows needs, or raise and change nothing."""
        pool = self.pool
        if (left := pool.rows_reserved - len(rows.records)) >= 0:
            pool.rows_reserved = left
            return
        pool.rows_reserved = 0
        columns = self._own_columns()
        large = [column.width for column in columns if column.width >= LARGE_LEAF_BYTES]
        plan = pool.plan(rows.records, sum(large), self.storage.kind == "ram")
        if not plan.rows:  # Cutting an episode takes no room, so `close` always works.
            return
        if self.budget is not None:
            row_bytes = pool.region.width + sum(column.width for column in columns)
            self.budget.check(plan.rows_gained * row_bytes, self._measure)
            if not self.budget.allows(plan.rows_gained_ahead * row_bytes):
                plan = plan._replace(ahead=0)
        self._grow(plan, columns)
        if plan.frees_pages:
            if not pool.frees_pages:
                for column in columns:
                    column.give_back(*pool.unwritten())
            pool.crowd(plan.lanes, self._history_needed)
        if self._short_until is not None and pool.counts["serial"] > self._short_until:
            self.commit_every_step, self._short_until = self._is_sink_broken, None
        pool.rows_reserved = plan.ahead

    def _grow(self, plan: Plan, columns: list[Column]) -> None:
        pool = self.pool
        pool.grow_rings(plan)
        if plan.slots > len(pool.table.block_keys):
            grow_amply(self._add_slots, plan.slots, pool.ample_slots())
        for listener in self.listeners:
            listener.reserve()
        if columns:
            need = pool.need(plan)
            for column in columns:
                column.reserve(need)

    def _add_slots(self, count: int) -> None:
        held = len(self.pool.table.block_keys)
        try:
            self.pool.add_slots(count)
            for listener in self.listeners:
                listener.reserve()
        except BaseException:  # Or the followers would try to grow again in any later commit.
            self.pool.withdraw_slots(held)
            raise

    def _drop(self, staged_count: int) -> None:
        """Give up staged rows. Their lanes take no more rows until their next episodes."""
        if not staged_count:
            return
        assert self.layout is not None
        count = 0
        for entry in self.staged[:staged_count]:
            data = entry[0] if isinstance(entry, tuple) else entry
            lanes = np.frombuffer(data, self.layout.record)["lane"]
            self.pool.table.lanes["lost"][lanes] = True
            count += len(lanes)
        self.breaks += 1
        del self.staged[:staged_count]
        if self._short_until is None:
            # Fewer rows than were refused may still fit, which does not show that there is room.
            until = int(self.pool.counts["serial"]) + count + _ROWS_TO_RECOVER
            self.commit_every_step, self._short_until = True, until

    def _finish(self, commit: Commit) -> None:
        """Every line here may run twice for one commit."""
        pool, stored = self.pool, commit.source
        pool.append(stored.records, commit.keys, commit.rows)
        freed = pool.freed_slots()
        if self._apart or self.sparse.columns:
            self._write_columns(stored.records, stored.sparse, commit.rows, freed)
        for listener in self.listeners:
            listener.follow(freed)
        if len(freed):
            pool.forget_freed()
        if dropped := pool.progress[DROPPED]:
            stored = selected(stored, (commit.keys >= 0) | (stored.records["flags"] == CUT))
        is_wanted = self.sink is not None and len(stored.records)
        self.unfinished, self._unsent = None, [*self._unsent, stored] if is_wanted else self._unsent
        if dropped:
            warnings.warn(
                "an episode was cut by close() or by a lack of memory, so its later steps are not "
                "recorded; recording goes on at the env's next reset",
                stacklevel=1,
            )

    def _write_columns(
        self, records: Array, sparse: Mapping[str, Sparse], rows: Ints, freed: Ints
    ) -> None:
        if len(freed):
            for column in self._own_columns():
                column.release(freed)
        are_kept = rows.min() >= 0
        if records.itemsize > BARE_RECORD.itemsize:
            for name, column in self._apart.items():
                _write(column, rows, records[name], are_kept)
        for name, (index, values) in sparse.items():
            _write(self.sparse.columns[name], rows[index], values, are_kept)
        self.sparse.seal_full_blocks(rows)
        if self.pool.frees_pages and (out_of_reach := self.pool.sweep()):
            for column in self._own_columns():
                column.give_back(*out_of_reach)

    def _own_columns(self) -> list[Column]:
        """Those that are not in the pool's rows."""
        return [*self._apart.values(), *self.sparse.columns.values()]

    def _send(self) -> None:
        try:
            if self.sink is not None:
                self.sink(self._unsent[0])
        except Exception as error:
            # The sink's own failure would only come again, unlike what a signal handler raises.
            if self._is_sink_broken or isinstance(error, GymReplayError | Warning):
                del self._unsent[0]
            raise
        del self._unsent[0]

    def keep_history(self, rows: int) -> None:
        """Make sure that a stack can reach this many rows back from any step."""
        self._check_history(rows, self.history_held)
        self.pool.counts["history"] = max(self.pool.counts["history"], rows)
        self._history_needed = max(self._history_needed, rows)

    @property
    def history_held(self) -> float:
        """How far back a stack is sure to find its frames: any distance, until some are evicted."""
        kept = int(self.pool.counts["history"])
        has_evicted = (self.pool.table.lanes["head"] % (1 << POSITION_BITS) > kept).any()
        return min(kept if has_evicted else math.inf, self._history_given)

    def expect_history(self, rows: float) -> None:
        """Rows are coming from a store whose `history_held` is this."""
        self._check_history(self._history_needed, rows)
        self._history_given = min(self._history_given, rows)

    def _check_history(self, needed: int, held: float) -> None:
        if needed > held:
            raise InvalidInput(
                f"a stack of {needed + 1} frames reaches further back than the {held} kept before "
                "the oldest step; give the Stack to the constructor of the buffer that records"
            )

    def export(self) -> Iterator[Rows]:
        """All that is held, oldest first, in chunks of bounded size. Hold the lock meanwhile."""
        self.commit()
        if self.layout is not None:
            yield from export_rows(self.pool, self.layout, self.gather_on_host, self.sparse.columns)

    def stats(self) -> Stats:
        return self.peek(lambda: measure(self.pool, self._nbytes()))

    def _nbytes(self) -> int:
        nbytes = self.pool.nbytes + sum(listener.nbytes() for listener in self.listeners)
        filled = self.pool.filled()
        return nbytes + sum(column.nbytes(filled) for column in self._own_columns())

    def _check_memory(self, wanted: int) -> None:
        if self.budget is not None:
            self.budget.check(wanted, self._measure)

    def _measure(self) -> tuple[int, int]:
        """The bytes held, and those that `save` would take in proportion to the steps."""
        return self._nbytes(), _COPIES_TO_SAVE * sum(each.nbytes() for each in self.listeners)


def _write(column: Column, rows: Ints, values: Array, are_kept: bool) -> None:
    """Skips negative rows, in pieces, since a commit may not fail for a large copy."""
    if are_kept and values.nbytes <= _CHUNK_BYTES:
        column.write(rows, values)
        return
    size = max(_CHUNK_BYTES // max(column.width, 1), 1)
    for start in range(0, len(rows), size):
        own_rows, own_values = rows[start : start + size], values[start : start + size]
        kept = slice(None) if own_rows.min() >= 0 else own_rows >= 0
        column.write(own_rows[kept], own_values[kept])


def _is_bare_memory_error(error: BaseException) -> bool:
    return isinstance(error, MemoryError) and not isinstance(error, GymReplayError)


def _no_memory() -> NotEnoughMemory:
    return NotEnoughMemory(f"there is no memory for the newest steps; {FIXES}")


def cut_markers(layout: Layout, lanes: Ints) -> Array:
    """Records that cut these lanes' running episodes."""
    records = np.zeros(len(lanes), layout.record)
    records["lane"], records["flags"] = lanes, CUT
    return records
