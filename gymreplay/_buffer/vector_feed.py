"""The way into a store for a whole batch of envs at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gymreplay._buffer.feeds import LooseValues, checked_name, staging_limit
from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Tree
from gymreplay._store.rows import (
    EXTRAS,
    FIRST,
    GAP,
    OBS_EXTRAS,
    RESETS,
    TERMINATED,
    TRUNCATED,
    Array,
    Bools,
    Ints,
    Loose,
    Rows,
    join_loose,
    objects,
)
from gymreplay._store.store import Store, cut_markers
from gymreplay._store.values import as_array, extra_values, fit, plain

# Each name has one row for each env, and which of those are present (None: all).
Extras = Mapping[str, tuple[Any, Bools | None]]


class _Actions(NamedTuple):
    leaves: dict[str, Array]


class VectorFeed:
    """A `Feed` for each of several envs, without a Python loop over them."""

    def __init__(self, store: Store, lanes: Sequence[int], on_close: Callable[[], None]) -> None:
        assert store.layout is not None
        self._store, self._layout, self._on_close = store, store.layout, on_close
        self._count = count = len(lanes)
        self.lanes = np.array(lanes, np.int64)
        self.running = np.zeros(count, bool)
        self._limit = max(1, staging_limit(self._layout.record.itemsize) // count)
        # First rows are held back until their first step, so no empty episode is ever stored.
        self._starts = self._blank_records()
        self._starts["flags"] = FIRST | GAP
        self._start_loose: dict[int, LooseValues] = {}
        self._is_waiting = np.zeros(count, bool)
        self._steps = self._blank_records()
        self._is_closed = False

    def _blank_records(self) -> Array:
        records = np.zeros(self._count, self._layout.record)
        records["lane"] = self.lanes
        return records

    def begin(
        self, mask: Bools, obs: Any, obs_extras: Extras | None = None, resets: Any = None
    ) -> None:
        """Start an episode in the chosen envs, and cut those that were running there."""
        self.cut(mask)
        leaves = self._fit(self._layout.obs, obs)
        loose = self._loose(OBS_EXTRAS, obs_extras or {}, mask)
        loose |= _objects_of(leaves, mask)
        envs = np.flatnonzero(mask)
        for name, values in leaves.items():
            if not values.dtype.hasobject:
                self._starts[name][envs] = values[envs]
        if loose or resets is not None:
            for env in envs.tolist():
                self._start_loose[env] = _of_one_env(loose, env, resets and resets[env])
        self.running, self._is_waiting = self.running | mask, self._is_waiting | mask

    def pack_action(self, actions: Any) -> _Actions:
        leaves = self._fit(self._layout.action, actions)
        return _Actions({name: values.copy() for name, values in leaves.items()})

    def append(
        self,
        mask: Bools,
        actions: _Actions,
        obs: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        extras: Extras | None = None,
        obs_extras: Extras | None = None,
    ) -> None:
        """Stage one step of each chosen env, or raise and stage nothing."""
        records, mask = self._steps, mask & self.running
        leaves = actions.leaves | self._fit(self._layout.obs, obs)
        for name, values in leaves.items():
            if not values.dtype.hasobject:
                records[name] = values
        records["reward"] = self._per_env("rewards", rewards)
        flags = (self._per_env("terminated", terminated) != 0) * TERMINATED
        flags |= (self._per_env("truncated", truncated) != 0) * TRUNCATED
        records["flags"] = flags
        loose = _objects_of(leaves, mask) | self._loose(EXTRAS, extras or {}, mask)
        loose |= self._loose(OBS_EXTRAS, obs_extras or {}, mask)
        starting = mask & self._is_waiting
        if starting.any() or not mask.all():
            rows = self._interleave(mask, starting, loose)
            if len(rows):
                self._store.stage(rows.records.tobytes(), rows.loose)
            self._starts["flags"][starting] = FIRST
            self._is_waiting = self._is_waiting & ~starting
        else:
            self._store.stage(records.tobytes(), loose)
        self.running = self.running & ~(mask & (flags != 0))
        if len(self._store.staged) >= self._limit or self._store.sink_failed:
            self._store.commit()

    def _interleave(self, mask: Bools, starting: Bools, loose: LooseValues) -> Rows:
        """The chosen envs' steps, each directly after its episode's first row if that waits."""
        step_places = np.cumsum(mask.astype(np.int64) + starting) - 1
        # NumPy copies opaque records whole, but those with fields one field at a time.
        opaque = np.dtype((np.void, self._layout.record.itemsize))
        records = np.empty(step_places[-1] + 1, opaque)
        records[step_places[mask]] = self._steps.view(opaque)[mask]
        records[step_places[starting] - 1] = self._starts.view(opaque)[starting]
        loose = {name: Loose(step_places[envs], values) for name, (envs, values) in loose.items()}
        if self._start_loose:
            envs = [env for env in np.flatnonzero(starting).tolist() if env in self._start_loose]
            parts = [(step_places[env] - 1, self._start_loose.pop(env)) for env in envs]
            try:
                joined = join_loose([(0, loose), *parts])
            except ValueError:
                names = ", ".join(name for name in loose if name.startswith(OBS_EXTRAS))
                raise InvalidInput(f"one of {names} changed its shape; keep one for each") from None
            loose = {name: _in_order(*values) for name, values in joined.items()}
        return Rows(records.view(self._layout.record), loose)

    def check_extras(self, extras: Mapping[str, Any]) -> Extras:
        """Copies of values with one row for each env, in the form that `append` accepts."""
        everyone = np.ones(self._count, bool)
        loose = self._loose(EXTRAS, {name: (rows, None) for name, rows in extras.items()}, everyone)
        self._store.check(loose)
        checked = {}
        for name, (envs, values) in loose.items():
            rows, present = np.zeros((self._count, *values.shape[1:]), values.dtype), ~everyone
            rows[envs], present[envs] = values, True
            checked[name.removeprefix(EXTRAS)] = rows, present
        return checked

    def cut(self, mask: Bools | None = None) -> None:
        mask = np.ones(self._count, bool) if mask is None else mask
        is_open = mask & self.running & ~self._is_waiting
        if is_open.any():
            self._store.stage(cut_markers(self._layout, self.lanes[is_open]).tobytes(), {})
        for env in [env for env in self._start_loose if mask[env]]:
            del self._start_loose[env]
        self.running, self._is_waiting = self.running & ~mask, self._is_waiting & ~mask

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.cut()
            self._on_close()

    def _fit(self, tree: Tree, batch: Any) -> dict[str, Array]:
        parts = zip(tree.leaves, tree.flatten(batch), strict=True)
        return {leaf.name: fit(leaf, values, self._count) for leaf, values in parts}

    def _per_env(self, name: str, values: Any) -> Array:
        array = as_array(name, values)
        if array.shape != (self._count,):
            raise InvalidInput(f"{name} has the shape {array.shape}; give it ({self._count},)")
        return array

    def _loose(self, prefix: str, extras: Extras, mask: Bools) -> LooseValues:
        """Indexed by env."""
        loose = {}
        for name, (rows, present) in extras.items():
            wanted = mask if present is None else mask & present
            if rows is None or not wanted.any():
                continue
            given, values = extra_values(prefix + checked_name(name), rows, self._count, wanted)
            if len(values):
                loose[prefix + name] = Loose(np.flatnonzero(given), values)
        return loose


def _objects_of(leaves: Mapping[str, Array], mask: Bools) -> LooseValues:
    return {
        name: Loose(np.flatnonzero(mask), values[mask])
        for name, values in leaves.items()
        if values.dtype.hasobject
    }


def _of_one_env(loose: LooseValues, env: int, resets: Any) -> LooseValues:
    only_row = np.zeros(1, np.int64)
    own = {name: values[envs == env] for name, (envs, values) in loose.items()}
    if resets is not None:
        own[RESETS] = objects([plain(RESETS, resets)])
    return {name: Loose(only_row, values) for name, values in own.items() if len(values)}


def _in_order(index: Ints, values: Array) -> Loose:
    order = np.argsort(index)
    return Loose(index[order], values[order])
