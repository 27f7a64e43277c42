"""Finding frame stacks in the data, since Stable-Baselines3 does not show its buffer the env."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from gymreplay._store.rows import Array
from gymreplay._transforms import Stack
from gymreplay._transforms.stack import split_frames

# An observation by its Dict keys; a plain one has the key None.
Parts = Mapping[Any, Array]
Stacks = dict[Any, Stack]

_PADDINGS: tuple[Literal["zero", "reset"], ...] = ("zero", "reset")


def find_stacks(obs: Parts, next_obs: Parts) -> Stacks:
    """The deepest stack along the channels of each image that an episode's first step fits."""
    stacks = {}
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
    """Whether replaying the newest frames would give exactly these two observations."""
    for key, stack in stacks.items():
        frames, next_frames = split_frames(stack, obs[key]), split_frames(stack, next_obs[key])
        if frames[1:].tobytes() != next_frames[:-1].tobytes():
            return False
        if is_start and (frames[:-1] != (0 if stack.padding == "zero" else frames[-1])).any():
            return False
    return True


def newest_frames(stacks: Stacks, obs: Parts) -> dict[Any, Array]:
    return {
        key: split_frames(stacks[key], part)[-1] if key in stacks else part
        for key, part in obs.items()
    }
