"""An env whose observations name their step, and Ray actors that record it."""

import gymnasium as gym
import numpy as np

from gymreplay.wrappers import FrameStack, Record


class Counter(gym.Env):
    """Shows 100,000 * name + 100 * episode + t, and pays t."""

    observation_space = gym.spaces.Box(0, 2**40, (1,), np.int64)
    action_space = gym.spaces.Discrete(300)

    def __init__(self, name, length=7):
        self.base, self.length, self.episode, self.t = 100_000 * name, length, 0, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self._obs(), {}

    def step(self, action):
        self.t += 1
        return self._obs(), float(self.t), self.t == self.length, False, {}

    def _obs(self):
        return np.array([self.base + 100 * self.episode + self.t])


def counted(name, steps, length=7):
    """The observations that the first `steps` steps act on."""
    return [100_000 * name + 100 * (1 + step // length) + step % length for step in range(steps)]


class Player:
    """Records a counter env with stacks of 3, in this process or as a Ray actor."""

    def __init__(self, buffer, name, length=7):
        self.env = Record(FrameStack(Counter(name, length), 3), buffer)
        self.env.reset()

    def play(self, steps):
        for _ in range(steps):
            if self.env.step(0)[2]:
                self.env.reset()
        return self

    def play_and_flush(self, steps):
        self.play(steps).env.buffer.flush()

    def play_and_close(self, steps):
        self.play(steps).env.close()


def assert_true_steps(batch):
    """Each stack and its successor are those of the step that the newest frame names."""
    obs, next_obs = (np.asarray(each)[..., 0] for each in (batch.obs, batch.next_obs))
    for stack, newest in ((obs, obs[:, -1:]), (next_obs, obs[:, -1:] + 1)):
        np.testing.assert_array_equal(
            stack, np.maximum(newest + np.arange(-2, 1), newest // 100 * 100)
        )
    np.testing.assert_array_equal(batch.step, obs[:, -1] % 100)
    np.testing.assert_array_equal(batch.reward, obs[:, -1] % 100 + 1)
