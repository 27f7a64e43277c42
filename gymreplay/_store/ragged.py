"""Values of the spaces that have no fixed size: Text, Sequence, Graph and OneOf."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Leaf, Space, Tree, is_text
from gymreplay._store.rows import Array

ToArray = Callable[[Leaf, Any, int | None], Array]


def checked_copy(name: str, space: Space, value: Any, to_array: ToArray) -> Any:
    """A deep copy in the space's own form and dtypes. `to_array` checks the arrays inside it."""
    if is_text(space):
        if not isinstance(value, str):
            raise InvalidInput(f"{name} must be a str, not {value!r:.80}")
        return str(value)
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return _stacked(name, space.feature_space, value, to_array)
        members = _members(name, value, "a tuple")
        return tuple(_member(name, space.feature_space, member, to_array) for member in members)
    if isinstance(space, spaces.OneOf):
        index, member = _members(name, value, "a pair of an index and a value", count=2)
        if not isinstance(index, int | np.integer) or not 0 <= index < len(space.spaces):
            raise InvalidInput(
                f"{name} must choose from 0 to {len(space.spaces) - 1}, not {index!r}"
            )
        return np.int64(index), _member(name, space.spaces[index], member, to_array)
    assert isinstance(space, spaces.Graph)
    nodes, edges, links = _members(name, value, "a GraphInstance", count=3)
    if edges is not None and space.edge_space is None:
        raise InvalidInput(f"{name} has edges, but its space has no edge_space; declare one")
    if edges is not None and space.edge_space is not None:
        edges = _stacked(f"{name}/edges", space.edge_space, edges, to_array)
    if links is not None:
        links = _stacked(f"{name}/edge_links", _link_space(links), links, to_array)
    nodes = _stacked(f"{name}/nodes", space.node_space, nodes, to_array)
    return spaces.GraphInstance(nodes, edges, links)


def is_same(one: object, other: object) -> bool:
    """Whether two checked copies are bitwise equal."""
    if isinstance(one, dict) and isinstance(other, dict):
        return list(one) == list(other) and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, np.ndarray | np.generic) and isinstance(other, np.ndarray | np.generic):
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    return type(one) is type(other) and bool(one == other)


def is_series(value: object) -> bool:
    """Whether it has a leading axis: a list, a tuple, an array or a tensor."""
    return isinstance(value, tuple | list) or len(getattr(value, "shape", ())) > 0


def _members(name: str, value: Any, wanted: str, count: int | None = None) -> Any:
    if not is_series(value) or count not in (None, len(value)):
        raise InvalidInput(f"{name} must be {wanted}, not {value!r:.80}")
    return value


def _member(name: str, space: Space, value: Any, to_array: ToArray) -> Any:
    tree = Tree(name, space)
    copies = [
        to_array(leaf, part, None).copy()[() if leaf.fixed else 0]
        for leaf, part in zip(tree.leaves, tree.flatten(value), strict=True)
    ]
    return tree.unflatten(copies)


def _stacked(name: str, space: Space, value: Any, to_array: ToArray) -> Any:
    """Any number of values, along a leading axis of each leaf."""
    tree = Tree(name, space)
    parts = [_members(name, part, "an array with a leading axis") for part in tree.flatten(value)]
    copies = []
    for leaf, part in zip(tree.leaves, parts, strict=True):
        if leaf.fixed and len(parts[0]) == len(part) == 0:  # [] has no shape to check.
            array = np.zeros((0, *leaf.shape), leaf.dtype)
        else:
            array = to_array(leaf, part, len(parts[0]))
        copies.append(array.copy() if leaf.fixed else tuple(array))
    return tree.unflatten(copies)


def _link_space(links: Any) -> Space:
    """Gymnasium leaves the links' integer dtype open, so keep the one that they have."""
    is_integers = isinstance(links, np.ndarray) and links.dtype.kind in "iu"
    return spaces.Box(0, 1, (2,), links.dtype.type if is_integers else np.int64)
