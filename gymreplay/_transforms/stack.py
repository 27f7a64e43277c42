"""Frame stacking: building stacks from frames that are stored once, and checking an env's stacks.

The stack at step t holds frames t - size + 1 to t, oldest first, with padding in place of those
before the episode's start. `stack_frames` is that rule in NumPy, and `_find_frames` on store rows.
"""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, overload

import numpy as np
from gymnasium import spaces

from gymreplay._checks import check_choice, check_int, set_fields
from gymreplay._errors import InvalidInput
from gymreplay._kernels import hot_kernel, kernel
from gymreplay._store.addressing import IN_BLOCK, PADDING, BlockTable, key_of, row_of
from gymreplay._store.layout import Leaf, Space
from gymreplay._store.memory import BatchAllocator
from gymreplay._store.rows import Array, Bools, Ints
from gymreplay._transforms.transform import (
    Keys,
    ObservationTransform,
    Read,
    ReadContext,
    Values,
    checked_keys,
)

if TYPE_CHECKING:
    from torch import Tensor

_STACK_FIXES = (
    "If an env beneath FrameStackObservation reuses its array, use gymreplay's FrameStack. "
    "Otherwise describe the stack with stacked=gr.Stack(size, axis=, padding=), or store "
    "observations whole with stacked=False"
)


@dataclass(frozen=True)
class Stack(ObservationTransform):
    """The last `size` observations, oldest first.

    Args:
        size: The number of frames, k.
        axis: "first" gives (k, ...), "last" gives (..., k), and "channels" joins them along their
            own first axis: (k * C, H, W).
        padding: What fills the stack before an episode's start: its "reset" observation, or "zero".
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

    def _accepts(self, leaf: Leaf) -> bool:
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

    def _reader(self, inner: Read, leaf: Leaf, context: ReadContext) -> Read:
        pool, size, zeros = context.store.pool, self.size, self.padding == "zero"
        is_four_bytes = self.axis == "last" and size == 4 and leaf.dtype.itemsize == 1

        def read(rows: Ints, batch_axis: int) -> Values:
            frame_rows = np.empty((*rows.shape, size), np.int64)
            _find_frames(pool.table, rows.ravel(), size, zeros, frame_rows.ravel())
            frames = inner(frame_rows, batch_axis)
            if is_four_bytes and isinstance(frames, np.ndarray):
                stacks = _join_four_last(frames, leaf.nbytes, context.store.allocator)
                return stacks.reshape(*rows.shape, *leaf.shape, 4)
            return join_frames(self, frames, rows.ndim)

        return read


def stack_frames(stack: Stack, frames: Array, ages: Ints, start: int = 0) -> Array:
    """The stacks that end at `frames[start:]`. `ages` counts each frame's steps since a reset."""
    back, ages = np.arange(stack.size - 1, -1, -1), ages[start:, np.newaxis]
    positions = np.arange(start, len(frames))[:, np.newaxis] - np.minimum(back, ages)
    stacks, before_reset = frames[np.maximum(positions, 0)], back > ages
    stacks[before_reset] = padding_for(stack, stacks[before_reset])
    return join_frames(stack, stacks, 1)


def padding_for(stack: Stack, first_frame: Array) -> Array | int:
    """The value of the frames before an episode's first."""
    return first_frame if stack.padding == "reset" else 0


def is_padded(stack: Stack, stacks: Array) -> bool:
    """Whether each of a batch of stacks could be the first of an episode."""
    frames = split_frames(stack, stacks, 1)
    older, padding = frames[:, :-1], padding_for(stack, frames[:, -1:])
    if isinstance(padding, int):
        return not np.count_nonzero(older != padding)
    return older.tobytes() == np.broadcast_to(padding, older.shape).tobytes()  # So NaN equals NaN.


def is_next(stack: Stack, before: Array, after: Array) -> bool:
    """Whether the stack `after` is `before` with one new frame."""
    return split_frames(stack, before)[1:].tobytes() == split_frames(stack, after)[:-1].tobytes()


@overload
def join_frames(stack: Stack, frames: Array, lead: int = 0) -> Array: ...
@overload
def join_frames(stack: Stack, frames: "Tensor", lead: int = 0) -> "Tensor": ...
def join_frames(stack: Stack, frames: Values, lead: int = 0) -> Values:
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


class StackCheck:
    """Checks a recorder's stacks at every step: `is_padded`, then a faster, batched `is_next`."""

    def __init__(self, stack: Stack, leaf: Leaf, num_envs: int) -> None:
        self._stack = stack
        self._leaf = leaf
        nbytes = leaf.nbytes
        self._previous = np.zeros((num_envs, nbytes), np.uint8)
        # A step moves every frame but the oldest this many bytes towards the front.
        self._interleaved = stack.axis == "last"
        self._shift = leaf.dtype.itemsize if self._interleaved else nbytes // stack.size
        self._tail = memoryview(b"")  # For one env: the bytes that its next stack must start with.
        is_older = np.arange(nbytes) // self._shift % stack.size < stack.size - 1
        self._is_older = is_older[: -self._shift]

    def newest(self, stacked: Array, first: bool, mask: Bools | None) -> Array:
        """Return the newest frame. Raises if the older ones could not be rebuilt."""
        exact = stacked if stacked.dtype == self._leaf.dtype else stacked.astype(self._leaf.dtype)
        if first:
            self._check_padding(exact, mask)
            if mask is None:
                self._tail = memoryview(exact.tobytes())[self._shift :]
        elif mask is None and not self._interleaved:
            self.check_next(exact)
        else:
            self._check_overlap(exact, mask)
        if mask is None:
            return split_frames(self._stack, stacked)[-1, ...]
        return split_frames(self._stack, stacked, 1)[:, -1]

    def check_next(self, stacked: Array) -> None:
        """The fast path for one env whose frames are contiguous: a single memcmp."""
        data = stacked.tobytes()
        if not data.startswith(self._tail):
            raise self._not_continued()
        self._tail = memoryview(data)[self._shift :]

    def _check_padding(self, stacked: Array, mask: Bools | None) -> None:
        if not is_padded(self._stack, stacked[None] if mask is None else stacked[mask]):
            padding = "zeros" if self._stack.padding == "zero" else "copies of its newest frame"
            raise InvalidInput(
                f"{self._leaf.name} is not {self._stack}: at a reset its older frames are not "
                f"{padding}. {_STACK_FIXES}"
            )
        self._remember(self._bytes(stacked), mask)

    def _check_overlap(self, stacked: Array, mask: Bools | None) -> None:
        current = self._bytes(stacked)
        differs = current[:, : -self._shift] != self._previous[:, self._shift :]
        if self._interleaved:
            differs &= self._is_older
        if differs.any() and (mask is None or differs[mask].any()):
            raise self._not_continued()
        self._remember(current, mask)

    def _bytes(self, stacked: Array) -> Array:
        return np.ascontiguousarray(stacked).reshape(len(self._previous), -1).view(np.uint8)

    def _remember(self, current: Array, mask: Bools | None) -> None:
        if mask is None or mask.all():
            self._previous[:] = current
        else:
            self._previous[mask] = current[mask]

    def _not_continued(self) -> InvalidInput:
        return InvalidInput(
            f"{self._leaf.name} is not {self._stack}: its older frames are not the newer frames of "
            f"the observation before. {_STACK_FIXES}"
        )


def _bounds(space: Space) -> tuple[Array, Array]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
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
    """A fast path for four channels-last frames, which NumPy transposes a byte at a time."""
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
