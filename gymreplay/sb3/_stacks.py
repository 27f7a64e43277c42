"""Finding frame stacks in the data, since a Stable-Baselines3 buffer never sees the env."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from gymreplay._store.rows import Array, Bools
from gymreplay._transforms import Stack
from gymreplay._transforms.stack import is_next, is_padded, split_frames

# The observations of all envs, by their Dict keys; a plain one has the key None.
Parts = Mapping[str | None, Array]
Stacks = dict[str | None, Stack]

_PADDINGS: tuple[Literal["zero", "reset"], ...] = ("zero", "reset")


def find_stacks(obs: Parts, next_obs: Parts) -> Stacks:
    """For each image, the largest channel stack that fits this first step of the first env."""
    stacks: Stacks = {}
    for key, images in obs.items():
        channels = images.shape[1] if images.dtype == np.uint8 and images.ndim == 4 else 0
        first = {key: images[:1]}, {key: next_obs[key][:1]}, np.ones(1, bool)
        candidates = (
            Stack(size, axis="channels", padding=padding, keys=None if key is None else [key])
            for size in range(channels, 1, -1)
            for padding in _PADDINGS
            if channels % size == 0
        )
        fitting = (one for one in candidates if fits({key: one}, *first))
        if stack := next(fitting, None):
            stacks[key] = stack
    return stacks


def fits(stacks: Stacks, obs: Parts, next_obs: Parts, is_start: Bools) -> bool:
    """Whether both observations can be rebuilt exactly from their newest frames."""
    for key, stack in stacks.items():
        # With the channels first, the envs are one more axis of each frame.
        before = np.ascontiguousarray(obs[key].swapaxes(0, 1))
        if not is_next(stack, before, np.ascontiguousarray(next_obs[key].swapaxes(0, 1))):
            return False
        if np.count_nonzero(is_start) and not is_padded(stack, obs[key][is_start]):
            return False
    return True


def newest_frames(stacks: Stacks, obs: Parts) -> Parts:
    return {
        key: split_frames(stacks[key], part, 1)[:, -1] if key in stacks else part
        for key, part in obs.items()
    }
