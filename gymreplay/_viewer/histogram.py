"""Exact counts of a stream of numbers, in bounded memory."""

import math
from dataclasses import dataclass, field

import numpy as np

from gymreplay._store.rows import Array

_MOST_BARS = 48


@dataclass(frozen=True)
class Histogram:
    """A bar for each value while they are few. After that bars are a power of two wide, so that
    wider ones are made of whole narrower ones."""

    edges: Array = field(default_factory=lambda: np.zeros(0))
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    width: float = 0.0
    not_finite: int = 0

    def plus(self, values: Array) -> "Histogram":
        numbers = values.astype(np.float64)
        finite = numbers[np.isfinite(numbers)]
        edges, counts = np.unique(finite, return_counts=True)
        return self.joined(Histogram(edges, counts, 0.0, numbers.size - len(finite)))

    def joined(self, other: "Histogram") -> "Histogram":
        points = np.concatenate([self.edges, other.edges])
        width = max(self.width, other.width)
        if width or len(np.unique(points)) > _MOST_BARS:
            needed = max(points.max() / _MOST_BARS - points.min() / _MOST_BARS, 2.0**-1000)
            width = max(width, 2.0 ** math.ceil(math.log2(needed)))
            points = np.floor(points / width) * width
        edges, bars = np.unique(points, return_inverse=True)
        counts = np.bincount(bars, np.concatenate([self.counts, other.counts])).astype(np.int64)
        return Histogram(edges, counts, width, self.not_finite + other.not_finite)
