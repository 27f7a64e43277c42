"""npz files, read and written a few rows at a time. Pickled arrays are refused."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from gymreplay._datasets.save_state import read_header
from gymreplay._store.rows import Array
from gymreplay.formats._arrays import Chunked, Columns
from gymreplay.formats._size_guard import SizeBudget, check_members


class _Member:
    """One array of an npz file. It supports only `[start:stop]` and `[()]`."""

    def __init__(self, name: str, file: IO[bytes], stored: int, budget: SizeBudget) -> None:
        self.shape, self._is_fortran, self.dtype = read_header(file)
        budget.admit(name, self.shape, self.dtype.itemsize, stored)
        self._name, self._file, self._origin = name, file, file.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._whole: Array | None = None
        self._last_row = b""

    def __getitem__(self, index: slice | tuple[()]) -> Array:
        if self.dtype.hasobject:
            raise ValueError(f"{self._name} is a pickle, which is never loaded; save plain arrays")
        if self._is_fortran or not isinstance(index, slice):
            if self._whole is None:
                data = self._read(0, math.prod(self.shape) * self.dtype.itemsize)
                self._whole = data.reshape(self.shape, order="F" if self._is_fortran else "C")
            return np.asarray(self._whole[index])
        start, stop, _ = index.indices(self.shape[0])
        data = self._read(start * self._row_bytes, (stop - start) * self._row_bytes)
        return data.reshape(stop - start, *self.shape[1:])

    def _read(self, offset: int, size: int) -> Array:
        # Chunks overlap by a row, and seeking backwards in a zip decompresses it from the start.
        if size and self._origin + offset == self._file.tell() - len(self._last_row):
            data = self._last_row + self._file.read(size - len(self._last_row))
        else:
            self._file.seek(self._origin + offset)
            data = self._file.read(size)
        if len(data) != size:
            raise ValueError(f"{self._name} is cut short of its shape {self.shape}")
        self._last_row = data[len(data) - self._row_bytes :]
        return np.frombuffer(data, self.dtype)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Columns]:
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as files:
        check_members(archive.infolist())
        arrays: Columns = {}
        budget = SizeBudget(path.stat().st_size)
        for entry in archive.infolist():
            if entry.filename.endswith(".npy"):
                name, file = entry.filename.removesuffix(".npy"), archive.open(entry)
                arrays[name] = _Member(name, files.enter_context(file), entry.compress_size, budget)
        yield arrays


def write_npz(path: Path, arrays: Mapping[str, Chunked]) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, (shape, dtype, chunks) in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(file, header)
                for chunk in chunks:
                    file.write(chunk.tobytes())
