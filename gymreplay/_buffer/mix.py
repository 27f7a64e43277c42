"""Batches that are drawn from several buffers at once."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gymreplay._buffer.buffer import ReplayBuffer
from gymreplay._buffer.core import core_of
from gymreplay._buffer.indexing import rewrite_extras
from gymreplay._buffer.writers.env_writer import named_values
from gymreplay._checks import check_float, check_int
from gymreplay._errors import InvalidInput, NotEnoughData
from gymreplay._kernels.random import Seeds
from gymreplay._legacy import PublicClass
from gymreplay._sampling import Batch, View
from gymreplay._sampling.batch_ops import join_batches
from gymreplay._sampling.keys import (
    as_keys,
    by_source,
    checked_keys,
    checked_priorities,
    key_bound,
    pool_keys,
    pooled_bound,
)
from gymreplay._sampling.prefetch import BatchStream, stream_of
from gymreplay._sampling.view import checked_view
from gymreplay._store.rows import Bools, Ints
from gymreplay._store.values import as_array, host_array
from gymreplay._transforms import Transform


class Mix(PublicClass):
    """Samples several buffers in fixed shares, such as an expert's and an agent's.

    A batch has the first buffer's items first, and a field `source`: each item's index in
    `buffers`. Its keys belong to the mix, whose updates reach the buffer that they came from.

    Args:
        buffers: Their batches must have the same shapes and device. Kept as `buffers`.
        shares: One for each, in any unit; by default equal. Where a batch does not divide
            exactly, counts are rounded at random, so that the shares hold on average.
        seed: Seeds that rounding. Each buffer draws its items with its own seed.
    """

    def __init__(
        self,
        buffers: Sequence[ReplayBuffer],
        shares: Sequence[float] | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        is_list = isinstance(buffers, list | tuple) and len(buffers) > 0
        if not is_list or not all(isinstance(buffer, ReplayBuffer) for buffer in buffers):
            raise InvalidInput(f"Mix takes a list of ReplayBuffers, not {buffers!r:.80}")
        self.buffers = tuple(buffers)
        self.shares = [1.0] * len(buffers) if shares is None else shares
        self._seeds = Seeds(None if seed is None else check_int("seed", seed, least=0))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_random" in state:  # Pickled by the first release, which held a NumPy generator.
            self._seeds = Seeds(int(vars(self).pop("_random").integers(2**63)))

    @property
    def shares(self) -> Sequence[float]:
        """They add up to 1. Assign to this to change them."""
        return self._shares

    @shares.setter
    def shares(self, shares: Sequence[float]) -> None:
        given = [
            check_float("a share", share, 0, 1e100)
            for share in np.atleast_1d(host_array(shares)).tolist()
        ]
        if len(given) != len(self.buffers) or not any(given):
            raise InvalidInput(f"give {len(self.buffers)} shares, not all 0; these are {given}")
        self._shares = tuple(share / math.fsum(given) for share in given)

    def __len__(self) -> int:
        """The steps that its buffers hold."""
        return sum(map(len, self.buffers))

    def sample(
        self,
        n: int,
        view: View | None = None,
        *,
        replace: bool = True,
        transforms: Sequence[Transform] | None = None,
    ) -> Batch:
        """`n` items, each buffer's through its own view unless `view` is given."""
        parts, shares = {}, self._shares
        views = [buffer.view if view is None else checked_view(view) for buffer in self.buffers]
        if len({(type(one), getattr(one, "time_major", False)) for one in views}) > 1:
            raise InvalidInput(f"the buffers' views differ ({views}); give `sample` one view")
        for source, count in enumerate(self._counts(check_int("n", n))):
            try:
                if count:
                    buffer = self.buffers[source]
                    parts[source] = buffer.sample(
                        count, view, replace=replace, transforms=transforms
                    )
            except NotEnoughData as error:
                raise NotEnoughData(f"in buffer {source} of the mix, {error}") from None
        has_priorities = any(
            core_of(b).sampler.priority and b.view == v
            for b, v in zip(self.buffers, views, strict=True)
        )
        for source, batch in parts.items():
            batch.source = batch.key.new_full((len(batch),), source)
            pool_keys(batch, source, len(self.buffers))
            if has_priorities:
                if not hasattr(batch, "probability"):
                    uniform = 1 / self.buffers[source].count(view)
                    batch.probability = batch.weight.new_full((len(batch),), uniform)
                batch.probability = batch.probability * shares[source]
        return join_batches(list(parts.values()), getattr(views[0], "time_major", False))

    def stream(self, n: int, view: View | None = None, prefetch: int = 2) -> BatchStream:
        """An endless iterator of `sample(n, view)`, as `ReplayBuffer.stream` is."""
        chosen = None if view is None else checked_view(view)
        devices = [buffer.device for buffer in self.buffers]  # Decides each "auto" on this thread.
        return stream_of(self.sample, n, chosen, prefetch, devices[0])

    def update_priorities(self, key: Any, priority: Any) -> None:
        """Set priorities by the keys of a mixed batch. Buffers without priorities are skipped.

        If any key or priority is refused, no buffer changes.
        """
        if not any(core_of(buffer).sampler.priority for buffer in self.buffers):
            raise InvalidInput("no buffer of this mix has priorities; give one gr.Prioritized()")
        keys, values = checked_priorities(key, priority, self._key_bound)
        parts = list(self._by_source(keys))
        for buffer, _, own_keys in parts:
            core = core_of(buffer)
            core.store.read(checked_keys, core.store, own_keys)
            if core.sampler.priorities is not None:
                core.store.read(core.sampler.priorities.check, own_keys)
        for buffer, is_own, own_keys in parts:
            if core_of(buffer).sampler.priority:
                buffer.update_priorities(own_keys, values[is_own])

    def update(self, key: Any, extras: Mapping[str, Any]) -> None:
        """Rewrite numeric extras by the keys of a mixed batch, or raise and change no buffer."""
        keys = as_keys(key, self._key_bound)
        arrays = {name: as_array(name, values) for name, values in named_values(extras)}
        for name, array in arrays.items():
            if array.shape[: keys.ndim] != keys.shape:
                raise InvalidInput(
                    f"{name} has the shape {array.shape}; start it with {keys.shape}"
                )
        parts = [
            (buffer, own_keys, {name: array[is_own] for name, array in arrays.items()})
            for buffer, is_own, own_keys in self._by_source(keys)
        ]
        for buffer, own_keys, own_extras in parts:
            store = core_of(buffer).store
            checked = store.read(checked_keys, store, own_keys)
            store.read(functools.partial(rewrite_extras, dry_run=True), store, checked, own_extras)
        for buffer, own_keys, own_extras in parts:
            buffer.update(own_keys, own_extras)

    def _counts(self, n: int) -> list[int]:
        """Systematic sampling: each count is its share of `n`, rounded up or down."""
        offset = self._seeds.generator().random() * 0.999_999
        bounds = np.round(np.cumsum([0, *self._shares]) * n, 9) + offset
        counts: list[int] = np.diff(np.floor(bounds).astype(np.int64)).tolist()
        return counts

    def _key_bound(self) -> int:
        return pooled_bound(len(self.buffers), lambda: key_bound(core_of(self.buffers[0]).store))

    def _by_source(self, keys: Ints) -> Iterator[tuple[ReplayBuffer, Bools, Ints]]:
        for source, is_own, own_keys in by_source(keys, len(self.buffers)):
            if len(own_keys):
                yield self.buffers[source], is_own, own_keys
