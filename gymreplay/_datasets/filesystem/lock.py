"""One writer to a folder. The system frees the lock when its process ends, however it ends.

A URI has no such lock, so there only the writers of this process are kept out.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys

from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.remote import RemotePath
from gymreplay._errors import DatasetError

LOCK_FILE = ".lock"

_held: set[Lock] = set()


class Busy(DatasetError):
    """Another writer has the folder."""


class Lock:
    """The right to write in a folder, from now until `release`."""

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
            _take(self._descriptor)
            if not self.is_in_place():
                raise FileExistsError("its last holder deleted the file, and there is a new one")
        except OSError as error:
            # Some cluster file systems have no locks; refusing them would help nobody.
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
        # Windows deletes no open file. Elsewhere only its holder may.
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


def is_lost(folder: Location) -> bool:
    """Whether this process locked a folder at this path, but not the one that is there now."""
    own, outer = folder / LOCK_FILE, folder.parent / LOCK_FILE  # A dataset's lock covers its parts.
    locks = [lock for lock in list(_held) if lock._file in (own, outer)]
    return bool(locks) and not any(lock.is_in_place() for lock in locks)


def _busy(folder: Location) -> Busy:
    return Busy(
        f"{folder} is being written by another buffer; close that one, or give another path"
    )


def _take(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _leave_to_parent() -> None:
    # A forked env worker shares the descriptor, and would keep the lock after its parent's end.
    for lock in list(_held):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_to_parent)
