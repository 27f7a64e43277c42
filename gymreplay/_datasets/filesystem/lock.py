"""One writer per folder. The OS releases the lock when its process ends, however it ends.

A URI has no such lock, so there only other writers in this process are excluded. A lock also
cannot stop a writer whose folder was deleted or taken over. So writers put a random id in
dataset.json and index.json, and read those files back before each write.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys

from gymreplay._datasets.filesystem.files import WriteFailed
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.remote import RemotePath
from gymreplay._errors import DatasetError

LOCK_FILE = ".lock"

_held: set[Lock] = set()


class Busy(DatasetError):
    """Another writer holds the folder's lock."""


class Lock:
    """An exclusive lock on a folder, held from construction until `release`."""

    def __init__(self, folder: Location) -> None:
        self._file: Location = folder / LOCK_FILE
        if isinstance(self._file, RemotePath):
            if any(other._file == self._file for other in list(_held)):
                raise _busy(folder)
            _held.add(self)
            return
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        self._descriptor = os.open(self._file, flags, 0o666)
        _held.add(self)
        try:
            _acquire(self._descriptor)
            if not self.is_in_place():
                raise FileExistsError("its last holder deleted the file, and there is a new one")
        except OSError as error:
            # Some cluster file systems have no locks; write without one there.
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                return
            self.release()
            raise _busy(folder) from error

    def release(self, *, delete: bool = False) -> None:
        if self not in _held:
            return
        _held.remove(self)
        if isinstance(self._file, RemotePath):
            return
        # Windows cannot delete an open file. Elsewhere, only the lock's holder may delete it.
        if delete and sys.platform != "win32":
            self._delete()
        os.close(self._descriptor)
        if delete and sys.platform == "win32":
            self._delete()

    def is_in_place(self) -> bool:
        """False once the file has been deleted, as it is with its folder."""
        if isinstance(self._file, RemotePath):
            return True
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._file.stat())
        except OSError:
            return False

    def _delete(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()


def require_lock(file: Location) -> None:
    """Raise if this process locked the folder of `file`, but it has since been replaced."""
    folder = file.parent
    own, outer = folder / LOCK_FILE, folder.parent / LOCK_FILE  # A dataset's lock covers its parts.
    locks = [lock for lock in list(_held) if lock._file in (own, outer)]
    if locks and not any(lock.is_in_place() for lock in locks):
        raise taken_over(file)


def taken_over(file: Location) -> WriteFailed:
    return WriteFailed(
        f"{file} was deleted, or replaced by another writer, while this one was using it; "
        "give each run a folder of its own"
    )


def _busy(folder: Location) -> Busy:
    return Busy(
        f"{folder} is being written by another buffer; close that one, or give another path"
    )


def _acquire(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release_in_child() -> None:
    # A forked env worker shares the descriptor, and would keep the lock after its parent exits.
    for lock in list(_held):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_in_child)
