"""Finding frame stacks in the data, since a Stable-Baselines3 buffer never sees the env."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from gymreplay._store.rows import Array
from gymreplay._transforms import Stack
from gymreplay._transforms.stack import is_next, is_padded, split_frames

# An observation by its Dict keys; a plain one has the key None.
Parts = Mapping[str | None, Array]
Stacks = dict[str | None, Stack]

_PADDINGS: tuple[Literal["zero", "reset"], ...] = ("zero", "reset")


def find_stacks(obs: Parts, next_obs: Parts) -> Stacks:
    """For each image, the largest channel stack that fits this first step of an episode."""
    stacks: Stacks = {}
    for key, image in obs.items():
        channels = len(image) if image.dtype == np.uint8 and image.ndim == 3 else 0
        candidates = (
            Stack(size, axis="channels", padding=padding, keys=None if key is None else [key])
            for size in range(channels, 1, -1)
            for padding in _PADDINGS
            if channels % size == 0
        )
        fitting = (one for one in candidates if fits({key: one}, obs, next_obs, is_start=True))
        if stack := next(fitting, None):
            stacks[key] = stack
    return stacks


def fits(stacks: Stacks, obs: Parts, next_obs: Parts, is_start: bool) -> bool:
    """Whether both observations can be rebuilt exactly from their newest frames."""
    for key, stack in stacks.items():
        if not is_next(stack, obs[key], next_obs[key]):
            return False
        if is_start and not is_padded(stack, obs[key][np.newaxis]):
            return False
    return True


def newest_frames(stacks: Stacks, obs: Parts) -> Parts:
    return {
        key: split_frames(stacks[key], part)[-1] if key in stacks else part
        for key, part in obs.items()
    }
