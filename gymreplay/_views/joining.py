"""Several batches of one kind of view, as one."""

from collections.abc import Sequence
from typing import Any

from gymreplay._errors import InvalidInput
from gymreplay._views.batch import PER_ITEM_FIELDS, Batch

_PRESENCE = {"extras": "present", "next_extras": "next_present", "start_extras": "start_present"}


def join_batches(batches: Sequence[Batch], time_major: bool) -> Batch:
    """An extra that only some batches have is absent from the others' items."""
    parts = [batch.as_dict() for batch in batches]
    if any(part.keys() != parts[0].keys() for part in parts):
        raise InvalidInput("the buffers' batches have different fields; give them all one view")
    joined = {}
    for name in parts[0]:
        axis = int(time_major and name not in PER_ITEM_FIELDS)
        values = [part[name] for part in parts]
        if name in _PRESENCE or name in _PRESENCE.values():
            values = _with_every_extra(values, [len(batch) for batch in batches], axis)
        joined[name] = _join(name, values, axis)
    return Batch(**joined)


def _with_every_extra(parts: list[dict[str, Any]], sizes: list[int], axis: int) -> list[Any]:
    examples = {name: values for part in parts for name, values in part.items()}
    return [
        {
            name: part[name] if name in part else _absent(e, size, axis)
            for name, e in examples.items()
        }
        for part, size in zip(parts, sizes, strict=True)
    ]


def _absent(example: Any, size: int, axis: int) -> Any:
    if not isinstance(example, list):
        return example.new_zeros((*example.shape[:axis], size, *example.shape[axis + 1 :]))
    if axis:
        return [[None] * size for _ in example]
    return [[None] * len(example[0]) if isinstance(example[0], list) else None for _ in range(size)]


def _join(name: str, parts: Sequence[Any], axis: int) -> Any:
    import torch

    first = parts[0]
    if any(_outline(part, axis) != _outline(first, axis) for part in parts):
        outlines = " and ".join(str(_outline(part, axis)) for part in parts)
        raise InvalidInput(
            f"the buffers' batches differ in {name}: {outlines}; give them the same spaces, "
            "transforms and device, and a view of fixed length"
        )
    if isinstance(first, dict):
        return {key: _join(f"{name}/{key}", [part[key] for part in parts], axis) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and axis):
        inner_axis = axis if isinstance(first, tuple) else 0
        return type(first)(_join(name, members, inner_axis) for members in zip(*parts, strict=True))
    if isinstance(first, list):
        return [value for part in parts for value in part]
    return torch.cat(list(parts), axis)


def _outline(value: Any, axis: int) -> Any:
    """What must agree for two fields to be joined."""
    if isinstance(value, dict):
        return sorted(map(str, value))
    if isinstance(value, tuple | list):
        return f"a tuple of {len(value)}" if isinstance(value, tuple) else "a list"
    shape = ["B" if place == axis else size for place, size in enumerate(value.shape)]
    return f"{shape} on {value.device}"
