"""Writing a save, so that the folder holds the old one or the new one at every moment."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping

from gymreplay._datasets.claims import claim, remove_unlisted_parts
from gymreplay._datasets.description import (
    Description,
    holds_dataset,
    next_part,
    read_description,
)
from gymreplay._datasets.folder import writing
from gymreplay._datasets.groups import grouped
from gymreplay._datasets.ownership import DescriptionWriter
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.state import write_state
from gymreplay._errors import DatasetError
from gymreplay._locations.locations import Location
from gymreplay._locations.remote import Unreachable
from gymreplay._store.rows import Array, Rows


def write_save(
    folder: Location, description: Description, chunks: Iterable[Rows], state: Mapping[str, Array]
) -> None:
    with writing(folder):
        _refuse_stream(folder)  # Its lock may be taken, but this is the more useful thing to say.
        lock = claim(folder)
        try:
            _refuse_stream(folder)
            file = DescriptionWriter(folder)
            if not holds_dataset(folder):
                # Marks the folder as ours, so that a save that dies here can be tried again.
                file.write(Description("save"))
            remove_unlisted_parts(folder, read_description(folder))
            _replace(folder, file, description, chunks, state)
        finally:
            lock.release()


def _replace(
    folder: Location,
    file: DescriptionWriter,
    description: Description,
    chunks: Iterable[Rows],
    state: Mapping[str, Array],
) -> None:
    part, is_settled = folder / next_part(folder), True
    try:
        writer = PartWriter.create(part)
        for group in grouped(chunks):
            assert description.schema.layout is not None
            writer.write(description.schema.layout, group)
        writer.seal()
        file.require_own()
        whole = dataclasses.replace(description, parts=(part.name,), state=write_state(part, state))
        file.write(whole)
    except Unreachable:
        is_settled = False  # A put that got no answer may yet land, and needs its part then.
        raise
    finally:
        # Whichever part lost is deleted. Only the disk knows which, if the last put was broken off.
        if is_settled:
            with contextlib.suppress(OSError, DatasetError):
                file.require_own()
                remove_unlisted_parts(folder, read_description(folder))


def _refuse_stream(folder: Location) -> None:
    if holds_dataset(folder) and read_description(folder).kind != "save":
        raise DatasetError(
            f"{folder} holds a recording made with path=, which save() does not replace; "
            "give another path"
        )
