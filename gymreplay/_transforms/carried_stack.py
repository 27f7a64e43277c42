"""A frame stack that the env does not clear at every reset, as after a lost life in EnvPool.

An episode's first stack then shows frames from before the episode. They are stored with its first
row, in the column OLDER_FRAMES, so the episode stays exact when it is filtered, copied or outlives
the one before it. An episode without them is padded as by any `Stack`.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from gymreplay._errors import DatasetError
from gymreplay._store.addressing import BLOCK_BITS, IN_BLOCK
from gymreplay._store.device import upload
from gymreplay._store.layout import Leaf
from gymreplay._store.rows import OLDER_FRAMES, Array, Bools, Ints
from gymreplay._transforms.stack import Stack, StackCheck, is_padded
from gymreplay._transforms.transform import Read, ReadContext, Values


@dataclass(frozen=True)
class CarriedStack(Stack):
    """Only a recorder finds it, and only on an observation that is one array of bytes."""

    _needs = "a single uint8 array, stacked on its first axis"

    def _accepts(self, leaf: Leaf) -> bool:
        return not leaf.path and leaf.dtype == np.uint8 and self.axis != "last"

    def _reader(self, inner: Read, leaf: Leaf, context: ReadContext) -> Read:
        padded = super()._reader(inner, leaf, context)
        pool, sparse = context.store.pool, context.store.sparse

        def read(rows: Ints, batch_axis: int) -> Values:
            stacks, ages = padded(rows, batch_axis), pool.header("age", rows)
            is_early = (rows >= 0) & (ages < self.size - 1)
            if OLDER_FRAMES not in sparse.columns or not is_early.any():
                return stacks
            rows, ages = rows[is_early], ages[is_early]
            keys = pool.table.block_keys[rows >> BLOCK_BITS] | (rows & IN_BLOCK)
            stored = sparse.columns[OLDER_FRAMES].gather(pool.rows_of(keys - ages))
            places = np.argwhere(is_early).tolist()
            for place, age, packed in zip(places, ages.tolist(), stored, strict=True):
                if packed is not None:
                    restore_older_frames(self, stacks[tuple(place)], age, packed)
            return stacks

        return read


class CarriedStackCheck(StackCheck):
    """Accepts any first stack, since its older frames are stored."""

    def _check_padding(self, stacked: Array, mask: Bools | None) -> None:
        self._remember(self._bytes(stacked), mask)


def pack_older_frames(stack: Stack, first: Array) -> bytes | None:
    """What to store with an episode's `first` stack; None if it is padded."""
    if is_padded(stack, first[np.newaxis]):
        return None
    return zlib.compress(first[: len(first) - len(first) // stack.size].tobytes(), 1)


def restore_older_frames(stack: Stack, stacked: Values, age: int, packed: bytes) -> None:
    """Overwrite the padding of one stack, which is `age` steps into its episode."""
    planes = len(stacked) // stack.size  # Of one frame.
    shape = (len(stacked) - planes, *stacked.shape[1:])
    try:
        data = zlib.decompressobj().decompress(packed, int(np.prod(shape)) + 1)
        older = np.frombuffer(data, np.uint8).reshape(shape)[age * planes :]
    except (TypeError, ValueError, zlib.error) as error:
        raise DatasetError(
            f"the column {OLDER_FRAMES!r} is damaged ({error}); load a copy of the dataset"
        ) from error
    if isinstance(stacked, np.ndarray):
        stacked[: len(older)] = older
    else:
        stacked[: len(older)] = upload(stacked.device, older.copy())
