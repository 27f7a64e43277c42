"""The ways of reading a store. A view says which rows start an item, and what an item reads."""

from gymreplay._views.batch import Batch
from gymreplay._views.episodes import Episodes
from gymreplay._views.hindsight import Hindsight
from gymreplay._views.priorities import Prioritized
from gymreplay._views.protocol import View
from gymreplay._views.sequences import Sequences
from gymreplay._views.transitions import Transitions
from gymreplay._views.unrolls import Unrolls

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
