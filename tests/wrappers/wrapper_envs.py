"""Small envs whose observations show where they came from, and a plain log of a loop."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces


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
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def row(batch, index):
    if isinstance(batch, dict):
        return {key: row(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch[0], str):
        return tuple(row(part, index) for part in batch)
    return copy.deepcopy(batch[index])


def play(env, steps, seed=0):
    """An ordinary loop; gives its steps as tuples of FIELDS."""
    log = []
    env.action_space.seed(seed)
    obs = copy.deepcopy(env.reset(seed=seed)[0])
    for _ in range(steps):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = copy.deepcopy(env.step(action))
        log.append((obs, action, reward, next_obs, terminated, truncated))
        obs = copy.deepcopy(env.reset()[0]) if terminated or truncated else next_obs
    return log


def play_vector(envs, steps, mode="NextStep", seed=0):
    """The same for a vector env; gives the steps env by env."""
    logs = [[] for _ in range(envs.num_envs)]
    envs.action_space.seed(seed)
    obs = copy.deepcopy(envs.reset(seed=seed)[0])
    ended = np.zeros(envs.num_envs, bool)
    for _ in range(steps):
        actions = envs.action_space.sample()
        next_obs, rewards, terminated, truncated, infos = copy.deepcopy(envs.step(actions))
        for i, log in enumerate(logs):
            if mode == "NextStep" and ended[i]:
                continue
            is_final = mode == "SameStep" and (terminated[i] or truncated[i])
            reached = infos["final_obs"][i] if is_final else row(next_obs, i)
            step = (row(obs, i), row(actions, i), rewards[i], reached, terminated[i], truncated[i])
            log.append(step)
        obs, ended = next_obs, terminated | truncated
        if mode == "Disabled" and ended.any():
            obs = copy.deepcopy(envs.reset(options={"reset_mask": ended.copy()})[0])
    return [step for log in logs for step in log]


def everything(buffer):
    """All of a buffer's transitions in one NumPy batch: env by env, oldest first."""
    (batch,) = buffer.batches(buffer.count(), shuffle=False)
    return batch.numpy()


def pairs(buffer):
    """A Counter's steps, as "100>101"."""
    batch = everything(buffer)
    return [f"{a:.0f}>{b:.0f}" for a, b in zip(batch.obs[:, 0], batch.next_obs[:, 0], strict=True)]


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_array_equal(actual, expected)
        if isinstance(expected, np.ndarray):
            assert actual.dtype == expected.dtype


def assert_replays(buffer, log, view=lambda obs: obs):
    """The buffer holds exactly the logged steps. `view` is applied to both sides' observations."""
    assert len(buffer) == len(log)
    batch = everything(buffer)
    for index, step in enumerate(log):
        for name, expected in zip(FIELDS, step, strict=True):
            actual = row(getattr(batch, name), index)
            if name == "reward":
                assert np.float32(actual) == np.float32(expected)
            elif name.endswith("obs"):
                assert_same(view(actual), view(expected))
            else:
                assert_same(actual, expected)
