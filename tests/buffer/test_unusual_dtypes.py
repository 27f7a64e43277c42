"""Big-endian spaces, and the unsigned dtypes that torch only half supports."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.counter_steps import everything

import gymreplay as gr
from gymreplay._sampling.batch_ops import join_batches, lengthened, reordered
from gymreplay.wrappers import Record, RecordVector

UNSIGNED = [np.uint16, np.uint32, np.uint64]


class BigEndian(gym.Env):
    """Observes 300 + t, for three steps."""

    def __init__(self, dtype, shape):
        self.observation_space = spaces.Box(0, 1000, shape, np.dtype(dtype))
        self.action_space = spaces.Box(0, 1000, (1,), np.dtype(dtype))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == 3, False, {}

    def observe(self):
        return np.full(self.observation_space.shape, 300 + self.t, self.observation_space.dtype)


@pytest.mark.parametrize(("dtype", "shape"), [(">f4", (2,)), (">i8", ()), (">u2", (32, 32))])
@pytest.mark.parametrize("is_vector", [False, True])
def test_a_big_endian_box_is_recorded_saved_and_carried_on(dtype, shape, is_vector, tmp_path):
    for _ in range(2):
        with gr.ReplayBuffer(100, path=tmp_path / "stream") as buffer:
            if is_vector:
                envs = gym.vector.SyncVectorEnv([lambda: BigEndian(dtype, shape)])
                env = RecordVector(envs, buffer)
            else:
                env = Record(BigEndian(dtype, shape), buffer)
            env.reset()
            for t in range(3):
                env.step(np.full(env.action_space.shape, 500 + t, dtype))
    buffer.save(tmp_path / "save")
    loaded = gr.load(tmp_path / "save"), gr.load(tmp_path / "stream", storage="device")
    for each in (buffer, pickle.loads(pickle.dumps(buffer)), *loaded):
        batch = everything(each)
        assert batch.next_obs.reshape(6, -1)[:, -1].tolist() == [301, 302, 303] * 2
        assert batch.action[:, 0].tolist() == [500, 501, 502] * 2
        stacks = each.get(batch.key[1:2], transforms=[gr.Stack(2)]).obs
        assert stacks.reshape(2, -1)[:, 0].tolist() == [300, 301]


def test_big_endian_values_without_spaces(tmp_path):
    buffer, values = gr.ReplayBuffer(10), np.array([1, 2, 3], ">i4")
    buffer.add_episode(values, values[1:], values[1:], terminated=True, extras={"x": values[1:]})
    buffer.update(buffer["key"].astype(">i8"), {"y": values[:2].astype(">f4")})
    buffer.save(tmp_path)
    for batch in (everything(buffer), everything(gr.load(tmp_path))):
        assert batch.next_obs.tolist() == batch.extras["x"].tolist() == [2, 3]
        assert batch.obs.tolist() == batch.extras["y"].tolist() == [1, 2]


def near_the_top(dtype, storage="ram", steps=3):
    """Every value is the dtype's highest, less the steps that are left."""
    values = np.iinfo(dtype).max - np.arange(steps, -1, -1).astype(dtype)
    obs = {
        "achieved_goal": values[:, None],
        "desired_goal": np.zeros((steps + 1, 1), dtype),
        "image": np.tile(values[:, None, None], (1, 32, 32)),
    }
    extras = {"policy": np.ones((steps, 2)), "value": np.ones(steps), "x": values[1:]}
    buffer = gr.ReplayBuffer(10, storage=storage, seed=0)
    buffer.add_episode(obs, values[1:], [0] * steps, terminated=True, extras=extras)
    return buffer


@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_values_come_through_views_and_transforms(dtype, storage):
    buffer, top = near_the_top(dtype, storage), int(np.iinfo(dtype).max)
    first = buffer["key"][:1]
    relabelled = buffer.get(first, gr.Hindsight(lambda *_: 0.0, "final", share=1.0))
    assert relabelled.obs["desired_goal"].tolist() == [[top]]
    stack = gr.Stack(2, axis="last", padding="zero", keys="image")
    shifted = buffer.get(first, transforms=[stack, gr.RandomShift(2)]).obs["image"]
    assert shifted.reshape(-1, 2).tolist() == [[0, top - 3]] * 1024
    assert gr.RandomShift(2)(shifted).tolist() == shifted.tolist()
    absorbed = buffer.get(first + 2, transforms=[gr.Absorbing()])
    assert absorbed.next_obs["achieved_goal"].tolist() == [[0, 1]]
    for view in (gr.Episodes(4), gr.Sequences(4, boundary="pad")):
        assert buffer.get(first, view).action.tolist() == [[top - 2, top - 1, top, 0]]
    assert buffer.get(first, gr.Unrolls(5, 1)).action[0, :3].tolist() == [top - 2, top - 1, top]


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_batches_are_mixed_and_joined_as_shards_are(dtype):
    buffers, top = [near_the_top(dtype, steps=steps) for steps in (1, 2)], int(np.iinfo(dtype).max)
    expected = [[top, 0], [top - 1, top]]
    assert gr.Mix(buffers).sample(2, gr.Episodes(2)).action.tolist() == expected
    parts = [lengthened(buffer.sample(1, gr.Episodes()), 2, False) for buffer in buffers]
    joined = reordered(join_batches(parts, False), np.array([1, 0]), False)
    assert joined.action.tolist() == joined.extras["x"].tolist() == expected[::-1]


def test_a_mix_promotes_an_unsigned_dtype():
    batch = gr.Mix([near_the_top(np.uint16, steps=1), near_the_top(np.int32, steps=1)]).sample(2)
    assert (batch.action.dtype, batch.action.tolist()) == (torch.int32, [2**16 - 1, 2**31 - 1])
