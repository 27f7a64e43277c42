"""Saving a buffer, and streaming it to a dataset. Import it on use: pyarrow is slow to load."""

import dataclasses
import warnings

from gymreplay._buffer.core import BufferCore
from gymreplay._buffer.filling import fill_as_written
from gymreplay._datasets import Dataset, holds_dataset
from gymreplay._datasets.describing import Describer
from gymreplay._datasets.description import Description
from gymreplay._datasets.folder import writing
from gymreplay._datasets.lock import Lock
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.saving import write_save
from gymreplay._datasets.streaming import Streamer, claim_for_stream
from gymreplay._locations.locations import Location, LocationLike, as_location


def save(core: BufferCore, path: LocationLike) -> None:
    """Write all that the buffer holds, in place of any earlier save in that folder."""
    if core.store.is_interrupted and not core.store.must_defer:
        _write(core, path)  # The interrupted call only reads, so this need not wait for it.
    else:
        core.store.persist(lambda: _write(core, path))


def save_now(core: BufferCore, path: LocationLike) -> None:
    """As `save`, but never deferred, for a caller that reads the files next."""
    core.store.read(_write, core, path)


def _write(core: BufferCore, path: LocationLike) -> None:
    write_save(as_location(path), core.description("save"), core.store.export(), core.state())


def stream_to(core: BufferCore, path: LocationLike, flush_seconds: float) -> None:
    """Load what the dataset at `path` holds, and from now on append every new step to it."""
    folder = as_location(path)
    lock = claim_for_stream(folder)
    try:
        is_new = not holds_dataset(folder)
        describer = Describer(
            folder, core.description("stream") if is_new else _resume(core, folder)
        )
        writer = describer.writer
        core.stream = Streamer(folder, lock, writer, core.store, core, flush_seconds, describer)
    except BaseException:
        lock.release()
        raise


def _resume(core: BufferCore, folder: Location) -> Description:
    dataset = Dataset(folder)
    fill_as_written(core, dataset, keep_random=True)
    core.store.cut_all()
    if dataset.kind == "stream" and dataset.rows and core.sampler.priority:
        warnings.warn(
            f"{folder} holds steps but no priorities, so they all start afresh; to keep "
            "priorities over a restart, call save() with another folder and gr.load that",
            stacklevel=4,
        )
    held = dataset.description
    return dataclasses.replace(core.description(held.kind), parts=held.parts, state=held.state)


def stream_to_part(core: BufferCore, part: Location, lock: Lock, flush_seconds: float) -> None:
    """From now on, append every new step to a claimed part of a shared dataset."""
    with writing(part.parent):
        writer = PartWriter(part)
    core.stream = Streamer(part.parent, lock, writer, core.store, core, flush_seconds)
