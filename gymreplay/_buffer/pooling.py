"""Keys of several buffers in one batch. Their lanes take turns, so that no two share a key."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gymreplay._buffer.keys import keyed_priorities
from gymreplay._checks import real
from gymreplay._errors import InvalidInput
from gymreplay._store.grid import POSITION_BITS
from gymreplay._store.rows import Array, Bools, Ints
from gymreplay._views import Batch
from gymreplay._views.priorities import HIGHEST_PRIORITY

_POSITION = (1 << POSITION_BITS) - 1


def pool_keys(batch: Batch, source: int, sources: int) -> None:
    """Rewrites the keys of one source's batch."""
    for name in ("key", "keys"):
        if (keys := getattr(batch, name, None)) is not None:
            lanes = (keys >> POSITION_BITS) * sources + source
            setattr(batch, name, (lanes << POSITION_BITS | keys & _POSITION).where(keys >= 0, keys))


def pooled_bound(sources: int, of_first: Callable[[], int]) -> int:
    """A bound on pooled keys that is good for telling whether they fit a narrow dtype."""
    return of_first() if sources == 1 else sources << POSITION_BITS


def by_source(keys: Ints, sources: int) -> Iterator[tuple[int, Bools, Ints]]:
    """Each source, which of the pooled keys are its own, and those keys as it knows them."""
    if keys.min(initial=0) < -1:
        raise InvalidInput(f"the key {keys.min()} is not from this buffer")
    lanes, owners = np.divmod(keys >> POSITION_BITS, sources)
    own_keys = np.asarray(lanes << POSITION_BITS | keys & _POSITION)
    for source in range(sources):
        is_own = (owners == source) & (keys >= 0)
        yield source, is_own, own_keys[is_own]


def checked_priorities(key: Any, priority: Any, bound: Callable[[], int]) -> tuple[Ints, Array]:
    """As `keyed_priorities`, with the values checked before any source changes."""
    keys, values = keyed_priorities(key, priority, bound)
    for extreme in (values.min(initial=0), values.max(initial=0)):
        real("a priority", float(extreme), 0, HIGHEST_PRIORITY)
    return keys, values
