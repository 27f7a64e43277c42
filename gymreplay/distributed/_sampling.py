"""A batch from all shards, in two rounds of calls: their sizes, then their items."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gymreplay._errors import NotEnoughData
from gymreplay._sampling import Batch, Episodes, View
from gymreplay._sampling.batch_ops import join_batches, lengthened, reordered
from gymreplay._sampling.keys import pool_keys
from gymreplay._sampling.sampler import too_few
from gymreplay._transforms.chain import Transforms
from gymreplay.distributed._draws import (
    Draw,
    Size,
    allot,
    importance,
    merge_distinct,
    shares_of,
    unpacked,
)
from gymreplay.distributed._ray import RETRY_SECONDS, Stalled, answers

_TRIES = 3  # A shard's last items can be evicted between the two rounds.


@dataclass(frozen=True)
class Request:
    count: int
    view: View
    is_own_view: bool
    replace: bool
    transforms: Transforms | None


def sample_shards(
    shards: Sequence[Any],
    request: Request,
    device: Any,
    beta: float,
    random: np.random.Generator,
    timeout: float,
) -> Batch:
    # A copy of a view that holds functions would not equal the one that has priorities.
    view = None if request.is_own_view else request.view
    replace, transforms = request.replace, request.transforms
    deadline, tries = time.monotonic() + timeout, 0
    while time.monotonic() < deadline:
        calls = {at: shard.size.remote(view, transforms) for at, shard in enumerate(shards)}
        present = answers(calls, timeout)
        sizes = {at: size for at, size in present.items() if size.count}
        items = sum(size.count for size in sizes.values())
        if items < (1 if replace else request.count):
            if len(present) == len(shards):
                raise _too_few(request, items)
            time.sleep(RETRY_SECONDS)
            continue
        counts = allot(sizes, request.count, replace, random)
        calls = {
            at: shards[at].sample.remote(n, view, replace, transforms) for at, n in counts.items()
        }
        try:
            draws = answers(calls, timeout)
        except NotEnoughData:
            if (tries := tries + 1) == _TRIES:
                raise
            continue
        # Filling in for a shard that was lost just now would favour some of the others.
        if len(draws) == len(counts):
            return _joined(request, sizes, draws, len(shards), device, beta, random)
    raise Stalled(f"the shards that have items have been away for {timeout:g} s; see `ray status`")


def _joined(
    request: Request,
    sizes: Mapping[int, Size],
    draws: Mapping[int, Draw],
    shards: int,
    device: Any,
    beta: float,
    random: np.random.Generator,
) -> Batch:
    shares, time_major = shares_of(sizes), getattr(request.view, "time_major", False)
    if request.replace or all(size.is_uniform for size in sizes.values()):
        order = random.permutation(request.count)  # So that any part of the batch is a fair draw.
    else:
        order = merge_distinct(shares, draws, request.count, random)
    if len(order) < request.count:
        raise _too_few(request, len(order))

    batches = [unpacked(draw.fields, device) for draw in draws.values()]
    for shard, batch in zip(draws, batches, strict=True):
        pool_keys(batch, shard, shards)
    if isinstance(request.view, Episodes) and request.view.max_length is None:
        lengths = np.concatenate([draw.fields["length"] for draw in draws.values()])
        batches = [lengthened(batch, int(lengths[order].max()), time_major) for batch in batches]
    batch = reordered(join_batches(batches, time_major), order, time_major)

    by_shard = [shares[at] * draw.chances for at, draw in draws.items() if draw.chances is not None]
    if by_shard:
        chances = np.concatenate(by_shard)[order]
        batch.probability = batch.weight.new_tensor(chances)
        batch.weight = batch.weight * batch.weight.new_tensor(importance(sizes, chances, beta))
    return batch


def _too_few(request: Request, items: int) -> NotEnoughData:
    fix = "; record more first, or give min_steps so that sampling waits"
    return too_few(request.view, items, request.count, fix)
