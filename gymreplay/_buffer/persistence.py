"""A buffer's ways to and from disk. Datasets are imported on use, since pyarrow is slow to load."""

from __future__ import annotations

import dataclasses
import os
import weakref
from typing import TYPE_CHECKING, Any

from gymreplay._errors import DatasetError

if TYPE_CHECKING:
    from gymreplay._buffer.buffer import ReplayBuffer
    from gymreplay._datasets import Dataset
    from gymreplay._datasets.description import Description


def save(buffer: ReplayBuffer, path: str | os.PathLike[str]) -> None:
    """Writes all that the buffer holds, in place of any earlier save in that folder."""
    from gymreplay._datasets.folder import as_folder
    from gymreplay._datasets.saving import write_save

    folder, store = as_folder(path), buffer._store
    with store.lock:
        store.commit()
        write_save(folder, _describe(buffer, "save"), store.export(), buffer._state())


def load(source: str | os.PathLike[str], /, view: Any = None, **arguments: Any) -> ReplayBuffer:
    """Opens a dataset as a buffer.

    `view` and the other arguments of `ReplayBuffer` default to those of the buffer that wrote it,
    but for `device` and `storage`. A save comes back as it was: its capacity, keys and random
    state. A streamed dataset gets room for all of its steps, and its unfinished episodes are cut.
    """
    from gymreplay._buffer.buffer import ReplayBuffer
    from gymreplay._datasets import Dataset, holds_dataset
    from gymreplay._datasets.folder import as_folder
    from gymreplay._datasets.streaming import close_abandoned

    close_abandoned()
    dataset = Dataset(source)
    settings: dict[str, Any] = {"capacity": None, **dataset.settings}
    if dataset.kind == "stream":
        settings |= {"capacity": None, "max_episodes": None}
    if view is not None:
        settings["view"] = view
    settings |= arguments

    if settings.get("path") is not None:
        target = as_folder(settings["path"])
        if target == dataset.path:
            return ReplayBuffer(**settings)
        if holds_dataset(target):
            raise DatasetError(
                f"{target} holds another dataset; give a new folder as path, or load both "
                "and extend() one with the other"
            )
    buffer = ReplayBuffer(**settings)
    try:
        _fill(buffer, dataset, keep_random=settings.get("seed") is None)
    except BaseException:
        buffer.close()
        raise
    return buffer


class Stream:
    """Writes all that a buffer records to a dataset, after loading what that already holds."""

    def __init__(
        self, buffer: ReplayBuffer, path: str | os.PathLike[str], flush_seconds: float
    ) -> None:
        from gymreplay._datasets import Dataset, holds_dataset
        from gymreplay._datasets.folder import as_folder
        from gymreplay._datasets.streaming import Streamer, claim_for_stream

        # Weak, so that a buffer that is dropped gives back its memory and its folder.
        self._buffer = weakref.ref(buffer)
        folder = as_folder(path)
        lock = claim_for_stream(folder)
        try:
            if holds_dataset(folder):
                dataset = Dataset(folder)
                _fill(buffer, dataset, keep_random=True)
                buffer._store.cut_all()
                description = dataclasses.replace(
                    _describe(buffer, dataset.kind),
                    parts=dataset.description.parts,
                    state=dataset.description.state,
                )
            else:
                description = _describe(buffer, "stream")
            self._streamer = Streamer(
                folder, lock, description, buffer._store, buffer, flush_seconds
            )
        except BaseException:
            lock.release()
            raise

    def describe(self) -> None:
        """Passes on the buffer's spaces, transforms and provenance."""
        if (buffer := self._buffer()) is not None:
            self._streamer.describe(_describe(buffer, "stream"))

    def flush(self) -> None:
        """Returns when every step so far is on disk."""
        self._streamer.flush()

    def close(self) -> None:
        """Flushes, and frees the folder for another writer."""
        self._streamer.close()


def _describe(buffer: ReplayBuffer, kind: str) -> Description:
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


def _fill(buffer: ReplayBuffer, dataset: Dataset, *, keep_random: bool) -> None:
    """Puts a dataset in an empty buffer."""
    buffer._provenance = {**buffer._provenance, **dataset.provenance}
    if dataset.layout is not None:
        buffer._adopt(dataset.layout, dataset.found)
    try:
        if dataset.kind == "save":
            state = dataset.state()
            if not keep_random:
                state = {key: state[key] for key in state if not key.startswith("random")}
            buffer._restore(state, dataset.read())
        else:
            for rows in dataset.read():
                buffer._store.append(rows)
            buffer._store.cut_all()
    except DatasetError:
        raise
    except (ArithmeticError, LookupError, ValueError) as error:
        raise DatasetError(f"{dataset.path} cannot be loaded: {error}") from error
