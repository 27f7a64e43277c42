"""From the observation that the agent sees to the least from which it can be redone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Leaf, Tree
from gymreplay._transforms import Stack
from gymreplay.wrappers._discovery import Layer, Redoable
from gymreplay.wrappers._nested import value_at, with_value

if TYPE_CHECKING:
    from gymreplay import ReplayBuffer

Mask = NDArray[np.bool_]

_STACK_FIXES = (
    "If an env beneath FrameStackObservation reuses its array, use gymreplay's FrameStack. "
    "Otherwise describe the stack with stacked=gr.Stack(size, axis=, padding=), or store "
    "observations whole with stacked=False"
)


def attach(
    buffer: ReplayBuffer,
    seen_space: gym.Space[Any],
    action_space: gym.Space[Any],
    layers: Sequence[Layer],
    provenance: dict[str, Any],
    num_envs: int | None = None,
) -> StoredForm | None:
    """Joins a recorder to the buffer. None if observations are stored as they are seen."""
    if not hasattr(buffer, "_attach"):
        raise InvalidInput(f"buffer must be a gymreplay.ReplayBuffer, not {type(buffer).__name__}")
    stored_space = layers[-1].inner_space if layers else seen_space
    found = tuple(layer.transform for layer in reversed(layers))
    to_undo = buffer._attach(seen_space, stored_space, action_space, found, provenance)
    return StoredForm(to_undo, stored_space, num_envs) if to_undo else None


class StoredForm:
    """Undoes transforms, on one observation or on a batch of `num_envs`.

    Dropping the older frames of a stack is only right if they are what replay will put there, so
    every stack is checked.
    """

    def __init__(
        self, transforms: Sequence[Redoable], space: gym.Space[Any], num_envs: int | None
    ) -> None:
        self._batch_shape = () if num_envs is None else (num_envs,)
        self._undoings: list[tuple[Redoable, Leaf, _StackCheck | None]] = []
        for transform in transforms:
            changed = {leaf.path for leaf in transform.chosen(Tree("obs", space))}
            space = transform.space(space)
            for leaf in Tree("obs", space).leaves:
                if leaf.path in changed:
                    check = None
                    if isinstance(transform, Stack):
                        check = _StackCheck(transform, leaf, num_envs or 1)
                    self._undoings.insert(0, (transform, leaf, check))

    def __call__(self, obs: Any, first: bool, mask: Mask | None = None) -> Any:
        """`first`: the observation opens an episode. `mask`: the rows of a batch that count."""
        for transform, leaf, check in self._undoings:
            value = self._array(obs, leaf)
            if check is not None:
                value = check.newest(value, first, mask)
            else:
                assert not isinstance(transform, Stack)
                value = transform.undo(value)
            obs = with_value(obs, leaf.path, value)
        return obs

    def _array(self, obs: Any, leaf: Leaf) -> NDArray[Any]:
        try:
            value = np.asarray(value_at(obs, leaf.path))
        except (LookupError, TypeError, ValueError) as error:
            raise InvalidInput(f"the env returned no array for {leaf.name} ({error!r})") from error
        expected = self._batch_shape + leaf.shape
        if value.shape != expected:
            raise InvalidInput(
                f"{leaf.name} has shape {value.shape}, but its space says {expected}"
            )
        return value


class _StackCheck:
    """Compares each stack with the one before it, as bytes, so that NaN equals NaN."""

    def __init__(self, stack: Stack, leaf: Leaf, num_envs: int) -> None:
        self._stack = stack
        self._leaf = leaf
        items = int(np.prod(leaf.shape))
        nbytes = items * leaf.dtype.itemsize
        self._memory = bytearray(num_envs * nbytes)
        self._previous = np.frombuffer(self._memory, np.uint8).reshape(num_envs, nbytes)
        # A step moves every frame but the oldest this many bytes towards the front.
        self._interleaved = stack.axis == "last"
        self._shift = leaf.dtype.itemsize if self._interleaved else nbytes // stack.size
        self._tail = memoryview(self._memory)[self._shift :]
        is_older = np.arange(nbytes) // self._shift % stack.size < stack.size - 1
        self._is_older = is_older[: -self._shift]

    def newest(self, stacked: NDArray[Any], first: bool, mask: Mask | None) -> NDArray[Any]:
        """The newest frame, once the others have proved to be known already."""
        exact = stacked if stacked.dtype == self._leaf.dtype else stacked.astype(self._leaf.dtype)
        if first:
            self._check_padding(exact, mask)
        elif mask is None and not self._interleaved:
            data = exact.tobytes()
            if not data.startswith(self._tail):
                raise self._not_continued()
            self._memory[:] = data
        else:
            self._check_overlap(exact, mask)
        if mask is None:
            return self._stack.split(stacked)[-1, ...]
        return self._stack.split(stacked, 1)[:, -1]

    def _check_padding(self, stacked: NDArray[Any], mask: Mask | None) -> None:
        frames = self._stack.split(stacked[None] if mask is None else stacked[mask], 1)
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

    def _check_overlap(self, stacked: NDArray[Any], mask: Mask | None) -> None:
        current = self._bytes(stacked)
        differs = current[:, : -self._shift] != self._previous[:, self._shift :]
        if self._interleaved:
            differs &= self._is_older
        if differs.any() and (mask is None or differs[mask].any()):
            raise self._not_continued()
        self._remember(current, mask)

    def _bytes(self, stacked: NDArray[Any]) -> NDArray[np.uint8]:
        return np.ascontiguousarray(stacked).reshape(len(self._previous), -1).view(np.uint8)

    def _remember(self, current: NDArray[np.uint8], mask: Mask | None) -> None:
        if mask is None or mask.all():
            self._previous[:] = current
        else:
            self._previous[mask] = current[mask]

    def _not_continued(self) -> InvalidInput:
        return InvalidInput(
            f"{self._leaf.name} is not {self._stack}: its older frames are not the newer frames of "
            f"the observation before. {_STACK_FIXES}"
        )
