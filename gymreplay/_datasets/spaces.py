"""Gymnasium spaces as plain data. Reading one builds only the classes that are named here."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from gymreplay._datasets import limits
from gymreplay._datasets.json_codec import counted, numeric_dtype


class AnyText(spaces.Space[str]):
    """Stands for an env's own space of strings, whose class a dataset never imports."""

    def __init__(self, name: str) -> None:
        super().__init__(dtype=str)
        self.name = name

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyText) and other.name == self.name

    def __repr__(self) -> str:
        return f"AnyText({self.name!r})"


def space_to_data(space: spaces.Space[Any]) -> dict[str, Any]:
    """Describes a space that a buffer can store."""
    if isinstance(space, spaces.Dict):
        pairs = [[key, space_to_data(child)] for key, child in space.spaces.items()]
        return {"type": "Dict", "spaces": pairs}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_data(child) for child in space.spaces]}
    if isinstance(space, spaces.OneOf):
        return {"type": "OneOf", "spaces": [space_to_data(child) for child in space.spaces]}
    if isinstance(space, spaces.Sequence):
        feature = space_to_data(space.feature_space)
        return {"type": "Sequence", "space": feature, "stack": bool(space.stack)}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else space_to_data(space.edge_space)
        return {"type": "Graph", "nodes": space_to_data(space.node_space), "edges": edges}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": "".join(space.character_list)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}

    dtype = np.dtype(space.dtype)
    if isinstance(space, spaces.Discrete):
        numbers = {"n": int(space.n), "start": int(space.start)}
        return {"type": "Discrete", "dtype": dtype.name, **numbers}
    if dtype.kind == "U":
        name = space.name if isinstance(space, AnyText) else type(space).__name__
        return {"type": "AnyText", "name": name}

    array = {"dtype": dtype.name, "shape": [int(length) for length in space.shape or ()]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **array, "low": _brief(space.low), "high": _brief(space.high)}
    if isinstance(space, spaces.MultiDiscrete):
        ranges = {"nvec": _brief(space.nvec), "start": _brief(space.start)}
        return {"type": "MultiDiscrete", **array, **ranges}
    raise TypeError(f"a {type(space).__name__} space cannot be described")


def check_sizes(described: Iterable[dict[str, Any]]) -> None:
    """Refuses spaces that are too large together, before their bounds are filled in."""
    every = (size for data in described for size in _sizes(data))
    sizes = list(itertools.islice(every, limits.LEAVES + 1))
    limits.at_most(len(sizes), limits.LEAVES, "spaces or more")
    limits.at_most(sum(sizes), limits.ROW_BYTES, "bytes in an observation and an action")


def _sizes(data: dict[str, Any]) -> Iterator[int]:
    """The bytes of one value of each space in this one, itself included."""
    kind, inner, size = data["type"], [], 0
    if kind == "Dict":
        inner = [child for _, child in data["spaces"]]
    elif kind in ("Tuple", "OneOf"):
        inner = data["spaces"]
    elif kind in ("Sequence", "Graph"):
        inner = [data[key] for key in ("space", "nodes", "edges") if data.get(key) is not None]
        if data.get("stack"):  # Gymnasium then keeps a second copy, at each level of nesting.
            inner *= 2
    elif kind == "MultiBinary":
        size = limits.extent(_shape(data["n"] if isinstance(data["n"], list) else [data["n"]]))
    elif kind in ("Box", "MultiDiscrete"):
        size = limits.extent(_shape(data["shape"])) * numeric_dtype(data["dtype"]).itemsize
    yield size
    for child in inner:
        yield from _sizes(child)


def space_from_data(data: dict[str, Any]) -> spaces.Space[Any]:
    """The inverse of `space_to_data`, for what has passed `check_sizes`."""
    match data["type"]:
        case "Dict":
            # From pairs, since Gymnasium sorts the keys of a dict.
            return spaces.Dict([(key, space_from_data(child)) for key, child in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([space_from_data(child) for child in data["spaces"]])
        case "OneOf":
            return spaces.OneOf([space_from_data(child) for child in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(space_from_data(data["space"]), stack=bool(data["stack"]))
        case "Graph":
            edges = None if data["edges"] is None else space_from_data(data["edges"])
            return spaces.Graph(space_from_data(data["nodes"]), edges)
        case "Text":
            # Any integer: one beyond all sizes is how an env says that there is no bound.
            longest, shortest = operator.index(data["max_length"]), counted(data["min_length"])
            return spaces.Text(longest, min_length=shortest, charset=data["charset"])
        case "AnyText":
            return AnyText(str(data["name"]))
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Discrete":
            return _discrete(data)
        case "Box":
            low, high = _filled(data, "low"), _filled(data, "high")
            return _box(low, high)
        case "MultiDiscrete":
            nvec, start = _filled(data, "nvec"), _filled(data, "start")
            return spaces.MultiDiscrete(nvec, dtype=nvec.dtype.type, start=start)
    raise ValueError(f"{data['type']!r} is not a kind of space")


def _discrete(data: dict[str, Any]) -> spaces.Space[Any]:
    dtype = numeric_dtype(data["dtype"])
    # Older releases of Gymnasium have no dtype argument.
    arguments: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype.type}
    return spaces.Discrete(counted(data["n"]), start=data["start"], **arguments)


def _box(low: np.ndarray[Any, Any], high: np.ndarray[Any, Any]) -> spaces.Space[Any]:
    return spaces.Box(low, high, low.shape, low.dtype.type)


def _brief(array: np.ndarray[Any, Any]) -> Any:
    """One number where all are the same, as an image's bounds are; else a flat list."""
    flat = np.ravel(array)
    if flat.size and (flat == flat[0]).all():
        return flat[0].item()
    return flat.tolist()


def _filled(data: dict[str, Any], key: str) -> np.ndarray[Any, Any]:
    shape, dtype = _shape(data["shape"]), numeric_dtype(data["dtype"])
    values = np.array(data[key], dtype)
    return values.reshape(shape) if values.ndim else np.full(shape, values, dtype)


def _shape(lengths: Any) -> tuple[int, ...]:
    shape = tuple(counted(length) for length in lengths)
    limits.check_shape(shape)
    return shape
