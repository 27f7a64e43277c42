"""Gymnasium wrappers: recorders, observation transforms that replay can redo, and presets."""

from gymreplay.wrappers._atari import make_atari
from gymreplay.wrappers._dmc import make_dmc
from gymreplay.wrappers._observations import AbsorbingState, BitDepth, FrameStack, Quantize
from gymreplay.wrappers._pixels import Pixels
from gymreplay.wrappers._record import Record
from gymreplay.wrappers._record_vector import RecordVector

__all__ = [
    "AbsorbingState",
    "BitDepth",
    "FrameStack",
    "Pixels",
    "Quantize",
    "Record",
    "RecordVector",
    "make_atari",
    "make_dmc",
]
