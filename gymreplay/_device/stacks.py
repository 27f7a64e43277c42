"""Dropping a recorder's older frames, with `StackCheck`'s checks made on the device."""

from typing import Any

import torch
from torch import Tensor

from gymreplay._device.ring import Ring, rows_differ, where_rows
from gymreplay._store.layout import Tree
from gymreplay._transforms import Stack
from gymreplay._transforms.chain import Transforms, bind


class DeviceStacks:
    """Works on the leaves of what the agent sees, in `tree`'s order."""

    def __init__(self, ring: Ring, tree: Tree, found: Transforms) -> None:
        self._ring, self._tree = ring, tree
        names = [leaf.name for leaf in tree.leaves]
        self._stacks = {
            names.index(bound.before.name): bound.transform
            for bound in bind(ring.layout.obs, found)
            if isinstance(bound.transform, Stack)
        }
        self.has_any = bool(self._stacks)
        self._kept: dict[int, Tensor] = {}  # The frames that each next stack must start with.

    def newest(self, seen: list[Tensor]) -> Any:
        """The observation in its stored form."""
        return self._tree.unflatten(
            [
                self._frames(place, seen)[:, -1] if place in self._stacks else values
                for place, values in enumerate(seen)
            ]
        )

    def restart(self, mask: Tensor, seen: list[Tensor]) -> Tensor:
        """Start episodes. Returns the chosen envs whose older frames are not padding."""
        is_wrong = torch.zeros_like(mask)
        for place, stack in self._stacks.items():
            frames = self._exact(place, seen)
            older, newer = frames[:, :-1], frames[:, 1:]
            padding = newer if stack.padding == "reset" else torch.zeros_like(older)
            is_wrong |= rows_differ(older, padding)
            self._kept[place] = where_rows(mask, newer, self._kept.get(place, newer))
        return is_wrong & mask

    def advance(self, seen: list[Tensor]) -> Tensor:
        """Take a step. Returns the envs whose stacks do not continue the ones before."""
        is_wrong = torch.zeros_like(self._ring.running)
        for place in self._stacks:
            frames = self._exact(place, seen)
            is_wrong |= rows_differ(frames[:, :-1], self._kept[place])
            self._kept[place] = frames[:, 1:].clone()
        return is_wrong

    def _exact(self, place: int, seen: list[Tensor]) -> Tensor:
        return self._frames(place, seen).to(self._ring.stored_dtype(self._tree.leaves[place].dtype))

    def _frames(self, place: int, seen: list[Tensor]) -> Tensor:
        """(envs, frames, ...)."""
        stack, values = self._stacks[place], seen[place]
        if stack.axis == "channels":
            return values.reshape(len(values), stack.size, -1, *values.shape[2:])
        return values.movedim(-1, 1) if stack.axis == "last" else values
