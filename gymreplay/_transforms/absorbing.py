"""The absorbing state of Discriminator-Actor-Critic, marked by an indicator dimension."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from gymnasium import spaces

from gymreplay._checks import set_fields
from gymreplay._store.addressing import ABSORBED
from gymreplay._store.layout import Leaf, Space
from gymreplay._store.rows import Array, Ints
from gymreplay._transforms.transform import (
    Keys,
    ObservationTransform,
    Read,
    ReadContext,
    Seed,
    Values,
    checked_keys,
    fill_where,
)


@dataclass(frozen=True)
class Absorbing(ObservationTransform):
    """Appends an indicator, 0, to a vector observation. The absorbing state is [0, ..., 0, 1].

    In `Transitions` a terminated episode then leads to that state, and gains one item that stays
    there, as Discriminator-Actor-Critic needs.

    Args:
        keys: Which keys of a Dict observation; by default every vector.
    """

    _: KW_ONLY
    keys: Keys = None

    _needs = "a Box with one axis"

    def __post_init__(self) -> None:
        set_fields(self, keys=checked_keys(self.keys))

    def _apply(self, vectors: Values, seed: Seed = 0) -> Values:
        """Append a zero."""
        shape = (*vectors.shape[:-1], vectors.shape[-1] + 1)
        if isinstance(vectors, np.ndarray):
            array = np.zeros(shape, vectors.dtype)
            array[..., :-1] = vectors
            return array
        tensor = vectors.new_zeros(shape)
        tensor[..., :-1] = vectors
        return tensor

    def _undo(self, vectors: Array) -> Array:
        """Drop the indicator."""
        return vectors[..., :-1]

    def _accepts(self, leaf: Leaf) -> bool:
        return isinstance(leaf.space, spaces.Box) and len(leaf.shape) == 1

    def _leaf_space(self, leaf: Leaf) -> Space:
        assert isinstance(leaf.space, spaces.Box)
        low, high = (np.asarray(self._apply(bound)) for bound in (leaf.space.low, leaf.space.high))
        high[-1] = 1
        return spaces.Box(low, high, dtype=leaf.dtype.type)

    def _reader(self, inner: Read, leaf: Leaf, context: ReadContext) -> Read:
        def read(rows: Ints, batch_axis: int) -> Values:
            vectors = self._apply(inner(rows, batch_axis))
            fill_where(vectors[..., -1], rows == ABSORBED, 1)
            return vectors

        return read
