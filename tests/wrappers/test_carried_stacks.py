"""Stacks that carry on past a lost life stay exact wherever their episodes go."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from support.loop_log import assert_replays, everything, play_each

import gymreplay as gr
from gymreplay._datasets.reader import Dataset
from gymreplay._viewer.episode import Episode
from gymreplay.formats import subsample
from gymreplay.wrappers import RecordVector

LIVES = (5, 1, 2, 9)  # The steps of each life of a game. Some are shorter than a stack.


class Pool(gym.vector.VectorEnv):
    """Follows EnvPool's Atari with `episodic_life`. Every frame has random bytes."""

    __module__ = "envpool.imitation"
    metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs=2, gray_scale=True):
        self.num_envs, self._planes = num_envs, 1 if gray_scale else 3
        self.config = {"stack_num": 4, "gray_scale": gray_scale, "episodic_life": True}
        self.config |= {"batch_size": num_envs}
        self.single_observation_space = gym.spaces.Box(0, 255, (4 * self._planes, 6, 5), np.uint8)
        self.single_action_space = gym.spaces.Discrete(2)
        self.action_space = gym.spaces.MultiDiscrete([2] * num_envs)
        self._random = np.random.default_rng(0)

    def _frame(self):
        return self._random.integers(256, size=(self._planes, 6, 5), dtype=np.uint8)

    def _observe(self):
        return np.array([np.concatenate(frames[-4:]) for frames in self._frames])

    def reset(self, *, seed=None, options=None):
        self._frames = [[self._frame()] * 4 for _ in range(self.num_envs)]
        self._life = np.arange(self.num_envs)
        self._left = np.take(LIVES, self._life)
        return self._observe(), {}

    def step(self, actions):
        for env, frames in enumerate(self._frames):
            self._left[env] -= 1
            if self._left[env] < 0:
                self._life[env] = (self._life[env] + 1) % len(LIVES)
                self._left[env] = LIVES[self._life[env]]
            is_new_game = self._life[env] == 0 and self._left[env] == LIVES[0]
            frames += [self._frame()] * (4 if is_new_game else 1)
        never = np.zeros(self.num_envs, bool)
        return self._observe(), np.ones(self.num_envs), self._left == 0, never, {}


def record(steps=90, pool=None, capacity=1000, **arguments):
    buffer = gr.ReplayBuffer(capacity, dtype=None, **arguments)
    logs = play_each(RecordVector(pool or Pool(), buffer), steps)
    return buffer, [step for log in logs for step in log]


@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize(("gray_scale", "frame"), [(True, (6, 5)), (False, (3, 6, 5))])
def test_frames_are_stored_once_and_samples_are_exact(gray_scale, frame, storage, tmp_path):
    buffer, log = record(pool=Pool(gray_scale=gray_scale), storage=storage)
    assert_replays(buffer, log)
    buffer.save(tmp_path / "saved")
    assert Dataset(tmp_path / "saved").layout.obs.space.shape == frame
    assert_replays(gr.load(tmp_path / "saved"), log)


@pytest.mark.parametrize("capacity", [1, 2, 3, 7, 11, 12, 13, 14, 15])
def test_the_life_before_may_be_evicted(capacity, tmp_path):
    buffer, log = record(168, Pool(1), capacity, path=tmp_path / "stream")
    buffer.close()
    buffer.save(tmp_path / "saved")
    loaded = [gr.load(tmp_path / name, capacity=capacity) for name in ("stream", "saved")]
    for each in (buffer, *loaded):
        assert_replays(each, log[-capacity:])


@pytest.mark.parametrize("time_major", [False, True])
def test_each_life_is_a_whole_episode(time_major):
    buffer, log = record(21, Pool(1))
    (batch,) = buffer.batches(4, gr.Episodes(time_major=time_major), shuffle=False)
    obs, mask = (each.transpose(0, 1) if time_major else each for each in (batch.obs, batch.mask))
    assert tuple(mask.sum(1).tolist()) == LIVES
    assert np.array_equal(obs[:, :9][mask], [step[0] for step in log])


def test_copies_are_exact():
    buffer, log = record()
    copy = gr.ReplayBuffer(1000, dtype=None)
    copy.extend(buffer)
    assert_replays(copy, log)
    assert np.array_equal(everything(subsample(buffer, 1)).obs, [step[0] for step in log])


def test_a_life_can_be_filtered_out_alone_and_viewed(command, tmp_path):
    buffer, log = record(21, Pool(1))
    buffer.save(tmp_path / "all")
    status, printed = command("filter", tmp_path / "all", "-o", tmp_path / "best", "--best", 1)
    assert not status, printed
    assert_replays(gr.load(tmp_path / "best"), log[-9:])

    dataset = Dataset(tmp_path / "best")
    [part], [leaf] = dataset.parts, dataset.layout.obs.leaves
    episode = Episode(dataset, part, 0, range(10))
    assert episode.sparse_columns == []
    for start in range(6):
        seen = episode.seen(leaf, range(start, 9))
        assert np.array_equal(seen, [step[0] for step in log[start - 9 :]])


def test_a_device_buffer_stores_them_whole():
    buffer = gr.DeviceBuffer(100, device="cpu", dtype=None)
    [log] = play_each(RecordVector(Pool(1), buffer), 21)
    assert np.array_equal(everything(buffer.to_host()).obs, [step[0] for step in log])
