"""Which leaves are images, and which of their axes are height and width."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gymnasium import spaces

from gymreplay._store.layout import Leaf
from gymreplay._transforms.stack import Stack

# An axis no longer than this may well count channels or stacked frames.
_SHORT_AXIS = 16


class Planes(NamedTuple):
    """An image's elements in memory order, with the axes on either side of (H, W) merged."""

    before: int
    height: int
    width: int
    after: int


def planes_of(
    shape: tuple[int, ...], channels_last: bool | None, stacks: Sequence[Stack] = ()
) -> Planes:
    """For frames of this shape, which has at least two axes, after these stacks."""
    earlier = math.prod(stack.size for stack in stacks if stack.axis != "last")
    later = math.prod(stack.size for stack in stacks if stack.axis == "last")
    if channels_last and any(stack.axis == "last" for stack in stacks):
        channels_last = None  # That describes the stack's axis, and leaves the frame's own open.
    if channels_last is None:
        channels_last = len(shape) >= 3 and shape[-1] < min(*shape[-3:-1], _SHORT_AXIS + 1)
    *before, height, width, channels = shape if channels_last and len(shape) >= 3 else (*shape, 1)
    return Planes(earlier * math.prod(before), height, width, channels * later)


def looks_like_image(leaf: Leaf) -> bool:
    """For a leaf of two axes or more. It may be a stack of vectors that the env made itself."""
    _, height, width, _ = planes_of(leaf.shape, None)
    shorter, longer = sorted((height, width))
    has_pixels = leaf.dtype.kind in "ub" or isinstance(leaf.space, spaces.MultiBinary)
    if len(leaf.shape) > 2:
        return has_pixels or shorter > _SHORT_AXIS or shorter == longer
    if shorter <= _SHORT_AXIS:
        return has_pixels and longer < 2 * shorter
    is_depth = isinstance(leaf.space, spaces.Box) and bool((leaf.space.low >= 0).all())
    return has_pixels or is_depth or shorter == longer
