"""Keeps dataset.json in step with the one buffer that writes a dataset."""

import dataclasses

from gymreplay._datasets.claims import remove_unlisted_parts
from gymreplay._datasets.description import Description, next_part
from gymreplay._datasets.folder import remove, writing
from gymreplay._datasets.ownership import DescriptionWriter
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.state import STATE_FILE
from gymreplay._locations.locations import Location
from gymreplay._store.layout import Layout


class Describer:
    """Opens a locked folder's last part as `writer`, or makes its first."""

    def __init__(self, folder: Location, description: Description) -> None:
        self._folder = folder
        self._written: Description | None = None
        self._description = description
        with writing(folder):
            self._file = DescriptionWriter(folder)
            if not description.parts:
                self._file.write(description)
            remove_unlisted_parts(folder, description)
            if description.parts:
                self.writer = PartWriter(folder / description.parts[-1])
            else:
                part = next_part(folder)
                self.writer = PartWriter.create(folder / part)
                self._description = dataclasses.replace(description, parts=(part,))
        # A save, or a stream with rows, stays as it is until a step is added to it.
        self._untouched = (
            description.kind == "save" or len(description.parts) > 1 or not self.writer.is_empty
        )
        self.describe(self._description)

    def describe(self, given: Description) -> None:
        """Takes on the spaces, transforms, settings and provenance of `given`."""
        self._description = dataclasses.replace(
            self._description, schema=given.schema, settings=given.settings
        )
        if not self._untouched:
            self._write()

    def before_rows(self, layout: Layout) -> None:
        """Rows may land only under a description that has their spaces, and is not a save's."""
        if self._written is self._description and self._description.schema.layout is layout:
            return
        schema = dataclasses.replace(self._description.schema, layout=layout)
        self._description = dataclasses.replace(
            self._description, kind="stream", state=None, totals={}, schema=schema
        )
        self._write()
        self._untouched = False
        with writing(self._folder):
            self._file.require_own()
        remove(self._folder / self._description.parts[-1] / STATE_FILE)

    def _write(self) -> None:
        if self._description != self._written:
            with writing(self._folder):
                self._file.write(self._description)
        self._written = self._description
