"""Envs and comparisons that the dataset tests share."""

import dataclasses
import hashlib
import json

import gymnasium as gym
import numpy as np

from gymreplay.wrappers import Record


class Counter(gym.Env):
    """Shows 100 * episode + t, and pays 1 a step."""

    observation_space = gym.spaces.Box(0, 2**40, (1,), np.int64)
    action_space = gym.spaces.Discrete(300)

    def __init__(self, length=3):
        self.length, self.episode, self.t = length, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self._obs(), {}

    def step(self, action):
        self.t += 1
        return self._obs(), 1.0, self.t == self.length, False, {}

    def _obs(self):
        return np.array([100 * self.episode + self.t])


class Script(gym.Env):
    """Shows the given observations in turn, in one endless episode."""

    def __init__(self, space, observations, action_space=None):
        self.observation_space = space
        self.action_space = gym.spaces.Discrete(2) if action_space is None else action_space
        self._observations = iter(observations)

    def reset(self, *, seed=None, options=None):
        return next(self._observations), {}

    def step(self, action):
        return next(self._observations), 0.0, False, False, {}


def play(env, steps, reset=True):
    if reset:
        env.reset()
    for _ in range(steps):
        *_, terminated, truncated, _ = env.step(0)
        if terminated or truncated:
            env.reset()
    return env


def count(buffer, steps, length=3):
    """Records a counter env, and leaves it open."""
    return play(Record(Counter(length), buffer), steps)


def counted(steps, length=3):
    """The observations that `count` acts on."""
    return [100 * (1 + step // length) + step % length for step in range(steps)]


def shown(buffer, column="obs"):
    return buffer[column].ravel().tolist() if len(buffer) else []


def add(buffer, number, **arguments):
    """The step from `number` to the next one."""
    buffer.add(np.array([number]), 0, 1.0, np.array([number + 1]), False, False, **arguments)


def assert_same(actual, expected):
    """Equal in structure, type, dtype and bytes."""
    if isinstance(expected, np.ndarray | np.generic) and expected.dtype != object:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
        return
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple | np.ndarray):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert repr(actual) == repr(expected)


def items(buffer, view=None):
    """Every item of a view, as a dict of fields."""
    [batch] = buffer.batches(buffer.count(view), view, shuffle=False)
    return batch.numpy().as_dict()


def counts(stats):
    stats = stats if isinstance(stats, dict) else dataclasses.asdict(stats)
    return {key: value for key, value in stats.items() if key != "nbytes"}


def segment_files(folder):
    return sorted(folder.glob("part-*/*.parquet"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def forge(file, change):
    """Edits a JSON file of a dataset and seals it again, as docs/format.md describes."""
    document = json.loads(file.read_text())
    del document["sha256"]
    change(document)
    body = json.dumps(document)[:-1] + ",\n"
    file.write_text(body + f' "sha256": "{hashlib.sha256(body.encode()).hexdigest()}"\n}}\n')
