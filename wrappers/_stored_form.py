"""Undoing the found transforms, to get the form in which an observation is stored."""

from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Leaf, Space, Tree
from gymreplay._store.rows import Array, Bools
from gymreplay._transforms import Stack
from gymreplay._transforms.carried_stack import CarriedStack, CarriedStackCheck, pack_older_frames
from gymreplay._transforms.chain import BoundTransform, Transforms, bind
from gymreplay._transforms.stack import StackCheck
from gymreplay.wrappers._nested import on_host, value_at, with_value


class StoredForm:
    """Undoes transforms, on one observation or on a batch of `num_envs`.

    Dropping the older frames of a stack is only correct if sampling will rebuild the same ones,
    so every stack is checked.
    """

    def __init__(self, transforms: Transforms, space: Space, num_envs: int | None) -> None:
        self._batch_shape = () if num_envs is None else (num_envs,)
        # Outermost first, each with a check if it is a stack.
        self._inverses: list[tuple[BoundTransform, Leaf, StackCheck | None]] = []
        for bound in bind(Tree("obs", space), transforms):
            stack, _, leaf = bound
            kind = CarriedStackCheck if isinstance(stack, CarriedStack) else StackCheck
            check = kind(stack, leaf, num_envs or 1) if isinstance(stack, Stack) else None
            self._inverses.insert(0, (bound, leaf, check))
        # The Atari case: one env, whose observation is a stack on its first axis and nothing more.
        (outermost, _, _), leaf, check = self._inverses[0]
        is_one_array = len(self._inverses) == 1 and num_envs is None and not leaf.path
        is_first_axis = isinstance(outermost, Stack) and outermost.axis == "first"
        self._fast_check = check if is_one_array and is_first_axis else None
        self._shape, self._dtype = leaf.shape, leaf.dtype
        self.has_stack = any(isinstance(transform, Stack) for transform in transforms)

    def __call__(self, obs: Any, first: bool, mask: Bools | None = None) -> Any:
        """`first`: the observation starts an episode. `mask`: the rows of a batch to check."""
        fast_check = self._fast_check
        is_usual = not first and type(obs) is np.ndarray
        if fast_check and is_usual and obs.shape == self._shape and obs.dtype is self._dtype:
            fast_check.check_next(obs)
            return obs[-1]
        for bound, leaf, check in self._inverses:
            value = self._array(obs, leaf)
            value = bound.undo(value) if check is None else check.newest(value, first, mask)
            obs = with_value(obs, leaf.path, value)
        return obs

    def older_frames(self, obs: object, mask: Bools) -> dict[int, bytes]:
        """By env: the frames that a first stack shows from before its episode, if it has any."""
        (stack, _, _), leaf, _ = self._inverses[0]
        if not isinstance(stack, CarriedStack):
            return {}
        stacks, envs = self._array(obs, leaf), np.flatnonzero(mask).tolist()
        return {env: packed for env in envs if (packed := pack_older_frames(stack, stacks[env]))}

    def _array(self, obs: object, leaf: Leaf) -> Array:
        try:
            value = np.asarray(on_host(value_at(obs, leaf.path)))
        except (LookupError, TypeError, ValueError) as error:
            raise InvalidInput(f"the env returned no array for {leaf.name} ({error!r})") from error
        expected = self._batch_shape + leaf.shape
        if value.shape != expected:
            raise InvalidInput(
                f"{leaf.name} has shape {value.shape}, but its space says {expected}"
            )
        return value
