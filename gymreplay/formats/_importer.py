"""Filling a new buffer with batches of `Steps`. Every importer ends here."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymreplay._buffer.buffer import ReplayBuffer
from gymreplay._buffer.core import core_of
from gymreplay._buffer.writers.row_builder import Steps, build_rows
from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Layout
from gymreplay._store.rows import GAP, Sparse
from gymreplay._store.store import Store
from gymreplay._transforms import Transform

ORIGIN = "converted_from"  # The provenance key for the source's own metadata.


@dataclass(frozen=True)
class Importer:
    """Appends to the first lane of a buffer."""

    buffer: ReplayBuffer
    store: Store
    layout: Layout

    def append(self, steps: Steps) -> None:
        rows = build_rows(self.store, self.layout, steps)
        if len(rows) and not len(self.buffer):
            rows.records["flags"][0] |= GAP
        self.store.change(lambda: self.store.append(rows, copy=False))

    def accepts(self, name: str, extra: Sparse) -> bool:
        """Whether `append` would accept these values of an extra."""
        try:
            self.store.change(self.store.sparse.admit, {name: extra})
        except InvalidInput:
            return False
        return True


@contextlib.contextmanager
def importing(
    arguments: Mapping[str, object],
    layout: Layout,
    found: Sequence[Transform],
    provenance: Mapping[str, object],
) -> Iterator[Importer]:
    """Create a buffer, and close it on failure. Spaces in `arguments` override `layout`."""
    settings: dict[str, Any] = {"capacity": None, **arguments}
    buffer = ReplayBuffer(**settings)
    try:
        if buffer.stats.total_steps:
            from gymreplay._datasets.filesystem.locations import without_secrets

            raise InvalidInput(
                f"{without_secrets(settings['path'])} already holds steps; give a new path, or "
                "read the source without one and extend() that dataset's buffer with it"
            )
        core = core_of(buffer)
        layout = core.schema.layout or layout
        core.adopt(layout, tuple(found))
        core.note(provenance)
        yield Importer(buffer, core.store, layout)
        buffer.flush()
    except BaseException:
        buffer.close()
        raise
