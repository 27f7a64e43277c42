"""Frame stacks, made from frames that are each stored once."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from gymreplay._checks import check_choice, check_int, set_fields
from gymreplay._kernels import hot_kernel, kernel
from gymreplay._store.addressing import IN_BLOCK, PADDING, BlockTable, key_of, row_of
from gymreplay._store.layout import Leaf, Space
from gymreplay._store.memory import BatchAllocator
from gymreplay._store.rows import Array, Ints
from gymreplay._transforms.transform import (
    Keys,
    ObservationTransform,
    Read,
    ReadContext,
    checked_keys,
)


@dataclass(frozen=True)
class Stack(ObservationTransform):
    """The last `size` observations, oldest first.

    Args:
        size: How many, k.
        axis: "first" gives (k, ...), "last" gives (..., k), and "channels" joins them along their
            own first axis: (k * C, H, W).
        padding: What stands before an episode's start: its "reset" observation, or "zero".
        keys: Which keys of a Dict observation; by default every array.
    """

    size: int = 4
    _: KW_ONLY
    axis: Literal["first", "last", "channels"] = "first"
    padding: Literal["reset", "zero"] = "reset"
    keys: Keys = None

    _needs = "an array"

    def __post_init__(self) -> None:
        check_choice("Stack's axis", self.axis, ("first", "last", "channels"))
        check_choice("Stack's padding", self.padding, ("reset", "zero"))
        set_fields(
            self, size=check_int("Stack's size", self.size, most=4096), keys=checked_keys(self.keys)
        )

    def _suits(self, leaf: Leaf) -> bool:
        return True

    def _leaf_space(self, leaf: Leaf) -> Space:
        space = leaf.space
        low, high = _bounds(space)
        if self.padding == "zero":
            low, high = np.minimum(low, np.zeros_like(low)), np.maximum(high, np.zeros_like(high))
        low, high = (join_frames(self, np.stack([bound] * self.size)) for bound in (low, high))
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return spaces.MultiDiscrete(high - low + 1, leaf.dtype.type, start=low)
        return spaces.Box(low, high, dtype=leaf.dtype.type)

    def _reader(self, inner: Read, leaf: Leaf, replay: ReadContext) -> Read:
        pool, size, zeros = replay.store.pool, self.size, self.padding == "zero"
        is_four_bytes = self.axis == "last" and size == 4 and leaf.dtype.itemsize == 1

        def read(rows: Ints, batch_axis: int) -> Any:
            frame_rows = np.empty((*rows.shape, size), np.int64)
            _find_frames(pool.table, rows.ravel(), size, zeros, frame_rows.ravel())
            frames = inner(frame_rows, batch_axis)
            if is_four_bytes and isinstance(frames, np.ndarray):
                stacks = _join_four_last(frames, leaf.nbytes, replay.store.allocator)
                return stacks.reshape(*rows.shape, *leaf.shape, 4)
            return join_frames(self, frames, rows.ndim)

        return read


def join_frames(stack: Stack, frames: Any, lead: int = 0) -> Any:
    """Lay out frames of shape (*`lead` axes, k, ...) as the stack's `axis` says."""
    shape = tuple(frames.shape)
    if stack.axis == "first" or len(shape) == lead + 1:
        return frames
    if stack.axis == "channels":
        return frames.reshape(*shape[:lead], stack.size * shape[lead + 1], *shape[lead + 2 :])
    if isinstance(frames, np.ndarray):
        return np.ascontiguousarray(np.moveaxis(frames, lead, -1))
    return frames.movedim(lead, -1).contiguous()


def split_frames(stack: Stack, stacked: Array, lead: int = 0) -> Array:
    """The inverse of `join_frames`, as a view."""
    if stack.axis == "first":
        return stacked
    if stack.axis == "last":
        return np.moveaxis(stacked, -1, lead)
    shape = stacked.shape
    return stacked.reshape(*shape[:lead], stack.size, shape[lead] // stack.size, *shape[lead + 1 :])


def _bounds(space: Any) -> tuple[Array, Array]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.asarray(space.start), np.asarray(space.start + counts - 1)


@hot_kernel
def _find_frames(table: BlockTable, rows: Ints, size: int, zeros: bool, frames: Ints) -> None:
    for place, row in enumerate(rows):
        age = table.headers[row].age if row >= 0 else 0
        for back in range(size):
            reach = min(back, age)
            if row < 0:
                frame = row
            elif zeros and back > age:
                frame = PADDING
            elif reach <= row & IN_BLOCK:
                frame = row - reach
            else:
                frame = row_of(table, key_of(table, row) - reach)
            frames[(place + 1) * size - 1 - back] = frame


def _join_four_last(frames: Array, width: int, allocator: BatchAllocator) -> Array:
    """The usual channels-last case, where NumPy's transpose goes a byte at a time."""
    out = allocator.take(frames.size)
    planes = frames.view(np.uint8).reshape(frames.size // max(4 * width, 1), 4, width)
    _interleave_four(planes, out.view("<u4").reshape(len(planes), width))
    return out.view(frames.dtype)


@kernel
def _interleave_four(planes: Array, out: Array) -> None:
    for stack in range(len(out)):
        a, b, c, d = planes[stack, 0], planes[stack, 1], planes[stack, 2], planes[stack, 3]
        pixels = out[stack]
        for i in range(len(pixels)):
            pixels[i] = a[i] | np.uint32(b[i]) << 8 | np.uint32(c[i]) << 16 | np.uint32(d[i]) << 24
