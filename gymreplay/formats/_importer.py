"""The way into a buffer for steps that come in bulk."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymreplay._buffer.buffer import ReplayBuffer
from gymreplay._buffer.core import core_of
from gymreplay._buffer.writers.row_builder import Steps, build_rows
from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Layout
from gymreplay._store.rows import (
    GAP,
    Sparse,
)
from gymreplay._transforms import Transform

ORIGIN = "converted_from"  # The provenance's key for what a source said about itself.


@dataclass(frozen=True)
class Importer:
    """Appends to the first lane of a buffer."""

    buffer: ReplayBuffer
    layout: Layout

    def append(self, steps: Steps) -> None:
        store = core_of(self.buffer).store
        rows = build_rows(store, self.layout, steps)
        if len(rows) and not len(self.buffer):
            rows.records["flags"][0] |= GAP
        store.change(lambda: store.append(rows, copy=False))

    def refusal_of(self, name: str, extra: Sparse) -> InvalidInput | None:
        """Why `append` would refuse these values of an extra, if it would."""
        store = core_of(self.buffer).store
        try:
            store.change(store.sparse.admit, {name: extra})
        except InvalidInput as error:
            return error
        return None

    def cut(self) -> None:
        """End the episode that is running, if one is."""
        core_of(self.buffer).store.cut_all()


@contextlib.contextmanager
def filling(
    arguments: Mapping[str, Any],
    layout: Layout,
    found: Sequence[Transform],
    provenance: Mapping[str, Any],
) -> Iterator[Importer]:
    """A new buffer. Spaces among its arguments take the place of those in `layout`."""
    settings: dict[str, Any] = {"capacity": None, **arguments}
    buffer = ReplayBuffer(**settings)
    try:
        if buffer.stats.total_steps:
            from gymreplay._datasets.filesystem.locations import without_secrets

            raise InvalidInput(
                f"{without_secrets(arguments['path'])} already holds steps; give a new path, or "
                "read the source without one and extend() that dataset's buffer with it"
            )
        core = core_of(buffer)
        layout = core.schema.layout or layout
        core.adopt(layout, tuple(found))
        core.note(provenance)
        yield Importer(buffer, layout)
        buffer.flush()
    except BaseException:
        buffer.close()
        raise
