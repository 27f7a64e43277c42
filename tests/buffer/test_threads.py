"""Recording while sampling, prefetching, batches made on several cores, and Ctrl-C."""

import gc
import itertools
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch

import gymreplay as gr
from gymreplay.wrappers import FrameStack, Record


class Stamped(gym.Env):
    """Every pixel shows the count of observations so far, and so does the reward."""

    observation_space = gym.spaces.Box(0, 2**31 - 1, (16, 16), np.int32)
    action_space = gym.spaces.Discrete(2**31)

    def __init__(self, first):
        self.count = first

    def reset(self, *, seed=None, options=None):
        self.count += 1
        return np.full((16, 16), self.count, np.int32), {}

    def step(self, action):
        obs, _ = self.reset()
        return obs, float(self.count), self.count % 50 == 0, False, {"count": self.count}


def record(buffer, first, steps):
    env = Record(FrameStack(Stamped(first), 2), buffer, info_keys=["count"])
    obs, _ = env.reset()
    for _ in range(steps):
        obs, _, terminated, _, _ = env.step(int(obs[-1, 0, 0]))
        if terminated:
            obs, _ = env.reset()


def assert_whole(batch):
    count = batch.action[:, None, None]
    assert (batch.obs[:, 1] == count).all()
    assert (batch.obs[:, 0] == count - (batch.step > 0)[:, None, None].long()).all()
    assert (batch.next_obs[:, 1] == count + 1).all()
    assert (batch.reward == batch.action + 1).all()
    assert (batch.extras["count"] == batch.action + 1).all()


@pytest.fixture
def _eager_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("_eager_switches")
@pytest.mark.parametrize(
    "arguments",
    [
        {"capacity": 300},
        {"capacity": None, "compress": False},
        {"capacity": 300, "priority": gr.Prioritized(), "compress": True},
    ],
    ids=repr,
)
def test_two_recorders_and_a_stream_never_show_a_torn_row(arguments):
    buffer = gr.ReplayBuffer(**arguments)
    record(buffer, 0, 10)
    with ThreadPoolExecutor(2) as threads, buffer.stream(32) as batches:
        recordings = [threads.submit(record, buffer, first, 4000) for first in (10**5, 10**6)]
        while not all(recording.done() for recording in recordings):
            assert_whole(batch := next(batches))
            if "priority" in arguments:
                buffer.update_priorities(batch.key, batch.step)
        for recording in recordings:
            recording.result()
    assert buffer.stats.total_steps == 8010
    for batch in buffer.batches(500):
        assert_whole(batch)


def test_a_stream_gives_what_sample_would_and_keeps_its_batches_apart():
    buffers = [gr.ReplayBuffer(500, seed=3) for _ in range(2)]
    for buffer in buffers:
        record(buffer, 0, 200)
    streamed = list(itertools.islice(buffers[0].stream(300, gr.Transitions(1, 0.5)), 40))
    for batch in streamed:
        assert_whole(batch)
        assert batch.key.tolist() == buffers[1].sample(300).key.tolist()
        assert batch.discount.max() == 0.5


def test_a_stream_outlives_an_error_and_its_thread_ends_with_it():
    buffer = gr.ReplayBuffer(100)
    batches = buffer.stream(4)
    others = set(threading.enumerate())
    with pytest.raises(gr.NotEnoughData):
        next(batches)
    record(buffer, 0, 5)
    assert_whole(next(batches))
    [thread] = set(threading.enumerate()) - others
    del batches
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize("compress", [False, "auto", True])
def test_a_large_batch_is_the_same_on_any_number_of_cores(compress):
    frames = np.random.default_rng(0).integers(0, 4, (201, 3, 63, 63), np.uint8) * 64
    batches, before = [], torch.get_num_threads()
    for threads in (1, 3):
        buffer = gr.ReplayBuffer(None, gr.Sequences(31), compress=compress, seed=0)
        buffer.add_episode(frames, [0] * 200, [0.0] * 200, terminated=True)
        torch.set_num_threads(threads)
        try:
            batches.append(buffer.sample(41, transforms=[gr.Dequantize(5)]).numpy())
        finally:
            torch.set_num_threads(before)
    np.testing.assert_array_equal(batches[0].obs, batches[1].obs)
    levels = frames[batches[1].step[:, None] + np.arange(31)] >> 3
    np.testing.assert_array_equal(np.floor((batches[1].obs + 0.5) * 32), levels)


def with_staged_steps():
    """A buffer whose next commit has 140 steps, and must grow, evict and update priorities."""
    buffer = gr.ReplayBuffer(100, priority=gr.Prioritized(), seed=0)
    env = Record(FrameStack(Stamped(0), 2), buffer, info_keys=["count"])
    obs, _ = env.reset()
    for step in range(260):
        if step == 120:
            buffer.sample(1)
        obs, _, terminated, _, _ = env.step(int(obs[-1, 0, 0]))
        obs = env.reset()[0] if terminated else obs
    return buffer, env


def flush_until(buffer, target=None):
    """Raises Ctrl-C at `target`, a call site and a visit's number. Returns each site's visits.

    A profile function can raise exactly where a signal handler can: at a call.
    """
    visits = Counter()

    def interrupt(frame, event, _):
        if "gymreplay" in frame.f_code.co_filename and event in ("call", "c_return"):
            site = frame.f_code, frame.f_lasti
            visits[site] += 1
            if (site, visits[site]) == target:
                raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        buffer.flush()
    finally:
        sys.setprofile(None)
    return visits


@pytest.mark.slow
def test_ctrl_c_at_any_call_of_a_commit_loses_nothing():
    """In a loop over the staged steps, the first, second, middle and last turn stand for all."""
    for _ in range(2):  # The first flush also loads kernels.
        buffer, _env = with_staged_steps()
        visits = flush_until(buffer)
    assert len(visits) > 30
    for site, count in visits.items():
        for visit in range(1, count + 1) if count < 100 else (1, 2, count // 2, count):
            buffer, _env = with_staged_steps()
            with pytest.raises(KeyboardInterrupt):
                flush_until(buffer, (site, visit))
            assert (len(buffer), buffer.stats.total_steps) == (100, 260)
            assert_whole(next(buffer.batches(100)))
            assert buffer.sample(5).probability.tolist() == pytest.approx([0.01] * 5)
