"""A CartPole policy that a test can hold up, slow down or break. It is copied beside a config."""

import ctypes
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


class Hanging(gym.Wrapper):
    """Hangs in its `at`-th step, in the first `times` processes that get there.

    In C, it holds the GIL and ignores signals, as a deadlocked simulator does.
    """

    def __init__(self, env, notes, at: int, times: int = 1, in_c: bool = False):
        super().__init__(env)
        self.notes, self.left, self.times, self.in_c = Path(notes), at, times, in_c

    def step(self, action):
        self.left -= 1
        if not self.left and any(map(self._claims, range(self.times))):
            if self.in_c:
                mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
                libc.pthread_mutex_lock(mutex)
                libc.pthread_mutex_lock(mutex)
            time.sleep(1e6)
        return super().step(action)

    def _claims(self, turn):
        try:
            (self.notes / f"{turn}.hung").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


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
