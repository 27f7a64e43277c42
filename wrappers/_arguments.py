"""Checks of the arguments that several wrappers share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gymreplay._checks import whole
from gymreplay._errors import InvalidInput


def frame_size(size: Any) -> tuple[int, int]:
    """(height, width), from such a pair or from the side of a square."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise InvalidInput(f"size must be (height, width) or one number, not {size!r}")
    return whole("size", sides[0]), whole("size", sides[1])


def names(argument: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """Distinct names, in order. A lone string is one name, not its letters."""
    given = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) and name for name in given):
        raise InvalidInput(f"{argument} must be a name or a list of names, not {value!r}")
    return tuple(dict.fromkeys(given))
