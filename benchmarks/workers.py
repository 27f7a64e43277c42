"""Two workers against one, timed as whole commands."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.timing import Result
from gymreplay._datasets.reader import Dataset

STEPS = 100_000
TARGET = 1.7


def run() -> Iterator[Result]:
    seconds_for(workers=2, steps=100)  # Compiles, and fills the disk cache.
    one, two = (seconds_for(workers, STEPS) / STEPS * 1e6 for workers in (1, 2))
    times, gain = {"one worker": one, "two workers": two}, one / two
    work = f"Record {STEPS:,} Pong steps with two workers"
    yield Result(work, f"{gain:.2f}x one worker", f"{TARGET}x", gain >= TARGET, times)


def seconds_for(workers: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = f"run.steps={steps}", f"run.workers={workers}", f"output={folder}"
        command = [sys.executable, "-m", "gymreplay", "record", "pong", *settings]
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        seconds = time.perf_counter() - start
        assert Dataset(folder).stats()["steps"] == steps
    return seconds
