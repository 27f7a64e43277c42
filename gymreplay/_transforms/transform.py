"""What every observation transform provides, and how `keys` picks its leaves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._kernels.random import Seeds
from gymreplay._store.layout import Leaf, Space, Tree
from gymreplay._store.rows import Array, Bools, Ints
from gymreplay._store.store import Store

Keys = Sequence[str] | str | None

# Gives one leaf at these rows, whose batch axis is the second argument: a fresh NumPy array, or a
# tensor if the data is on a device. PADDING rows are zeros.
Read = Callable[[Ints, int], Any]


class ReadContext(NamedTuple):
    """What a transform may use while a batch is read."""

    store: Store
    seeds: Seeds


class ObservationTransform(ABC):
    keys: Keys
    _needs: ClassVar[str]  # What `_suits` asks for, in words.

    @abstractmethod
    def _suits(self, leaf: Leaf) -> bool: ...

    @abstractmethod
    def _leaf_space(self, leaf: Leaf) -> Space: ...

    @abstractmethod
    def _reader(self, inner: Read, leaf: Leaf, replay: ReadContext) -> Read:
        """Read the transformed leaf, given a way to read the leaf as it was."""

    def _apply(self, values: Any, seed: int) -> Any:
        """Transform an array or a tensor. Needed if a wrapper applies it to each observation."""
        raise NotImplementedError

    def _undo(self, values: Array) -> Array:
        """The exact inverse of `_apply`, which a recorder uses before it stores the values."""
        raise NotImplementedError

    def _chosen(self, tree: Tree, wrapper: object = None) -> list[Leaf]:
        """The leaves that this changes. Errors name the wrapper that applies it, if one does."""
        name = type(self if wrapper is None else wrapper).__name__
        everything = ", ".join(str(leaf) for leaf in tree.leaves)
        if self.keys is None:
            chosen = [leaf for leaf in tree.leaves if leaf.fixed and self._suits(leaf)]
            if not chosen:
                raise InvalidInput(f"{name} needs {self._needs}, but there is only {everything}")
            return chosen
        for key in self.keys:
            named = [leaf for leaf in tree.leaves if is_under(leaf, key)]
            if not named:
                raise InvalidInput(f"{name} has the key {key!r}, but there is only {everything}")
            for leaf in named:
                if not (leaf.fixed and self._suits(leaf)):
                    raise InvalidInput(f"{name} needs {self._needs}, but {key!r} is {leaf}")
        return [leaf for leaf in tree.leaves if any(is_under(leaf, key) for key in self.keys)]

    def _changed(self, tree: Tree, stored: Tree) -> list[Leaf]:
        """Those of `_chosen` that change on replay, where `stored` is known too."""
        return self._chosen(tree)

    def _fitted(self, stored: Leaf, earlier: Sequence[Any]) -> "ObservationTransform":
        """This transform for one leaf, given its stored form and its earlier transforms."""
        return self

    def _space(self, space: Space) -> Space:
        """The observation space after this transform."""
        tree = Tree("obs", space)
        chosen = {leaf.name for leaf in self._chosen(tree)}
        return tree.with_spaces(
            lambda leaf: self._leaf_space(leaf) if leaf.name in chosen else leaf.space
        )


def checked_keys(keys: Any) -> tuple[str, ...] | None:
    if keys is None:
        return None
    listed = (keys,) if isinstance(keys, str | int) else keys
    is_series = isinstance(listed, list | tuple) and len(listed) > 0
    if not is_series or not all(isinstance(key, str | int) for key in listed):
        raise InvalidInput(f"keys must be a list of an observation's keys, or None, not {keys!r}")
    return tuple(str(key) for key in listed)


def is_under(leaf: Leaf, key: str) -> bool:
    parts = [str(part) for part in leaf.path]
    return any("/".join(parts[:depth]) == key for depth in range(1, len(parts) + 1))


def fill_where(values: Any, where: Bools, value: float) -> None:
    """`values[where] = value`, for an array or a tensor."""
    if where.any():
        if isinstance(values, np.ndarray):
            values[where] = value
        else:
            as_signed(values)[as_tensor_like(where, values)] = value


def as_signed(tensor: Any) -> Any:
    """The same memory in a dtype that torch can index. It cannot uint16, uint32 or uint64."""
    if tensor.element_size() == 1 or tensor.dtype.is_signed:
        return tensor
    import torch

    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def as_tensor_like(array: Any, tensor: Any) -> Any:
    import torch

    return torch.as_tensor(array, device=tensor.device)


def torch_generator(seed: int, tensor: Any) -> Any:
    import torch

    return torch.Generator(tensor.device).manual_seed(seed)
