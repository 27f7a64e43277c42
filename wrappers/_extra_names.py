"""The names of the extras that a recorder keeps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gymreplay._errors import InvalidInput
from gymreplay._store.ragged import is_series
from gymreplay._store.values import Ragged

Names = str | Iterable[str]


class ExtraNames:
    """A recorder's `info_keys`, `obs_info_keys` and `ragged_keys`, checked."""

    def __init__(self, info_keys: Names, obs_info_keys: Names, ragged_keys: Names) -> None:
        self.of_steps = _distinct("info_keys", info_keys)
        self.of_observations = _distinct("obs_info_keys", obs_info_keys)
        self._ragged = _distinct("ragged_keys", ragged_keys)
        for name in self.of_steps:
            if name in self.of_observations:
                raise InvalidInput(
                    f"{name!r} is in both info_keys and obs_info_keys; keep it in one"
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
    return None if value is None else Ragged(value)


def _distinct(argument: str, value: Names) -> tuple[str, ...]:
    """A lone string is one name, not its letters."""
    given = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) and name for name in given):
        raise InvalidInput(f"{argument} must be a name or a list of names, not {value!r}")
    return tuple(dict.fromkeys(given))
