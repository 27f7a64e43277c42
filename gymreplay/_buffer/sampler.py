"""From a request for items to a batch: count, draw, read."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gymreplay._buffer.stored import checked_keys, checked_ranks
from gymreplay._errors import InvalidInput, NotEnoughData
from gymreplay._kernels.random import Seeds
from gymreplay._store.rows import Ints
from gymreplay._store.store import Store
from gymreplay._transforms import Transform
from gymreplay._views import Batch, View
from gymreplay._views.delivery import Delivery
from gymreplay._views.index import Index, Indexes
from gymreplay._views.reader import Reader, has_absorbing

Transforms = tuple[Transform, ...]

_MOST_READERS = 16


class Sampler:
    """Reads a store through views. `found` are the recorder's transforms, `own` the buffer's."""

    def __init__(
        self, store: Store, own: Transforms, device: Any, dtype: str | None, seeds: Seeds
    ) -> None:
        self.store, self.own, self.seeds = store, own, seeds
        self.device, self.dtype = device, dtype
        self.found: Transforms = ()
        self.indexes = Indexes(store)
        self._readers: dict[Transforms | None, Reader] = {}
        self._worker_seed: int | None = None

    def set_found(self, found: Transforms) -> None:
        self.found = found
        self._readers.clear()

    def index(self, view: View) -> Index:
        """The view's index, up to date. Hold the lock."""
        self.store.commit()
        return self.indexes.get(view._rule(has_absorbing((*self.found, *self.own))))

    def sample(self, count: int, view: View, replace: bool, transforms: Transforms | None) -> Batch:
        with self.store.lock:
            self.store.commit()
            reader = self._readers.get(transforms) or self._reader(view, transforms)
            index = self.indexes.get(view._rule(reader.absorbing))
            if index.count < (1 if replace else count):
                raise self._too_few(view, index.count, count)
            return view._read(reader, view._draw(reader, index, count, replace))

    def get(self, key: Any, view: View, transforms: Transforms | None) -> Batch:
        with self.store.lock:
            self.store.commit()
            reader = self._reader(view, transforms)
            keys = checked_keys(self.store, key).reshape(-1)
            missing = keys[~self.indexes.get(view._rule(reader.absorbing)).has(keys)]
            if len(missing):
                raise InvalidInput(
                    f"no item of {view} starts at the key {missing[0]}: it was evicted, "
                    "or it is another view's"
                )
            return view._read(reader, keys)

    def at_ranks(self, indices: Any, view: View) -> Batch:
        with self.store.lock:
            self._differ_by_worker()
            index = self.index(view)
            keys = index.keys_at(checked_ranks(indices, index.count))
            return view._read(self._reader(view, None), keys)

    def one_pass(self, size: int, view: View, shuffle: bool) -> Iterator[Batch]:
        """The items that there are now. Those evicted before their turn are left out."""
        with self.store.lock:
            index = self.index(view)
            if not index.count:
                raise self._too_few(view, 0, size)
            keys = index.keys_at(np.arange(index.count))
            if shuffle:
                self.seeds.generator().shuffle(keys)
        return self._batches_of(keys, size, view)

    def _batches_of(self, keys: Ints, size: int, view: View) -> Iterator[Batch]:
        for start in range(0, len(keys), size):
            with self.store.lock:
                chosen = keys[start : start + size]
                chosen = chosen[self.index(view).has(chosen)]
                if not len(chosen):
                    continue
                batch = view._read(self._reader(view, None), chosen)
            yield batch

    def _reader(self, view: View, transforms: Transforms | None) -> Reader:
        if self.store.layout is None:
            raise self._too_few(view, 0, 1)
        if transforms not in self._readers:
            if len(self._readers) == _MOST_READERS:
                self._readers.clear()
            chain = (*self.found, *(self.own if transforms is None else transforms))
            delivery = Delivery(self.device, self.dtype)
            self._readers[transforms] = Reader(self.indexes, chain, delivery, self.seeds)
        return self._readers[transforms]

    def _differ_by_worker(self) -> None:
        """A DataLoader's workers start as copies, and would all add the same noise each epoch."""
        loading = sys.modules.get("torch.utils.data")
        worker = loading.get_worker_info() if loading else None
        if worker is not None and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            self.seeds.state ^= Seeds(worker.seed).state

    def _too_few(self, view: View, items: int, wanted: int) -> NotEnoughData:
        if items:
            return NotEnoughData(
                f"{wanted} different items were asked for, but {view} has {items}; "
                "record more, or sample with replace=True"
            )
        stats = self.store.stats()
        return NotEnoughData(
            f"{type(view).__name__} has no items yet: it needs {view._needs()}, and the buffer "
            f"holds {stats.steps} steps and {stats.episodes} finished episodes; record more first"
        )
