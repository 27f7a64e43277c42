"""From the observation that the agent sees to the least from which it can be redone."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from gymreplay._buffer.destination import Recordable, destination_of
from gymreplay._errors import InvalidInput
from gymreplay._schema import Source
from gymreplay._store.layout import Leaf, Tree
from gymreplay._store.rows import Bools
from gymreplay._transforms import Stack
from gymreplay._transforms.chain import BoundTransform, Transforms, bind
from gymreplay.wrappers._detection import Layer
from gymreplay.wrappers._gymnasium_compat import in_a_worker
from gymreplay.wrappers._nested import value_at, with_value
from gymreplay.wrappers._stack_check import StackCheck
from gymreplay.wrappers._wrapper_chain import unwrap


def attach(
    env: Any,
    buffer: Recordable,
    seen_space: gym.Space[Any],
    action_space: gym.Space[Any],
    layers: Sequence[Layer],
    provenance: dict[str, Any],
    stacked: Any,
    num_envs: int | None = None,
) -> StoredForm | None:
    """Joins a recorder to the buffer. None if observations are stored as they are seen."""
    destination = destination_of(buffer)
    if in_a_worker() and destination.is_in_memory_only:
        warnings.warn(
            "this recorder is in a vector env's worker process, so its steps never reach the "
            "parent's buffer; put RecordVector around the vector env, or with Stable-Baselines3 "
            "use gymreplay.sb3.ReplayBuffer",
            stacklevel=3,
        )
    if any(vars(inner).get("buffer") is buffer for inner in unwrap(env)[0]):
        twice = "this env already records into this buffer, so each step will be stored twice"
        warnings.warn(f"{twice}; from_config's env needs no Record of yours", stacklevel=3)
    stored_space = layers[-1].inner_space if layers else seen_space
    found = tuple(layer.transform for layer in reversed(layers))
    to_undo = destination.attach(Source(seen_space, stored_space, action_space, found, provenance))
    if stacked and not to_undo:
        warnings.warn(
            f"stacked={stacked!r} has no effect, since this buffer already stores observations "
            "whole; give the recorder a new buffer, with no observation_space",
            stacklevel=3,
        )
    return StoredForm(to_undo, stored_space, num_envs) if to_undo else None


class StoredForm:
    """Undoes transforms, on one observation or on a batch of `num_envs`.

    Dropping the older frames of a stack is only right if they are what replay will put there, so
    every stack is checked.
    """

    def __init__(self, transforms: Transforms, space: gym.Space[Any], num_envs: int | None) -> None:
        self._batch_shape = () if num_envs is None else (num_envs,)
        self._undoings: list[tuple[BoundTransform, Leaf, StackCheck | None]] = []
        for bound in bind(Tree("obs", space), transforms):
            transform, _, leaf = bound
            check = (
                StackCheck(transform, leaf, num_envs or 1) if isinstance(transform, Stack) else None
            )
            self._undoings.insert(0, (bound, leaf, check))
        # The Atari case: one env, whose observation is a stack on its first axis and nothing more.
        (outermost, _, _), leaf, check = self._undoings[0]
        is_one_array = len(self._undoings) == 1 and num_envs is None and not leaf.path
        is_first_axis = isinstance(outermost, Stack) and outermost.axis == "first"
        self._only_check = check if is_one_array and is_first_axis else None
        self._shape, self._dtype = leaf.shape, leaf.dtype
        self.has_stack = any(isinstance(transform, Stack) for transform in transforms)

    def __call__(self, obs: Any, first: bool, mask: Bools | None = None) -> Any:
        """`first`: the observation opens an episode. `mask`: the rows of a batch that count."""
        only_check = self._only_check
        is_usual = not first and type(obs) is np.ndarray
        if only_check and is_usual and obs.shape == self._shape and obs.dtype is self._dtype:
            only_check.check_next(obs)
            return obs[-1]
        for bound, leaf, check in self._undoings:
            value = self._array(obs, leaf)
            if check is not None:
                value = check.newest(value, first, mask)
            else:
                value = bound.undo(value)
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
