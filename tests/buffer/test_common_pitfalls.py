"""Cases that replay buffers often get wrong, with the right values worked by hand."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.counter_steps import add_counter, counter, everything, numbers

import gymreplay as gr
from gymreplay.wrappers import FrameStack, Record


class CounterEnv(gym.Env):
    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(300)

    def __init__(self, lengths):
        self.lengths, self.episode, self.t = lengths, 0, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return counter(100 * self.episode), {}

    def step(self, action):
        self.t += 1
        terminated = self.t == self.lengths[self.episode - 1]
        return counter(100 * self.episode + self.t), 1.0, terminated, False, {}


def test_a_time_limit_truncates_and_keeps_the_discount():
    buffer = gr.ReplayBuffer(10, gr.Transitions(gamma=0.5))
    env = Record(gym.wrappers.TimeLimit(CounterEnv([9]), 3), buffer)
    env.reset()
    for _ in range(3):
        env.step(0)
    batch = everything(buffer)
    assert (numbers(batch.obs), numbers(batch.next_obs)) == ([100, 101, 102], [101, 102, 103])
    assert batch.truncated.tolist() == [False, False, True]
    assert not batch.terminated.any()
    assert batch.discount.tolist() == [0.5, 0.5, 0.5]


def test_stacks_of_a_long_then_a_one_step_episode_equal_the_live_ones():
    buffer = gr.ReplayBuffer(10)
    env = Record(FrameStack(CounterEnv([6, 1]), 4), buffer)
    before, after = [], []
    for length in (6, 1):
        seen = [env.reset()[0]] + [env.step(0)[0] for _ in range(length)]
        before += seen[:-1]
        after += seen[1:]
    batch = everything(buffer)
    assert (len(batch.key), batch.terminated.sum()) == (7, 2)
    np.testing.assert_array_equal(batch.obs, before)
    np.testing.assert_array_equal(batch.next_obs, after)
    assert numbers(batch.next_obs)[-2:] == [[103, 104, 105, 106], [200, 200, 200, 201]]


def test_arrays_that_the_caller_reuses_keep_their_values_at_the_call():
    buffer = gr.ReplayBuffer(10)
    obs, next_obs = {"x": counter(0)}, {"x": counter(0)}
    action, extras = counter(0), {"state": counter(0)}
    for t in range(3):
        obs["x"][0], next_obs["x"][0], action[0], extras["state"][0] = 100 + t, 101 + t, t, -t
        buffer.add(obs, action, 1.0, next_obs, False, False, extras=extras)
    obs["x"][0] = next_obs["x"][0] = action[0] = extras["state"][0] = 999
    batch = everything(buffer, gr.Transitions(n_step=2))
    assert numbers(batch.obs["x"]) == [100, 101, 102]
    assert numbers(batch.next_obs["x"]) == [102, 103, 103]
    assert numbers(batch.action) == [0, 1, 2]
    assert numbers(batch.extras["state"]) == [0, -1, -2]


def test_each_leaf_keeps_its_dtype_and_value():
    obs = {
        "image": np.arange(48, dtype=np.uint8).reshape(3, 4, 4),
        "count": np.int64(2**53 + 1),
        "fine": np.float64(1 + 2**-40),
        "flag": np.True_,
    }
    buffer = gr.ReplayBuffer(10, dtype=None)
    buffer.add(obs, 0, 0.0, obs, True, False)
    batch = buffer.sample(1).numpy()
    for name, value in obs.items():
        columns = (buffer["obs"], batch.obs, batch.next_obs, buffer.episode(0)["obs"])
        for stored in (buffer[0]["obs"][name], *(column[name][0] for column in columns)):
            np.testing.assert_array_equal(stored, value, strict=True)


def test_an_extra_stays_with_its_step_and_absent_differs_from_zero():
    buffer = gr.ReplayBuffer(10)
    given = {100: {}, 101: {"lives": 0, "note": "ouch"}, 102: {}, 103: {"lives": 3}}
    add_counter(buffer, 1, 4, extras=given.get)
    batch = everything(buffer)
    assert batch.extras["lives"].tolist() == [0, 0, 0, 3]
    assert batch.present["lives"].tolist() == [False, True, False, True]
    assert batch.present["note"].tolist() == [False, True, False, False]
    assert batch.extras["note"][1] == "ouch"


def test_an_extra_that_starts_whole_keeps_a_later_fraction():
    buffer = gr.ReplayBuffer(10)
    add_counter(buffer, 1, 2, extras={100: {"score": 1}, 101: {"score": 2.75}}.get)
    assert everything(buffer).extras["score"].tolist() == [1, 2.75]


@pytest.mark.parametrize(("end", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_an_n_step_sum_stops_at_the_episodes_end(end, discount):
    buffer = gr.ReplayBuffer(10, gr.Transitions(n_step=3, gamma=0.5))
    add_counter(buffer, 1, 2, end, rewards=[1, 2])
    add_counter(buffer, 2, 2, rewards=[100, 100])
    batch = everything(buffer)
    assert (batch.reward[0], batch.next_obs[0, 0], batch.discount[0]) == (2.0, 102, discount)
    assert getattr(batch, end)[0]


def test_an_n_step_sum_stops_at_the_newest_step():
    buffer = gr.ReplayBuffer(8, gr.Transitions(n_step=3, gamma=0.5))
    add_counter(buffer, 1, 11)
    batch = everything(buffer)
    assert numbers(batch.obs) == list(range(103, 111))
    assert numbers(batch.next_obs)[-2:] == [111, 111]
    assert batch.discount.tolist() == [0.125] * 6 + [0.25, 0.5]
    assert batch.reward.tolist() == [1.75] * 6 + [1.5, 1]
    assert not (batch.terminated | batch.truncated).any()


def test_odd_rewards_and_many_actions_are_stored_exactly():
    buffer = gr.ReplayBuffer(300)
    rewards = [0.5, 400, -1000, 0.1] * 75
    add_counter(buffer, 1, 300, rewards=rewards)
    assert buffer["reward"].tolist() == rewards
    assert buffer["action"].tolist() == everything(buffer).action.tolist() == list(range(300))


@pytest.mark.parametrize("boundary", ["cross", "within", "pad"])
@pytest.mark.parametrize("capacity", [5, 100])
def test_exactly_one_window(boundary, capacity):
    buffer = gr.ReplayBuffer(capacity, gr.Sequences(5, boundary=boundary))
    add_counter(buffer, 1, 4)
    with pytest.raises(gr.NotEnoughData, match="5"):
        buffer.sample(1)
    add_counter(buffer, 1, 1, start=4)
    assert buffer.count() == 1
    assert numbers(buffer.sample(3).obs) == [[100, 101, 102, 103, 104]] * 3


@pytest.mark.parametrize("transforms", [[], [gr.Stack(2)], [gr.Stack(2), gr.Dequantize(5)]])
@pytest.mark.parametrize("view", [gr.Transitions(), gr.Sequences(2, next_obs=True)], ids=repr)
def test_a_batch_is_the_callers(view, transforms):
    buffer = gr.ReplayBuffer(10, view, transforms=transforms, seed=0)
    frames = np.random.default_rng(0).integers(1, 256, (6, 3, 64, 64), np.uint8)
    buffer.add_episode(frames, np.arange(5), np.ones(5), terminated=True)
    first, second = buffer.sample(8), buffer.sample(8)
    watched = [first.next_obs, second.obs, second.next_obs, second.key, second.action]
    copies = [tensor.clone() for tensor in watched]
    for written in (first.obs, first.action, first.reward, first.key):
        written.zero_()
    for read in (buffer[0]["obs"], buffer["obs"], buffer.episode(0)["obs"]):
        read[...] = 0
    for _ in range(8):
        buffer.sample(8)
    assert all(map(torch.equal, watched, copies))
    assert not first.obs.any()
    np.testing.assert_array_equal(buffer.episode(0)["obs"], frames)
    assert buffer["reward"].tolist() == [1] * 5


def test_a_part_of_a_batch_outlives_the_rest():
    buffer = gr.ReplayBuffer(10, transforms=[gr.Dequantize(5)], seed=0)
    frames = np.random.default_rng(0).integers(0, 256, (6, 3, 64, 64), np.uint8)
    buffer.add_episode(frames, np.arange(5), np.ones(5), terminated=True)
    kept = [buffer.sample(64).obs[3:5], buffer.sample(64).numpy().obs[3:5]]
    copies = [np.asarray(part).copy() for part in kept]
    for _ in range(8):
        buffer.sample(64)
    assert all(map(np.array_equal, kept, copies))


def test_an_empty_episode_is_not_recorded():
    buffer = gr.ReplayBuffer(10)
    env = Record(CounterEnv([9, 1, 9]), buffer)
    env.reset()
    env.reset()
    env.step(0)
    env.reset()
    env.close()
    assert (buffer.stats.total_steps, buffer.stats.total_episodes) == (1, 1)
    assert numbers(everything(buffer, gr.Sequences(1, align="arrival")).obs) == [[200], [201]]


def test_an_episode_longer_than_the_capacity_serves_every_view_but_episodes():
    buffer = gr.ReplayBuffer(4)
    extras = {"policy": np.full(10, 0.1), "value": 0.0}
    add_counter(buffer, 1, 10, "terminated", extras=lambda now: extras)
    assert buffer.count(gr.Episodes()) == buffer.count(gr.Episodes(2)) == 0
    with pytest.raises(gr.NotEnoughData, match="episode"):
        buffer.sample(1, gr.Episodes())
    assert numbers(everything(buffer).obs) == [106, 107, 108, 109]
    assert numbers(everything(buffer, gr.Sequences(4)).obs) == [[106, 107, 108, 109]]
    assert everything(buffer, gr.Unrolls(1, 9, gamma=1)).value[:, 0].tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("capacity", [1, 2, 64, 65])
def test_every_item_of_an_exactly_full_buffer_is_reachable(capacity):
    buffer = gr.ReplayBuffer(capacity, seed=0)
    add_counter(buffer, 1, capacity)
    assert set(numbers(buffer.sample(2000).obs)) == set(range(100, 100 + capacity))
