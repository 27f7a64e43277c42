"""Real processes under SIGKILL. `python -m benchmarks.kills 200` is the long form."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_every_survivor_matches_the_reference_run():
    command = [sys.executable, "-m", "benchmarks.kills", "12", "--seed", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("12 of 12 sound (any 6, flush 2, merge 2, save 2)")
