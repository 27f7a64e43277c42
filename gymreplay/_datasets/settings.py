"""Views and transforms as JSON. Only the classes listed here can be read back."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from gymreplay._datasets import limits
from gymreplay._datasets.json_codec import JSON, JSONObject, counted
from gymreplay._errors import InvalidInput
from gymreplay._sampling import Episodes, Prioritized, Sequences, Transitions, Unrolls
from gymreplay._sampling.view import View, storable_view
from gymreplay._store.layout import Leaf, Space, Tree
from gymreplay._transforms import (
    Absorbing,
    ClipReward,
    Dequantize,
    Levels,
    ObservationTransform,
    RandomShift,
    Scale,
    Stack,
)
from gymreplay._transforms.carried_stack import CarriedStack
from gymreplay._transforms.chain import Transform, Transforms, bind, transformed_space

_VIEWS = (Transitions, Sequences, Episodes, Unrolls)
_FOUND = (Absorbing, CarriedStack, Dequantize, Levels, Stack)
_TRANSFORMS = (*_FOUND, ClipReward, RandomShift, Scale)
_KNOWN = (*_VIEWS, *_TRANSFORMS, Prioritized)

# Where a buffer lives (device, storage, compress, path) belongs to the machine, not the dataset.
_NUMBERS = ("capacity", "max_episodes")
_STORED = ("view", "transforms", "dtype", "priority", *_NUMBERS)


def settings_to_data(settings: Mapping[str, Any]) -> dict[str, JSON]:
    """The constructor arguments that a dataset keeps."""
    data = {key: settings[key] for key in _STORED if key in settings}
    if "view" in data:
        data["view"] = _setting_to_data("view", data["view"])
    if data.get("priority") is not None:
        data["priority"] = _setting_to_data("priority", data["priority"])
    if "transforms" in data:
        data["transforms"] = [_setting_to_data("transforms", each) for each in data["transforms"]]
    return data


def _setting_to_data(argument: str, value: object) -> JSON:
    """Warns if loading the result will not restore the class of `value`."""
    data = _to_data(storable_view(value) if isinstance(value, View) else value)
    if type(value) not in _KNOWN:
        warnings.warn(
            f"a dataset holds no code, so it stores {type(value).__name__} as the built-in "
            f"{data['type']}; pass {argument}= to gr.load again",
            stacklevel=1,
        )
    return data


def settings_from_data(data: JSONObject) -> dict[str, Any]:
    """The inverse of `settings_to_data`."""
    settings = {key: data[key] for key in _STORED if key in data}
    for key in _NUMBERS:
        if settings.get(key) is not None:
            counted(settings[key])
    if not isinstance(settings.get("dtype"), str | None):
        raise ValueError(f"{settings['dtype']!r} is not a dtype")
    if "view" in settings:
        settings["view"] = _from_data(data["view"], _VIEWS)
    if settings.get("priority") is not None:
        settings["priority"] = _from_data(data["priority"], (Prioritized,))
    if "transforms" in settings:
        settings["transforms"] = tuple(_from_data(each, _TRANSFORMS) for each in data["transforms"])
    return settings


def transforms_to_data(transforms: Transforms) -> JSON:
    return [_to_data(transform) for transform in transforms]


def found_from_data(data: list[JSONObject]) -> Transforms:
    return tuple(_from_data(each, _FOUND) for each in data)


def check_chain(space: Space, chain: Sequence[Transform]) -> None:
    """Refuse transforms that do not apply to `space`, or whose output is too large.

    A space's bounds are as large as its values, so the chain is tried on one element of each leaf.
    """
    limits.at_most(len(chain), limits.TRANSFORMS, "transforms")
    tree = Tree("obs", space)
    elements = {leaf.name: limits.extent(leaf.shape) for leaf in tree.leaves}
    tree = Tree("obs", tree.with_spaces(_one_element))
    for transform in chain:
        if isinstance(transform, Stack):
            size, transform = transform.size, dataclasses.replace(transform, size=1)
            for bound in bind(tree, [transform]):
                elements[bound.before.name] *= size
        if isinstance(transform, ObservationTransform):
            tree = Tree("obs", transformed_space(tree.space, [transform]))
            axes = max(len(leaf.shape) for leaf in tree.leaves)
            limits.at_most(axes, limits.AXES, "axes in an observation after its transforms")
            size = sum(elements[leaf.name] * leaf.dtype.itemsize for leaf in tree.leaves)
            limits.at_most(size, limits.ROW_BYTES, "bytes in an observation after its transforms")


def _one_element(leaf: Leaf) -> Space:
    shape = (1,) * len(leaf.shape)
    if isinstance(leaf.space, spaces.Box):
        return spaces.Box(0, 1, shape, leaf.dtype.type)
    if isinstance(leaf.space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(np.ones(shape, leaf.dtype), leaf.dtype.type)
    return spaces.MultiBinary(shape) if isinstance(leaf.space, spaces.MultiBinary) else leaf.space


def _to_data(value: object) -> JSONObject:
    kind = next((kind for kind in type(value).__mro__ if kind in _KNOWN), None)
    if kind is None:
        raise InvalidInput(
            f"a dataset cannot store {value!r}; leave it out of the buffer's constructor, "
            "and give it to sample() instead"
        )
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    return {"type": kind.__name__} | {name: _to_plain(getattr(value, name)) for name in names}


def _to_plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_to_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _from_data(data: JSONObject, kinds: tuple[type, ...]) -> Any:
    arguments = {key: _lists_to_tuples(value) for key, value in data.items() if key != "type"}
    for kind in kinds:
        if kind.__name__ == data["type"]:
            return kind(**arguments)
    raise ValueError(f"{data['type']!r} is not a setting that this gymreplay knows")


def _lists_to_tuples(value: object) -> object:
    return tuple(_lists_to_tuples(item) for item in value) if isinstance(value, list) else value
