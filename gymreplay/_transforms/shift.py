"""Random shifts of images, the augmentation of DrQ."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from gymreplay._checks import flag, settle, whole
from gymreplay._errors import InvalidInput
from gymreplay._kernels import kernel
from gymreplay._kernels.machine import copy_bytes
from gymreplay._store.layout import Leaf, Space
from gymreplay._store.rows import Array, Ints
from gymreplay._transforms.protocol import Keys, ObservationTransform, Read, Replay, checked_keys

_MOST_CHANNELS = 16


@dataclass(frozen=True)
class RandomShift(ObservationTransform):
    """Moves an image by up to `pad` pixels along each axis, repeating its edge.

    A stack or a sequence gets one shift, and `next_obs` another. Called on a tensor of shape
    (B, ..., H, W), it shifts each of the B by its own amount, drawn with torch's generator.

    Args:
        pad: The largest shift.
        channels_last: Whether images are (H, W, C). By default they are if the last axis is at
            most 16 long and shorter than the two before it.
        keys: Which keys of a Dict observation; by default every array with two axes or more.
    """

    pad: int = 4
    _: KW_ONLY
    channels_last: bool | None = None
    keys: Keys = None

    _needs = "an image"

    def __post_init__(self) -> None:
        settle(self, pad=whole("pad", self.pad, least=0), keys=checked_keys(self.keys))
        if self.channels_last is not None:
            settle(self, channels_last=flag("channels_last", self.channels_last))

    def __call__(self, images: Any) -> Any:
        """Shift each image of a (B, ...) tensor, with torch's global random state."""
        import torch

        if not isinstance(images, torch.Tensor) or images.ndim < 3 + bool(self.channels_last):
            given = getattr(images, "shape", type(images).__name__)
            raise InvalidInput(f"RandomShift takes a tensor of shape (B, ..., H, W), not {given}")
        shifts = torch.randint(-self.pad, self.pad + 1, (len(images), 2))
        planes = images.reshape(len(images), *self._planes(tuple(images.shape[1:])))
        return _shift_tensor(planes, shifts).reshape(images.shape)

    def _planes(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        """An image's shape as (planes, height, width, channels)."""
        is_last = self.channels_last
        if is_last is None:
            is_last = len(shape) >= 3 and shape[-1] < min(*shape[-3:-1], _MOST_CHANNELS + 1)
        *before, height, width, channels = shape if is_last else (*shape, 1)
        return math.prod(before), height, width, channels

    def _suits(self, leaf: Leaf) -> bool:
        return len(leaf.shape) >= 2 + bool(self.channels_last)

    def _leaf_space(self, leaf: Leaf) -> Space:
        return leaf.space

    def _reader(self, inner: Read, leaf: Leaf, replay: Replay) -> Read:
        count, height, width, channels = self._planes(leaf.shape)

        def read(rows: Ints, batch_axis: int) -> Any:
            images = inner(rows, batch_axis)
            sizes = [size if axis == batch_axis else 1 for axis, size in enumerate(rows.shape)]
            drawn = replay.seeds.generator().integers(-self.pad, self.pad + 1, (*sizes, 2))
            shifts = np.broadcast_to(drawn, (*rows.shape, 2)).reshape(-1, 2).copy()
            if not isinstance(images, np.ndarray):
                planes = images.reshape(rows.size, count, height, width, channels)
                return _shift_tensor(planes, shifts).reshape(images.shape)
            pixel = channels * images.itemsize
            lines = images.ravel().view(np.uint8).reshape(rows.size, count, height, width * pixel)
            out = replay.store.recycler.take(images.nbytes)
            _shift_lines(lines, shifts, pixel, out.reshape(lines.shape))
            return out.view(images.dtype).reshape(images.shape)

        return read


def _shift_tensor(planes: Any, shifts: Any) -> Any:
    """`planes` is (N, planes, H, W, C) and `shifts` (N, 2)."""
    import torch

    shifts = torch.as_tensor(shifts, device=planes.device)
    for axis in (2, 3):
        size = planes.shape[axis]
        sources = torch.arange(size, device=planes.device) + shifts[:, axis - 2, None]
        shape = [len(planes), 1, 1, 1, 1]
        shape[axis] = size
        planes = planes.gather(axis, sources.clamp(0, size - 1).view(shape).expand(planes.shape))
    return planes


@kernel
def _shift_lines(lines: Array, shifts: Ints, pixel: int, out: Array) -> None:
    """`lines` is (N, planes, H, bytes of a line), and a pixel is `pixel` bytes."""
    count, planes, height, size = lines.shape
    for image in range(count):
        across = min(max(shifts[image, 1] * pixel, pixel - size), size - pixel)
        left, right = max(-across, 0), size - max(across, 0)
        for plane in range(planes):
            for y in range(height):
                source = lines[image, plane, min(max(y + shifts[image, 0], 0), height - 1)]
                target = out[image, plane, y]
                start = np.int64(source.ctypes.data) + left + across
                copy_bytes(np.int64(target.ctypes.data) + left, start, right - left)
                for byte in range(left - 1, -1, -1):
                    target[byte] = target[byte + pixel]
                for byte in range(right, size):
                    target[byte] = target[byte - pixel]
