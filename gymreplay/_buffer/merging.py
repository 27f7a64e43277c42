"""One buffer from the steps of several datasets, or from what is left of a damaged one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gymreplay._datasets import Dataset
from gymreplay._datasets.description import Description
from gymreplay._datasets.folder import Damaged, as_folder
from gymreplay._datasets.rescue import rescued_rows
from gymreplay._datasets.survey import survey
from gymreplay._errors import DatasetError
from gymreplay._store.rows import Rows

if TYPE_CHECKING:
    from gymreplay._buffer.buffer import ReplayBuffer


@dataclass(frozen=True)
class Input:
    """A dataset's rows. `read` takes how many rows a frame stack reaches back."""

    path: Path
    description: Description
    read: Callable[[int], Iterator[Rows]]
    damage: tuple[str, ...] = ()
    sound_steps: int = 0


def open_input(path: str | os.PathLike[str], *, skip_damage: bool) -> Input:
    folder = as_folder(path)
    if skip_damage and (found := survey(folder)).damage:
        description = found.description
        if description is None or description.layout is None:
            raise Damaged(
                f"{found.damage[0]}, and no step can be read without it; restore it from a copy "
                "of the dataset"
            )
        layout = description.layout

        def read(history: int) -> Iterator[Rows]:
            return rescued_rows(found.stretches, layout, history)

        return Input(folder, description, read, found.damage, found.steps)
    dataset = Dataset(folder)
    return Input(folder, dataset.description, lambda _: dataset.read())


def check_alike(inputs: Sequence[Input]) -> None:
    """Refuses datasets that cannot share a buffer, before any is read."""
    known = [(each, each.description.layout) for each in inputs if each.description.layout]
    for other, layout in known[1:]:
        first, first_layout = known[0]
        difference = first_layout.difference(layout)
        ours, theirs = list(first.description.found), list(other.description.found)
        if difference is None and ours != theirs:
            difference = (
                f"the buffer replays {ours or 'no wrappers'}, but this has {theirs or 'none'}"
            )
        if difference is not None:
            raise DatasetError(
                f"{other.path} cannot join the buffer of {first.path}: {difference}; "
                "load them one by one"
            )


def fill(buffer: ReplayBuffer, inputs: Sequence[Input]) -> None:
    """Puts each dataset in lanes of its own, a group at a time, and cuts what was running."""
    provenances = [each.description.provenance for each in inputs]
    sources = [source for each in provenances for source in each.get("sources", [])]
    buffer._provenance = {**(provenances[0] if len(inputs) == 1 else {}), "sources": sources}
    store, lanes_used = buffer._store, 0
    for each in inputs:
        first_lane, steps_before = lanes_used, buffer.stats.total_steps
        try:
            if each.description.layout is not None:
                buffer._adopt(each.description.layout, each.description.found)
            for rows in each.read(int(store.pool.counts["history"])):
                if len(rows):
                    rows.records["lane"] += first_lane
                    lanes_used = max(lanes_used, int(rows.records["lane"].max()) + 1)
                    store.append(rows)
            store.cut_all()
        except DatasetError:
            raise
        except (ArithmeticError, LookupError, ValueError) as error:
            raise DatasetError(f"{each.path} cannot be loaded: {error}") from error
        if each.damage:
            warnings.warn(_losses(each, buffer.stats.total_steps - steps_before), stacklevel=3)


def _losses(damaged: Input, rescued: int) -> str:
    lines = [f"{damaged.path} is damaged; {rescued:,} steps were rescued.", *damaged.damage]
    if beside := damaged.sound_steps - rescued:
        lines.append(f"{beside:,} steps of episodes that touch the damage were left out too")
    if damaged.description.kind == "save":
        lines.append("the save's keys, priorities and random state were not restored")
    return "\n  ".join(lines)
