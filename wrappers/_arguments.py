"""Checks of the arguments that several wrappers share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InvalidInput(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def frame_size(size: Any) -> tuple[int, int]:
    """(height, width), from such a pair or from the side of a square."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise InvalidInput(f"size must be (height, width) or one number, not {size!r}")
    return whole_number("size", sides[0]), whole_number("size", sides[1])


def names(argument: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """Distinct names, in order. A lone string is one name, not its letters."""
    given = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) and name for name in given):
        raise InvalidInput(f"{argument} must be a name or a list of names, not {value!r}")
    return tuple(dict.fromkeys(given))


def optional_keys(keys: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if keys is None else names("keys", keys)
