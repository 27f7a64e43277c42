"""Envs and policies that the configs in these tests name."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

NESTED = spaces.Tuple([spaces.Discrete(3), spaces.Dict({"push": spaces.Box(-1, 1, (2,))})])
WIDEST = np.finfo(np.float64).max
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
    "widest_floats": spaces.Box(-WIDEST, WIDEST, (2,), np.float64),
    "widest_integers": spaces.Box(0, np.iinfo(np.int64).max, (2,), np.int64),
    "multi_discrete": spaces.MultiDiscrete([2, 300]),
    "multi_binary": spaces.MultiBinary(3),
    "text": spaces.Text(5),
    "nested": NESTED,
}


class Counter(gym.Env):
    """Shows 100 * episode + t. Seeded with s, its episodes last 2 + s steps."""

    observation_space = spaces.Box(0, 2**40, (1,), np.int64)

    def __init__(self, actions="discrete", breaks_after=None):
        self.action_space = ACTION_SPACES[actions]
        self.breaks_after = breaks_after
        self.episode = self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.length = 2 + seed
        self.episode, self.t = self.episode + 1, 0
        return self.obs(), {}

    def step(self, action):
        assert action in self.action_space
        if self.steps == self.breaks_after:
            raise RuntimeError("the simulator broke")
        self.steps, self.t = self.steps + 1, self.t + 1
        return self.obs(), 1.0, self.t == self.length, False, {"t": self.t}

    def obs(self):
        return np.array([100 * self.episode + self.t])


gym.register("RunsCounter-v0", Counter, disable_env_checker=True)
COUNTER = "support.run_envs:RunsCounter-v0"


def with_value(obs):
    return np.zeros(obs.shape[:-1], np.int64)[()], {"value": obs[..., 0] / 2}


def nested_action(obs):
    return 2, {"push": np.array([0.5, -0.5], np.float32)}


def nested_action_with_extras(obs):
    # The extras have the very keys of the action's Dict.
    return nested_action(obs), {"push": 7.0}


def from_global_generator(obs):
    return np.random.randint(-1, 2)  # noqa: NPY002


def tensors(obs):
    import torch

    weight = torch.ones((), requires_grad=True)
    return torch.tensor(1), {"value": 3 * weight}


def constant(action_space, offset: int):
    return lambda obs: action_space.start + offset
