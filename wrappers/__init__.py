"""Gymnasium wrappers: recorders, observation wrappers that the buffer can reapply, and presets."""

# AtariFrames, ControlTask and LifeLossEnds are not public, but datasets name them by this module.
from gymreplay.wrappers._atari import AtariFrames, LifeLossEnds, make_atari  # noqa: F401
from gymreplay.wrappers._dmc import ControlTask, make_dmc  # noqa: F401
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
