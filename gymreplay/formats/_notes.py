"""Warnings about what a conversion assumed or dropped."""

import inspect
import warnings
from collections.abc import Iterable

from gymreplay._errors import counted

_MAX_LISTED = 20
_OWN_MODULES = ("gymreplay.formats", "gymreplay._store.")  # An export runs inside `Store.read`.


class ConversionWarning(UserWarning):
    """A conversion assumed something that a format leaves open, or dropped what it cannot hold."""


def note(message: str) -> None:
    """Warn, pointing at the user's call."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConversionWarning, stacklevel=level)


def note_count(count: float, noun: str, message: str) -> None:
    """Warn unless `count` is 0. The count and noun replace {} in the message."""
    if count:
        note(message.format(counted(int(count), noun)))


def note_dropped(names: Iterable[str], reason: str) -> None:
    if dropped := ", ".join(sorted(names)):
        note(f"dropped {dropped}: {reason}")


def listed(names: Iterable[object]) -> str:
    """The distinct names, separated by commas and cut short if there are many."""
    distinct = [str(name) for name in dict.fromkeys(names)]
    others = len(distinct) - _MAX_LISTED
    return ", ".join(distinct[:_MAX_LISTED]) + (f" and {others:,} more" if others > 0 else "")
