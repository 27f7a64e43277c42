"""How a conversion says what it assumed or dropped."""

import inspect
import warnings
from collections.abc import Iterable

_MOST_LISTED = 20


class ConversionWarning(UserWarning):
    """A conversion assumed something that a format leaves open, or dropped what it cannot hold."""


def note(message: str) -> None:
    """Warn, from the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("gymreplay.formats"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConversionWarning, stacklevel=level)


def note_count(count: float, noun: str, message: str) -> None:
    """Warn unless `count` is 0. The counted noun takes the place of {} in the message."""
    if count:
        note(message.format(f"{int(count):,} {noun}{'' if count == 1 else 's'}"))


def note_dropped(names: Iterable[str], reason: str) -> None:
    if dropped := ", ".join(sorted(names)):
        note(f"dropped {dropped}: {reason}")


def listed(names: Iterable[object]) -> str:
    """Each name once, and only the first few of many."""
    distinct = [str(name) for name in dict.fromkeys(names)]
    others = len(distinct) - _MOST_LISTED
    return ", ".join(distinct[:_MOST_LISTED]) + (f" and {others:,} more" if others > 0 else "")
