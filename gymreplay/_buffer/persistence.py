"""A buffer's ways to disk. Datasets are imported on use, since pyarrow is slow to load."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from typing import TYPE_CHECKING

from gymreplay._threads import import_whole

if TYPE_CHECKING:
    from gymreplay._buffer.buffer import ReplayBuffer
    from gymreplay._datasets.description import Description
    from gymreplay._datasets.lock import Lock
    from gymreplay._locations.locations import Location, LocationLike


def save(buffer: ReplayBuffer, path: LocationLike) -> None:
    """Writes all that the buffer holds, in place of any earlier save in that folder."""
    import_whole("gymreplay._datasets.saving")
    from gymreplay._datasets.saving import write_save
    from gymreplay._locations.locations import as_location

    description = description_of(buffer, "save")
    write_save(as_location(path), description, buffer._store.export(), buffer._state())


class Stream:
    """Writes all that a buffer records to a dataset, after loading what that already holds."""

    def __init__(self, buffer: ReplayBuffer, path: LocationLike, flush_seconds: float) -> None:
        import_whole("gymreplay._buffer.filling")
        from gymreplay._buffer.filling import fill_as_written
        from gymreplay._datasets import Dataset, holds_dataset
        from gymreplay._datasets.describing import Describer
        from gymreplay._datasets.streaming import Streamer, claim_for_stream
        from gymreplay._locations.locations import as_location

        # Weak, so that a buffer that is dropped gives back its memory and its folder.
        self._buffer = weakref.ref(buffer)
        folder = as_location(path)
        lock = claim_for_stream(folder)
        try:
            if holds_dataset(folder):
                dataset = Dataset(folder)
                fill_as_written(buffer, dataset, keep_random=True)
                buffer._store.cut_all()
                if dataset.kind == "stream" and dataset.rows and buffer._sampler.priority:
                    warnings.warn(
                        f"{folder} holds steps but no priorities, so they all start afresh; to "
                        "keep priorities over a restart, call save() with another folder and "
                        "gr.load that",
                        stacklevel=3,
                    )
                description = dataclasses.replace(
                    description_of(buffer, dataset.kind),
                    parts=dataset.description.parts,
                    state=dataset.description.state,
                )
            else:
                description = description_of(buffer, "stream")
            self._describer = own = Describer(folder, description)
            self._streamer = Streamer(
                folder, lock, own.writer, buffer._store, buffer, flush_seconds, own.before_rows
            )
        except BaseException:
            lock.release()
            raise

    def describe(self) -> None:
        """Passes on the buffer's spaces, transforms and provenance."""
        if (buffer := self._buffer()) is not None:
            with buffer._store.lock:
                if not self._streamer.closed:
                    self._describer.describe(description_of(buffer, "stream"))

    @property
    def closed(self) -> bool:
        return self._streamer.closed

    def flush(self) -> None:
        """Returns when every step so far is on disk."""
        self._streamer.flush()

    def close(self) -> None:
        """Flushes, and frees the folder for another writer."""
        self._streamer.close()


def stream_to_part(buffer: ReplayBuffer, part: Location, lock: Lock, flush_seconds: float) -> None:
    """From now on, writes what the buffer records to a claimed part of a shared dataset."""
    from gymreplay._datasets.folder import writing
    from gymreplay._datasets.parts import PartWriter
    from gymreplay._datasets.streaming import Streamer

    with writing(part.parent):
        writer = PartWriter(part)
    buffer._stream = Streamer(part.parent, lock, writer, buffer._store, buffer, flush_seconds)


def description_of(buffer: ReplayBuffer, kind: str) -> Description:
    from gymreplay._datasets.description import TOTALS, Description, stamped

    store, provenance = buffer._store, stamped(buffer._provenance)
    # Kept by the buffer, so that every later description gives the same time.
    buffer._provenance["created"] = provenance["created"]
    return Description(
        kind,
        layout=store.layout,
        found=tuple(buffer._found),
        settings=buffer._settings(),
        provenance=provenance,
        totals={key: int(store.pool.counts[key]) for key in TOTALS if kind == "save"},
    )
