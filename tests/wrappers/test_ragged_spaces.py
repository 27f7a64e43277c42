"""Sequence, Graph and OneOf, against a log of the loop."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import iterate

import gymreplay as gr
from gymreplay.wrappers import Record, RecordVector

BOX = spaces.Box(-1, 1, (2,), np.float64)
PAIR = spaces.Dict(code=spaces.Discrete(3), name=spaces.Text(3))
SPACES = {
    "sequence": spaces.Sequence(PAIR),
    "stacked": spaces.Sequence(BOX, stack=True),
    "stacked dicts": spaces.Sequence(PAIR, stack=True),
    "graph": spaces.Graph(BOX, spaces.Discrete(4)),
    "bare graph": spaces.Graph(spaces.Discrete(4), None),
    "one of": spaces.OneOf([spaces.Discrete(2), BOX, spaces.Sequence(spaces.Text(2))]),
}


class Sampled(gym.Env):
    """Shows samples of a space, and ends every third step."""

    def __init__(self, space, nested=False):
        self.action_space = copy.deepcopy(space)
        self.observation_space = copy.deepcopy(spaces.Dict(a=BOX, b=space) if nested else space)
        self.log = []

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.obs, self.steps = self.observation_space.sample(), 0
        return self.obs, {}

    def step(self, action):
        before, self.obs, self.steps = self.obs, self.observation_space.sample(), self.steps + 1
        self.log.append(copy.deepcopy((before, action, self.obs)))
        return self.obs, 0.0, self.steps == 3, False, {}


def assert_holds(buffer, log):
    batch = next(buffer.batches(99, shuffle=False)).numpy()
    assert len(batch) == len(log)
    for place, expected in enumerate(log):
        stored = buffer[place]
        assert data_equivalence(
            tuple(stored[n] for n in ("obs", "action", "next_obs")), expected, True
        )
        assert data_equivalence(batch.action[place], expected[1], True)
    assert isinstance(batch.action, list)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", SPACES)
def test_values_are_exact_in_memory_and_on_disk(tmp_path, name, nested):
    buffer = gr.ReplayBuffer(100, path=tmp_path / "run")
    env = Record(Sampled(SPACES[name], nested), buffer)
    env.action_space.seed(0)
    for seed in range(4):
        env.reset(seed=seed)
        for _ in range(3):
            env.step(env.action_space.sample())
    buffer.close()
    loaded = gr.load(tmp_path / "run")
    assert_holds(buffer, env.unwrapped.log)
    assert_holds(loaded, env.unwrapped.log)
    Record(Sampled(SPACES[name], nested), loaded)
    chunk = loaded.sample(1, gr.Sequences(5, boundary="pad"))
    assert [action is not None for action in chunk.action[0]] == chunk.mask[0].tolist()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("name", SPACES)
def test_vector_envs(name, mode):
    core = gym.vector.SyncVectorEnv([lambda: Sampled(SPACES[name])] * 2, autoreset_mode=mode)
    envs = RecordVector(core, buffer := gr.ReplayBuffer(100))
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(9):
        actions = envs.action_space.sample()
        assert len(list(iterate(envs.action_space, actions))) == 2
        envs.step(actions)
    assert_holds(buffer, core.envs[0].log + core.envs[1].log)


def test_add_sees_a_gap_deep_inside_a_long_sequence_and_copies_its_values():
    space = SPACES["stacked"]
    buffer = gr.ReplayBuffer(9, observation_space=space, action_space=spaces.Discrete(2))
    obs = np.zeros((2000, 2))
    buffer.add([], 0, 0.0, obs, False, False)
    buffer.add(obs, 0, 0.0, obs, False, False)
    obs[1000, 0] = 0.5
    buffer.add(obs, 0, 0.0, obs, False, False)
    assert buffer.count(gr.Sequences(2)) == 1
    assert buffer[0]["obs"].shape == (0, 2)
    assert not buffer[1]["next_obs"].any()


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("sequence", ({"code": 1},), "keys"),
        ("stacked", np.zeros((3, 5)), "shape"),
        ("stacked dicts", {"code": [1, 2], "name": ("a",)}, "2 values"),
        ("graph", np.zeros((4, 2)), "GraphInstance"),
        ("bare graph", ([1], [1], [[0, 0]]), "edge_space"),
        ("one of", (3, 0), "from 0 to 2"),
    ],
)
def test_a_bad_action_is_refused_by_name(name, value, complaint):
    env = Record(Sampled(SPACES[name]), buffer := gr.ReplayBuffer(9))
    env.reset(seed=0)
    with pytest.raises(gr.InvalidInput, match=f"action.*{complaint}"):
        env.step(value)
    assert (len(buffer), env.unwrapped.log) == (0, [])
