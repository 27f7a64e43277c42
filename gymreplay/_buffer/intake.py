"""Settles what a buffer stores, as sources arrive, and gives each source its way in."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gymreplay._buffer.direct import Adder, copy_rows, episode_rows
from gymreplay._buffer.feeds import Feed, Named
from gymreplay._buffer.lanes import Lanes
from gymreplay._buffer.sampler import Sampler, Transforms
from gymreplay._buffer.vector_feed import VectorFeed
from gymreplay._errors import InvalidInput
from gymreplay._store.grid import PADDING
from gymreplay._store.guard import BufferBusy
from gymreplay._store.layout import Layout, Space
from gymreplay._store.rows import GAP, Loose
from gymreplay._store.storage import Storage
from gymreplay._store.store import Store
from gymreplay._store.values import guess_space
from gymreplay._transforms.chain import history_needed, transformed_space

_SPARE_LANE = 2**62 + 1  # Beyond any that `add` accepts.


class Intake:
    def __init__(self, sampler: Sampler, on_change: Callable[[], object]) -> None:
        self._sampler, self._store, self._on_change = sampler, sampler.store, on_change
        self._lanes = Lanes(self._store)
        self._adders: dict[int, Adder] = {}
        self._adding: set[int] = set()  # Lanes with an `add` under way.
        self._breaks = self._store.breaks

    def adopt(self, layout: Layout, found: Transforms) -> None:
        """Store these spaces from now on, or check that they are the ones already stored."""
        store, sampler = self._store, self._sampler
        with store.lock:
            held = store.layout
            if held is not None and (difference := held.difference(layout)):
                raise InvalidInput(f"{difference}; give this source a buffer of its own")
            # Bare frames, from `add` or from the constructor's spaces, can take on a recorder's.
            is_open = not sampler.found and (held is None or not held.declared or not self._is_used)
            if found != sampler.found and not is_open:
                raise InvalidInput(
                    f"the buffer replays {list(sampler.found) or 'no wrappers'}, but this source "
                    f"has {list(found) or 'none'}; wrap all its envs alike"
                )
            chain = (*found, *sampler.own)
            transformed_space(layout.obs.space, chain)
            store.keep_history(history_needed(chain))
            if held is None:
                store.set_layout(layout)
                if store.budget is not None:
                    store.budget.warn_of(store.capacity)
            elif layout.declared and not _has_same_spaces(held, layout):
                store.layout = layout
            sampler.set_found(found)
            self._on_change()

    @property
    def _is_used(self) -> bool:
        return bool(self._store.stats().total_steps or self._lanes.any_taken)

    def attach(self, seen: Space, stored: Space, action: Space, found: Transforms) -> Transforms:
        """Admit a recorder, and give the transforms that it must undo."""
        held = self._store.layout
        if found and held is not None and not self._sampler.found:
            try:
                stores_whole = held.difference(Layout(seen, action)) is None
            except InvalidInput:
                stores_whole = False
            if stores_whole:
                stored, found = seen, ()
        self.adopt(Layout(stored, action), found)
        return found

    def feed(self, on_close: Callable[[], None]) -> Feed:
        lanes = self._lanes.take(1)
        return Feed(self._store, lanes[0], self._closer(lanes, on_close))

    def vector_feed(self, count: int, on_close: Callable[[], None]) -> VectorFeed:
        lanes = self._lanes.take(count)
        return VectorFeed(self._store, lanes, self._closer(lanes, on_close))

    def _closer(self, lanes: list[int], on_close: Callable[[], None]) -> Callable[[], None]:
        def close() -> None:
            self._lanes.release(lanes)
            on_close()

        return close

    def _adder(self, lane: int) -> Adder:
        if self._breaks != self._store.breaks:  # What is added next starts an episode.
            for adder in self._adders.values():
                adder.feed.cut()
            self._breaks = self._store.breaks
        if lane not in self._adders:
            adder = Adder(self._store, self._lanes.take_preferred(lane))
            if adder.feed.lane == lane and lane not in self._lanes.released:
                adder.catch_up()  # A loaded buffer carries on where it was saved.
            self._adders[lane] = adder
        return self._adders[lane]

    def add(
        self,
        obs: Any,
        action: Any,
        next_obs: Any,
        outcome: tuple[Any, bool, bool],
        extras: Named | None,
        step: int | None,
        lane: int,
    ) -> None:
        store, adder = self._store, self._adders.get(lane)
        if adder is None or self._breaks != store.breaks:
            if store.layout is None:
                trial = _trial_store(obs, action, batched=False)
                Adder(trial, 0).add(obs, action, next_obs, outcome, extras, step)
                store.change(self._adopt_guess, trial)
            adder = store.change(self._adder, lane)
        if lane in self._adding:
            raise BufferBusy
        try:
            self._adding.add(lane)
            adder.add(obs, action, next_obs, outcome, extras, step)
            self._adding.discard(lane)  # Here too, since a debugger can raise at the line below.
        finally:
            self._adding.discard(lane)

    def add_episode(
        self, obs: Any, action: Any, reward: Any, terminated: bool, extras: Named | None, lane: int
    ) -> None:
        store = self._store
        layout = (store if store.layout else _trial_store(obs, action, batched=True)).layout
        assert layout is not None
        rows = episode_rows(layout, obs, action, reward, terminated, extras)
        store.check(rows.loose)
        if store.layout is None:
            self.adopt(layout, ())
        adder = self._adder(lane)
        if adder.feed.running or lane in self._adding:
            adder = self._adder(_SPARE_LANE)
        rows.records["lane"] = adder.feed.lane
        if not adder.feed.has_written:
            rows.records["flags"][0] |= GAP
        store.append(rows)
        adder.catch_up()

    def extend(self, other: Sampler) -> None:
        source, store = other.store, self._store
        if source is store:
            raise InvalidInput("a buffer cannot extend itself; extend a new one twice instead")
        first, second = sorted((source, store), key=id)  # One order, so that none deadlock.
        with first.lock, second.lock:
            store.change_soon(source.read, self._copy, other)

    def _copy(self, other: Sampler) -> None:
        source, store = other.store, self._store
        if source.layout is None:
            return
        for name, column in source.loose.columns.items():
            one = column.gather(np.array([PADDING], np.int64))
            store.check({name: Loose(np.zeros(1, np.int64), one)})
        # Frames from `add` are taken to be in the stored form, as `add` itself takes them.
        is_bare = not source.layout.declared and not other.found
        self.adopt(source.layout, self._sampler.found if is_bare else other.found)
        store.expect_history(source.history_held)
        state = source.pool.grid.lanes
        their_lanes = np.flatnonzero(state["head"] < state["tail"]).astype(np.int64)
        copy_rows(source.export(), their_lanes, store, self._lanes)

    def _adopt_guess(self, trial: Store) -> None:
        assert trial.layout is not None
        self.adopt(trial.layout, ())


def _has_same_spaces(held: Layout, given: Layout) -> bool:
    same = held.obs.space == given.obs.space and held.action.space == given.action.space
    return held.declared and bool(same)


def _trial_store(obs: Any, action: Any, batched: bool) -> Store:
    """A store to try a first call on, so that a bad one does not fix the buffer's spaces."""
    trial = Store(None, None, Storage(compress=False))
    spaces = guess_space("obs", obs, batched), guess_space("action", action, batched)
    trial.set_layout(Layout(*spaces, declared=False))
    return trial
