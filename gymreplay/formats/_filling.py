"""The way into a buffer for steps that come in bulk."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gymreplay._buffer.buffer import ReplayBuffer
from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Layout
from gymreplay._store.rows import (
    FIRST,
    GAP,
    TERMINATED,
    TRUNCATED,
    Array,
    Bools,
    Ints,
    Loose,
    Rows,
)
from gymreplay._transforms import Transform

ORIGIN = "converted_from"  # The provenance's key for what a source said about itself.


@dataclass(frozen=True)
class Steps:
    """A chunk of steps. Observations and actions are lists of their leaves."""

    obs: Sequence[Array]
    action: Sequence[Array]
    reward: Array
    next_obs: Sequence[Array]
    terminated: Bools
    truncated: Bools
    step: Ints
    first: Bools  # Opens an episode.
    follows: Bools  # Its `obs` is the `next_obs` of the step before.
    apart: Bools | bool = False  # The episode that it opens did not come right after the last.
    # Extras by column name, indexed by step: of `obs`, and of the step or its `next_obs`.
    before: Mapping[str, Loose] = field(default_factory=dict)
    after: Mapping[str, Loose] = field(default_factory=dict)


@dataclass(frozen=True)
class Filler:
    """Appends to the first lane of a buffer."""

    buffer: ReplayBuffer
    layout: Layout

    def append(self, steps: Steps) -> None:
        """A step becomes one row, after one more for its `obs` unless it follows on."""
        starts = ~steps.follows
        led_to = np.arange(len(starts), dtype=np.int64) + np.cumsum(starts, dtype=np.int64)
        openers = led_to[starts] - 1
        records = np.zeros(len(led_to) + len(openers), self.layout.record)
        records["reward"][led_to] = steps.reward
        records["flags"][led_to] = steps.terminated * TERMINATED + steps.truncated * TRUNCATED
        opening = np.where((steps.step > 0) | steps.apart, FIRST | GAP, FIRST)
        records["flags"][openers] = np.where(steps.first, opening, GAP)[starts]
        records["step"][openers] = steps.step[starts]
        if len(openers) and not len(self.buffer):
            records["flags"][0] |= GAP
        before = {
            name: _moved(loose, led_to - 1, starts[loose.index])
            for name, loose in steps.before.items()
        }
        after = {
            name: Loose(led_to[index], values) for name, (index, values) in steps.after.items()
        }
        for leaf, obs, next_obs in zip(
            self.layout.obs.leaves, steps.obs, steps.next_obs, strict=True
        ):
            if leaf.fixed:
                records[leaf.name][openers], records[leaf.name][led_to] = obs[starts], next_obs
            else:
                before[leaf.name] = Loose(openers, obs[starts])
                after[leaf.name] = Loose(led_to, next_obs)
        for leaf, action in zip(self.layout.action.leaves, steps.action, strict=True):
            if leaf.fixed:
                records[leaf.name][led_to] = action
            else:
                after[leaf.name] = Loose(led_to, action)
        self.buffer._store.append(Rows(records, _merged(before, after)))

    def refusal_of(self, name: str, extra: Loose) -> InvalidInput | None:
        """Why `append` would refuse these values of an extra, if it would."""
        store = self.buffer._store
        try:
            with store.lock:
                store.loose.admit({name: extra})
        except InvalidInput as error:
            return error
        return None

    def cut(self) -> None:
        """End the episode that is running, if one is."""
        self.buffer._store.cut_all()


def _moved(loose: Loose, places: Ints, kept: Bools) -> Loose:
    return Loose(places[loose.index[kept]], loose.values[kept])


def _merged(before: dict[str, Loose], after: dict[str, Loose]) -> dict[str, Loose]:
    merged = before | after
    for name in before.keys() & after.keys():
        index, values = map(np.concatenate, zip(before[name], after[name], strict=True))
        order = np.argsort(index)
        merged[name] = Loose(index[order], values[order])
    return merged


@contextlib.contextmanager
def filling(
    arguments: Mapping[str, Any],
    layout: Layout,
    found: Sequence[Transform],
    provenance: Mapping[str, Any],
) -> Iterator[Filler]:
    """A new buffer. Spaces among its arguments take the place of those in `layout`."""
    settings: dict[str, Any] = {"capacity": None, **arguments}
    buffer = ReplayBuffer(**settings)
    try:
        if buffer.stats.total_steps:
            from gymreplay._locations.locations import without_secrets

            raise InvalidInput(
                f"{without_secrets(arguments['path'])} already holds steps; give a new path, or "
                "read the source without one and extend() that dataset's buffer with it"
            )
        layout = buffer._store.layout or layout
        buffer._adopt(layout, found)
        for key, value in provenance.items():
            buffer._note(key, value)
        yield Filler(buffer, layout)
        buffer.flush()
    except BaseException:
        buffer.close()
        raise
