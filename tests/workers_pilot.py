"""A CartPole policy that a test can hold up, slow down or break. It is copied beside a config."""

import json
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


def act(obs):
    """Poor, so that episodes are short, and a function of the observation alone."""
    return (obs[..., 0] * 1e4).astype(np.int64)[()] % 2


def pilot(seed, notes, hold_at=None, breaks_at=None, late=None, pause=0.0, weights=None):
    """Leaves a note of itself in `notes`. It is held up until `notes` has a file named go."""
    notes, calls = Path(notes), 0
    note = {"pid": os.getpid(), "seed": seed, "file": __file__}
    note["threads"] = os.environ.get("OMP_NUM_THREADS")
    note["weights"] = weights and Path(weights).read_text()
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        note["node"] = sys.modules["ray"].get_runtime_context().get_node_id()
    (notes / f"{os.getpid()}.draft").write_text(json.dumps(note))
    (notes / f"{os.getpid()}.draft").rename(notes / f"{os.getpid()}.json")

    def policy(obs):
        nonlocal calls
        if calls == breaks_at:
            raise RuntimeError("the pilot fainted")
        while (calls == hold_at or seed == late) and not (notes / "go").exists():
            (notes / f"{os.getpid()}.held").touch()
            time.sleep(0.01)
        calls += 1
        time.sleep(pause)
        return act(obs)

    return policy


class Fragile(gym.Wrapper):
    """Raises in its process's `at`-th step."""

    def __init__(self, env, at: int):
        super().__init__(env)
        self.left = at

    def step(self, action):
        self.left -= 1
        if not self.left:
            raise RuntimeError("the simulator broke")
        return super().step(action)
