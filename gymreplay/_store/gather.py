"""Gathers transitions whose observation and action are both in the pool's rows."""

import numpy as np

from gymreplay._kernels import hot_kernel, inlined
from gymreplay._kernels.intrinsics import (
    LINE,
    ROWS_AHEAD,
    Address,
    copy_small,
    prefetch,
    zero_bytes,
)
from gymreplay._store.columns import ArrayColumn
from gymreplay._store.rows import Array, Ints

_MOST_LINES_AHEAD = 8  # In a longer value, the processor fetches ahead by itself.


def gather_steps(obs: ArrayColumn, action: ArrayColumn, rows: Ints) -> tuple[Array, Array, Array]:
    """Gather obs, action and next_obs in one call, since calls cost more than small rows do."""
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
    """Copies step by step, which beats column by column because a step's rows share cache lines."""
    start, stride, count = np.int64(source.ctypes.data), source.shape[1], rows.shape[1]
    obs, action, obs_out = start + obs_offset, start + action_offset, np.int64(out.ctypes.data)
    next_out, action_out = obs_out + size, obs_out + 2 * size
    for later in range(count + ROWS_AHEAD):
        if later < count:
            _prefetch(obs + rows[0, later] * stride, obs_width)
            _prefetch(action + rows[1, later] * stride, action_width)
            _prefetch(obs + rows[2, later] * stride, obs_width)
        step = later - ROWS_AHEAD
        if step >= 0:
            _copy(obs_out + step * obs_width, obs, stride, obs_width, rows[0, step])
            _copy(action_out + step * action_width, action, stride, action_width, rows[1, step])
            _copy(next_out + step * obs_width, obs, stride, obs_width, rows[2, step])


@inlined
def _prefetch(address: Address, width: int) -> None:
    """Loops equally often for every address, so that no branch is mispredicted."""
    for line in range(0, min(width - 1, _MOST_LINES_AHEAD * LINE), LINE):
        prefetch(address + line)
    prefetch(address + width - 1)


@inlined
def _copy(target: Address, start: Address, stride: int, width: int, row: int) -> None:
    if row < 0:
        zero_bytes(target, width)
    else:
        copy_small(target, start + row * stride, width)
