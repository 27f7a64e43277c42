"""Views and transforms as plain data, by a fixed table of names."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gymreplay._datasets.plain import counted
from gymreplay._errors import InvalidInput
from gymreplay._transforms import (
    Absorbing,
    ClipReward,
    Dequantize,
    Levels,
    RandomShift,
    Scale,
    Stack,
)
from gymreplay._views import Episodes, Prioritized, Sequences, Transitions, Unrolls

_VIEWS = (Transitions, Sequences, Episodes, Unrolls)
_FOUND = (Absorbing, Dequantize, Levels, Stack)
_TRANSFORMS = (*_FOUND, ClipReward, RandomShift, Scale)

# Where a buffer lives (device, storage, compress, path) belongs to the machine, not the dataset.
_NUMBERS = ("capacity", "max_episodes")
_KEPT = ("view", "transforms", "dtype", "priority", *_NUMBERS)


def settings_to_data(settings: dict[str, Any]) -> dict[str, Any]:
    """The constructor arguments that a dataset keeps."""
    data = {key: settings[key] for key in _KEPT if key in settings}
    if "view" in data:
        data["view"] = _to_data(data["view"]._for_datasets())
    if data.get("priority") is not None:
        data["priority"] = _to_data(data["priority"])
    if "transforms" in data:
        data["transforms"] = transforms_to_data(data["transforms"])
    return data


def settings_from_data(data: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `settings_to_data`."""
    settings = {key: data[key] for key in _KEPT if key in data}
    for key in _NUMBERS:
        if settings.get(key) is not None:
            counted(settings[key])
    if "view" in settings:
        settings["view"] = _from_data(data["view"], _VIEWS)
    if settings.get("priority") is not None:
        settings["priority"] = _from_data(data["priority"], (Prioritized,))
    if "transforms" in settings:
        settings["transforms"] = tuple(_from_data(each, _TRANSFORMS) for each in data["transforms"])
    return settings


def transforms_to_data(transforms: Any) -> list[dict[str, Any]]:
    return [_to_data(transform) for transform in transforms]


def found_from_data(data: Any) -> tuple[Any, ...]:
    return tuple(_from_data(each, _FOUND) for each in data)


def _to_data(value: Any) -> dict[str, Any]:
    known = (*_VIEWS, *_TRANSFORMS, Prioritized)
    kind = next((kind for kind in type(value).__mro__ if kind in known), None)
    if kind is None:
        raise InvalidInput(
            f"a dataset cannot name {value!r}; leave it out of the buffer's constructor, "
            "and give it to sample() instead"
        )
    data: dict[str, Any] = {"type": kind.__name__}
    for field in dataclasses.fields(kind):
        if field.init:
            data[field.name] = _simple(getattr(value, field.name))
    return data


def _simple(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_simple(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _from_data(data: dict[str, Any], kinds: tuple[type, ...]) -> Any:
    arguments = {key: _frozen(value) for key, value in data.items() if key != "type"}
    for kind in kinds:
        if kind.__name__ == data["type"]:
            return kind(**arguments)
    raise ValueError(f"{data['type']!r} is not a setting that this gymreplay knows")


def _frozen(value: Any) -> Any:
    return tuple(_frozen(item) for item in value) if isinstance(value, list) else value
