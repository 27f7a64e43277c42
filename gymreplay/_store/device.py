"""A column that lives on a torch device, where its gathers run too."""

import math
from typing import Any

import numpy as np

from gymreplay._store.rows import Array, Ints


def resolve_device(device: Any) -> Any:
    """The torch device that a buffer's `device` stands for."""
    import torch

    if device != "auto":
        return torch.device(device)
    if torch.cuda.is_available():
        return torch.empty(0, device="cuda").device
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def upload(device: Any, array: Array) -> Any:
    """Through pinned memory where there is such a thing, so that the copy overlaps other work."""
    import torch

    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        # torch keeps the pinned block until the copy has finished.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class DeviceColumn:
    """Held as bytes, since torch cannot index every dtype. Row 0 stays zero, for padding."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], device: Any, capacity: int | None
    ) -> None:
        import torch

        self._shape, self._device = shape, resolve_device(device)
        self._dtype = torch.from_numpy(np.zeros(0, dtype)).dtype
        self._width = math.prod(shape) * dtype.itemsize
        self._expected_rows = int(1.02 * (capacity or 0)) + 256
        self._data = torch.zeros((1, self._width), dtype=torch.uint8, device=self._device)

    def grow(self, rows: int) -> None:
        """A device's memory is taken when it is asked for, so wait until it is written."""

    def write(self, rows: Ints, values: Array) -> None:
        if not len(rows):
            return
        self._make_room(int(rows.max()) + 2)
        as_bytes = values.copy().reshape(-1).view(np.uint8).reshape(len(rows), self._width)
        self._data.index_copy_(0, upload(self._device, rows + 1), upload(self._device, as_bytes))

    def _make_room(self, rows: int) -> None:
        """Growing needs the old tensor and the new, so jump to full size while that is cheap."""
        import torch

        if rows <= len(self._data):
            return
        if rows > self._expected_rows:
            rows += rows // 4
        else:
            rows = 2 * rows if 16 * rows < self._expected_rows else self._expected_rows
        with torch.inference_mode(False):  # Or it could not be written outside that mode.
            larger = self._data.new_empty((rows, self._width))
            larger[: len(self._data)] = self._data
        self._data = larger

    def gather(self, rows: Ints, batch_axis: int = 0) -> Any:
        places = upload(self._device, np.maximum(rows.ravel() + 1, 0))
        values = self._data.index_select(0, places).reshape(-1)
        values = values.view(self._dtype) if len(values) else values.to(self._dtype)
        return values.reshape(rows.shape + self._shape)

    def release(self, slots: Ints) -> None:
        """The next rows overwrite them."""

    def nbytes(self, rows: int) -> int:
        held = min(rows + 1, len(self._data)) if self._device.type == "cpu" else len(self._data)
        return held * self._width
