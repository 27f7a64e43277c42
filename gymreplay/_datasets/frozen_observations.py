"""Which leaves of the observation never change, lane by lane, reading as little as it takes."""

import json
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from gymreplay._datasets import json_codec
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.parquet.segments import read_headers
from gymreplay._datasets.parts import read_part
from gymreplay._datasets.reader import Dataset
from gymreplay._images import is_picture
from gymreplay._store.layout import Leaf
from gymreplay._store.rows import Array, Ints, Rows


def frozen_leaves(dataset: Dataset, episodes: Array) -> dict[int, list[Leaf]]:
    """The leaves that never change, for each lane where that is all of them, or a picture.

    `episodes` is the dataset's `episode_table`.
    """
    assert dataset.layout is not None
    # The table runs by lane and then by age.
    spans: dict[int, range] = {}
    for lane, first, last in episodes[["lane", "first_row", "last_row"]].tolist():
        spans[lane] = range(spans[lane].start if lane in spans else first, last + 1)

    frozen = {}
    for part, (lanes, rows) in dataset.extents.items():
        own = {
            lane - lanes.start: range(span.start - rows.start, span.stop - rows.start)
            for lane, span in spans.items()
            if lane in lanes
        }
        for lane, leaves in _frozen_in_part(dataset, part, own):
            frozen[lanes[lane]] = leaves
    return dict(sorted(frozen.items()))


def _frozen_in_part(
    dataset: Dataset, part: Location, spans: dict[int, range]
) -> Iterator[tuple[int, list[Leaf]]]:
    """Reads from each lane's first row until it is seen to change, and skips the rows between."""
    assert dataset.layout is not None
    leaves = dataset.layout.obs.leaves
    pictures = {leaf for leaf in leaves if is_picture(leaf.shape, leaf.dtype)}
    read = partial(read_headers, leaves=leaves)
    waiting = sorted(spans, key=lambda lane: spans[lane].start, reverse=True)
    watched: dict[int, dict[Leaf, bytes | None]] = {}

    while waiting:
        row = spans[waiting[-1]].start
        for rows in read_part(part, dataset.parts[part], read, range(row, 2**62)):
            row += len(rows)
            while waiting and spans[waiting[-1]].start < row:
                watched[waiting.pop()] = dict.fromkeys(leaves)
            for lane, places in _places_by_lane(rows, list(watched)):
                still = watched[lane] = _unchanged(watched[lane], rows, places)
                if len(still) < len(leaves) and pictures.isdisjoint(still):
                    del watched[lane]
                elif spans[lane].stop <= row:
                    yield lane, list(watched.pop(lane))
            if not watched:
                break


def _places_by_lane(rows: Rows, lanes: Sequence[int]) -> Iterator[tuple[int, Ints]]:
    order = np.argsort(rows.records["lane"], kind="stable")
    ordered = rows.records["lane"][order]
    starts, stops = ordered.searchsorted(lanes), ordered.searchsorted(lanes, side="right")
    for lane, start, stop in zip(lanes, starts, stops, strict=True):
        if start < stop:
            yield lane, order[start:stop]


def _unchanged(
    firsts: dict[Leaf, bytes | None], rows: Rows, places: Ints
) -> dict[Leaf, bytes | None]:
    """Those leaves that have their first value at all these places too."""
    still: dict[Leaf, bytes | None] = {}
    for leaf, known in firsts.items():
        values = _spellings(leaf, rows, places)
        first = next(values) if known is None else known
        if all(value == first for value in values):
            still[leaf] = first
    return still


def _spellings(leaf: Leaf, rows: Rows, places: Ints) -> Iterator[bytes]:
    """Values as bytes, in which a NaN equals itself."""
    if leaf.fixed:
        values = rows.records[leaf.name]
        return (values[place].tobytes() for place in places)
    objects = rows.sparse[leaf.name].values[places]
    return (json.dumps(json_codec.encode(value)).encode() for value in objects)
