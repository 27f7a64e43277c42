"""Steps that come without a wrapper: one at a time, an episode at a time, or from a buffer."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gymreplay._buffer.feeds import Feed, Named, Packed, named_values
from gymreplay._buffer.lanes import Lanes
from gymreplay._errors import InvalidInput
from gymreplay._store.grid import rows_of
from gymreplay._store.layout import Layout
from gymreplay._store.ragged import is_same
from gymreplay._store.rows import (
    EXTRAS,
    FIRST,
    GAP,
    TERMINATED,
    TRUNCATED,
    Ints,
    Loose,
    Rows,
)
from gymreplay._store.store import Store
from gymreplay._store.values import as_array, extra_values, fit


class Adder:
    """Writes the steps of one of `add`'s lanes, and notices where they do not follow on."""

    def __init__(self, store: Store, lane: int) -> None:
        self.feed = Feed(store, lane, on_close=lambda: None)
        self._store = store
        self._last_obs: Packed = None
        self._step = 0
        # The obs, action, end flag and step of an `add` that was interrupted, staged or not.
        self._unfinished: tuple[Packed, Packed, bool, int] | None = None

    def catch_up(self) -> None:
        """Learn what the lane holds, after something else has written to it."""
        store, layout = self._store, self._store.layout
        assert layout is not None
        with store.lock:
            store.commit()
            lane = store.pool.grid.lanes[self.feed.lane]
            if lane["head"] == lane["tail"]:
                return
            rows = rows_of(store.pool.grid, np.array([lane["tail"] - 1]))
            leaves = [store.gather_on_host(leaf, rows)[0] for leaf in layout.obs.leaves]
            self._last_obs = self.feed.pack_obs(layout.obs.unflatten(leaves))
            self._step = int(store.pool.grid.headers["step"][rows[0]])
            self.feed.take_over(is_open=lane["episode"] >= 0)
            self._unfinished = None

    def add(
        self,
        obs: Any,
        action: Any,
        next_obs: Any,
        outcome: tuple[Any, bool, bool],
        extras: Named | None,
        step: int | None,
    ) -> None:
        """`outcome` is the reward, `terminated` and `truncated`."""
        feed, unfinished, ends = self.feed, self._unfinished, outcome[1] or outcome[2]
        packed, action = feed.pack_obs(obs), feed.pack_action(action)
        if unfinished is None:
            expected = self._step if feed.running else 0
            follows = feed.running and _same(packed, self._last_obs)
        else:
            expected, follows = self._step_after_interruption(packed, action, ends), False
        if step is None:
            step = expected
        self._unfinished = packed, action, ends, step
        if not follows or step != expected:
            feed.start(packed, {}, step)
        try:
            feed.append(action, next_obs, *outcome, extras)
        except InvalidInput:
            feed.withdraw_start()
            self._unfinished = unfinished
            raise
        self._last_obs, self._step, self._unfinished = feed.last_obs, step + 1, None

    def _step_after_interruption(self, obs: Packed, action: Packed, ends: bool) -> int:
        """The caller either tries the interrupted step again, or has gone on to the next."""
        assert self._unfinished is not None
        last_obs, last_action, ended, step = self._unfinished
        if ends == ended and _same(obs, last_obs) and _same(action, last_action):
            return step
        if ended:
            self.feed.cut()
        return 0 if ended else step + 1


def _same(one: Packed, other: Packed) -> bool:
    if not isinstance(one, tuple):
        return bool(one == other)
    return one[0] == other[0] and all(
        is_same(values[0], other[1][name].values[0]) for name, (_, values) in one[1].items()
    )


def episode_rows(
    layout: Layout, obs: Any, action: Any, reward: Any, terminated: bool, extras: Named | None
) -> Rows:
    """A whole episode, checked. The caller fills in its lane."""
    rewards = as_array("reward", reward)
    if rewards.ndim != 1 or not len(rewards):
        raise InvalidInput(f"reward must have the shape (T,), T at least 1, not {rewards.shape}")
    length = len(rewards)
    records, loose = np.zeros(length + 1, layout.record), {}
    records["reward"][1:] = rewards
    records["flags"][[0, -1]] = FIRST, TERMINATED if terminated else TRUNCATED
    for tree, value, skipped in ((layout.obs, obs, 0), (layout.action, action, 1)):
        for leaf, part in zip(tree.leaves, tree.flatten(value), strict=True):
            values = fit(leaf, part, length + 1 - skipped)
            if leaf.fixed:
                records[leaf.name][skipped:] = values
            else:
                loose[leaf.name] = Loose(np.arange(skipped, length + 1), values)
    for name, rows in named_values({} if extras is None else extras):
        present, values = extra_values(EXTRAS + name, rows, length)
        loose[EXTRAS + name] = Loose(np.flatnonzero(present) + 1, values)
    return Rows(records, loose)


def copy_rows(chunks: Iterable[Rows], their_lanes: Ints, store: Store, lanes: Lanes) -> None:
    """Append an export whose rows are of `their_lanes` (ascending), each into an empty lane."""
    ours = np.array(lanes.take(len(their_lanes), empty=True), np.int64)
    is_new = np.ones(len(ours), bool)
    try:
        for rows in chunks:
            places = np.searchsorted(their_lanes, rows.records["lane"])
            seen, firsts = np.unique(places, return_index=True)
            rows.records["flags"][firsts[is_new[seen]]] |= GAP
            is_new[seen] = False
            rows.records["lane"] = ours[places]
            store.append(rows)
    finally:
        lanes.release(ours.tolist())
