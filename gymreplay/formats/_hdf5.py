"""HDF5 files, read without following them to any other file."""

from pathlib import Path
from typing import Any

from gymreplay._extras import require
from gymreplay.formats._files import check_size

_DEEPEST = 32  # Hard links can make a loop.


def open_hdf5(path: Path, mode: str = "r") -> Any:
    return require("h5py", "hdf5").File(path, mode)


def member(group: Any, name: str) -> Any:
    """A group or an array that lies in this file."""
    h5py = require("h5py", "hdf5")
    link = group.get(name, getlink=True)
    if link is None:
        raise KeyError(name)
    if not isinstance(link, h5py.HardLink):
        raise ValueError(f"{name} is a link, which is never followed; copy its data into the file")
    found = group[name]
    if isinstance(found, h5py.Dataset):
        if found.is_virtual or found.external:
            raise ValueError(f"{name} lies in another file; copy its data into this one")
        check_size(name, found.shape or (), found.dtype.itemsize, found.id.get_storage_size())
    return found


def arrays_in(group: Any, depth: int = 0) -> dict[str, Any]:
    """Every array under a group by its path, unread."""
    if depth > _DEEPEST:
        raise ValueError(f"its groups nest more than {_DEEPEST} deep")
    arrays = {}
    for name in group:
        found = member(group, name)
        if hasattr(found, "keys"):
            inner = arrays_in(found, depth + 1)
            arrays.update({f"{name}/{path}": array for path, array in inner.items()})
        elif getattr(found, "shape", None) is not None:
            arrays[name] = found
    return arrays
