"""Minari's folders, read as plain arrays.

Minari's own loader is not used: it follows HDF5 links, and creates the env if a space is missing.
"""

import io
import json
import math
import os
import re
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gymreplay._datasets import limits
from gymreplay._datasets.filesystem.files import get
from gymreplay._datasets.json_codec import counted, numeric_dtype
from gymreplay._optional import require
from gymreplay._store.layout import Layout, Leaf
from gymreplay._store.rows import Array
from gymreplay.formats._arrays import Columns, LazyArray
from gymreplay.formats._arrow import read_columns
from gymreplay.formats._files import Location, as_path, require_file
from gymreplay.formats._hdf5 import Contents, open_hdf5

METADATA = "metadata.json"
# The metadata key that lists the infos of steps. Their first entry is padding, to make T+1.
STEP_INFOS = "gymreplay_step_infos"
DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


class Episode(NamedTuple):
    """An episode's arrays, and the arguments of its reset. Nothing is validated yet."""

    number: int
    columns: Columns
    seed: object
    options: object


def datasets_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def data_folder(source: Location) -> Path | None:
    """The `data` folder of the dataset at a path, or else of the local one with this id."""
    path = as_path(source)
    folders = [path / "data", path]
    if not path.exists() and DATASET_ID.fullmatch(path.as_posix()):
        folders = [datasets_root() / path / "data"]
    return next((folder for folder in folders if (folder / METADATA).is_file()), None)


def read_metadata(folder: Path) -> Any:
    return json.loads(get(require_file(folder / METADATA), limits.DOCUMENT_BYTES))


def read_layout(metadata: Mapping[str, Any]) -> Layout:
    described = [metadata["observation_space"], metadata["action_space"]]
    pending = list(described)
    for data in pending:
        limits.at_most(len(pending), limits.LEAVES, "spaces")
        data = json.loads(data) if isinstance(data, str) else data
        inner = data.get("subspaces", ())
        pending += inner.values() if isinstance(inner, dict) else inner
        numeric_dtype(data.get("dtype", "int64"))  # A text dtype could have any size.
        shape = data["n"] if data["type"] == "MultiBinary" else data.get("shape", [])
        limits.check_shape(tuple(map(counted, shape if isinstance(shape, list) else [shape])))
    observation, action = map(
        require("minari.serialization", "minari").deserialize_space, described
    )
    return Layout(observation, action)


def episodes(folder: Path, metadata: Mapping[str, Any]) -> Generator[Episode, None, None]:
    """The episodes that exist on disk, among the first `total_episodes`."""
    form, total = metadata.get("data_format", "hdf5"), counted(metadata["total_episodes"])
    if form not in ("hdf5", "arrow", "parquet"):
        raise ValueError(f"its data_format is {form!r}, not hdf5, arrow or parquet")
    if form != "hdf5":
        names = {part.parent.name for part in folder.glob(f"*/part-*.{form}")}
        yield from (_arrow_episode(folder, form, number) for number in _numbers(names, "", total))
    elif total:
        with open_hdf5(folder / "main_data.hdf5") as file:
            contents = Contents(file)
            for number in _numbers(file, "episode_", total):
                yield _hdf5_episode(contents, file, number)


def _numbers(names: Iterable[str], prefix: str, total: int) -> list[int]:
    matches = (re.fullmatch(rf"{prefix}(0|[1-9][0-9]{{0,17}})", name) for name in names)
    return sorted(int(match[1]) for match in matches if match and int(match[1]) < total)


def _hdf5_episode(contents: Contents, file: Any, number: int) -> Episode:
    group = contents.member(file, f"episode_{number}")
    options: dict[str, Any] = {}
    for name in group.attrs:
        if name.startswith("options/"):
            *parents, last = name.split("/")[1:]
            nested = options
            for parent in parents:
                nested = nested.setdefault(parent, {})
            nested[last] = group.attrs[name]
    # Tuples are named as in Arrow.
    columns = {
        re.sub(r"/_index_(?=\d+(/|$))", "/", path): array
        for path, array in contents.arrays_in(group).items()
    }
    return Episode(number, columns, group.attrs.get("seed"), options)


def _arrow_episode(folder: Path, form: str, number: int) -> Episode:
    folder /= str(number)
    described = read_metadata(folder) if (folder / METADATA).exists() else {}
    # The steps' columns are padded to the observations' length: normally by one row.
    steps = described.get("total_steps")
    stop = steps if isinstance(steps, int) and steps >= 0 else -1
    columns: Columns = {
        path: values if path.partition("/")[0] in ("observations", "infos") else values[:stop]
        for path, values in read_columns(sorted(folder.glob(f"part-*.{form}")), form).items()
    }
    return Episode(number, columns, described.get("seed"), described.get("options"))


def is_jpeg(leaf: Leaf, column: LazyArray) -> bool:
    """Whether a column holds a string of bytes for each image, rather than its pixels."""
    if leaf.dtype != np.uint8 or len(leaf.shape) < 2:
        return False
    row = column.shape[1:]
    is_bytes = len(row) == 1 and row != (math.prod(leaf.shape),)
    return bool(column.dtype.hasobject or is_bytes)


def decode_jpeg(leaf: Leaf, encoded: Array) -> Array:
    """Decode with Pillow, as Minari does, since decoders round differently."""
    pillow = require("PIL.Image", "minari")
    frames = np.empty((len(encoded), *leaf.shape), np.uint8)
    for index, data in enumerate(encoded):
        try:
            image = pillow.open(io.BytesIO(data), formats=["JPEG"])
        except pillow.DecompressionBombError as error:
            raise ValueError(f"an image of {leaf.name} is too large: {error}") from None
        with image:
            if (image.height, image.width) != leaf.shape[:2]:
                raise ValueError(f"an image of {leaf.name} is {image.size}, unlike its space")
            frames[index] = np.asarray(image)
    return frames
