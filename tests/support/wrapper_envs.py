"""Small envs whose observations show where they came from."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from support.loop_log import everything


class Counter(gym.Env):
    """Shows 100 * episode + t and pays 1 a step. `lengths` cycles; `info(value)` makes infos."""

    def __init__(self, lengths=(3,), *, reuse=False, info=None, offset=0):
        self.observation_space = spaces.Box(0, 1e6, (1,), np.float32)
        self.action_space = spaces.Discrete(300)
        self.lengths, self.reuse, self.offset = lengths, reuse, offset
        self.make_info = info or (lambda value: {})
        self.episode = self.t = self.steps = 0
        self.array = np.zeros(1, np.float32)

    @property
    def value(self):
        return self.offset + 100 * self.episode + self.t

    def observe(self):
        self.array[0] = self.value
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), self.make_info(self.value)

    def step(self, action):
        self.t += 1
        self.steps += 1
        ended = self.t >= self.lengths[(self.episode - 1) % len(self.lengths)]
        return self.observe(), 1.0, ended, False, self.make_info(self.value)


class Noise(gym.Env):
    """Seeded samples of any space, in episodes of `length` steps."""

    def __init__(self, space, length=5):
        self.observation_space = copy.deepcopy(space)
        self.action_space = spaces.Discrete(2)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 0.5, self.t >= self.length, False, {}


IMAGE = spaces.Box(0, 255, (3, 6, 5), np.uint8)
FLOAT_IMAGE = spaces.Box(0.0, 1.0, (3, 6, 5), np.float32)


def pairs(buffer):
    """A Counter's steps, as "100>101"."""
    batch = everything(buffer)
    return [f"{a:.0f}>{b:.0f}" for a, b in zip(batch.obs[:, 0], batch.next_obs[:, 0], strict=True)]
