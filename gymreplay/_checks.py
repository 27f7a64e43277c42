"""Checks of arguments. Each returns the value in its plain Python form."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput


def check_int(name: str, value: Any, least: int = 1, most: int = 2**62) -> int:
    """An integer in [least, most]. A float such as 1e6 passes if it is one."""
    if type(value) is int and least <= value <= most:
        return value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value < math.inf or value != int(value):
        raise InvalidInput(f"{name} must be a whole number of at least {least}, not {value!r}")
    if value > most:
        raise InvalidInput(f"{name} must be at most {most:,}, not {value!r}")
    return int(value)


def checked_seed(seed: object) -> int | None:
    return None if seed is None else check_int("seed", seed, least=0, most=2**128)


def check_float(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """A number in [least, most]; never NaN."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most:
        raise InvalidInput(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def check_bool(name: str, value: Any) -> bool:
    """True or False. Also accepts 0, 1, and NumPy's and torch's scalars."""
    if value is False or value is True:
        return value
    scalar = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
    if not isinstance(scalar, int | float | np.bool_) or scalar not in (0, 1):
        raise InvalidInput(f"{name} must be True or False, not {value!r}")
    return bool(scalar)


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """One of the given strings."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(repr(word) for word in choices)
        raise InvalidInput(f"{name} must be one of {listed}, not {value!r}")
    return value


def set_fields(frozen: object, **fields: object) -> None:
    """Put checked values into a frozen dataclass, from its `__post_init__`."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
