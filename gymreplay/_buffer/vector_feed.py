"""The way into a store for a whole batch of envs at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gymreplay._buffer.feeds import LooseValues, checked_name, join_extra, join_rows, staging_limit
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
    objects,
)
from gymreplay._store.store import Store, cut_markers
from gymreplay._store.values import as_array, extra_parts, fit

# Each name has one row for each env, and which of those are present (None: all).
Extras = Mapping[str, tuple[Any, Bools | None]]
Leaves = dict[str, Array]

_START, _STEP = 0, 1
_ONLY_ROW = np.zeros(1, np.int64)
_TERMINATED, _TRUNCATED = np.array(TERMINATED, np.uint8), np.array(TRUNCATED, np.uint8)


class VectorFeed:
    """A `Feed` for each of several envs, without a Python loop over them.

    With few envs a step costs what its NumPy calls cost, so the usual step makes few of them, and
    masks are tested with `count_nonzero`, which is several times quicker than `any` and `all`.

    Ctrl-C may stop any method at any line. The caller must then `cut` the envs that it was for.
    """

    def __init__(self, store: Store, lanes: Sequence[int], on_close: Callable[[], None]) -> None:
        assert store.layout is not None
        self._store, self._layout, self._on_close = store, store.layout, on_close
        self._count = count = len(lanes)
        self.lanes = np.array(lanes, np.int64)
        self.running = np.zeros(count, bool)
        self._limit = staging_limit(self._layout.record.itemsize, count)
        # Two records an env. A first row waits for its step, so no empty episode is ever stored.
        records = np.zeros((count, 2), self._layout.record)
        records["lane"] = self.lanes[:, np.newaxis]
        self._starts, self._steps = _fields(records[:, _START]), _fields(records[:, _STEP])
        self._starts["flags"][:] = FIRST | GAP
        # NumPy copies opaque records whole, but those with fields one field at a time.
        self._records = records.view((np.void, records.itemsize))
        self._chosen = np.zeros((count, 2), bool)
        self._start_loose: dict[int, LooseValues] = {}
        self._is_waiting = np.zeros(count, bool)
        self._object_names = [leaf.name for leaf in self._layout.leaves if not leaf.fixed]
        self._is_closed = False

    def begin(
        self, mask: Bools, obs: Any, obs_extras: Extras | None = None, resets: Any = None
    ) -> None:
        """Start an episode in the chosen envs, and cut those that were running there.

        `resets` has an entry for each env, as in `Feed.begin`.
        """
        self.cut(mask)
        leaves = self._fit(self._layout.obs, obs)
        for name, values in leaves.items():
            if name in self._starts:
                self._starts[name][mask] = values[mask]
        if obs_extras or self._object_names or resets is not None or self._start_loose:
            self._hold_loose(mask, leaves, obs_extras or {}, resets)
        self.running, self._is_waiting = self.running | mask, self._is_waiting | mask

    def _hold_loose(self, mask: Bools, leaves: Leaves, obs_extras: Extras, resets: Any) -> None:
        """Keep each first row's loose values apart, until its env's first step."""
        held: dict[int, Leaves] = {env: {} for env in np.flatnonzero(mask).tolist()}
        objects_of_obs = [
            (name, envs, [values]) for name, (envs, values) in self._objects(leaves, mask).items()
        ]
        for name, envs, parts in (*self._parts(OBS_EXTRAS, obs_extras, mask), *objects_of_obs):
            rows = [part[place : place + 1] for part in parts for place in range(len(part))]
            for env, row in zip(envs.tolist(), rows, strict=True):
                held[env][name] = row
        for env, own in held.items():
            if resets is not None and resets[env] is not None:
                own[RESETS] = objects([resets[env]])
            self._start_loose.pop(env, None)
            if own:
                self._start_loose[env] = {name: Loose(_ONLY_ROW, row) for name, row in own.items()}

    def pack_action(self, actions: Any) -> Leaves:
        leaves = self._fit(self._layout.action, actions)
        return {name: values.copy() for name, values in leaves.items()}

    def append(
        self,
        mask: Bools,
        actions: Leaves,
        obs: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        extras: Extras | None = None,
        obs_extras: Extras | None = None,
    ) -> None:
        """Stage one step of each chosen env, or raise and stage nothing."""
        steps, mask = self._steps, mask & self.running
        leaves = actions | self._fit(self._layout.obs, obs)
        for name, values in leaves.items():
            if name in steps:
                steps[name][...] = values
        steps["reward"][...] = self._per_env("rewards", rewards)
        ended = self._set_flags(terminated, truncated)
        loose = self._objects(leaves, mask) if self._object_names else {}
        if extras:
            loose |= self._loose(EXTRAS, extras, mask)
        if obs_extras:
            loose |= self._loose(OBS_EXTRAS, obs_extras, mask)
        if np.count_nonzero(self._is_waiting) or np.count_nonzero(mask) < self._count:
            self._stage_some(mask, loose)
        else:
            self._store.stage(self._records[:, _STEP].tobytes(), loose)
        if ended is not None:
            self.running = self.running & ~(mask & ended)
        if len(self._store.staged) >= self._limit or self._store.sink_failed:
            self._store.commit()

    def _set_flags(self, terminated: Any, truncated: Any) -> Bools | None:
        """Gives the envs that ended, or None if none did."""
        terminated = self._per_env("terminated", terminated).astype(bool, copy=False)
        truncated = self._per_env("truncated", truncated).astype(bool, copy=False)
        ended: Bools = terminated | truncated
        if not np.count_nonzero(ended):
            self._steps["flags"].fill(0)
            return None
        self._steps["flags"][...] = terminated * _TERMINATED | truncated * _TRUNCATED
        return ended

    def _stage_some(self, mask: Bools, loose: LooseValues) -> None:
        """The chosen envs' steps, each directly after its episode's first row if that waits."""
        starting, chosen = mask & self._is_waiting, self._chosen
        chosen[:, _START], chosen[:, _STEP] = starting, mask
        if loose or self._start_loose:
            loose = self._placed(loose, starting)
        if data := self._records[chosen].tobytes():
            self._store.stage(data, loose)
        if np.count_nonzero(starting):
            self._starts["flags"][starting] = FIRST
            self._is_waiting = self._is_waiting ^ starting

    def _placed(self, loose: LooseValues, starting: Bools) -> LooseValues:
        """The loose values of the chosen records, indexed by row instead of by env."""
        places = self._chosen.cumsum()[_STEP::2] - 1
        loose = {name: Loose(places[envs], values) for name, (envs, values) in loose.items()}
        envs = [env for env in self._start_loose if starting[env]]
        if not envs:
            return loose
        parts = [(places[env] - 1, self._start_loose.pop(env)) for env in envs]
        joined = join_rows(self._store, [*parts, (0, loose)])
        return {name: _in_order(*values) for name, values in joined.items()}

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
        running = mask & self.running
        if not np.count_nonzero(running):
            return
        self._mark_cuts(running)
        for env in [env for env in self._start_loose if mask[env]]:
            del self._start_loose[env]
        self._is_waiting = self._is_waiting & ~mask

    def _mark_cuts(self, running: Bools) -> None:
        is_open = running & ~self._is_waiting
        self.running = self.running & ~running
        if is_open.any():
            self._store.stage(cut_markers(self._layout, self.lanes[is_open]).tobytes(), {})

    def close(self) -> None:
        """Leaves waiting first rows alone, since a signal handler may call it during `append`."""
        if not self._is_closed:
            self._is_closed = True
            self._mark_cuts(self.running)
            self._on_close()

    def _fit(self, tree: Tree, batch: Any) -> Leaves:
        if tree.is_leaf:
            return {tree.root: fit(tree.leaves[0], batch, self._count)}
        parts = zip(tree.leaves, tree.flatten(batch), strict=True)
        return {leaf.name: fit(leaf, values, self._count) for leaf, values in parts}

    def _per_env(self, name: str, values: Any) -> Array:
        array = as_array(name, values)
        if array.shape != (self._count,):
            raise InvalidInput(f"{name} has the shape {array.shape}; give it ({self._count},)")
        return array

    def _loose(self, prefix: str, extras: Extras, mask: Bools) -> LooseValues:
        """Indexed by env. The first env's value decides a new column's kind, as with `Feed`."""
        return {
            name: Loose(envs, join_extra(self._store, name, parts, parts[0].dtype.hasobject))
            for name, envs, parts in self._parts(prefix, extras, mask)
        }

    def _parts(
        self, prefix: str, extras: Extras, mask: Bools
    ) -> Iterator[tuple[str, Ints, list[Array]]]:
        """Each extra that a chosen env has: its full name, those envs, and their values."""
        for name, (rows, present) in extras.items():
            wanted = mask if present is None else mask & present
            if rows is None or not wanted.any():
                continue
            given, parts = extra_parts(prefix + checked_name(name), rows, self._count, wanted)
            if parts:
                yield prefix + name, np.flatnonzero(given), parts

    def _objects(self, leaves: Leaves, mask: Bools) -> LooseValues:
        names = [name for name in self._object_names if name in leaves]
        return {name: Loose(np.flatnonzero(mask), leaves[name][mask]) for name in names}


def _fields(records: Array) -> Leaves:
    """A view of each field."""
    return {name: records[name] for name in records.dtype.names or ()}


def _in_order(index: Ints, values: Array) -> Loose:
    order = np.argsort(index)
    return Loose(index[order], values[order])
