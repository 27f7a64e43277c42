"""The figures of complete episodes, which `record`, `info` and the viewer all show."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

import numpy as np

from gymreplay._datasets.episodes import episode_table
from gymreplay._store.rows import DONE, SPENT, Array

if TYPE_CHECKING:
    from gymreplay._datasets.reader import Dataset


class CompleteStats(TypedDict):
    """The means are NaN if no episode is complete."""

    complete_episodes: int
    complete_mean_return: float
    complete_mean_length: float


def complete_stats(table: Array) -> CompleteStats:
    """Of the episodes that have their first step, and a last one that terminates or truncates."""
    complete = table[((table["flags"] & DONE) != 0) & ((table["flags"] & SPENT) == 0)]
    with np.errstate(all="ignore"):
        return {
            "complete_episodes": len(complete),
            "complete_mean_return": float(complete["score"].sum() / len(complete)),
            "complete_mean_length": float(complete["length"].sum() / len(complete)),
        }


def read_complete_stats(dataset: Dataset) -> CompleteStats:
    """Reads rewards and flags, and no observations."""
    return complete_stats(episode_table(rows.records for rows in dataset.read_columns()))
