"""The fuzzers of datasets and importers, on their seeds and a few random inputs."""

import random

import fuzz_dataset
import fuzz_importers
import pytest


@pytest.mark.parametrize("fuzzer", [fuzz_dataset, fuzz_importers], ids=lambda it: it.__name__)
def test_a_changed_file_is_read_or_clearly_refused(fuzzer):
    draws = random.Random(0)
    for data in [*fuzzer.seeds(), *(draws.randbytes(10) for _ in range(12))]:
        fuzzer.check(data)
