"""Expert subsampling, as in Discriminator-Actor-Critic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gymreplay._buffer.buffer import ReplayBuffer
from gymreplay._buffer.core import core_of
from gymreplay._buffer.writers.row_builder import Steps
from gymreplay._checks import check_int
from gymreplay._store.extras import WEIGHT
from gymreplay._store.rows import EXTRAS, GAP, RESETS, Array, Ints, Sparse
from gymreplay._transforms import Absorbing, Dequantize, Levels, Scale, Stack, Transform
from gymreplay.formats._exporter import Exporter, locked
from gymreplay.formats._importer import ORIGIN, filling
from gymreplay.formats._notes import note


def subsample(
    buffer: ReplayBuffer, every: int, *, seed: int | None = None, **buffer_arguments: Any
) -> ReplayBuffer:
    """A new buffer of every `every`-th step of each episode, from a random offset in each.

    A terminated episode always keeps its last step, with its weight divided by `every`. Under
    `gr.Absorbing` that step gives both absorbing transitions, and both have that weight.

    Args:
        buffer: The expert's steps. It is left as it is.
        every: How far apart the kept steps are.
        seed: Of the offsets, and of the new buffer.
        buffer_arguments: For the new buffer, which otherwise has this one's view, device, dtype
            and transforms.
    """
    every = check_int("every", every)
    generator = np.random.default_rng(None if seed is None else check_int("seed", seed, 0, 2**128))
    with locked(buffer):
        found, own = core_of(buffer).schema.found, core_of(buffer).transforms
        applied = _needed_for_stacks((*found, *own)) if every > 1 else []
        held = Exporter(buffer, [(*found, *own)[place] for place in applied])
        if applied:
            note("stacks cannot be redone across gaps, so the kept steps store theirs whole")
        own = tuple(one for place, one in enumerate(own, len(found)) if place not in applied)
        found = tuple(one for place, one in enumerate(found) if place not in applied)

        episode = np.cumsum(held.first, dtype=np.int64) - 1
        offsets = generator.integers(every, size=episode[-1] + 1)
        kept = np.flatnonzero((held.step % every == offsets[episode]) | held.terminated)
        first = np.diff(episode[kept], prepend=-1) != 0
        distance = np.diff(held.keys[kept], prepend=-3)
        weights = buffer["weight"] / np.where(held.terminated, every, 1) if every > 1 else None

        settings = core_of(buffer).settings
        arguments: dict[str, Any] = {"view": settings["view"], "dtype": settings["dtype"]}
        arguments |= {"device": core_of(buffer).sampler.device, "transforms": own, "seed": seed}
        provenance = {
            key: value for key, value in core_of(buffer).schema.provenance.items() if key != ORIGIN
        }
        provenance["sources"] = list(provenance.get("sources", ()))
        if every > 1:
            provenance["subsampled"] = {"every": every, "seed": seed}
        with filling(arguments | buffer_arguments, held.layout, found, provenance) as importer:
            for part in held.in_chunks(np.arange(len(kept))):
                importer.append(_steps(held, kept[part], first[part], distance[part], weights))
            if held.done[-1]:
                importer.cut()
    return importer.buffer


def _needed_for_stacks(chain: Sequence[Transform]) -> list[int]:
    """The places of the stacks, and of the transforms before them that cannot come after."""
    stacks = {place: one for place, one in enumerate(chain) if isinstance(one, Stack)}
    kinds: tuple[type, ...] = (Stack, Absorbing)
    if any(stack.padding == "zero" for stack in stacks.values()):
        kinds += (Dequantize, Levels, Scale)  # A zero byte is not a zero float.
    return [
        place for place in range(max(stacks, default=-1) + 1) if isinstance(chain[place], kinds)
    ]


def _steps(
    held: Exporter, kept: Ints, first: Array, distance: Ints, weights: Array | None
) -> Steps:
    """`distance` is from the last kept step's key: 1 within a run, 2 past a final observation."""
    rows, led_to = held.rows[kept], held.led_to[kept]
    of_rows = [name for name in held.extras if not name.startswith(EXTRAS)]
    of_rows += [RESETS] if RESETS in held.store.sparse.columns else []
    after = {name: held.sparse(name, led_to) for name in held.extras}
    if weights is not None:
        after[WEIGHT] = Sparse(np.arange(len(kept), dtype=np.int64), weights[kept])
    return Steps(
        obs=held.leaves(held.layout.obs, rows),
        action=held.leaves(held.layout.action, led_to),
        reward=held.reward[kept],
        next_obs=held.leaves(held.layout.obs, led_to),
        terminated=held.terminated[kept],
        truncated=held.truncated[kept],
        step=held.step[kept],
        first=first,
        follows=distance == 1,
        after_gap=(distance != 2) | (held.store.pool.header("flags", rows) & GAP != 0),
        obs_extras={name: held.sparse(name, rows) for name in of_rows},
        extras=after,
    )
