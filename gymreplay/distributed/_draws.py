"""One draw over all shards: how many items each gives, and what each item's chance was."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._sampling import Batch
from gymreplay._sampling.batch import map_arrays
from gymreplay._store.device import upload
from gymreplay._store.rows import Array, Ints

_BFLOAT16 = np.dtype("V2")  # NumPy has no such type, and this one is never stored.


@dataclass(frozen=True)
class Size:
    """A shard's items. It is drawn from in proportion to `mass`: its count, or its priorities."""

    count: int
    mass: float
    is_uniform: bool
    least: float = math.inf  # The lowest priority mass, where weights need it.


@dataclass(frozen=True)
class Draw:
    """A shard's batch, and for one by priority each item's chance within that shard."""

    fields: dict[str, Any]
    chances: Array | None


def shares_of(sizes: Mapping[int, Size]) -> dict[int, float]:
    masses = np.array([size.mass for size in sizes.values()])
    if not masses.any():  # Every priority is 0, and each shard then draws uniformly.
        masses = np.array([size.count for size in sizes.values()], np.float64)
    return dict(zip(sizes, (masses / masses.sum()).tolist(), strict=True))


def allot(
    sizes: Mapping[int, Size], count: int, replace: bool, random: np.random.Generator
) -> dict[int, int]:
    """How many items to ask of each shard."""
    held = [size.count for size in sizes.values()]
    if replace:
        counts = random.multinomial(count, list(shares_of(sizes).values()))
    elif all(size.is_uniform for size in sizes.values()):
        counts = random.multivariate_hypergeometric(held, count)
    else:  # Any one shard might give them all; `merge_distinct` chooses among them.
        counts = np.minimum(held, count) * (np.array(list(shares_of(sizes).values())) > 0)
    return {shard: int(asked) for shard, asked in zip(sizes, counts, strict=True) if asked}


def merge_distinct(
    shares: Mapping[int, float], draws: Mapping[int, Draw], count: int, random: np.random.Generator
) -> Ints:
    """Places among the draws laid end to end. Each next item is that of a shard chosen by the mass
    that it has left, which is how one buffer of all their items would draw."""
    lefts, firsts, first = [], [], 0
    for shard, draw in draws.items():
        if draw.chances is None:
            raise InvalidInput('a sharded buffer draws by="episode" only with replace=True')
        undrawn = max(1 - draw.chances.sum(), 0.0)
        lefts.append([*(shares[shard] * (undrawn + draw.chances[::-1].cumsum()[::-1])), 0.0])
        firsts.append(first)
        first += len(draw.chances)
    taken, places = [0] * len(draws), []
    for _ in range(min(count, first)):
        left = np.array([own[at] for own, at in zip(lefts, taken, strict=True)])
        chosen = random.choice(len(left), p=left / left.sum())
        places.append(firsts[chosen] + taken[chosen])
        taken[chosen] += 1
    return np.array(places, np.int64)


def importance(sizes: Mapping[int, Size], chances: Array, beta: float) -> Array:
    """(N P)^-beta over its largest: in the batch, or in the buffer if the shards gave `least`."""
    total = sum(size.mass for size in sizes.values())
    least = min(size.least for size in sizes.values()) / total if total else math.inf
    return np.asarray((min(least, chances.min()) / chances) ** beta)


def packed(batch: Batch) -> dict[str, Any]:
    """As NumPy arrays, which Ray sends without pickling their contents."""
    import torch

    def as_array(tensor: Any) -> Array:
        if tensor.dtype is torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view(_BFLOAT16))
        return np.asarray(tensor.numpy())

    fields: dict[str, Any] = map_arrays(as_array, batch.as_dict())
    return fields


def unpacked(fields: dict[str, Any], device: Any) -> Batch:
    import torch

    def as_tensor(array: Array) -> Any:
        # A copy, since Ray's arrays are read-only.
        own = (array.view(np.int16) if array.dtype == _BFLOAT16 else array).copy()
        tensor = torch.from_numpy(own) if device.type == "cpu" else upload(device, own)
        return tensor.view(torch.bfloat16) if array.dtype == _BFLOAT16 else tensor

    return Batch(**map_arrays(as_tensor, fields))
