"""Every value comes back from disk as it went in."""

import json
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from support.datasets import Counter, Script, add, assert_same, items, play

import gymreplay as gr
from gymreplay._datasets import json_codec
from gymreplay._datasets.reader import Dataset
from gymreplay.wrappers import Record


@pytest.fixture(params=["save", "stream"])
def through_disk(request, tmp_path):
    """Fills a buffer, and gives it with its copy from disk."""

    def run(fill):
        streamed = request.param == "stream"
        buffer = gr.ReplayBuffer(1000, dtype=None, path=tmp_path if streamed else None)
        fill(buffer)
        if streamed:
            buffer.close()
        else:
            buffer.save(tmp_path)
        return buffer, gr.load(tmp_path)

    return run


def show(space, observations):
    def fill(buffer):
        play(Record(Script(space, observations), buffer), len(observations) - 1).close()

    return fill


ODD_KEYS = ["z", "a/b", "a.b", "a:b", "", " ", "row", "$tuple", "é\n\0", "\ud800", 7, (1, "x")]
SPACES = {
    "box": spaces.Box(np.float32([-np.inf, 0.1]), np.float32([0.5, np.inf])),
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "half": spaces.Box(-1, 1, (2, 3), np.float16),
    "long": spaces.Box(-1, 1, (600,), np.float32),
    "flags": spaces.Box(0, 1, (3,), bool),
    "mask": spaces.Box(0, 1, (30, 30), bool),
    "uint64": spaces.Box(2**53 + 1, 2**62, (2,), np.uint64),
    "discrete": spaces.Discrete(300, start=-7),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], np.int8, start=[[0, 1], [-1, 0]]),
    "multi_binary": spaces.MultiBinary(5),
    "multi_binary_grid": spaces.MultiBinary([2, 3]),
    "text": spaces.Text(9, min_length=0, charset="zé a"),
    "with_empty": spaces.Dict(none=spaces.Box(0, 1, (2, 0)), some=spaces.Discrete(3)),
    "nested": spaces.Tuple(
        [spaces.Dict(b=spaces.Text(4), a=spaces.Tuple([spaces.Discrete(2)])), spaces.Box(0, 1)]
    ),
    "odd_keys": spaces.Dict(
        OrderedDict(
            [(key, spaces.Box(0, 9, (2,), np.int16)) for key in ODD_KEYS]
            + [("a", spaces.Dict(b=spaces.Discrete(9)))]
        )
    ),
}


@pytest.mark.parametrize("name", SPACES)
def test_every_space_serves_observations_and_actions(through_disk, tmp_path, name):
    space = SPACES[name]
    space.seed(0)
    values = [space.sample() for _ in range(6)]

    def fill(buffer):
        env = Record(Script(space, values, space), buffer)
        env.reset()
        for value in values[:0:-1]:
            env.step(value)
        env.close()

    buffer, loaded = through_disk(fill)
    assert_same(items(loaded), items(buffer))
    for step in range(5):
        assert data_equivalence(as_arrays(loaded[step]["obs"]), as_arrays(values[step]), exact=True)
    layout = Dataset(tmp_path).layout
    assert layout.obs.space == layout.action.space == space
    assert repr(layout.obs.space) == repr(space)


def as_arrays(value):
    if isinstance(value, dict):
        return {key: as_arrays(inner) for key, inner in value.items()}
    if isinstance(value, tuple):
        return tuple(as_arrays(inner) for inner in value)
    return value if isinstance(value, str) else np.asarray(value)


@pytest.mark.parametrize("shape", [(4, 84, 84), (2, 64, 64), (64, 64, 3), (128,)])
def test_noise_comes_back_byte_for_byte(through_disk, shape):
    frames = np.random.default_rng(0).integers(0, 256, (21, *shape), np.uint8)
    _, loaded = through_disk(show(spaces.Box(0, 255, shape, np.uint8), frames))
    assert_same(items(loaded)["obs"], frames[:-1])
    assert_same(items(loaded)["next_obs"], frames[1:])


def test_a_dict_keeps_each_dtype_and_value(through_disk):
    value = {
        "big": np.array([2**53 + 1]),
        "fine": np.array([1 + 2**-40, np.nan, -0.0]),
        "flag": np.array([True]),
        "image": np.arange(48, dtype=np.uint8).reshape(3, 4, 4),
    }
    highs = {"big": 2**60, "fine": 2, "flag": 1, "image": 255}
    space = spaces.Dict(
        {key: spaces.Box(0, highs[key], each.shape, each.dtype) for key, each in value.items()}
    )
    _, loaded = through_disk(show(space, [value, value]))
    assert_same(loaded[0]["obs"], value)


def test_rewards_and_actions_are_exact(through_disk):
    rewards = [0.5, 400, -1000, 1 + 2**-40]

    def fill(buffer):
        buffer.add_episode(np.zeros((5, 1)), np.array([0, 255, 256, 299]), rewards, terminated=True)

    _, loaded = through_disk(fill)
    assert loaded["reward"].tolist() == rewards
    assert loaded["action"].tolist() == [0, 255, 256, 299]


