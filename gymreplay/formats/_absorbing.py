"""Rows that were wrapped for absorbing states, turned back into the steps that they stand for."""

import dataclasses
from typing import Any

import numpy as np

from gymreplay._store.rows import Array, Bools
from gymreplay.formats._notes import note
from gymreplay.formats._table import Table, numbers

_CHUNK_VALUES = 1 << 20


class _WithoutIndicator:
    def __init__(self, column: Any) -> None:
        self._column = column
        self.shape, self.dtype = (column.shape[0], column.shape[1] - 1), column.dtype

    def __getitem__(self, rows: slice) -> Array:
        return np.asarray(self._column[rows])[:, :-1]


def unwrapped(table: Table, required: bool) -> Table | None:
    """The table from which `gr.Absorbing` makes these very rows again, if there is one."""
    try:
        enters, stays = _absorbing_rows(table)
    except ValueError as error:
        if required:
            raise ValueError(f"it is not wrapped for absorbing states: {error}") from None
        return None
    if not required and not stays.any():
        return None
    if not required:
        note(
            "the rows hold absorbing transitions, so the states' last column is read as the "
            "indicator of gr.Absorbing; absorbing=False (--no-absorbing) keeps them as plain rows"
        )
    if stays.any():
        note("absorbing transitions hide the real final observations, so zeros are stored for them")
    obs, next_obs = _WithoutIndicator(table.obs), _WithoutIndicator(table.next_obs)
    return dataclasses.replace(table, obs=obs, next_obs=next_obs, terminated=enters, ignored=stays)


def _absorbing_rows(table: Table) -> tuple[Bools, Bools]:
    """Which rows lead to the absorbing state, and which stay there."""
    if isinstance(table.action, dict | tuple) or table.terminated.any():
        raise ValueError("some rows are terminal, or actions are not one array")
    stays, arrives = _is_absorbing(table.obs), _is_absorbing(table.next_obs)
    enters = arrives & ~stays
    if (stays & ~arrives).any() or not np.array_equal(
        np.append(False, enters), np.append(stays, 0)
    ):
        raise ValueError("each row into the absorbing state must be followed by one that stays")
    if stays.any():
        acts = _any_nonzero(table.action)
        if (acts | (table.reward != 0) | table.truncated)[stays].any():
            raise ValueError("a row that stays must have a zero action, no reward and no timeout")
        for info in table.extras.values():
            if not np.array_equal(numbers(info.values)[enters], numbers(info.values)[stays]):
                raise ValueError("an episode's two absorbing transitions must have one weight")
    return enters, stays


def _is_absorbing(column: Any) -> Bools:
    if isinstance(column, dict | tuple) or len(column.shape) != 2 or column.shape[1] < 2:
        raise ValueError("states must be vectors")
    found, size = np.zeros(column.shape[0], bool), _chunk_rows(column)
    for start in range(0, len(found), size):
        states = column[start : start + size]
        marked = found[start : start + size] = states[:, -1] != 0
        if (states[marked, -1] != 1).any() or states[marked, :-1].any():
            raise ValueError("a state's last value must be 0, unless the state is [0, ..., 0, 1]")
    return found


def _any_nonzero(column: Any) -> Bools:
    size = _chunk_rows(column)
    chunks = (column[start : start + size] for start in range(0, column.shape[0], size))
    return np.concatenate([chunk.reshape(len(chunk), -1).any(axis=1) for chunk in chunks])


def _chunk_rows(column: Any) -> int:
    return max(1, _CHUNK_VALUES // max(1, int(np.prod(column.shape[1:]))))
