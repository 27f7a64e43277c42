"""The ways of reading a store. A view says which rows start an item, and what an item reads."""

from gymreplay._sampling.batch import Batch
from gymreplay._sampling.priorities import Prioritized
from gymreplay._sampling.view import View
from gymreplay._sampling.views.episodes import Episodes
from gymreplay._sampling.views.hindsight import Hindsight
from gymreplay._sampling.views.sequences import Sequences
from gymreplay._sampling.views.transitions import Transitions
from gymreplay._sampling.views.unrolls import Unrolls

__all__ = [
    "Batch",
    "Episodes",
    "Hindsight",
    "Prioritized",
    "Sequences",
    "Transitions",
    "Unrolls",
    "View",
]
