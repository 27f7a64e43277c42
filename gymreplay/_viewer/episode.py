"""One episode of a dataset. Its frames are read from disk a stretch at a time."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from gymreplay._datasets.filesystem.files import Damaged
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.parquet.segments import read_headers
from gymreplay._datasets.parts import read_part
from gymreplay._datasets.reader import Dataset
from gymreplay._store.layout import Leaf
from gymreplay._store.rows import SPENT, START, Array, Ints, Rows, join_sparse, selected
from gymreplay._transforms import Stack
from gymreplay._transforms.chain import BoundTransform, bind, history_needed
from gymreplay._transforms.stack import join_frames


class Episode:
    """T+1 observations, numbered from 0 by their *place*, and the steps between them.

    `headers[place]` has the observation's `step`, and the `reward` and `flags` of the step that led
    to it. `acts[place]` says whether a step leaves it; that step is in the next place's row.
    """

    def __init__(self, dataset: Dataset, part: Location, lane: int, span: range) -> None:
        assert dataset.layout is not None
        self._dataset = dataset
        self.layout, self.found = dataset.layout, dataset.found
        self._part, self._segments, self._lane = part, dataset.parts[part], lane
        self._changes = list(bind(self.layout.obs, self.found))
        headers, numbers = [], []
        start = span.start
        for rows in read_part(part, self._segments, read_headers, span):
            own = np.flatnonzero(rows.records["lane"] == lane)
            headers.append(rows.records[own])
            numbers.append(start + own)
            start += len(rows)
        everything, self._row_numbers = np.concatenate(headers), np.concatenate(numbers)
        places = np.arange(len(everything))
        opened = np.maximum.accumulate(np.where(everything["flags"] & START, places, 0))
        self._ages = places - opened
        # Rows before the last spent one are there only for stacks.
        self._hidden = int(np.flatnonzero(everything["flags"] & SPENT).max(initial=0))
        self.headers: Array = everything[self._hidden :]
        self.acts = np.append(self.headers["flags"][1:] & START == 0, False)

    def __len__(self) -> int:
        return len(self.headers)

    @cached_property
    def sparse_columns(self) -> list[str]:
        """The names of text leaves and extras."""
        return [column.name for column in self._dataset.sparse_columns(self._part)]

    def scan(
        self, places: range, leaves: Sequence[Leaf], sparse: Collection[str] = ()
    ) -> Iterator[tuple[int, Rows]]:
        """The rows at these places in bounded groups, each with the count of those before it."""
        first, last = self._row_numbers[[places[0] + self._hidden, places[-1] + self._hidden]]
        read, count = partial(read_headers, leaves=leaves, sparse=sparse), 0
        for rows in read_part(self._part, self._segments, read, range(int(first), int(last) + 1)):
            own = selected(rows, rows.records["lane"] == self._lane)
            yield count, own
            count += len(own)
        if count != len(places):
            raise Damaged(f"{self._part} changed while it was being read; open it again")

    def read(self, places: range, leaves: Sequence[Leaf], sparse: Collection[str] = ()) -> Rows:
        """The rows at these places, with only these leaves and loose columns."""
        groups = list(self.scan(places, leaves, sparse))
        records = np.concatenate([rows.records for _, rows in groups])
        try:
            return Rows(records, join_sparse([(start, rows.sparse) for start, rows in groups]))
        except ValueError as error:
            raise Damaged(
                f"{self._part} is damaged (an extra changes its shape); restore it from a copy of "
                "the dataset"
            ) from error

    def seen(self, leaf: Leaf, places: range) -> Array:
        """What the agent saw of a fixed leaf: its values after the transforms that were found."""
        chain = [change.transform for change in self.chain(leaf)]
        history = history_needed(chain)
        earliest = max(places.start - history, -self._hidden)
        values: Array = self.read(range(earliest, places.stop), [leaf]).records[leaf.name]
        ages = self._ages[earliest + self._hidden : places.stop + self._hidden]
        for bound in self.chain(leaf):
            transform = bound.transform
            if isinstance(transform, Stack):
                # Only the stacks that are shown, or that a later stack is made of.
                history -= transform.size - 1
                unused = max(places.start - history - earliest, 0)
                values = _stacked(transform, values, ages, unused)
                earliest, ages = earliest + unused, ages[unused:]
            else:
                values = bound.apply(values, seed=places.start)
        return values[places.start - earliest :]

    def chain(self, leaf: Leaf) -> list[BoundTransform]:
        """What the found transforms do to this leaf."""
        return [change for change in self._changes if change.before.name == leaf.name]


def _stacked(stack: Stack, values: Array, ages: Ints, start: int) -> Array:
    """The stacks from `start` on."""
    ages = ages[start:]
    back = np.arange(stack.size - 1, -1, -1)
    places = np.arange(start, len(values))[:, None] - np.minimum(back, ages[:, None])
    frames = values[np.maximum(places, 0)]
    if stack.padding == "zero":
        frames[back > ages[:, None]] = 0
    joined: Array = join_frames(stack, frames, 1)
    return joined
