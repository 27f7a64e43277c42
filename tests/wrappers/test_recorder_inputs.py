"""Odd inputs of both recorders: reused tensors, stale spaces, and arguments with no effect."""

import collections
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TransformObservation
from support.loop_log import everything, stored_resets
from support.wrapper_envs import Counter, pairs

import gymreplay as gr
from gymreplay._store import values
from gymreplay.wrappers import FrameStack, Record, RecordVector

NOTHING = np.zeros(2, int)


def same_step(*factories, **arguments):
    buffer = gr.ReplayBuffer(100, dtype=None)
    envs = SyncVectorEnv(factories, autoreset_mode="SameStep")
    return RecordVector(envs, buffer, **arguments), buffer


def either(is_vector, make, **arguments):
    """A recorder of one env, its buffer, and an action."""
    if is_vector:
        return *same_step(make, **arguments), np.zeros(1, int)
    buffer = gr.ReplayBuffer(100, dtype=None)
    return Record(make(), buffer, **arguments), buffer, 0


both = pytest.mark.parametrize("is_vector", [False, True])


def ends_on(last, dtype):
    def observe(obs):
        return np.array([last]) if obs[0] % 100 else np.zeros(1, dtype)

    return TransformObservation(Counter((1,)), observe, spaces.Box(0, 255, (1,), dtype))


@both
@pytest.mark.parametrize(("last", "dtype"), [(300, np.uint8), (-1, np.uint8), (2.7, np.int64)])
def test_a_final_observation_that_does_not_fit_is_refused(is_vector, last, dtype):
    env, buffer, action = either(is_vector, partial(ends_on, last, dtype))
    env.reset()
    with pytest.raises(gr.InvalidInput, match="cannot hold"):
        env.step(action)
    assert len(buffer) == 0


@both
def test_a_final_observation_that_is_rounded_warns(is_vector):
    env, _, action = either(is_vector, partial(ends_on, 0.1, np.float32))
    env.reset()
    with pytest.warns(UserWarning, match="rounded"):
        env.step(action)


class Cell:
    """An array type that is neither NumPy's nor torch's."""

    def __init__(self):
        self.values = [0.0]

    def __setitem__(self, index, value):
        self.values[index] = value

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, np.float32)


@pytest.mark.parametrize("make", [partial(torch.zeros, 1), Cell, partial(collections.deque, [0.0])])
def test_an_array_changed_in_place_is_copied_before_the_autoreset(make):
    class InPlace(Counter):
        def observe(self):
            self.array[0] = float(self.value)
            return self.array

    def make_env():
        env = InPlace((2,), info=lambda value: {"at": env.array})
        env.array = make()
        return env

    envs, buffer = same_step(make_env, info_keys="at")
    envs.reset()
    for _ in range(3):
        envs.step(NOTHING[:1])
    assert pairs(buffer) == ["100>101", "101>102", "200>201"]
    assert everything(buffer).extras["at"][:, 0].tolist() == [101, 102, 201]


class Simulator(gym.vector.VectorEnv):
    """Shows one tensor, and resets every env whatever the mask."""

    metadata = {"autoreset_mode": "NextStep"}  # noqa: RUF012
    num_envs = 2
    single_observation_space = spaces.Box(0, 1e6, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self):
        self.state, self.episode = torch.zeros(2, 1), 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.options = self.episode + 1, options
        return self.state.fill_(100 * self.episode), {}

    def step(self, actions):
        actions.fill_(0)
        return self.state.add_(1), torch.ones(2), *torch.zeros(2, 2, dtype=bool), {}


def test_a_partial_reset_of_a_tensor_changed_in_place():
    inner, buffer = Simulator(), gr.ReplayBuffer(100)
    envs, mask = RecordVector(inner, buffer), torch.tensor([True, False])
    envs.reset()
    envs.step(torch.ones(2, dtype=int))
    envs.reset(options={"reset_mask": mask})
    envs.step(torch.ones(2, dtype=int))
    assert inner.options["reset_mask"] is mask
    assert pairs(buffer) == ["100>101", "200>201"] * 2
    assert buffer["action"].tolist() == [1] * 4


