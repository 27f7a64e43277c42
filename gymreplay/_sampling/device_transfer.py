"""Turning a batch's arrays into tensors of the buffer's dtype, on its device."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store.device import resolve_device, upload
from gymreplay._store.rows import Array

FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


def checked_dtype(dtype: object) -> str | None:
    """The name of a float dtype, given as text or as NumPy's or torch's."""
    if dtype is None:
        return None
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in FLOAT_NAMES:
        raise InvalidInput(f"dtype must be one of {', '.join(FLOAT_NAMES)} or None, not {dtype!r}")
    return name


def checked_device(device: Any) -> Any:
    """Refuse an unavailable device now. "cpu" and "auto" are accepted without importing torch."""
    if isinstance(device, str) and device in ("cpu", "auto"):
        return device
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = re.split(r"\n|\. ", str(error))[0][:120]
        raise InvalidInput(
            f"the device {str(device)!r} is not available ({reason}); use 'cpu' or 'auto'"
        ) from None


class DeviceTransfer:
    """Casts and moves a batch's fields."""

    def __init__(self, device: Any, dtype: str | None) -> None:
        import torch

        self.device = resolve_device(device)
        self.on_host = self.device.type == "cpu"
        # For rewards, discounts, weights and values, which half precision would spoil.
        self.float_dtype = np.dtype(np.float64 if dtype in (None, "float64") else np.float32)
        if self.device.type == "mps":  # It has no float64.
            self.float_dtype = np.dtype(np.float32)
        self.to_tensor: Callable[[Array], torch.Tensor]
        self.to_tensor = (
            torch.from_numpy if self.on_host else functools.partial(upload, self.device)
        )
        self._torch_dtype = getattr(torch, dtype) if dtype else None
        self._host_dtype = np.dtype(dtype) if dtype and dtype != "bfloat16" else None

    def keeps_dtype(self, dtype: np.dtype[Any]) -> bool:
        """Whether `cast` is the same as `to_tensor` for this dtype."""
        return dtype.kind in "biu" or dtype is self._host_dtype

    def cast(self, values: Any) -> Any:
        """For observations, actions and extras: floats get the buffer's dtype."""
        if type(values) is np.ndarray:
            if values.dtype is self._host_dtype:
                return self.to_tensor(values)
            kind = values.dtype.kind
            if kind == "O":
                return values.tolist()
            if not values.dtype.isnative:  # An extra keeps the byte order that it came in.
                values = values.astype(values.dtype.type)
            if kind != "f":
                return self.to_tensor(values)
            if self._host_dtype is not None:
                return self.to_tensor(values.astype(self._host_dtype))
            values = self.to_tensor(values)
        if self._torch_dtype is not None and values.is_floating_point():
            return values.to(self._torch_dtype)
        return values
