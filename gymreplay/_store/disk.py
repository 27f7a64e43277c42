"""Regions in files, which the system pages in and out, so that a buffer can outgrow RAM."""

import contextlib
import errno
import mmap
import os
import tempfile
from multiprocessing import reduction
from typing import Any

import numpy as np

from gymreplay._errors import DatasetError, InvalidInput
from gymreplay._store.memory import Region
from gymreplay._store.memory_budget import map_within_limits


def scratch_folder() -> str:
    """TMPDIR if it is set. Otherwise not /tmp, which is often in RAM."""
    is_usual = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if is_usual else tempfile.gettempdir()


class FileRegion(Region):
    """The file has no name, so it is deleted when the process ends, even by a kill."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        try:
            self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        except OSError as error:
            raise _disk_error("open a file", error) from error

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def _remap(self, size: int) -> mmap.mmap:
        descriptor = self._file.fileno()
        held = os.fstat(descriptor).st_size
        try:
            # Allocate the space now: a mapped page that finds the disk full kills the process.
            if size > held and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, held, size - held)
            elif size > held:
                self._file.truncate(size)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(held)  # Some of the space may have been allocated.
            raise _disk_error(f"take {(size - held) / 1e6:,.0f} MB more", error) from error
        pages = map_within_limits(lambda: _map_file(descriptor, size), size, is_file=True)
        if hasattr(mmap, "MADV_RANDOM"):
            pages.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch thirty pages for each.
        return pages

    def __getstate__(self) -> tuple[object, int, int]:
        """Passes the open file to a process that is being spawned."""
        return reduction.DupFd(self._file.fileno()), self.width, len(self.data)

    def __setstate__(self, state: tuple[Any, int, int]) -> None:
        descriptor, width, rows = state
        Region.__init__(self, width)
        self._file = os.fdopen(descriptor.detach(), "r+b")
        self.grow(rows)


def _map_file(descriptor: int, size: int) -> mmap.mmap:
    try:
        return mmap.mmap(descriptor, size)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise
        raise _disk_error("map a file", error) from error


def _disk_error(action: str, error: OSError) -> DatasetError:
    fix = "free some space there, or set TMPDIR to a larger disk"
    if error.errno in (errno.EMFILE, errno.ENFILE):
        fix = "close some files, or raise `ulimit -n`"
    return DatasetError(
        f"storage='disk' cannot {action} in {scratch_folder()} ({error.strerror}); {fix}"
    )


class SharedFiles:
    """Counts the changes to a store on disk.

    Another process's copy shares the files but not the indexes, so it may only read, and only while
    the owner changes nothing. The count, in a file too, shows when the owner has written.
    """

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._changes = FileRegion(8)
        self._changes.grow(1)
        self._expected_changes = 0

    def note_change(self) -> None:
        """Call before writing to the files."""
        if os.getpid() != self._owner:
            raise InvalidInput(
                "a buffer with storage='disk' can only be read in another process; "
                "record in the one that made it"
            )
        self._expected_changes += 1
        self._changes.data.view(np.int64)[0, 0] = self._expected_changes

    def check(self) -> None:
        """Call before and after reading the files in another process."""
        if self._changes.data.view(np.int64)[0, 0] != self._expected_changes:
            raise InvalidInput(
                "the buffer on disk has changed since this worker started; make a new iterator "
                "of the DataLoader after recording, without persistent_workers"
            )
