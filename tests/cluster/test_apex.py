"""The Ape-X example runs for a few seconds. docs/examples.md has its full runs."""

import runpy
from pathlib import Path

import numpy as np
import torch

import gymreplay as gr


def test_two_actors_keep_pace_with_the_learner_and_its_priorities_come_back(ray, tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/apex.py"))["main"]
    picture, threads = tmp_path / "picture.png", torch.get_num_threads()
    arguments = f"agent.picture={picture}", f"output={tmp_path / 'data'}", "buffer.device=cpu"
    try:
        _, buffer = main(*arguments, "run.steps=8000", "agent.samples_per_insert=4")
    finally:
        torch.set_num_threads(threads)
    loaded = gr.load(tmp_path / "data")
    assert 8000 - 1100 <= len(loaded) == buffer.stats.total_steps  # Less the slack and a batch.
    assert len(np.unique(loaded["key"] >> 40)) == 2
    assert len(buffer.sample(256).probability.unique()) > 50
    assert picture.read_bytes().startswith(b"\x89PNG")
