"""Proportional prioritised experience replay (PER), over the items of any view."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gymreplay._checks import check_choice, check_float, set_fields
from gymreplay._errors import InvalidInput, NotEnoughData
from gymreplay._kernels import hot_kernel, inlined, kernel
from gymreplay._kernels.intrinsics import prefetch
from gymreplay._kernels.random import Seeds, random_fraction
from gymreplay._legacy import PublicClass
from gymreplay._sampling.index import Index, IndexArrays, ItemRule, is_item
from gymreplay._sampling.sum_tree import (
    SumTree,
    descend,
    make_tree,
    set_leaf,
    total,
    update_parents,
)
from gymreplay._store.addressing import (
    BLOCK,
    BLOCK_BITS,
    IN_BLOCK,
    POSITION_BITS,
    BlockTable,
    key_of,
    row_of,
)
from gymreplay._store.extras import PRIORITY
from gymreplay._store.pool import zero_padded
from gymreplay._store.rows import Array, Ints
from gymreplay._store.store import Store

# Far above any error, and low enough that no sum or ratio of masses overflows.
HIGHEST_PRIORITY = 1e100
_SEEN = np.dtype([("head", "i8"), ("scanned", "i8")])


@dataclass(frozen=True)
class Prioritized(PublicClass):
    """Draws item i with probability P(i) proportional to (priority + eps)^alpha.

    Args:
        alpha: From 0, uniform, to 1, in proportion.
        beta: The importance weight is P(i)^-beta, scaled. Anneal it through `buffer.beta`.
        eps: Keeps an item of priority 0 reachable.
        normalize: Weights are divided by the largest in the "batch" or in the "buffer".
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    normalize: Literal["batch", "buffer"] = "batch"

    def __post_init__(self) -> None:
        check_choice("normalize", self.normalize, ("batch", "buffer"))
        set_fields(
            self,
            alpha=check_float("alpha", self.alpha, 0, 2),
            beta=check_float("beta", self.beta, 0, 1),
            eps=check_float("eps", self.eps, 0, HIGHEST_PRIORITY),
        )


