"""Drawing a view's items, uniformly or by priority, and reading them as a batch."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput, NotEnoughData
from gymreplay._kernels.random import Seeds
from gymreplay._sampling import Batch, View
from gymreplay._sampling.device_transfer import DeviceTransfer, delivered
from gymreplay._sampling.index import Index, Indexes
from gymreplay._sampling.keys import (
    checked_keys,
    checked_ranks,
    key_bound,
    keyed_priorities,
    require_items,
)
from gymreplay._sampling.priorities import Priorities, Prioritized
from gymreplay._sampling.reader import Reader
from gymreplay._store.device import resolve_device
from gymreplay._store.extras import WEIGHT
from gymreplay._store.rows import Array, Ints, Rows
from gymreplay._store.snapshot import restore, snapshot
from gymreplay._store.store import Store
from gymreplay._transforms.chain import Transforms, has_absorbing

_MOST_READERS = 16


class Sampler:
    """Reads a store through views. It applies the `found` transforms, then the buffer's `own`.

    Call it through the store's `read` or `change`, except for `count` and `one_pass`.
    """

    def __init__(
        self,
        store: Store,
        view: View,
        own: Transforms,
        priority: Prioritized | None,
        dtype: str | None,
        seeds: Seeds,
    ) -> None:
        self.store, self.view, self.own, self.seeds = store, view, own, seeds
        self.device, self.dtype = store.storage.device, dtype
        self.priority, self.beta = priority, priority.beta if priority else 0.0
        self.priorities: Priorities | None = None
        self.found: Transforms = ()
        self.indexes = Indexes(store)
        self._readers: dict[Transforms | None, Reader] = {}
        self._stays_on_host = False
        self.set_found(())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def set_found(self, found: Transforms) -> None:
        self.found = found
        self._readers.clear()
        rule, old = self.view._rule(has_absorbing((*found, *self.own))), self.priorities
        if self.priority is not None and (old is None or old.index.rule != rule):
            self.priorities = Priorities(self.store, rule, self.priority)
            self.store.listeners.append(self.priorities)
            if old is not None:
                self.priorities.restore(old.state())
                self.store.listeners.remove(old)

    def stay_on_host(self) -> None:
        """Stop moving batches to the device. For a process that must not touch it."""
        if not self._stays_on_host:
            self._stays_on_host = True
            self._readers.clear()

    def index(self, view: View) -> Index:
        return self.indexes.get(view._rule(has_absorbing((*self.found, *self.own))))

    def count(self, view: View) -> int:
        return self.store.read(lambda: self.index(view).count)

    def population(self, view: View, transforms: Transforms | None) -> tuple[int, int | None]:
        """The view's items; and if it does not draw them uniformly, the groups that it draws."""
        reader = self.reader(view, transforms)
        index = self.indexes.get(view._rule(reader.absorbing))
        return index.count, view._choices(reader, index)

    def sample(self, count: int, view: View, replace: bool, transforms: Transforms | None) -> Batch:
        reader = self._readers.get(transforms) or self.reader(view, transforms)
        if self.priorities is not None and (view is self.view or view == self.view):
            return _on_device(reader, self._by_priority(self.priorities, reader, count, replace))
        index = self.indexes.get(view._rule(reader.absorbing))
        if index.count < (1 if replace else count):
            raise self._too_few(view, index.count, count)
        batch = view._read(reader, view._draw(reader, index, count, replace))
        return batch if reader.transfer.on_host else _on_device(reader, batch)  # Saves a call.

    def _by_priority(
        self, priorities: Priorities, reader: Reader, count: int, replace: bool
    ) -> Batch:
        view, index = self.view, priorities.index
        if view._rule(reader.absorbing) != index.rule:
            raise InvalidInput(
                "transforms= adds or drops Absorbing, which changes the items that have "
                "priorities; give Absorbing to the constructor and keep it"
            )
        if index.count < (1 if replace else count):
            raise self._too_few(view, index.count, count)
        keys = priorities.draw(count, replace, self.seeds)
        probability, importance = priorities.weigh(keys, self.beta, reader.float_dtype)
        batch = view._read(reader, keys)
        batch.probability = reader.tensor(probability)
        weight = reader.tensor(importance)
        batch.weight = batch.weight * weight if WEIGHT in reader.sparse.columns else weight
        return batch

    def update_priorities(self, key: object, priority: object) -> None:
        if self.priorities is None:
            raise no_priorities()
        keys, values = keyed_priorities(key, priority, lambda: key_bound(self.store))
        self.priorities.update(keys, values)

    def get(self, key: object, view: View, transforms: Transforms | None) -> Batch:
        reader = self.reader(view, transforms)
        keys = checked_keys(self.store, key).reshape(-1)
        require_items(self.store, self.indexes.get(view._rule(reader.absorbing)), view, keys)
        return _on_device(reader, view._read(reader, keys))

    def at_ranks(self, indices: Any, view: View) -> Batch:
        index = self.index(view)
        keys = index.keys_at(checked_ranks(indices, index.count))
        reader = self.reader(view, None)
        return _on_device(reader, view._read(reader, keys))

    def one_pass(self, size: int, view: View, shuffle: bool) -> Iterator[Batch]:
        """One epoch over the current items. Those evicted before their turn are left out."""
        keys = self.store.read(self._all_keys, size, view, shuffle)
        parts = (keys[start : start + size] for start in range(0, len(keys), size))
        batches = (self.store.read(self._still_held, part, view) for part in parts)
        return (batch for batch in batches if batch is not None)

    def _all_keys(self, size: int, view: View, shuffle: bool) -> Ints:
        index = self.index(view)
        if not index.count:
            raise self._too_few(view, 0, size)
        keys = index.keys_at(np.arange(index.count, dtype=np.int64))
        if shuffle:
            self.seeds.generator().shuffle(keys)
        return keys

    def _still_held(self, keys: Ints, view: View) -> Batch | None:
        held = keys[self.index(view).has(keys)]
        reader = self.reader(view, None)
        return _on_device(reader, view._read(reader, held)) if len(held) else None

    def state(self) -> dict[str, Array]:
        """Everything but the rows that determines the next draws."""
        state = snapshot(self.store) | {"random": np.array([self.seeds.state])}
        if self.priorities is None:
            del state["blocks"], state["free"]
            return state
        return state | self.priorities.state()

    def restore(self, state: Mapping[str, Array], chunks: Iterable[Rows]) -> None:
        priorities = self.priorities if "priority_keys" in state else None
        # A much smaller buffer would touch the memory of every saved slot on its way through.
        has_room = len(state.get("priority_keys", ())) <= 2 * (self.store.capacity or math.inf)
        restore(self.store, state, chunks, same_slots=priorities is not None and has_room)
        if priorities is not None:
            priorities.restore(state)
        if "random" in state:
            self.seeds.state = int(state["random"][0]) % 2**63

    def reader(self, view: View, transforms: Transforms | None) -> Reader:
        if self.store.layout is None:
            raise self._too_few(view, 0, 1)
        if transforms not in self._readers:
            if len(self._readers) == _MOST_READERS:
                self._readers.clear()
            chain = (*self.found, *(self.own if transforms is None else transforms))
            device = (
                resolve_device("cpu") if self._stays_on_host else self.store.storage.torch_device
            )
            transfer = DeviceTransfer(device, self.dtype)
            self._readers[transforms] = Reader(self.indexes, chain, transfer, self.seeds)
        return self._readers[transforms]

    def _too_few(self, view: View, items: int, wanted: int) -> NotEnoughData:
        stats = self.store.stats()
        held = f", and the buffer holds {stats.steps} steps and {stats.episodes} finished episodes"
        return too_few(view, items, wanted, f"{held}; record more first")


def _on_device(reader: Reader, batch: Batch) -> Batch:
    return batch if reader.transfer.on_host else delivered(batch, reader.transfer.device)


def too_few(view: View, items: int, wanted: int, if_none: str) -> NotEnoughData:
    """`if_none` is appended to the message when the view has no items at all."""
    if items:
        return NotEnoughData(
            f"{wanted} different items were asked for, but {view} has {items}; "
            "record more, or sample with replace=True"
        )
    return NotEnoughData(
        f"{type(view).__name__} has no items yet: it needs {view._needs()}{if_none}"
    )


def no_priorities() -> InvalidInput:
    return InvalidInput("this buffer has no priorities; make it with priority=gr.Prioritized()")
