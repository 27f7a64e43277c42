"""Which rows start an item of a view, for all rows at once. `_sampling/index.py` is the host's."""

from typing import NamedTuple

import torch
from torch import Tensor

from gymreplay._device.ring import FLAG_BITS, Ring
from gymreplay._sampling.index import CROSS, OBSERVATIONS, STEPS_AND_TERMINALS, WITHIN, ItemRule
from gymreplay._store.addressing import POSITION_BITS
from gymreplay._store.rows import GAP, START, TERMINATED


class Timeline(NamedTuple):
    """Every ring with its oldest row first. All are (envs, ring length)."""

    keys: Tensor
    rows: Tensor
    headers: Tensor
    has_step: Tensor  # A step that is held starts at this row.
    is_held: Tensor  # A step that is held starts or ends at this row.


def timeline(ring: Ring) -> Timeline:
    lanes = ring.lanes[:, None]
    positions = ring.tails[:, None] + torch.arange(-ring.length, 0, device=ring.device)
    rows = ring.rows(lanes, positions)
    headers = ring.header.gather(rows)
    is_step_end = (positions > 0) & (headers & START == 0) & (ring.serial.gather(rows) >= ring.head)
    has_step = _next(is_step_end, False)
    return Timeline(
        lanes << POSITION_BITS | positions, rows, headers, has_step, has_step | is_step_end
    )


def item_mask(ring: Ring, line: Timeline, rule: ItemRule) -> Tensor:
    is_item = line.has_step
    if rule.starts == STEPS_AND_TERMINALS:
        is_item = is_item | (line.is_held & (line.headers & TERMINATED != 0))
    elif rule.starts == OBSERVATIONS:
        is_item = line.is_held
    if rule.stride > 1:
        is_item = is_item & ((line.headers >> FLAG_BITS) % rule.stride == 0)
    if not rule.reach:
        return is_item

    columns = torch.arange(ring.length, device=ring.device)
    barriers = line.headers & (GAP if rule.boundary == CROSS else START) != 0
    next_barrier = _next(torch.where(barriers, columns, ring.length), ring.length)
    last = next_barrier.flip(1).cummin(1).values.flip(1) - 1  # The last row that a window may use.
    if rule.boundary == CROSS and rule.starts != OBSERVATIONS:
        steps = (line.headers & START == 0).cumsum(1)
        return is_item & (steps.gather(1, last) - steps >= rule.reach)
    fits = last - columns >= rule.reach
    if rule.boundary in (CROSS, WITHIN):
        return is_item & fits
    has_ended = (last < ring.length - 1) | ~ring.running[:, None]
    return is_item & (fits | has_ended)


def _next(values: Tensor, fill: int | bool) -> Tensor:
    """Each column's right neighbour."""
    return torch.cat([values[:, 1:], torch.full_like(values[:, :1], fill)], 1)
