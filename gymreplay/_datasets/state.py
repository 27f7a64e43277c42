"""A save's state.npz: what a buffer knows beside its rows."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gymreplay._datasets.folder import checksum, put, reading
from gymreplay._datasets.plain import numeric_dtype
from gymreplay._store.rows import Array

STATE_FILE = "state.npz"


def write_state(part: Path, state: Mapping[str, Array]) -> str:
    """Writes the file, and returns its checksum."""
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for name, array in state.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    put(part / STATE_FILE, output.getbuffer())
    return checksum(output.getbuffer())


def read_state(part: Path, sha256: str) -> dict[str, Array]:
    file = part / STATE_FILE
    with reading(file):
        data = file.read_bytes()
        if checksum(data) != sha256:
            raise ValueError("its checksum does not match")
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            state = {name: archive[name] for name in archive.files}
        for name, array in state.items():
            numeric_dtype(array.dtype.str)
            if array.ndim != 1:
                raise ValueError(f"{name} is not a flat array")
        return state
