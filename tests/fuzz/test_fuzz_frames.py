"""The frame codec's fuzz harness, on its seeds and on seeded noise."""

import ctypes
import os
import random

import fuzz_frames
import numpy as np
import pytest


@pytest.mark.parametrize("at_end", [True, False])
def test_the_byte_beside_a_guarded_array_is_forbidden(at_end):
    array = fuzz_frames.guarded(13, np.uint8, at_end=at_end)
    inside, outside = (12, 13) if at_end else (0, -1)
    reading, writing = os.pipe()  # the system reports a bad address, where we would crash
    os.write(writing, ctypes.c_char.from_address(array.ctypes.data + inside))
    with pytest.raises(OSError, match="Bad address"):
        os.write(writing, ctypes.c_char.from_address(array.ctypes.data + outside))
    os.close(reading)
    os.close(writing)


def test_the_seeds_round_trip_and_reach_every_codec():
    met = [fuzz_frames.play(seed, at_end) for seed in fuzz_frames.seeds() for at_end in (0, 1)]
    assert set().union(*met) == {0, 1, 2, 3}


def test_noise_round_trips():
    rng = random.Random(0)
    for _ in range(10):
        fuzz_frames.check(rng.randbytes(rng.randrange(80)))


@pytest.mark.parametrize("width", [2**19 - 1, 2**19 + 1])
def test_the_widest_frame_with_short_places_and_the_next(width):
    column = fuzz_frames.GuardedColumn((1, width), np.uint8, use_zstd=False, at_end=True)
    column.write(list(range(64)), fuzz_frames.frames_of("edges", width, np.random.default_rng(0)))
    assert 2 in column.codecs()
    column.compare([0, 31, 63])
