"""Import and export other tools' formats. docs/converting.md describes each.

An importer returns a `ReplayBuffer` large enough for all steps, and takes that class's arguments.
An exporter writes its target atomically, and never overwrites one. Both report what they had to
assume or drop with a `ConversionWarning`.
"""

from gymreplay.formats._d4rl import from_d4rl, to_d4rl
from gymreplay.formats._minari_reader import from_minari
from gymreplay.formats._minari_writer import to_minari
from gymreplay.formats._notes import ConversionWarning
from gymreplay.formats._planet import from_planet, to_planet
from gymreplay.formats._subsample import subsample
from gymreplay.formats._transitions import from_transitions, to_transitions

__all__ = [
    "ConversionWarning",
    "from_d4rl",
    "from_minari",
    "from_planet",
    "from_transitions",
    "subsample",
    "to_d4rl",
    "to_minari",
    "to_planet",
    "to_transitions",
]
