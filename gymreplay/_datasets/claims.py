"""Taking a folder to write in, without harming anything that is there."""

from __future__ import annotations

import contextlib

from gymreplay._datasets.description import (
    DESCRIPTION_FILE,
    PART_NAME,
    Description,
    holds_dataset,
    read_description,
)
from gymreplay._datasets.folder import UNFINISHED, remove
from gymreplay._datasets.index import INDEX_FILE, SEGMENT_NAME, read_index
from gymreplay._datasets.lock import LOCK_FILE, Lock
from gymreplay._datasets.state import STATE_FILE
from gymreplay._errors import DatasetError
from gymreplay._locations.locations import Location

# What a writer leaves if it dies before its dataset.json is there.
_TRACES = {LOCK_FILE, f".{DESCRIPTION_FILE}{UNFINISHED}"}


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
            if any(read_index(folder / part) for part in read_description(folder).parts):
                return
            remove_unlisted_parts(folder, Description("stream"))
            remove(folder / DESCRIPTION_FILE)
        finally:
            lock.release(delete=not holds_dataset(folder))


def remove_unlisted_parts(folder: Location, description: Description) -> None:
    """Deletes our files in them. Any that a user put there stay, and so does their folder."""
    for part in folder.iterdir():
        is_part = PART_NAME.fullmatch(part.name) and part.is_dir() and not part.is_symlink()
        if not is_part or part.name in description.parts:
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