@pytest.mark.parametrize("last", ["plain", "lone \udc80 and paired \ud83d\ude00 surrogates"])
def test_text_stays_text(through_disk, last):
    texts = ["", "null", '{"$float": "nan"}', "a\0b\r\n", "<b>日本語</b> 🙂", last, "end"]
    _, loaded = through_disk(show(spaces.Text(99, min_length=0), texts))
    assert list(items(loaded)["obs"]) == texts[:-1]


def test_text_without_a_bound(through_disk, tmp_path):
    space = spaces.Text(2**64)
    env = gym.wrappers.TransformObservation(Counter(), lambda _: "word", space)
    _, loaded = through_disk(lambda buffer: play(Record(env, buffer), 1))
    assert list(loaded["obs"]) == ["word"]
    assert Dataset(tmp_path).layout.obs.space == space


def test_what_would_not_open_again_is_not_written(tmp_path):
    earlier, buffer = gr.ReplayBuffer(9), gr.ReplayBuffer(9)
    play(Record(Counter(), earlier), 1)
    earlier.save(tmp_path)
    space = spaces.Discrete(2**63, dtype=np.uint64)
    play(Record(gym.wrappers.TransformObservation(Counter(), lambda _: 7, space), buffer), 1)
    with pytest.raises(gr.DatasetError, match=f"would not open again .{2**63} is not a count"):
        buffer.save(tmp_path)
    assert buffer["obs"].tolist() == [7]
    assert_same(earlier, gr.load(tmp_path))


def test_minigrid_missions_load_and_carry_on(tmp_path):
    pytest.importorskip("minigrid")
    missions = []
    for seed in range(2):
        buffer = gr.ReplayBuffer(100, path=tmp_path)
        env = Record(gym.make("MiniGrid-Fetch-5x5-N2-v0"), buffer)
        missions += [env.reset(seed=seed)[0]["mission"]] * 2
        play(env, 2, reset=False)
        buffer.close()
    assert list(items(gr.load(tmp_path))["obs"]["mission"]) == missions


def test_extras_that_come_go_and_widen(through_disk):
    given = [
        {"score": 1},
        {},
        {"score": 0, "policy": np.float32([0.25, 0.75]), "note": "text"},
        {"score": 2.7, "won": False, "state": np.full((2, 2), 7, np.uint8)},
        {"note": {"deep": [1, (2.5, None)], 3: b"\xff"}},
        {},
    ]

    def fill(buffer):
        for number, extras in enumerate(given):
            add(buffer, number, extras=extras)
            buffer.flush()

    _, loaded = through_disk(fill)
    batch = items(loaded)
    assert set(batch["extras"]) == {"score", "policy", "note", "won", "state"}
    assert batch["extras"]["score"].tolist() == [1, 0, 0, 2.7, 0, 0]
    for name, present in batch["present"].items():
        assert present.tolist() == [name in extras for extras in given]
    for step, name in [(2, "policy"), (3, "state"), (2, "note"), (4, "note")]:
        assert_same(batch["extras"][name][step], given[step][name])


def test_extras_stay_with_their_steps_when_lanes_interleave(through_disk):
    def fill(buffer):
        for number in range(30):
            extras = {"own": np.array([number, -number]), "word": str(number)}
            add(buffer, number, lane=(2, 0, 1)[number % 3], extras=extras if number % 4 else None)

    batch = items(through_disk(fill)[1])
    numbers = batch["obs"].ravel().tolist()
    assert sorted(numbers) == list(range(30))
    assert batch["extras"]["own"][:, 0].tolist() == [n if n % 4 else 0 for n in numbers]
    assert [w for w in batch["extras"]["word"] if w] == [str(n) for n in numbers if n % 4]


def test_reset_seeds_and_options_are_kept(through_disk, tmp_path):
    def fill(buffer):
        env = Record(Counter(), buffer)
        env.reset(seed=2**70, options={"low": np.float32([1, 2])})
        play(env, 5, reset=False)

    through_disk(fill)
    source = Dataset(tmp_path).provenance["sources"][0]["id"]
    expected = [{"seed": 2**70, "options": {"low": np.float32([1, 2])}, "source": source}]
    assert_same([calls for _, calls in Dataset(tmp_path).resets()], [expected])


def test_plain_data_is_strict_json():
    value = {
        "$array": [float("nan"), float("-inf"), -0.0, 2**80, True, None, "\ud83d\ude00"],
        (1, "a"): {"b": b"\0", "scalar": np.float64(0.1), "empty": np.zeros((0, 2), np.int8)},
    }
    text = json.dumps(json_codec.encode(value), allow_nan=False)
    assert_same(json_codec.decode(json.loads(text)), value)
    assert json_codec.encode((1, float("inf"))) == {"$tuple": [1, {"$float": "inf"}]}
