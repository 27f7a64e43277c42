"""Formats with a row for each step: checking their columns, and turning rows into steps.

A column is anything with a `shape`, a `dtype` and slices, so that a file is read a chunk at a time.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np

from gymreplay._buffer.writers.row_builder import Steps
from gymreplay._datasets.limits import ELEMENTS
from gymreplay._errors import InvalidInput
from gymreplay._store.export import chunk_rows
from gymreplay._store.layout import Layout, Tree
from gymreplay._store.rows import Array, Bools, Ints
from gymreplay._store.values import NUMERIC_KINDS, guess_space, leaf_array
from gymreplay.formats._importer import Importer
from gymreplay.formats._infos import Info
from gymreplay.formats._notes import listed, note_count

Columns = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """`obs`, `action` and `next_obs` are columns, or dicts and tuples of them."""

    obs: Any
    action: Any
    reward: Array
    terminated: Bools
    truncated: Bools
    next_obs: Any = None
    extras: Mapping[str, Info] = field(default_factory=dict)
    ignored: Bools | None = None  # Rows that are no steps.
    has_gaps: bool = True  # If not, a row that does not follow on opens another episode.

    @property
    def is_step(self) -> Bools:
        return np.ones(len(self.reward), bool) if self.ignored is None else ~self.ignored

    def layout(self) -> Layout:
        """The widest spaces that have these shapes and dtypes."""
        obs, action = (
            guess_space(name, _no_rows(part), batched=True)
            for name, part in (("obs", self.obs), ("action", self.action))
        )
        return Layout(obs, action, declared=False)


def _no_rows(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _no_rows(member) for key, member in part.items()}
    if isinstance(part, tuple):
        return tuple(map(_no_rows, part))
    return np.zeros((0, *part.shape[1:]), part.dtype.newbyteorder("="))


def require_arrays(columns: Columns, *names: str) -> None:
    """Before any is taken, so that the error can say what the source does hold."""
    for name in names:
        if not under(columns, name):
            held = listed(path.partition("/")[0] for path in columns)
            raise ValueError(
                f"it has no array {name!r}, only {held or 'nothing'}; it needs {', '.join(names)}"
            )


def row_count(columns: Columns, name: str) -> int:
    """How many rows there are, by one column."""
    if name not in columns or not columns[name].shape:
        raise ValueError(f"it has no array {name!r} with a row for each step")
    return int(columns[name].shape[0])


def take(columns: Columns, name: str, count: int) -> Any:
    """Remove a column and give it, or give those under `name/` as a dict or a tuple."""
    if name not in columns:
        keys = {path[len(name) + 1 :].split("/")[0] for path in under(columns, name)}
        if not keys:
            raise ValueError(f"it has no array {name!r}")
        if keys == set(map(str, range(len(keys)))):
            return tuple(take(columns, f"{name}/{place}", count) for place in range(len(keys)))
        return {unquote(key): take(columns, f"{name}/{key}", count) for key in sorted(keys)}
    column = columns.pop(name)
    if column.dtype.hasobject:
        raise ValueError(f"{name} holds objects, and no pickle is loaded; save plain arrays")
    if column.dtype.kind not in NUMERIC_KINDS or tuple(column.shape[:1]) != (count,):
        raise ValueError(
            f"{name} must be {count:,} rows of numbers, not {column.dtype} {tuple(column.shape)}"
        )
    if np.prod(column.shape[1:], dtype=float) > ELEMENTS:
        raise ValueError(f"{name} has rows of the shape {column.shape[1:]}, which is too large")
    return column


def under(columns: Columns, name: str) -> list[str]:
    return [path for path in columns if path == name or path.startswith(f"{name}/")]


def take_scalars(columns: Columns, name: str, count: int) -> Any:
    """A column of the shape (N,) or (N, 1), unread."""
    row_count(columns, name)
    column = take(columns, name, count)
    if tuple(column.shape[1:]) not in ((), (1,)):
        raise ValueError(f"{name} must have one number a row, not the shape {tuple(column.shape)}")
    return column


def numbers(column: Any) -> Array:
    return np.asarray(column[0 : column.shape[0]]).reshape(-1)


def flags(name: str, column: Any) -> Bools:
    values = numbers(column)
    if len(wrong := np.flatnonzero((values != 0) & (values != 1))):
        raise ValueError(f"{name} must be 0 or 1, but row {wrong[0]} is {values[wrong[0]]}")
    return values.astype(bool)


def take_flags(columns: Columns, name: str, count: int) -> Bools:
    return flags(name, take_scalars(columns, name, count))


def take_whole_number(columns: Columns, name: str) -> int:
    column = columns.pop(name)
    is_number = column.dtype.kind in NUMERIC_KINDS and tuple(column.shape) in ((), (1,))
    if not is_number or (value := np.asarray(column[()]).item()) != int(value) or value < 0:
        raise ValueError(f"{name} must be one whole number of at least 0")
    return int(value)


def fill(importer: Importer, table: Table) -> None:
    """Store the table's steps, and say what had to be assumed."""
    if table.next_obs is None:
        table = _without_final_observations(table)
    gaps = 0
    for steps in _chunks(importer.layout, table, np.flatnonzero(table.is_step)):
        gaps += int((~steps.follows & ~steps.first).sum())
        if not table.has_gaps:
            steps = dataclasses.replace(steps, first=~steps.follows, step=np.zeros_like(steps.step))
        importer.append(steps)
    cause = "where the observation is not the next one of the row before"
    note_count(
        gaps,
        "row",
        f"found a gap before {{}}, {cause}; nothing reads across a gap, and `step` counts only "
        "the rows that are there"
        if table.has_gaps
        else f"began a new episode at {{}}, {cause}; the episode before reads truncated",
    )


