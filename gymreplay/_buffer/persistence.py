"""A buffer's ways to and from disk. Datasets are imported on use, since pyarrow is slow to load."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from gymreplay._checks import choice
from gymreplay._errors import DatasetError, InvalidInput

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


def load(
    source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    /,
    view: Any = None,
    *,
    on_damage: Literal["raise", "skip"] = "raise",
    **arguments: Any,
) -> ReplayBuffer:
    """Opens a dataset, or several, as one buffer.

    `view` and the other arguments of `ReplayBuffer` default to those of the buffer that wrote it,
    but for `device` and `storage`. A save comes back as it was: its capacity, keys and random
    state. A streamed dataset gets room for all of its steps, and its unfinished episodes are cut.

    Several datasets get room for all their steps, each in lanes of its own, with the settings of
    the first. A damaged file raises a `DatasetError` that names it; with `on_damage="skip"` the
    rest is loaded, and a warning says what was lost.
    """
    from gymreplay._buffer import merging
    from gymreplay._buffer.buffer import ReplayBuffer
    from gymreplay._datasets import Dataset, holds_dataset
    from gymreplay._datasets.folder import as_folder
    from gymreplay._datasets.streaming import close_abandoned

    close_abandoned()
    choice("on_damage", on_damage, ("raise", "skip"))
    is_several = isinstance(source, Iterable) and not isinstance(source, str | bytes | os.PathLike)
    paths: Any = source if is_several else [source]
    inputs = [merging.open_input(path, skip_damage=on_damage == "skip") for path in paths]
    if not inputs:
        raise InvalidInput("load got no paths; give it at least one dataset's folder")
    merging.check_alike(inputs)
    first = inputs[0]
    is_as_written = not is_several and not first.damage

    settings: dict[str, Any] = {"capacity": None, **first.description.settings}
    if is_several or first.description.kind == "stream":
        settings |= {"capacity": None, "max_episodes": None}
    if view is not None:
        settings["view"] = view
    settings |= arguments

    if settings.get("path") is not None:
        target = as_folder(settings["path"])
        if target == first.path and is_as_written:
            return ReplayBuffer(**settings)
        if holds_dataset(target):
            raise DatasetError(
                f"{target} holds another dataset; give a new folder as path, or load both "
                "and extend() one with the other"
                if is_as_written
                else f"{target} already holds a dataset; give a new folder as path"
            )
    buffer = ReplayBuffer(**settings)
    try:
        if is_as_written:
            _fill(buffer, Dataset(first.path), keep_random=settings.get("seed") is None)
        else:
            merging.fill(buffer, inputs)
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
