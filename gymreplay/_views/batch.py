"""What sampling returns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np


class Batch:
    """Named fields, as attributes: tensors, dicts and tuples of tensors, or lists for text.

    Which fields there are depends on the view; `vars(batch)` lists them. A batch is the caller's
    own: writing to it changes nothing else, and no later call changes it.
    """

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __len__(self) -> int:
        return len(self.key)

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """The batch as tensors on a torch device."""
        import torch

        return self._map(lambda array: torch.as_tensor(array).to(device, non_blocking=non_blocking))

    def numpy(self) -> "Batch":
        """The batch as NumPy arrays. bfloat16, which NumPy lacks, becomes float32."""
        return self._map(_to_numpy)

    def pin_memory(self) -> "Batch":
        """The batch in pinned memory, as a torch DataLoader asks for."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, change: Callable[[Any], Any]) -> "Batch":
        return Batch(**map_arrays(change, vars(self)))

    def __repr__(self) -> str:
        return f"Batch({', '.join(f'{name}={_describe(v)}' for name, v in vars(self).items())})"


def map_arrays(change: Callable[[Any], Any], value: Any) -> Any:
    """Change every array or tensor among dicts and tuples. Lists hold objects, and stay."""
    if isinstance(value, dict):
        return {name: map_arrays(change, member) for name, member in value.items()}
    if isinstance(value, tuple):
        return tuple(map_arrays(change, member) for member in value)
    return change(value) if hasattr(value, "shape") else value


def _to_numpy(array: Any) -> Any:
    if isinstance(array, np.ndarray | np.generic):
        return array
    return (array.float() if "bfloat" in str(array.dtype) else array).numpy(force=True)


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_describe(v)}" for name, v in value.items()) + "}"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(_describe, value)) + ")"
    if isinstance(value, list):
        return f"list[{len(value)}]"
    if hasattr(value, "shape"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)