def _without_final_observations(table: Table) -> Table:
    """Give up the last row of each episode that did not terminate, for its observation."""
    spent = table.truncated & ~table.terminated
    spent[-1:] = ~table.terminated[-1:]
    truncated = table.truncated.copy()
    truncated[:-1] |= spent[1:] & ~table.terminated[:-1]
    note_count(
        table.terminated.sum(),
        "terminated episode",
        "no final observation for {}: the last step is kept, and its own observation stands in",
    )
    note_count(
        spent.sum(),
        "truncated or unfinished episode",
        "no final observation for {}: the last row serves as one, so its action and reward are "
        "dropped and the step before it reads truncated",
    )
    return dataclasses.replace(table, truncated=truncated, ignored=spent)


def _chunks(layout: Layout, table: Table, places: Ints) -> Iterator[Steps]:
    first = np.roll((table.terminated | table.truncated)[places], 1)
    first[:1] = True
    ranks = np.arange(len(places), dtype=np.int64)
    step = ranks - np.maximum.accumulate(np.where(first, ranks, 0))
    size, count = chunk_rows(layout), len(table.reward)
    last_obs: list[Array] = []
    for start in range(0, count, size):
        stop = min(start + size, count)
        own = slice(*np.searchsorted(places, [start, stop]))
        rows, follows = places[own], ~first[own]
        if not len(rows):
            continue
        inside = rows - start
        if table.next_obs is None:
            frames = _read(layout.obs, table.obs, start, min(stop + 1, count))
            next_obs = [leaf[inside + ~table.terminated[rows]] for leaf in frames]
        else:
            frames = _read(layout.obs, table.obs, start, stop)
            next_obs = [leaf[inside] for leaf in _read(layout.obs, table.next_obs, start, stop)]
        obs = [leaf[inside] for leaf in frames]
        if table.next_obs is not None:
            for now, last, following in zip(obs, last_obs or obs, next_obs, strict=True):
                follows &= _same_rows(now, np.concatenate([last[-1:], following[:-1]]))
            last_obs = next_obs
        yield Steps(
            obs=obs,
            action=[leaf[inside] for leaf in _read(layout.action, table.action, start, stop)],
            reward=table.reward[rows],
            next_obs=next_obs,
            terminated=table.terminated[rows],
            truncated=table.truncated[rows],
            step=step[own],
            first=first[own],
            follows=follows,
            extras={name: info.at(rows) for name, info in table.extras.items()},
        )


def _read(tree: Tree, columns: Any, start: int, stop: int) -> list[Array]:
    leaves = []
    for leaf, column in zip(tree.leaves, tree.flatten(columns), strict=True):
        if tuple(column.shape[1:]) != leaf.shape:
            raise InvalidInput(
                f"{leaf.name} has the shape {leaf.shape}, but some of the source's rows for it "
                f"have the shape {tuple(column.shape[1:])}; give arrays and spaces that agree"
            )
        leaves.append(leaf_array(leaf, column[start:stop], stop - start))
    return leaves


def _same_rows(one: Array, other: Array) -> Bools:
    """By their bytes, so that NaN equals itself."""
    left, right = (
        np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8) for rows in (one, other)
    )
    return np.asarray((left == right).all(axis=1))
