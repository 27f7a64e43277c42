"""Exact counts of a stream of numbers, in bounded memory."""

import math
from dataclasses import dataclass, field

import numpy as np

from gymreplay._store.rows import Array

_MAX_BINS = 48


@dataclass(frozen=True)
class Histogram:
    """One bin for each value while there are few distinct ones.

    After that, bin widths are powers of two, so that histograms can be merged exactly.
    """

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
        if width or len(np.unique(points)) > _MAX_BINS:
            needed = max(points.max() / _MAX_BINS - points.min() / _MAX_BINS, 2.0**-1000)
            width = max(width, 2.0 ** math.ceil(math.log2(needed)))
            points = np.floor(points / width) * width
        edges, bins = np.unique(points, return_inverse=True)
        counts = np.bincount(bins, np.concatenate([self.counts, other.counts])).astype(np.int64)
        return Histogram(edges, counts, width, self.not_finite + other.not_finite)
