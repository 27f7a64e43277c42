"""Keeps dataset.json in step with the one buffer that writes a dataset."""

import dataclasses

from gymreplay._datasets.directory import remove_unlisted_parts
from gymreplay._datasets.filesystem.files import remove, writing
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.manifest import Manifest, next_part
from gymreplay._datasets.ownership import ManifestFile
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.save_state import STATE_FILE
from gymreplay._store.layout import Layout


class ManifestWriter:
    """Opens a locked folder's last part as `writer`, or makes its first."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self._folder = folder
        self._written: Manifest | None = None
        self._manifest = manifest
        with writing(folder):
            self._file = ManifestFile(folder)
            if not manifest.parts:
                self._file.write(manifest)
            remove_unlisted_parts(folder, manifest)
            if manifest.parts:
                self.writer = PartWriter(folder / manifest.parts[-1])
            else:
                part = next_part(folder)
                self.writer = PartWriter.create(folder / part)
                self._manifest = dataclasses.replace(manifest, parts=(part,))
        # A save, or a stream with rows, stays as it is until a step is added to it.
        self._untouched = (
            manifest.kind == "save" or len(manifest.parts) > 1 or not self.writer.is_empty
        )
        self.describe(self._manifest)

    def describe(self, given: Manifest) -> None:
        """Takes on the spaces, transforms, settings and provenance of `given`."""
        self._manifest = dataclasses.replace(
            self._manifest, schema=given.schema, settings=given.settings
        )
        if not self._untouched:
            self._write()

    def before_rows(self, layout: Layout) -> None:
        """Rows may land only under a description that has their spaces, and is not a save's."""
        if self._written is self._manifest and self._manifest.schema.layout is layout:
            return
        schema = dataclasses.replace(self._manifest.schema, layout=layout)
        self._manifest = dataclasses.replace(
            self._manifest, kind="stream", state=None, totals={}, schema=schema
        )
        self._write()
        self._untouched = False
        with writing(self._folder):
            self._file.require_own()
        remove(self._folder / self._manifest.parts[-1] / STATE_FILE)

    def _write(self) -> None:
        if self._manifest != self._written:
            with writing(self._folder):
                self._file.write(self._manifest)
        self._written = self._manifest
