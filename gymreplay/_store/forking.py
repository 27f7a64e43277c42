"""Makes a fork wait until no other thread is inside a store.

Otherwise a DataLoader's worker could start with half a commit, and a lock that nobody will free.
"""

import contextlib
import os
import threading
import weakref
from typing import Any

_stores: weakref.WeakSet[Any] = weakref.WeakSet()
_held = threading.local()


def guard(store: Any) -> None:
    _stores.add(store)


def _before() -> None:
    _held.locks = locks = contextlib.ExitStack()
    for store in sorted(_stores, key=id):  # The order in which `extend` takes two.
        with contextlib.suppress(Exception):  # It will be raised again, where it can be caught.
            locks.enter_context(store.lock)
            if store.storage.kind == "disk":  # The child may not write what is staged.
                store.commit()


def _after() -> None:
    with contextlib.suppress(Exception):
        _held.locks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
