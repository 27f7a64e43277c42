"""The names of the extras that a recorder keeps."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from gymreplay._errors import InvalidInput
from gymreplay._store.ragged import is_series
from gymreplay._store.values import Ragged
from gymreplay.wrappers._infos import in_one_form

Names = str | Iterable[str]

_STEPS_BEFORE_WARNING = 10_000  # Some entries are rare, or come only when a long game ends.


class ExtraNames:
    """A recorder's `info_keys`, `obs_info_keys` and `ragged_keys`, checked."""

    def __init__(self, info_keys: Names, obs_info_keys: Names, ragged_keys: Names) -> None:
        self.of_steps = _distinct("info_keys", info_keys)
        self.of_observations = _distinct("obs_info_keys", obs_info_keys)
        self._ragged = _distinct("ragged_keys", ragged_keys)
        # For each name that has had no value so far: the argument that gave it.
        self.unseen = dict.fromkeys(self._ragged, "ragged_keys")
        self.unseen |= dict.fromkeys(self.of_steps, "info_keys")
        self.unseen |= dict.fromkeys(self.of_observations, "obs_info_keys")
        self._steps = 0
        for name in self.of_steps:
            if name in self.of_observations:
                raise InvalidInput(
                    f"{name!r} is in both info_keys and obs_info_keys; keep it in one"
                )

    def note(self, names: Iterable[str], steps: int = 0, *, ended: bool = False) -> None:
        """These names had values, in so many recorded steps. `ended`: one was an episode's last."""
        for name in names:
            self.unseen.pop(name, None)
        self._steps += steps
        if ended and self._steps >= _STEPS_BEFORE_WARNING:
            self.warn_of_unseen()

    def warn_of_unseen(self) -> None:
        """Warns once of each name that no recorded step has had."""
        if not self._steps:
            return
        unseen, self.unseen = self.unseen, {}
        for name, argument in unseen.items():
            warnings.warn(
                f"{argument} has {name!r}, but no recorded step has had a value of that name; "
                'check its spelling ("episode/r" names info["episode"]["r"])',
                stacklevel=3,
            )

    def refuse_taken(self, annotations: Iterable[str]) -> None:
        """Raises if an annotation has the name of an info entry that is recorded."""
        for name in annotations:
            if name in self.of_steps or name in self.of_observations:
                raise InvalidInput(
                    f"annotate({name}=...) would hide the info entry of that name, which is "
                    "recorded too; choose another name"
                )

    def marked(self, extras: dict[str, Any]) -> dict[str, Any]:
        """One env's extras, with the ragged ones marked as such."""
        if not self._ragged:
            return extras
        return extras | {name: _mark(extras[name]) for name in self._ragged if name in extras}

    def marked_rows(self, name: str, rows: Any) -> Any:
        """The same for one extra of a vector env."""
        if name not in self._ragged or not is_series(rows):
            return rows
        return [_mark(row) for row in rows]


def _mark(value: Any) -> Ragged | None:
    return None if value is None else Ragged(in_one_form(value))


def _distinct(argument: str, value: Names) -> tuple[str, ...]:
    """A lone string is one name, not its letters."""
    given = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) and name for name in given):
        raise InvalidInput(f"{argument} must be a name or a list of names, not {value!r}")
    return tuple(dict.fromkeys(given))
