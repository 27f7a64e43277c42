"""Stops a writer whose folder has been deleted or taken over.

A lock cannot: it is deleted with its folder, and some file systems have none. So a writer puts a
random id in the lists that it writes, and reads them back before each write.
"""

from __future__ import annotations

import secrets

from gymreplay._datasets.filesystem.files import WriteFailed, get_document
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.lock import is_lost
from gymreplay._datasets.manifest import MANIFEST_FILE, Manifest, write_manifest


class TakenOver(WriteFailed):
    """A writer's files are no longer the ones that it opened."""


def taken_over(file: Location) -> TakenOver:
    return TakenOver(
        f"{file} was deleted, or replaced by another writer, while this one was using it; "
        "give each run a folder of its own"
    )


def new_id() -> str:
    return secrets.token_hex(16)


def contents(file: Location) -> bytes | None:
    """A list's bytes, or None if it is not there."""
    try:
        return get_document(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def require_lock(file: Location) -> None:
    """For a writer that has just read `file`: it may have locked the folder long before."""
    if is_lost(file.parent):
        raise taken_over(file)


class ManifestFile:
    """Writes dataset.json, as long as that is the file that it found or one that it wrote."""

    def __init__(self, folder: Location) -> None:
        self._file = folder / MANIFEST_FILE
        self._id = new_id()
        self._found = [contents(self._file)]  # Empty after the first write.
        require_lock(self._file)

    def require_own(self) -> None:
        # By id and not by the last bytes, which Ctrl-C just after a write would leave outdated.
        data = contents(self._file)
        if data not in self._found and self._id.encode() not in (data or b""):
            raise taken_over(self._file)

    def write(self, manifest: Manifest) -> None:
        self.require_own()
        write_manifest(self._file.parent, manifest, self._id)
        self._found = []
