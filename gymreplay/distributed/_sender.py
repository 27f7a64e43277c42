"""One recorder's way to its shard."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from gymreplay._errors import DatasetError, InvalidInput
from gymreplay._store.forwarding import ForwardingStore
from gymreplay._store.rows import CUT, Rows
from gymreplay.distributed._messages import Block
from gymreplay.distributed._ray import RETRY_SECONDS, Away, Stalled, answer, load_ray, refuse_fork
from gymreplay.distributed._registry import Lease

_BACKLOG = 2  # With more blocks than this waiting, the env waits too.
_SEND_SECONDS = 0.25  # How long a step may wait for its block to fill.


@dataclass(frozen=True)
class Route:
    lease: Lease
    shard: Any
    registry: Any
    is_paced: bool
    timeout: float


class Sender:
    """Sends what a feed stages in `store`, on a thread, one block at a time.

    It keeps each block until the shard's dataset has it, and sends it again if the shard restarts.
    """

    def __init__(self, route: Route) -> None:
        self._route, self._pid = route, os.getpid()
        self.store = ForwardingStore(route.lease.layout, self._accept)
        self._lock = threading.RLock()  # Ctrl-C could leak it in a Condition's `with`.
        self._changed = threading.Condition(self._lock)
        # Blocks are numbered from 0. Those from `_safe` on are kept, and `_sent` is the next to go.
        self._kept: deque[Rows | Block] = deque()
        self._safe = self._sent = self._counted = 0
        self._stops = np.zeros(len(route.lease.lanes), np.int64)
        self._taken: Rows | None = None
        self._flush_before = 0
        self._may_wait = True
        self._is_leaving = self._is_closed = False
        self._hindrance: str | None = None
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="gymreplay-sender", daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def settle(self) -> None:
        """Returns when the shard has every step so far, or is known to be held up."""
        if self._hindrance or self._failure or self.store.is_interrupted:
            return
        self._commit_if_free()
        with self._lock:
            wanted = self._accepted
            self._wait(lambda: self._sent >= wanted or self._hindrance is not None)

    def flush(self) -> None:
        """Returns when the shard's dataset has every step so far. The pace does not hold it up."""
        refuse_fork(self._pid)
        if self.store.is_interrupted:
            self.store.defer(self.flush)
            return
        while not self.store.lock.acquire(timeout=RETRY_SECONDS):
            self._ask_for_flush()  # The env's thread may have the lock, and wait for the pace.
        try:
            self._commit_if_free()
        finally:
            self.store.lock.release()
        wanted = self._ask_for_flush()
        with self._lock:
            self._wait(lambda: self._safe >= wanted)

    def close(self) -> None:
        if self.store.is_interrupted:
            self.store.defer(self.close)
            return
        refuse_fork(self._pid)
        try:
            if not self._is_closed:
                self._is_closed = True
                self.flush()
        finally:
            self.leave()
        self._thread.join(self._route.timeout)

    def leave(self) -> None:
        """The thread ends once it has sent everything."""
        if os.getpid() != self._pid:  # The thread is the parent's, and may have held the lock.
            return
        with self._lock:
            self._is_leaving = True
            self._changed.notify_all()

    @property
    def _accepted(self) -> int:
        return self._safe + len(self._kept)

    def _ask_for_flush(self) -> int:
        with self._lock:
            self._flush_before = self._accepted
            self._changed.notify_all()
            return self._flush_before

    def _commit_if_free(self) -> None:
        """Never waits: a recorder that is held up holds the lock, and its learner may be us."""
        if self.store.lock.acquire(blocking=False):
            self._may_wait = False
            try:
                self.store.commit()
            finally:
                self._may_wait = True
                self.store.lock.release()

    def _accept(self, rows: Rows) -> None:
        refuse_fork(self._pid)
        with self._lock:
            if self.store.is_sink_broken:
                if (rows.records["flags"] == CUT).all():
                    return
                raise self._failure or InvalidInput(
                    "the sharded buffer is closed; close its recorders first"
                )
            if rows is not self._taken:  # After a Ctrl-C in here the store offers them again.
                self._kept.append(rows)
                self._taken = rows
            self._changed.notify_all()
            if self._may_wait:
                self._wait(lambda: self._accepted - self._sent <= _BACKLOG)

    def _wait(self, is_reached: Callable[[], bool]) -> None:
        timeout = self._route.timeout
        if not self._changed.wait_for(lambda: self._failure or is_reached(), timeout):
            cause = self._hindrance or f"shard {self._route.lease.shard} does not answer"
            raise Stalled(
                f"recording has waited {timeout:g} s, since {cause}. Its steps are kept, and are "
                "sent when they can be; give a longer timeout if this is to be expected"
            )
        if self._failure is not None:
            raise self._failure

    def _run(self) -> None:
        route = self._route
        try:
            while not self._is_leaving or self._kept or self.store.staged:
                self._take_turn()
            self.store.is_sink_broken = True  # No later step can be sent.
            answer(_connected(route.registry).release.remote(route.lease), None)
        except Exception as error:
            with self._lock:
                self._failure, self.store.is_sink_broken = error, True
                self._changed.notify_all()

    def _take_turn(self) -> None:
        with self._lock:
            has_work = self._changed.wait_for(self._has_work, _SEND_SECONDS)
        if not has_work or self._is_leaving:
            self._commit_if_free()
        if self._is_leaving:  # A recorder that was only dropped: its process may soon end.
            self._ask_for_flush()
        if self._sent < self._accepted:
            block = self._next_block()
            if self._may_send():
                self._send(block)
        elif self._kept:  # Ask how the shard is. It would not say by itself that it has restarted.
            self._send(Block(self._stops, self._stops))

    def _has_work(self) -> bool:
        is_over = self._is_leaving and not self._kept
        return is_over or self._sent < self._accepted or self._safe < self._flush_before

    def _next_block(self) -> Block:
        block = self._kept[self._sent - self._safe]
        if isinstance(block, Rows):
            block = self._kept[self._sent - self._safe] = Block.of(block, self._stops)
            self._stops = block.stops
        return block

    def _may_send(self) -> bool:
        is_due = self._sent < max(self._counted, self._flush_before) or self._is_leaving
        if is_due or not self._route.is_paced:
            return True
        if answer(_connected(self._route.registry).wait_to_insert.remote(_SEND_SECONDS), None):
            return True
        self._hold_up("the learner is not sampling enough for samples_per_insert")
        return False

    def _send(self, block: Block) -> None:
        route = self._route
        flush = self._safe < self._flush_before <= self._sent + 1
        try:
            safe = answer(_connected(route.shard).put.remote(route.lease.lanes, block, flush), None)
        except Away:
            self._hold_up(f"shard {route.lease.shard} is away")
            time.sleep(RETRY_SECONDS)
            return
        if safe is None:
            self._start_over()
            return
        if block.size and self._sent == self._counted:
            self._counted += 1
            if route.is_paced:
                answer(route.registry.count.remote(block.steps, 0), None)
        with self._lock:
            self._hindrance = None
            self._sent += block.size > 0
            while self._safe < self._sent and (cast(Block, self._kept[0]).stops <= safe).all():
                self._kept.popleft()
                self._safe += 1
            self._changed.notify_all()

    def _start_over(self) -> None:
        if self._sent == self._safe:
            raise DatasetError(
                f"shard {self._route.lease.shard} came back without steps that it had flushed; "
                "keep its dataset on storage that all machines share"
            )
        self._sent = self._safe

    def _hold_up(self, cause: str) -> None:
        with self._lock:
            self._hindrance = cause
            self._changed.notify_all()


def _connected(actor: Any) -> Any:
    """A call after `ray.shutdown()` would start a new Ray."""
    if not load_ray().is_initialized():
        raise InvalidInput("Ray was shut down; close recorders before that")
    return actor
