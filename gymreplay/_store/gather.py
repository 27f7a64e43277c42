"""Gathers transitions whose observation and action both lie in the pool's rows."""

from typing import Any

import numpy as np

from gymreplay._kernels import hot_kernel, inlined
from gymreplay._kernels.intrinsics import LINE, copy_bytes, prefetch, zero_bytes
from gymreplay._store.columns import ArrayColumn
from gymreplay._store.rows import Array, Ints

_STEPS_AHEAD = 16
_MOST_LINES_AHEAD = 8  # In a longer value, the processor fetches ahead by itself.
_MOVE = 16  # Bytes that one instruction copies.
_MOST_MOVES = 8


def gather_steps(obs: ArrayColumn, action: ArrayColumn, rows: Ints) -> tuple[Array, Array, Array]:
    """Three gathers from one region in one call, since calls cost more than small rows do."""
    count = rows.shape[1]
    size = (count * obs.width + 7) & -8  # Keeps the next array aligned.
    out = np.empty(2 * size + count * action.width, np.uint8)
    spans = obs.offset, obs.width, action.offset, action.width
    _copy_steps(obs.region.data, *spans, rows, size, out)
    return (
        np.ndarray((count, *obs.shape), obs.dtype, out),
        np.ndarray((count, *action.shape), action.dtype, out, 2 * size),
        np.ndarray((count, *obs.shape), obs.dtype, out, size),
    )


@hot_kernel
def _copy_steps(
    source: Array,
    obs_offset: int,
    obs_width: int,
    action_offset: int,
    action_width: int,
    rows: Ints,
    size: int,
    out: Array,
) -> None:
    """Step by step, since a step's rows share cache lines. Later steps load meanwhile."""
    start, stride, count = np.int64(source.ctypes.data), source.shape[1], rows.shape[1]
    obs, action, obs_out = start + obs_offset, start + action_offset, np.int64(out.ctypes.data)
    next_out, action_out = obs_out + size, obs_out + 2 * size
    for later in range(count + _STEPS_AHEAD):
        if later < count:
            _prefetch(obs + rows[0, later] * stride, obs_width)
            _prefetch(action + rows[1, later] * stride, action_width)
            _prefetch(obs + rows[2, later] * stride, obs_width)
        step = later - _STEPS_AHEAD
        if step >= 0:
            _copy(obs_out + step * obs_width, obs, stride, obs_width, rows[0, step])
            _copy(action_out + step * action_width, action, stride, action_width, rows[1, step])
            _copy(next_out + step * obs_width, obs, stride, obs_width, rows[2, step])


@inlined
def _prefetch(address: Any, width: int) -> None:
    """As many turns for every address, so that no branch is mispredicted."""
    for line in range(0, min(width - 1, _MOST_LINES_AHEAD * LINE), LINE):
        prefetch(address + line)
    prefetch(address + width - 1)


@inlined
def _copy(target: Any, start: Any, stride: int, width: int, row: int) -> None:
    """With a size that the compiler knows, a copy is one instruction, not a call."""
    source = start + row * stride
    if row < 0:
        zero_bytes(target, width)
    elif _MOVE <= width <= _MOST_MOVES * _MOVE:
        done, last = 0, width - _MOVE
        while done < last:
            copy_bytes(target + done, source + done, _MOVE)
            done += _MOVE
        copy_bytes(target + last, source + last, _MOVE)
    elif width == 8:
        copy_bytes(target, source, 8)
    else:
        copy_bytes(target, source, width)
