"""Runs of consecutive steps, laid along a time axis. Sequences and Episodes are both made here."""

from typing import Any, NamedTuple

import numpy as np

from gymreplay._kernels import inlined, kernel
from gymreplay._store.grid import PADDING, Grid, clipped, header_of, lane_of, row_of
from gymreplay._store.rows import FIRST, START, STEPPED, TERMINATED, TRUNCATED, Array, Bools, Ints
from gymreplay._views.reader import Reader


class Window(NamedTuple):
    """All of shape (B, T) or (T, B). Rows and keys are PADDING, and the rest zero, off the mask."""

    keys: Ints
    rows: Ints  # The observations.
    led_to: Ints  # Where the steps that leave them arrive.
    shown: Ints  # Whose action, reward and flags are shown: `led_to`, or `rows` for arrivals.
    reward: Array
    terminated: Bools
    truncated: Bools
    first: Bools
    mask: Bools


def lay_out(
    reader: Reader,
    keys: Ints,
    length: int,
    *,
    time_major: bool,
    burn_in: int = 0,
    cross: bool = False,
    arrivals: bool = False,
) -> Window:
    """The `length` steps from each key on, after `burn_in` earlier ones."""
    count, steps = len(keys), burn_in + length
    shape = (steps, count) if time_major else (count, steps)
    places = np.full((4, count * steps), PADDING)
    reward = np.zeros(count * steps, reader.real)
    flags = np.zeros((4, count * steps), bool)
    strides = (1, count) if time_major else (steps, 1)
    settings = length, burn_in, cross, arrivals, reader.low, reader.high
    _walk(reader.pool.grid, keys, *strides, *settings, places, reward, flags)
    return Window(*places.reshape(4, *shape), reward.reshape(shape), *flags.reshape(4, *shape))


def step_fields(reader: Reader, window: Window) -> dict[str, Any]:
    """The fields that every view with a time axis has."""
    extras, present = reader.extras(window.rows, window.led_to)
    return {
        "action": reader.action(window.shown),
        "reward": reader.tensor(window.reward),
        "terminated": reader.tensor(window.terminated),
        "truncated": reader.tensor(window.truncated),
        "mask": reader.tensor(window.mask),
        "keys": reader.tensor(window.keys),
        "extras": extras,
        "present": present,
    }


@kernel
def _walk(
    grid: Grid,
    keys: Ints,
    item_stride: int,
    time_stride: int,
    length: int,
    burn_in: int,
    cross: bool,
    arrivals: bool,
    low: float,
    high: float,
    places: Ints,
    reward: Array,
    flags: Bools,
) -> None:
    for item, start in enumerate(keys):
        lane = lane_of(grid, start)
        earlier = min(burn_in, header_of(grid, start).age, start - lane.head)
        key = start - earlier
        for time in range(burn_in - earlier, burn_in + length):
            place, row = item * item_stride + time * time_stride, row_of(grid, key)
            own = grid.headers[row]
            led_to = row_of(grid, key + 1) if own.flags & STEPPED else PADDING
            shown = led_to if not arrivals else PADDING if own.flags & START else row
            places[0, place], places[1, place] = key, row
            places[2, place], places[3, place] = led_to, shown
            flags[2, place], flags[3, place] = own.flags & FIRST != 0 and own.step == 0, True
            if shown >= 0:
                header = grid.headers[shown]
                reward[place] = clipped(header.reward, low, high)
                flags[0, place] = header.flags & TERMINATED != 0
                flags[1, place] = header.flags & TRUNCATED != 0
            key = _next_key(grid, key, led_to, cross, arrivals)
            if key < 0:
                break


@inlined
def _next_key(grid: Grid, key: int, led_to: int, cross: bool, arrivals: bool) -> int:
    """-1 at the end of a window that does not cross. One that does was judged to fit."""
    if arrivals:
        return key + 1 if cross or led_to >= 0 else -1
    if grid.headers[led_to].flags & STEPPED:
        return key + 1
    return key + 2 if cross else -1
