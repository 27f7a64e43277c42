"""Proof that a stack's older frames are the ones that replay will put there."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Leaf
from gymreplay._store.rows import Bools
from gymreplay._transforms import Stack
from gymreplay._transforms.stack import split_frames

_STACK_FIXES = (
    "If an env beneath FrameStackObservation reuses its array, use gymreplay's FrameStack. "
    "Otherwise describe the stack with stacked=gr.Stack(size, axis=, padding=), or store "
    "observations whole with stacked=False"
)


class StackCheck:
    """Compares each stack with the one before it, as bytes, so that NaN equals NaN."""

    def __init__(self, stack: Stack, leaf: Leaf, num_envs: int) -> None:
        self._stack = stack
        self._leaf = leaf
        nbytes = leaf.nbytes
        self._previous = np.zeros((num_envs, nbytes), np.uint8)
        # A step moves every frame but the oldest this many bytes towards the front.
        self._interleaved = stack.axis == "last"
        self._shift = leaf.dtype.itemsize if self._interleaved else nbytes // stack.size
        self._tail = memoryview(b"")  # for one env: what its next stack must start with
        is_older = np.arange(nbytes) // self._shift % stack.size < stack.size - 1
        self._is_older = is_older[: -self._shift]

    def newest(self, stacked: NDArray[Any], first: bool, mask: Bools | None) -> NDArray[Any]:
        """The newest frame, once the others have proved to be known already."""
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

    def check_next(self, stacked: NDArray[Any]) -> None:
        """For one env whose frames lie one after another, where one memcmp does it."""
        data = stacked.tobytes()
        if not data.startswith(self._tail):
            raise self._not_continued()
        self._tail = memoryview(data)[self._shift :]

    def _check_padding(self, stacked: NDArray[Any], mask: Bools | None) -> None:
        frames = split_frames(self._stack, stacked[None] if mask is None else stacked[mask], 1)
        older, newest = frames[:, :-1], frames[:, -1:]
        if self._stack.padding == "zero":
            is_padded, padding = not older.any(), "zeros"
        else:
            is_padded = older.tobytes() == np.broadcast_to(newest, older.shape).tobytes()
            padding = "copies of its newest frame"
        if not is_padded:
            raise InvalidInput(
                f"{self._leaf.name} is not {self._stack}: at a reset its older frames are not "
                f"{padding}. {_STACK_FIXES}"
            )
        self._remember(self._bytes(stacked), mask)

    def _check_overlap(self, stacked: NDArray[Any], mask: Bools | None) -> None:
        current = self._bytes(stacked)
        differs = current[:, : -self._shift] != self._previous[:, self._shift :]
        if self._interleaved:
            differs &= self._is_older
        if differs.any() and (mask is None or differs[mask].any()):
            raise self._not_continued()
        self._remember(current, mask)

    def _bytes(self, stacked: NDArray[Any]) -> NDArray[np.uint8]:
        return np.ascontiguousarray(stacked).reshape(len(self._previous), -1).view(np.uint8)

    def _remember(self, current: NDArray[np.uint8], mask: Bools | None) -> None:
        if mask is None or mask.all():
            self._previous[:] = current
        else:
            self._previous[mask] = current[mask]

    def _not_continued(self) -> InvalidInput:
        return InvalidInput(
            f"{self._leaf.name} is not {self._stack}: its older frames are not the newer frames of "
            f"the observation before. {_STACK_FIXES}"
        )
