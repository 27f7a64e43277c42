"""What a fork does to stores: it waits until no other thread is inside one, and commits.

Otherwise a DataLoader's worker could start with half a commit, and a lock that nobody will free.
The child's stores are copies, which write to no dataset.
"""

import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import os
import threading
import weakref
from typing import Protocol

from gymreplay._kernels.compiling import compile_lock


class Forked(Protocol):
    lock: threading.RLock

    @property
    def has_lock(self) -> bool: ...

    def commit_in_background(self) -> None: ...

    def become_copy(self) -> None: ...


_stores: weakref.WeakSet[Forked] = weakref.WeakSet()
_held = threading.local()


def register(store: Forked) -> None:
    _stores.add(store)


def is_inside_a_store() -> bool:
    """Whether this thread has the lock of any store, which other threads may be waiting for."""
    return any(store.has_lock for store in list(_stores))


def _before() -> None:
    _held.locks = locks = contextlib.ExitStack()
    for store in sorted(_stores, key=id):  # The order in which `extend` takes two.
        locks.enter_context(store.lock)
        store.commit_in_background()
    locks.enter_context(compile_lock)  # Nor may the child inherit half an import of numba.


def _after_in_parent() -> None:
    _held.locks.close()


def _after_in_child() -> None:
    _held.locks.close()
    for store in _stores:
        store.become_copy()


# Hooks run newest first. Those of logging and concurrent.futures take locks that numba needs, so
# they are imported above, to run after this one.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
    )
