"""Envs of many shapes, for `gymreplay init`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

IMAGE = spaces.Box(0, 255, (20, 24, 3), np.uint8)
ODD_KEYS = ["a\noutput: b", "c\u2028run: d", "e\x85f # g", "no", "1e3", "h, i]", "j/k", 'é"\\']
OBSERVATIONS = {
    "Image": IMAGE,
    "Large": spaces.Box(0, 255, (480, 640, 3), np.uint8),
    "Floats": spaces.Box(0, 1, (16, 16)),
    "Scalar": spaces.Box(0, 1, ()),
    "Camera": spaces.Dict(arm=spaces.Dict(camera=IMAGE), joints=spaces.Box(-1, 1, (2,))),
    "OddKeys": spaces.Dict(dict.fromkeys(ODD_KEYS, IMAGE)),
    "Words": spaces.Text(4),
}


class Endless(gym.Env):
    action_space = spaces.Box(0, 5, (2,))

    def __init__(self, shows):
        print("a greeting: from the env")
        self.observation_space = OBSERVATIONS[shows]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, False, False, {}


for name in OBSERVATIONS:
    gym.register(f"Starter{name}-v0", Endless, kwargs={"shows": name}, disable_env_checker=True)
gym.register("no", Endless, kwargs={"shows": "Scalar"}, disable_env_checker=True)
gym.register("1e3", Endless, kwargs={"shows": "Scalar"}, disable_env_checker=True)
gym.register("StarterMissing-v0", "not_installed_anywhere:Env")


class Needy(gym.Env):
    """Has no defaults. Its episodes last three steps, and it can go wrong at the third."""

    action_space = spaces.Discrete(2)

    def __init__(self, size, fault, **others):
        self.observation_space, self.fault = spaces.Box(0, 9, (size,)), fault
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        is_wrong = self.fault == "second_reset" and self.episode == 2
        return np.zeros(self.observation_space.shape[0] + is_wrong, np.float32), {}

    def step(self, action):
        self.t += 1
        reward = np.ones(2) if self.fault == "reward" and self.t == 3 else 1.0
        return self.observation_space.low + self.t, reward, self.t == 3, False, {}


gym.register("StarterNeedy-v0", Needy, disable_env_checker=True)
