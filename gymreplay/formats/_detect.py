"""Which format a source is in, by what it holds rather than by its name."""

import zipfile

from gymreplay._errors import DatasetError
from gymreplay.formats._files import Location, as_path, reading
from gymreplay.formats._minari_files import data_folder, datasets_root
from gymreplay.formats._transitions import is_torch_file

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def detect(source: Location) -> str:
    from gymreplay._datasets import Dataset, holds_dataset
    from gymreplay._locations.locations import as_location, is_uri
    from gymreplay._locations.remote import RemotePath

    if is_uri(source) and isinstance(as_location(source), RemotePath):
        Dataset(source)  # Only ours are read from a URI. This says what is wrong with any other.
        return "gymreplay"
    path = as_path(source)
    if path.is_dir() and holds_dataset(path):
        return "gymreplay"
    if data_folder(source) is not None:
        return "minari"
    if not path.exists():
        raise DatasetError(
            f"{source} does not exist, here or as a Minari id under {datasets_root()}; "
            "check the path"
        )
    if path.is_file():
        with reading(path, "a dataset"), path.open("rb") as file:
            if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                return "d4rl"
            if is_torch_file(path):
                return "transitions"
            if zipfile.is_zipfile(file):
                with zipfile.ZipFile(file) as archive:
                    names = {name.removesuffix(".npy").split("/")[0] for name in archive.namelist()}
                if "nonterminal" in names:
                    return "planet"
                if "states" in names:
                    return "transitions"
    raise DatasetError(
        f"{source} is in no known format, or is cut short; give a gymreplay or Minari folder, "
        "a D4RL HDF5 file, a planet .npz file, or transitions as .npz or .pt"
    )