class Priorities:
    """A sum tree with each item's mass, (priority + eps)^alpha, updated at every commit."""

    def __init__(self, store: Store, rule: ItemRule, settings: Prioritized) -> None:
        self.settings, self.index = settings, Index(store, rule)
        self._store, self._pool = store, store.pool
        self.highest = 1.0
        self._tree = make_tree(0, settings.normalize == "buffer")
        self._seen = np.zeros(0, _SEEN)  # By lane: which rows the tree covers.
        self._blocks = np.zeros(0, np.int64)  # By slot: the block whose masses it has, plus one.
        self._scratch = np.empty(BLOCK, np.int64)
        # Recorded priorities that `follow` has read but not yet set, with their keys.
        self._recorded: list[tuple[Ints, Array]] = []
        self.follow(np.zeros(0, np.int64))

    def reserve(self) -> None:
        """Allocate for the pool's current size, so that `follow` need not."""
        table = self._pool.table
        self.index.reserve()
        if len(self._seen) < len(table.lanes):
            self._seen = zero_padded(self._seen, len(table.lanes))
        if len(self._blocks) < len(table.block_keys):
            masses = self._tree.sums[: len(self._blocks) * BLOCK]
            tree = make_tree(self._pool.allocated_rows, len(self._tree.least) > 0)
            rows = masses.nonzero()[0]
            _set_masses(tree, rows, masses[rows])
            self._tree, self._blocks = tree, zero_padded(self._blocks, len(table.block_keys))

    def follow(self, freed: Ints) -> None:
        """Safe to interrupt and run again."""
        index, table = self.index, self._pool.table
        if len(self._blocks) < len(table.block_keys) or len(self._seen) < len(table.lanes):
            self.reserve()
        index.follow()
        if given := self._store.sparse.columns.get(PRIORITY):
            # Kept on the object, since the kernel below forgets which items were new.
            new = self._unseen_keys()
            next_rows = self._pool.step_rows(new)[1]
            has_own = given.present(next_rows)
            priorities = given.gather(next_rows[has_own]).astype(np.float64)
            self._recorded.append((new[has_own], np.minimum(priorities, HIGHEST_PRIORITY)))
        mass = self._mass(self.highest)
        _follow(
            table, index.marks, self._tree, self._seen, self._blocks, freed, mass, self._scratch
        )
        while self._recorded:
            self.update(*self._recorded[0])
            del self._recorded[0]

    def _unseen_keys(self) -> Ints:
        """The items that are not in the tree yet."""
        index, heads = self.index, self._pool.heads
        starts = index.ranks_of(np.maximum(self._seen["scanned"], heads))
        counts = index.marks.lanes["end"] - starts
        offsets = np.repeat(starts - np.cumsum(counts) + counts, counts)
        return index.keys_at(offsets + np.arange(len(offsets)))

    def nbytes(self) -> int:
        trees = 2 if len(self._tree.least) else 1
        return self.index.nbytes() + trees * self._pool.used_rows * 8 * 8 // 7

    @property
    def total(self) -> float:
        return float(self._tree.sums[-1])

    @property
    def least(self) -> float:
        """The lowest mass above 0, if weights are normalised by the buffer."""
        return float(self._tree.least[-1]) if len(self._tree.least) else np.inf

    def _mass(self, priority: Any) -> Any:
        return (priority + self.settings.eps) ** self.settings.alpha

    def draw(self, count: int, replace: bool, seeds: Seeds) -> Ints:
        if self.total == 0:  # Every priority is 0, and so is eps.
            return self.index.draw(count, replace, seeds)
        keys = np.empty(count, np.int64)
        draw = _draw if replace else _draw_distinct
        found = draw(self._pool.table, self._tree, seeds.next(), np.empty(count), keys)
        if found < count:
            raise NotEnoughData(
                f"{count} different items were asked for, but only {found} have a priority above "
                "0; give eps a value above 0, or sample with replace=True"
            )
        return keys

    def weigh(self, keys: Ints, beta: float, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """The probabilities and the importance weights of these items."""
        exact = np.empty((2, len(keys)))
        _weigh(self._pool.table, self._tree, keys, self.index.count, beta, exact)
        results = exact.astype(dtype)
        return results[0], results[1]

    def update(self, keys: Ints, priorities: Array) -> None:
        """Both 1-D and contiguous, int64 and float64. Changes nothing if any of them is refused."""
        rows = np.empty(len(keys), np.int64)
        table, (alpha, eps) = self._pool.table, (self.settings.alpha, self.settings.eps)
        invalid, highest = _update(
            table, self.index.marks, self._tree, keys, priorities, alpha, eps, rows
        )
        if invalid >= 0 and not 0 <= priorities[invalid] <= HIGHEST_PRIORITY:
            raise InvalidInput(
                f"a priority must be from 0 to {HIGHEST_PRIORITY:g}, but the one at {invalid} is "
                f"{priorities[invalid]}; pass the absolute error, and check the loss for NaN"
            )
        if invalid >= 0:
            raise _no_item(keys[invalid])
        self.highest = max(self.highest, highest)

    def check(self, keys: Ints) -> None:
        """Raise if `update` would refuse any of these keys."""
        heads = self._pool.heads
        lanes = keys >> POSITION_BITS
        is_stale = (keys >= -1) & (lanes < len(heads)) & (keys < heads.take(lanes, mode="clip"))
        if len(refused := keys[~is_stale & ~self.index.has(keys)]):
            raise _no_item(refused[0])

    def is_indexed(self, keys: Ints) -> Array:
        """Whether the index has reached each key, so that it knows if an item starts there."""
        scanned, lanes = self.index.marks.lanes["scanned"], keys >> POSITION_BITS
        return np.asarray(keys < np.append(scanned, 0)[np.minimum(lanes, len(scanned))])

    def state(self) -> dict[str, Array]:
        keys = self.index.keys_at(np.arange(self.index.count))
        return {
            "priority_keys": keys,
            "priority_masses": self._tree.sums[self._pool.rows_of(keys)],
            "priority_settings": np.array([self.settings.alpha, self.settings.eps, self.highest]),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        """Load saved priorities, for the keys that still start an item."""
        keys, masses = state["priority_keys"], state["priority_masses"].astype(np.float64)
        alpha, eps, highest = state["priority_settings"].tolist()
        self.highest = check_float("the highest saved priority", highest, 0, HIGHEST_PRIORITY)
        if len(keys) != len(masses) or not ((masses >= 0) & (masses < 1e201)).all():
            raise InvalidInput("the saved priorities are damaged")
        if (alpha, eps) != (self.settings.alpha, self.settings.eps):
            with np.errstate(over="ignore"):
                exponent = 1 / check_float("the saved alpha", alpha, 0, 2) if alpha else 0
                priorities = masses**exponent - eps
            masses = self._mass(np.clip(np.nan_to_num(priorities), 0, HIGHEST_PRIORITY))
        is_ours = self.index.has(keys)
        _set_masses(self._tree, self._pool.rows_of(keys[is_ours]), masses[is_ours])


def _no_item(key: int) -> InvalidInput:
    return InvalidInput(
        f"the key {key} is no item of this buffer's own view; "
        "pass the `key` of a batch that `sample(n)` gave"
    )


@hot_kernel
def _follow(
    table: BlockTable,
    marks: IndexArrays,
    tree: SumTree,
    seen: Array,
    blocks: Ints,
    freed: Ints,
    mass: float,
    rows: Ints,
) -> None:
    """Clear the masses of evicted items, and give new ones `mass`. `rows` is scratch."""
    for slot in freed:
        if blocks[slot] != table.block_keys[slot] + 1:
            for place in range(BLOCK):
                rows[place] = (slot << BLOCK_BITS) + place
                set_leaf(tree, rows[place], 0.0)
            update_parents(tree, rows)
            blocks[slot] = table.block_keys[slot] + 1
    for number in range(len(seen)):
        lane, own, scanned = table.lanes[number], seen[number], marks.lanes[number].scanned
        evicted = max(own.head, lane.floor), min(lane.head, own.scanned)
        _set_items(table, marks, tree, blocks, *evicted, -1.0, rows)
        _set_items(table, marks, tree, blocks, max(own.scanned, lane.head), scanned, mass, rows)
        own.head, own.scanned = lane.head, scanned


@inlined
def _set_items(
    table: BlockTable,
    marks: IndexArrays,
    tree: SumTree,
    blocks: Ints,
    start: int,
    stop: int,
    mass: float,
    rows: Ints,
) -> None:
    """Give the items in a range of keys a mass. With a negative one, clear every row."""
    count = 0
    for key in range(start, stop):
        if mass < 0 or is_item(table, marks, key):
            rows[count] = row_of(table, key)
            set_leaf(tree, rows[count], max(mass, 0.0))
            blocks[rows[count] >> BLOCK_BITS] = (key & ~IN_BLOCK) + 1
            count += 1
        if count == len(rows) or key == stop - 1:
            update_parents(tree, rows[:count])
            count = 0


@kernel
def _set_masses(tree: SumTree, rows: Ints, masses: Array) -> None:
    for place, row in enumerate(rows):
        set_leaf(tree, row, masses[place])
    update_parents(tree, rows)


@hot_kernel
def _draw(table: BlockTable, tree: SumTree, seed: int, targets: Array, keys: Ints) -> int:
    for item in range(len(keys)):
        targets[item] = random_fraction(seed, item) * total(tree)
    descend(tree, targets, keys)
    for item, row in enumerate(keys):
        keys[item] = key_of(table, row)
    return len(keys)


@kernel
def _draw_distinct(table: BlockTable, tree: SumTree, seed: int, masses: Array, keys: Ints) -> int:
    """Take each item out of the tree as it is drawn, and put them all back afterwards."""
    found = 0
    while found < len(keys) and total(tree) > 0:
        one = slice(found, found + 1)
        masses[found] = random_fraction(seed, found) * total(tree)
        descend(tree, masses[one], keys[one])
        masses[found] = tree.sums[keys[found]]
        set_leaf(tree, keys[found], 0.0)
        update_parents(tree, keys[one])
        found += 1
    for item in range(found):
        set_leaf(tree, keys[item], masses[item])
    update_parents(tree, keys[:found])
    for item in range(found):
        keys[item] = key_of(table, keys[item])
    return found


@hot_kernel
def _weigh(
    table: BlockTable, tree: SumTree, keys: Ints, count: int, beta: float, results: Array
) -> None:
    """The weight (N P)^-beta, divided by its maximum, equals (least mass / mass)^beta."""
    least = tree.least[len(tree.least) - 1] if len(tree.least) else np.inf
    for key in keys:
        mass = tree.sums[row_of(table, key)]
        least = min(least, mass if mass > 0 else np.inf)
    for item, key in enumerate(keys):
        mass = tree.sums[row_of(table, key)]
        results[0, item] = mass / total(tree) if total(tree) > 0 else 1 / count
        results[1, item] = (least / mass) ** beta if mass > 0 else 1.0


@hot_kernel
def _update(
    table: BlockTable,
    marks: IndexArrays,
    tree: SumTree,
    keys: Ints,
    priorities: Array,
    alpha: float,
    eps: float,
    rows: Ints,
) -> tuple[int, float]:
    """Returns the position of the first invalid pair, or -1; and the highest priority set."""
    for item, key in enumerate(keys):
        rows[item] = -1
        if not 0 <= priorities[item] <= HIGHEST_PRIORITY:
            return item, 0.0
        if key < -1 or key >> POSITION_BITS >= len(table.lanes):
            return item, 0.0
        if key >= 0 and key >= table.lanes[key >> POSITION_BITS].head:
            if not is_item(table, marks, key):
                return item, 0.0
            rows[item] = row_of(table, key)
            prefetch(np.int64(tree.sums.ctypes.data) + rows[item] * 8)
    count, highest = 0, 0.0
    for item, row in enumerate(rows):
        if row >= 0:
            set_leaf(tree, row, (priorities[item] + eps) ** alpha)
            rows[count], highest = row, max(highest, priorities[item])
            count += 1
    update_parents(tree, rows[:count])
    return -1, highest
