"""Taking a folder to write in, without harming anything that is there."""

from __future__ import annotations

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

# What a writer leaves if it dies before its dataset.json is there.
_TRACES = {LOCK_FILE, f".{MANIFEST_FILE}{UNFINISHED}"}


def claim(folder: Location) -> Lock:
    """Locks a folder that is new, empty or a dataset of ours."""
    if folder.exists() and not holds_dataset(folder):
        if not folder.is_dir():
            raise DatasetError(f"{folder} is a file, and a dataset is a folder; give another path")
        others = {path.name for path in folder.iterdir()} - _TRACES
        # Asked again, since another writer may have begun here just now.
        if others and not holds_dataset(folder):
            raise DatasetError(
                f"{folder} is not a gymreplay dataset, and has other files ({min(others)}); "
                "give a new or empty folder"
            )
    folder.mkdir(parents=True, exist_ok=True)
    return Lock(folder)


def discard_if_empty(folder: Location) -> None:
    """Deletes the files of a dataset that has no rows, unless another writer has it."""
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
    """Deletes our files in them. Any that a user put there stay, and so does their folder."""
    for part in folder.iterdir():
        is_part = PART_NAME.fullmatch(part.name) and part.is_dir() and not part.is_symlink()
        if not is_part or part.name in manifest.parts:
            continue
        for file in part.iterdir():
            is_ours = SEGMENT_NAME.fullmatch(file.name) or file.name in (
                INDEX_FILE,
                STATE_FILE,
                LOCK_FILE,
            )
            if is_ours or file.name.endswith(UNFINISHED):
                remove(file)
        with contextlib.suppress(OSError):
            part.rmdir()