def test_a_tensor_as_the_reset_mask_of_gymnasiums_envs():
    envs, buffer = same_step(Counter, Counter)
    envs.reset()
    envs.reset(options={"reset_mask": torch.tensor([True, False])})
    envs.step(NOTHING)
    assert pairs(buffer) == ["200>201", "100>101"]


@both
def test_resets_with_no_step_between_are_each_copied_once(is_vector, monkeypatch):
    copies, plain = [], values.storable_copy
    monkeypatch.setattr(values, "storable_copy", lambda *given: copies.append(1) or plain(*given))
    env, buffer, action = either(is_vector, Counter)
    for seed in range(300):
        env.reset(seed=seed, options={"level": seed})
    env.step(action)
    assert len(copies) <= 10 * 300
    (calls,) = stored_resets(buffer)
    assert [(call["seed"], call["options"]["level"]) for call in calls] == [
        (seed, seed) for seed in range(300)
    ]


class Reconfigured(Counter):
    def reset(self, **arguments):
        self.observation_space = spaces.Box(0, 9, (3,))
        return np.zeros(3, np.float32), {}


class Careless(Counter):
    def observe(self):
        return np.zeros(3, np.float32)


class Cached(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = env.observation_space
        env.reset()


def widened(env):
    return TransformObservation(env, lambda obs: np.repeat(obs, 3), None)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Reconfigured, "Reconfigured changed its observation_space"),
        (lambda: gym.Wrapper(Cached(Reconfigured())), "Cached declares another space than Recon"),
        (lambda: FrameStack(gym.Wrapper(Reconfigured())), "Reconfigured changed its"),
        (lambda: gym.wrappers.TimeLimit(Careless(), 5), ": Careless returns observations"),
        (
            lambda: gym.wrappers.TimeLimit(widened(Counter()), 5),
            ": TransformObservation or Counter",
        ),
    ],
)
def test_a_stale_space_is_traced_to_its_cause(make, cause):
    env = Record(make(), gr.ReplayBuffer(10))
    with pytest.raises(gr.InvalidInput, match=rf"shape \(3,\), but its space says \(1,\).*{cause}"):
        env.reset()


def test_a_stale_space_is_traced_in_a_vector_env():
    class Widened(gym.vector.VectorObservationWrapper):
        def observations(self, batch):
            return np.repeat(batch, 3, axis=1)

    envs = RecordVector(Widened(SyncVectorEnv([Counter] * 2)), gr.ReplayBuffer(10))
    with pytest.raises(gr.InvalidInput, match=r"\(2, 3\), but its space says \(2, 1\): Widened"):
        envs.reset()


@both
def test_names_that_never_have_a_value_warn_once(is_vector):
    names = {"info_keys": ["at", "cots"], "obs_info_keys": "mask", "ragged_keys": ["plan", "paln"]}
    env, _, action = either(is_vector, partial(Counter, info=lambda at: {"at": at}), **names)
    env.reset()
    env.annotate(plan=[[1]])
    env.step(action)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.close()
        env.close()
    assert sorted(str(one.message).split(",")[0] for one in caught) == [
        "info_keys has 'cots'",
        "obs_info_keys has 'mask'",
        "ragged_keys has 'paln'",
    ]


@both
def test_a_run_that_never_closes_is_warned_at_an_episodes_end(is_vector, monkeypatch):
    monkeypatch.setattr("gymreplay.wrappers._infos._STEPS_BEFORE_WARNING", 2)
    env, _, action = either(is_vector, Counter, info_keys="cots")
    env.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env.step(action)
        env.step(action)
    with pytest.warns(UserWarning, match="'cots'"):
        env.step(action)


def test_a_claim_that_the_buffer_cannot_use_warns():
    inner = TransformObservation(FrameStack(Counter(), 2), lambda obs: obs, None)
    buffer = Record(inner, gr.ReplayBuffer(10)).buffer
    with pytest.warns(UserWarning, match="stacked=2 has no effect"):
        Record(inner, buffer, stacked=2)
