"""Extras as the `infos` of Minari and D4RL: an array for each name.

As in Gymnasium's vector envs, `_name` is the mask of a value that only some rows have.
"""

from typing import NamedTuple

import numpy as np

from gymreplay._store.rows import Array, Ints, Sparse, objects
from gymreplay._store.values import NUMERIC_KINDS
from gymreplay.formats._arrays import Columns, LazyArray

INFOS = "infos/"


class Info(NamedTuple):
    """The column of one extra, and its mask if it has one."""

    values: LazyArray
    mask: LazyArray | None = None

    def at(self, rows: Ints) -> Sparse:
        """The values of these ascending rows, indexed by position in `rows`."""
        span, inside = slice(int(rows[0]), int(rows[-1]) + 1), rows - rows[0]
        present = np.ones(len(rows), bool) if self.mask is None else self.mask[span][inside]
        values = np.asarray(self.values[span])[inside[present]]
        if values.dtype.kind in NUMERIC_KINDS:
            values = values.astype(values.dtype.newbyteorder("="), copy=False)
        else:
            values = objects([as_text(value) for value in values])
        return Sparse(np.flatnonzero(present), values)


def as_text(value: object) -> str:
    if not isinstance(value, str | bytes):
        raise ValueError(f"{value!r:.60} is not text")
    return value.decode() if isinstance(value, bytes) else str(value)


def mask_name(name: str) -> str:
    groups, slash, last = name.rpartition("/")
    return f"{groups}{slash}_{last}"


def read_infos(columns: Columns) -> tuple[dict[str, Info], set[str]]:
    """The columns that can be extras, each with its mask, and the names of the rest."""
    usable = {name: column for name, column in columns.items() if _is_usable(column)}
    infos = {}
    for name, column in usable.items():
        mask = usable.get(mask_name(name))
        is_mask = mask is not None and mask.dtype == bool and mask.shape == column.shape[:1]
        infos[name] = Info(column, mask if is_mask else None)
    for name in [name for name, info in infos.items() if info.mask is not None]:
        infos.pop(mask_name(name), None)
    return infos, columns.keys() - usable.keys()


def _is_usable(column: LazyArray) -> bool:
    if column.dtype.kind in NUMERIC_KINDS:
        return bool(column.shape and column.dtype.itemsize <= 8)
    is_series = len(column.shape) == 1 and column.shape[0] > 0
    return is_series and isinstance(column[0:1][0], str | bytes)


def can_write(name: str, values: Array) -> bool:
    """Whether HDF5 holds these values under this name."""
    if {"", "."} & set(name.split("/")):
        return False
    return not values.dtype.hasobject or all(
        isinstance(value, str) and "\0" not in value for value in values
    )


def without_none(values: Array) -> Array:
    """Replace missing text with "", since HDF5 has no None."""
    return objects([text or "" for text in values]) if values.dtype.hasobject else values
