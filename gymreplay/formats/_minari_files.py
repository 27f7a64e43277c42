"""Minari's folders, read as plain arrays.

Minari's own loader follows HDF5 links, and makes the dataset's env if a space is missing.
"""

import io
import json
import os
import re
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gymreplay._extras import require
from gymreplay._store.layout import Leaf
from gymreplay._store.rows import Array
from gymreplay.formats._files import Location, as_path
from gymreplay.formats._hdf5 import arrays_in, member, open_hdf5

METADATA = "metadata.json"
# The metadata's list of infos that belong to steps, whose first entry is only there to make T+1.
STEP_INFOS = "gymreplay_step_infos"
DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


class Episode(NamedTuple):
    """Columns by their paths, such as "observations/image", and what its reset was given."""

    columns: dict[str, Any]
    seed: Any
    options: Any


def datasets_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def data_folder(source: Location) -> Path | None:
    """The `data` folder of the dataset at a path, or else of the local one with this id."""
    path = as_path(source)
    folders = [path / "data", path]
    if not path.exists() and DATASET_ID.fullmatch(path.as_posix()):
        folders = [datasets_root() / path / "data"]
    return next((folder for folder in folders if (folder / METADATA).is_file()), None)


def episodes(folder: Path, metadata: Mapping[str, Any]) -> Generator[Episode, None, None]:
    form, numbers = metadata.get("data_format", "hdf5"), range(metadata["total_episodes"])
    if form not in ("hdf5", "arrow", "parquet"):
        raise ValueError(f"its data_format is {form!r}, not hdf5, arrow or parquet")
    if form != "hdf5":
        yield from (_arrow_episode(folder / str(number), form) for number in numbers)
    elif numbers:
        with open_hdf5(folder / "main_data.hdf5") as file:
            yield from (_hdf5_episode(member(file, f"episode_{number}")) for number in numbers)


def _hdf5_episode(group: Any) -> Episode:
    options: dict[str, Any] = {}
    for name in group.attrs:
        if name.startswith("options/"):
            *parents, last = name.split("/")[1:]
            place = options
            for parent in parents:
                place = place.setdefault(parent, {})
            place[last] = group.attrs[name]
    # Tuples are named as in Arrow.
    columns = {
        re.sub(r"/_index_(?=\d+(/|$))", "/", path): array
        for path, array in arrays_in(group).items()
    }
    return Episode(columns, group.attrs.get("seed"), options)


def _arrow_episode(folder: Path, form: str) -> Episode:
    import pyarrow.dataset

    parts = [str(path) for path in sorted(folder.glob(f"part-*.{form}"))]
    if not parts:
        raise ValueError(f"episode {folder.name} is missing")
    table = pyarrow.dataset.dataset(parts, format=form).to_table()
    columns: dict[str, Any] = {}
    for field in table.schema:
        values = table[field.name].combine_chunks()
        is_padded = field.name not in ("observations", "infos")
        columns.update(_arrow_columns(field.name, field, values[:-1] if is_padded else values))
    described = json.loads((folder / METADATA).read_bytes())
    return Episode(columns, described.get("seed"), described.get("options"))


def _arrow_columns(path: str, field: Any, values: Any) -> Iterator[tuple[str, Array]]:
    import pyarrow as pa

    if pa.types.is_struct(field.type):
        for place, inner in enumerate(field.type):
            yield from _arrow_columns(f"{path}/{inner.name}", inner, values.field(place))
    elif pa.types.is_fixed_size_list(field.type):
        listed = (field.metadata or {}).get(b"shape", b"-1")
        shape = [int(length) for length in listed.split(b",") if length]
        yield path, values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), *shape)
    else:
        yield path, values.to_numpy(zero_copy_only=False)


def is_jpeg(leaf: Leaf, column: Any) -> bool:
    """Whether a column holds a string of bytes for each image, rather than its pixels."""
    if leaf.dtype != np.uint8 or len(leaf.shape) < 2:
        return False
    row = tuple(column.shape[1:])
    is_bytes = len(row) == 1 and row != (np.prod(leaf.shape),)
    return bool(column.dtype.hasobject or is_bytes)


def decode_jpeg(leaf: Leaf, encoded: Array) -> Array:
    """With Pillow, as Minari does, since decoders round differently."""
    frames = np.empty((len(encoded), *leaf.shape), np.uint8)
    for place, data in enumerate(encoded):
        with require("PIL.Image", "minari").open(io.BytesIO(data), formats=["JPEG"]) as image:
            if (image.height, image.width) != leaf.shape[:2]:
                raise ValueError(f"an image of {leaf.name} is {image.size}, unlike its space")
            frames[place] = np.asarray(image)
    return frames
