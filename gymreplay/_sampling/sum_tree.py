"""A sum tree with eight children a node, so that each level of a descent is one cache line.

A parent is always recomputed from its children, never adjusted by a difference, so rounding errors
do not build up and a leaf of zero is never drawn.
"""

from typing import Any, NamedTuple

import numpy as np

from gymreplay._kernels import inlined
from gymreplay._kernels.intrinsics import prefetch
from gymreplay._store.memory import Region
from gymreplay._store.rows import Array, Ints

_WIDE_BITS = 3
_WIDE = 1 << _WIDE_BITS


class SumTree(NamedTuple):
    sums: Array  # Level after level, leaves first and the root last.
    least: Array  # Alike, of the least leaf above zero (0 if none). Empty if it is not needed.
    starts: Ints  # Where each level starts.


def make_tree(leaves: int, with_least: bool) -> SumTree:
    sizes = [max(leaves, _WIDE)]
    while sizes[-1] > 1:
        sizes[-1] += -sizes[-1] % _WIDE
        sizes.append(sizes[-1] // _WIDE)
    starts = np.cumsum([0, *sizes], dtype=np.int64)
    return SumTree(_zeros(starts[-1]), _zeros(starts[-1] if with_least else 0), starts[:-1])


def _zeros(count: int) -> Array:
    """Aligned to cache lines, and taken only as it is written."""
    region = Region(8)
    region.grow(int(count))
    return region.data.view(np.float64).reshape(-1)


@inlined
def total(tree: SumTree) -> Any:
    return tree.sums[len(tree.sums) - 1]


@inlined
def set_leaf(tree: SumTree, leaf: Any, mass: Any) -> None:
    """Follow this with `mend`."""
    tree.sums[leaf] = mass
    if len(tree.least):
        tree.least[leaf] = mass


@inlined
def mend(tree: SumTree, leaves: Ints) -> None:
    """Recompute all that is above these leaves, a level at a time so that misses overlap."""
    for level in range(1, len(tree.starts)):
        below, here, last = tree.starts[level - 1], tree.starts[level], -1
        for leaf in leaves:
            node = leaf >> (_WIDE_BITS * level)
            if node != last:
                _recompute(tree, np.uint64(here + node), np.uint64(below + node * _WIDE))
            last = node


@inlined
def _recompute(tree: SumTree, node: Any, children: Any) -> None:
    total = 0.0
    for child in range(_WIDE):
        total += tree.sums[children + np.uint64(child)]
    tree.sums[node] = total
    if len(tree.least):
        least = np.inf
        for child in range(_WIDE):
            mass = tree.least[children + np.uint64(child)]
            least = min(least, mass if mass > 0 else np.inf)
        tree.least[node] = least if least < np.inf else 0.0


@inlined
def descend(tree: SumTree, targets: Array, leaves: Ints) -> None:
    """The leaf in whose share of [0, total) each target lies. Uses `targets` up."""
    sums, address = tree.sums, np.int64(tree.sums.ctypes.data)
    leaves[:] = 0
    for level in range(len(tree.starts) - 2, -1, -1):
        here, below = tree.starts[level], tree.starts[max(level - 1, 0)]
        for item in range(len(leaves)):
            first, target = leaves[item] * _WIDE, targets[item]
            children = np.uint64(here + first)
            passed, before, running = 0, 0.0, 0.0
            for child in range(_WIDE - 1):  # Counts rather than branches, which would mispredict.
                running += sums[children + np.uint64(child)]
                is_past = running <= target
                passed += is_past
                before = max(before, running * is_past)
            while sums[children + np.uint64(passed)] == 0:  # Rounding ran past the last child.
                passed -= 1
            leaves[item], targets[item] = first + passed, target - before
            prefetch(address + (below + leaves[item] * _WIDE) * 8)
