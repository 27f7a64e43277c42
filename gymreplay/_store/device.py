"""A column that lives on a torch device, where its gathers run too."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING

import numpy as np

from gymreplay._errors import NotEnoughMemory
from gymreplay._store.addressing import BLOCK
from gymreplay._store.columns import ColumnReservation
from gymreplay._store.memory import grow_with_headroom
from gymreplay._store.rows import Array, Ints

if TYPE_CHECKING:
    import torch

_STAGING_BYTES = 4 << 20
_MAX_STAGING_ROWS = 1 << 14


def resolve_device(device: str | torch.device) -> torch.device:
    """The torch device that a buffer's `device` stands for."""
    import torch

    if device != "auto":
        return torch.device(device)
    if torch.cuda.is_available():
        return torch.empty(0, device="cuda").device
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def upload(device: torch.device, values: Array | torch.Tensor) -> torch.Tensor:
    """Copy from the host. On CUDA it uses pinned memory, so that the host need not wait.

    On MPS it blocks, since a copy in the background would not keep its source alive.
    """
    import torch

    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and not torch.compiler.is_compiling():
        # torch keeps the pinned block until the copy has finished.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def lacks_float64(device: torch.device) -> bool:
    return device.type == "mps"


class DeviceColumn:
    """Stores bytes, since torch cannot index every dtype. Row 0 stays zero, for padding."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        device: str | torch.device,
        capacity: int | None,
    ) -> None:
        import torch

        self.shape, self.dtype, self._device = shape, dtype, resolve_device(device)
        self._tensor_dtype = torch.from_numpy(np.zeros(0, dtype)).dtype
        self.width = math.prod(shape) * dtype.itemsize
        self._expected_rows = int(1.02 * (capacity or 0)) + 8 * BLOCK
        self._data = torch.zeros((1, self.width), dtype=torch.uint8, device=self._device)
        # Row numbers and values are uploaded to these, so that a write allocates nothing there.
        self._staging: tuple[torch.Tensor, torch.Tensor] | None = None

    def reserve(self, wanted: ColumnReservation) -> None:
        """Growing needs the old tensor and the new, so jump to full size while that is cheap."""
        if self._staging is None and self._device.type != "cpu":
            size = min(max(_STAGING_BYTES // max(self.width, 1), 1), _MAX_STAGING_ROWS)
            self._staging = self._empty((size,), "int64"), self._empty((size, self.width), "uint8")
        rows = wanted.rows + 1
        if rows <= len(self._data):
            return
        if rows > self._expected_rows:
            preferred = rows + rows // 4
        else:
            preferred = 2 * rows if 16 * rows < self._expected_rows else self._expected_rows
        grow_with_headroom(self._grow, rows, preferred)

    def _grow(self, rows: int) -> None:
        larger = self._empty((rows, self.width), "uint8")
        larger[: len(self._data)] = self._data
        self._data = larger

    def _empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        import torch

        try:
            with torch.inference_mode(False):  # Otherwise it is read-only outside that mode.
                return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
        except RuntimeError as error:
            # Only CUDA's allocator has a class for this.
            if "memory" not in str(error).lower() and "buffer size" not in str(error):
                raise
            raise NotEnoughMemory(
                f"storage='device' cannot take {math.prod(shape) / 1e6:,.0f} MB on {self._device}. "
                "The buffer still holds its steps; give a lower capacity, or use storage='ram'"
            ) from error

    def write(self, rows: Ints, values: Array) -> None:
        import torch

        as_bytes = values.copy().reshape(-1).view(np.uint8).reshape(len(rows), self.width)
        if self._staging is None:
            self._data.index_copy_(0, torch.from_numpy(rows + 1), torch.from_numpy(as_bytes))
            return
        (indices, staged), size = self._staging, len(self._staging[0])
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            own = _upload_into(indices, rows[part] + 1), _upload_into(staged, as_bytes[part])
            self._data.index_copy_(0, *own)

    def gather(self, rows: Ints, batch_axis: int = 0) -> torch.Tensor:
        indices = upload(self._device, np.maximum(rows.ravel() + 1, 0))
        values = self._data.index_select(0, indices).reshape(-1)
        values = values.view(self._tensor_dtype) if len(values) else values.to(self._tensor_dtype)
        return values.reshape(rows.shape + self.shape)

    def release(self, slots: Ints) -> None:
        """Nothing is erased, since the next rows overwrite them."""

    def free_pages(self, starts: Ints, stops: Ints) -> None:
        """Part of a tensor cannot be freed."""

    def nbytes(self, resident: Ints) -> int:
        rows = len(self._data)
        return self.width * (
            min(len(resident) * BLOCK + 1, rows) if self._staging is None else rows
        )


def _upload_into(target: torch.Tensor, array: Array) -> torch.Tensor:
    import torch

    tensor, is_pinned = torch.from_numpy(array), False
    if target.device.type == "cuda":
        with contextlib.suppress(RuntimeError):  # Without pinned memory the copy just blocks.
            tensor, is_pinned = tensor.pin_memory(), True
    return target[: len(array)].copy_(tensor, non_blocking=is_pinned)
