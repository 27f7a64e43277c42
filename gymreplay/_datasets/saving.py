"""Writing a save, so that the folder holds the old one or the new one at every moment."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping

from gymreplay._datasets.directory import claim, remove_unlisted_parts
from gymreplay._datasets.filesystem.files import writing
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.remote import Unreachable
from gymreplay._datasets.manifest import (
    Manifest,
    holds_dataset,
    next_part,
    read_manifest,
)
from gymreplay._datasets.ownership import ManifestFile
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.row_groups import grouped
from gymreplay._datasets.save_state import write_state
from gymreplay._errors import DatasetError
from gymreplay._store.rows import Array, Rows


def write_save(
    folder: Location, manifest: Manifest, chunks: Iterable[Rows], state: Mapping[str, Array]
) -> None:
    with writing(folder):
        _refuse_stream(folder)  # Its lock may be taken, but this is the more useful thing to say.
        lock = claim(folder)
        try:
            _refuse_stream(folder)
            file = ManifestFile(folder)
            if not holds_dataset(folder):
                # Marks the folder as ours, so that a save that dies here can be tried again.
                file.write(Manifest("save"))
            remove_unlisted_parts(folder, read_manifest(folder))
            _replace(folder, file, manifest, chunks, state)
        finally:
            lock.release()


def _replace(
    folder: Location,
    file: ManifestFile,
    manifest: Manifest,
    chunks: Iterable[Rows],
    state: Mapping[str, Array],
) -> None:
    part, is_settled = folder / next_part(folder), True
    try:
        writer = PartWriter.create(part)
        for group in grouped(chunks):
            assert manifest.schema.layout is not None
            writer.write(manifest.schema.layout, group)
        writer.seal()
        file.require_own()
        whole = dataclasses.replace(manifest, parts=(part.name,), state=write_state(part, state))
        file.write(whole)
    except Unreachable:
        is_settled = False  # A put that got no answer may yet land, and needs its part then.
        raise
    finally:
        # Whichever part lost is deleted. Only the disk knows which, if the last put was broken off.
        if is_settled:
            with contextlib.suppress(OSError, DatasetError):
                file.require_own()
                remove_unlisted_parts(folder, read_manifest(folder))


def _refuse_stream(folder: Location) -> None:
    if holds_dataset(folder) and read_manifest(folder).kind != "save":
        raise DatasetError(
            f"{folder} holds a recording made with path=, which save() does not replace; "
            "give another path"
        )
