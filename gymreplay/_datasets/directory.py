"""Locking and cleaning up a dataset's folder, without touching the user's other files."""

import contextlib

from gymreplay._datasets.filesystem.files import UNFINISHED, remove
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.lock import LOCK_FILE, Lock
from gymreplay._datasets.manifest import (
    MANIFEST_FILE,
    PART_NAME,
    Manifest,
    holds_dataset,
    read_manifest,
)
from gymreplay._datasets.part_index import INDEX_FILE, SEGMENT_NAME, read_index
from gymreplay._datasets.save_state import STATE_FILE
from gymreplay._errors import DatasetError

_PART_FILES = (INDEX_FILE, STATE_FILE, LOCK_FILE)
# What a writer leaves behind if it dies before writing dataset.json.
_LEFTOVERS = {LOCK_FILE, f".{MANIFEST_FILE}{UNFINISHED}"}


def claim(folder: Location) -> Lock:
    """Lock a folder that is new, empty or a gymreplay dataset."""
    if folder.exists() and not holds_dataset(folder):
        if not folder.is_dir():
            raise DatasetError(f"{folder} is a file, and a dataset is a folder; give another path")
        others = {path.name for path in folder.iterdir()} - _LEFTOVERS
        # Check again, since another writer may have just started here.
        if others and not holds_dataset(folder):
            raise DatasetError(
                f"{folder} is not a gymreplay dataset, and has other files ({min(others)}); "
                "give a new or empty folder"
            )
    folder.mkdir(parents=True, exist_ok=True)
    return Lock(folder)


def discard_if_empty(folder: Location) -> None:
    """Delete the files of a dataset that has no rows, unless another writer has locked it."""
    with contextlib.suppress(OSError, DatasetError):
        lock = Lock(folder)
        try:
            if any(read_index(folder / part) for part in read_manifest(folder).parts):
                return
            remove_unlisted_parts(folder, Manifest("stream"))
            remove(folder / MANIFEST_FILE)
        finally:
            lock.release(delete=not holds_dataset(folder))


def remove_unlisted_parts(folder: Location, manifest: Manifest) -> None:
    """Delete the parts that `manifest` omits. A user's own files stay, with their folder."""
    for part in folder.iterdir():
        is_part = PART_NAME.fullmatch(part.name) and part.is_dir() and not part.is_symlink()
        if not is_part or part.name in manifest.parts:
            continue
        for file in part.iterdir():
            is_ours = SEGMENT_NAME.fullmatch(file.name) or file.name in _PART_FILES
            if is_ours or file.name.endswith(UNFINISHED):
                remove(file)
        with contextlib.suppress(OSError):
            part.rmdir()
