"""NumPy 1.26 on Windows makes int32 where other systems make int64. No code may rely on either."""

import functools
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support.counter_steps import everything

import gymreplay as gr
from gymreplay.wrappers import RecordVector

# With the place of each one's `dtype` argument.
CONSTRUCTORS = {
    "arange": 3,
    "array": 1,
    "asarray": 1,
    "ascontiguousarray": 1,
    "cumsum": 2,
    "empty": 1,
    "full": 2,
    "ones": 1,
    "prod": 2,
    "sum": 2,
    "zeros": 1,
}
ENVS, STEPS, LENGTH = 3, 12, 4


def has_int64(value):
    if isinstance(value, list | tuple):
        return any(map(has_int64, value))
    if isinstance(value, int):
        return not -(2**31) <= value < 2**31
    return hasattr(value, "dtype") and str(value.dtype).endswith(("int64", "uint32"))


def with_int32_default(make, dtype_place):
    @functools.wraps(make)
    def narrowed(*arguments, **keywords):
        made = make(*arguments, **keywords)
        dtype = arguments[dtype_place] if len(arguments) > dtype_place else keywords.get("dtype")
        is_default = dtype is int or (dtype is None and not has_int64(arguments))
        return made.astype(np.int32) if is_default and made.dtype == np.int64 else made

    return narrowed


class WindowsNumPy:
    def __getattr__(self, name):
        found = getattr(np, name)
        return with_int32_default(found, CONSTRUCTORS[name]) if name in CONSTRUCTORS else found


def use_int32_by_default(monkeypatch):
    """Kernels must have been compiled by now, since numba needs the real module."""
    for name, module in list(sys.modules.items()):
        if name.startswith("gymreplay") and vars(module).get("np") is np:
            monkeypatch.setattr(module, "np", WindowsNumPy())


class Walk(gym.Env):
    """Achieves 1000 * name + 100 * episode + t."""

    goal = spaces.Box(0, 9999, (1,), np.float32)
    observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
    action_space = spaces.Discrete(2)

    def __init__(self, name):
        self.start = 1000 * name - 100

    def reset(self, *, seed=None, options=None):
        self.start, self.t = self.start + 100, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == LENGTH, False, {}

    def observe(self):
        return {"achieved_goal": np.float32([self.start + self.t]), "desired_goal": np.float32([0])}


# In key order: env by env, oldest first. The first episode of each env is evicted.
HELD = [1000 * env + 100 * e + t for env in range(ENVS) for e in (1, 2) for t in range(LENGTH)]
VIEWS = {
    gr.Transitions(n_step=2): HELD,
    gr.Sequences(3, boundary="within"): [each for each in HELD if each % 100 < 2],
    gr.Sequences(2, boundary="pad"): HELD,
    gr.Sequences(5, align="arrival", boundary="within"): HELD[::LENGTH],
    gr.Episodes(): HELD[::LENGTH],
    gr.Unrolls(2, 2): HELD,
    gr.Unrolls(2, 2, by="episode"): HELD,
    gr.Hindsight(lambda *_: 0.0, "episode"): HELD,
}


def firsts(batch):
    return batch.obs["achieved_goal"].reshape(len(batch), -1)[:, 0].tolist()


def check_everything(folder):
    exact = gr.Prioritized(alpha=1, eps=0)
    with gr.ReplayBuffer(len(HELD), priority=exact, seed=0, path=folder / "stream") as buffer:
        makers = [functools.partial(Walk, name) for name in range(ENVS)]
        envs = RecordVector(gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep"), buffer)
        envs.reset()
        for _ in range(STEPS):
            envs.annotate(policy=np.ones((ENVS, 2)), value=np.ones(ENVS))
            envs.step(np.zeros(ENVS, np.int64))
    assert (buffer["key"] >> 40).tolist() == [each // 1000 for each in HELD]
    buffer.update_priorities(buffer["key"], HELD)
    buffer.update(buffer["key"], {"value": HELD})
    assert firsts(buffer.get([int(buffer["key"][0])])) == [100]
    assert buffer.episode(-1)["obs"]["achieved_goal"][:, 0].tolist() == [*range(2200, 2205)]
    buffer.save(folder / "save")
    assert len(gr.load(folder / "stream")) == ENVS * STEPS
    streamed = gr.load(folder / "stream", capacity=len(HELD))
    assert firsts(everything(streamed)) == HELD
    copies = buffer, gr.load(folder / "save"), pickle.loads(pickle.dumps(buffer))
    for each in copies:
        assert each["value"].tolist() == HELD
        for view, expected in VIEWS.items():
            assert firsts(everything(each, view)) == expected
            assert set(firsts(each.sample(500, view))) == set(expected)
    mix = gr.Mix(copies, seed=0)
    batch = mix.sample(60)
    mix.update_priorities(batch.key, firsts(batch))
    mix.update(batch.key, {"value": firsts(batch)})
    batch = mix.sample(60)
    assert batch.extras["value"].tolist() == firsts(batch)
    np.testing.assert_allclose(batch.probability, np.array(firsts(batch)) / sum(HELD) / 3, 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_recording_sampling_and_saving_with_a_default_integer_of_32_bits(tmp_path, monkeypatch):
    check_everything(tmp_path / "native")
    use_int32_by_default(monkeypatch)
    assert sys.modules["gymreplay._sampling.index"].np.arange(2).dtype == np.int32
    check_everything(tmp_path / "narrow")
