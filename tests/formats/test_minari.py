import dataclasses
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support.formats import QUIET, assert_same_steps, column, counters, notes, story

import gymreplay as gr
from gymreplay.formats import from_minari, to_minari
from gymreplay.wrappers import Record, RecordVector

minari = pytest.importorskip("minari", reason="Minari needs Python 3.11")
pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:.*is set to None|env_spec is None")]

SPACE = spaces.Dict(
    count=spaces.Box(0, 999, (1,)),
    image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(5), spaces.Text(3)]),
)
OBS = {
    "count": column(100, 101, 102, 103),
    "image": np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8),
    "pair": (np.array([0, 1, 2, 4]), ["a", "bb", "c", "dd"]),
}


def made_by_minari(with_infos=True, **arguments):
    episode = minari.data_collector.EpisodeBuffer(
        seed=2**63 + 5,
        options={"level": 3},
        observations=OBS,
        actions=np.array([2, 0, 1]),
        rewards=[0.1, 0.2, 0.3],
        terminations=[False, False, True],
        truncations=[False] * 3,
        infos={"lives": np.array([3, 3, 2, 0]), "arm": {"angle": column(1, 2, 3, 4)}},
    )
    if not with_infos:
        episode = dataclasses.replace(episode, infos=None)
    given = {"observation_space": SPACE, "action_space": spaces.Discrete(3), "author": "a test"}
    return minari.create_dataset_from_buffers("toy/mixed-v0", [episode] * 2, **given, **arguments)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minaris_datasets_are_read_and_written_back_exactly(data_format, any_chunks):
    made_by_minari(data_format=data_format, jpeg_encoding=False)
    with notes():
        buffer = from_minari("toy/mixed-v0")
        to_minari(buffer, "toy/again-v1")
    assert buffer.observation_space == SPACE
    np.testing.assert_equal(buffer.episode(1)["obs"], OBS)
    assert buffer["next_extras"]["lives"].tolist() == [3, 2, 0] * 2
    again = minari.load_dataset("toy/again-v1")
    assert (again.total_episodes, again.total_steps) == (2, 6)
    assert "toy/again-v1" in minari.list_local_datasets()
    np.testing.assert_equal(again[1].observations, OBS)
    infos = {"lives": np.array([3, 3, 2, 0]), "arm": {"angle": column(1, 2, 3, 4)}}
    np.testing.assert_equal(again[1].infos, infos)
    assert again[1].actions.tolist() == [2, 0, 1]
    assert again[1].rewards.tolist() == [0.1, 0.2, 0.3]
    assert again[1].terminations.tolist() == [False, False, True]
    [reset] = again.storage.get_episode_metadata([1])
    assert (reset["seed"], reset["options"]) == (2**63 + 5, {"level": 3})
    assert again.storage.metadata["author"] == {"a test"}


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_jpeg_is_decoded_as_minari_does_and_said(data_format):
    theirs = made_by_minari(
        False, data_format=data_format
    )  # Its Arrow reader fails on those infos.
    with notes("JPEG"):
        buffer = from_minari("toy/mixed-v0")
    np.testing.assert_equal(buffer.episode(0)["obs"]["image"], theirs[0].observations["image"])


def test_a_recording_can_be_replayed_from_minari(tmp_path):
    buffer = gr.ReplayBuffer(None)
    env = Record(gym.make("CartPole-v1", max_episode_steps=5), buffer)
    for seed in (3, 4):
        env.reset(seed=seed)
        for t in range(5):
            env.annotate(value=t / 2, **({"said": "hi"} if t == 1 else {}))
            env.step(t % 2)
    with notes():
        folder = to_minari(buffer, tmp_path / "cart pole")
    dataset = minari.MinariDataset(folder / "data")
    assert dataset[1].infos["value"].tolist() == [0, 0, 0.5, 1, 1.5, 2]
    fresh, [reset] = dataset.recover_environment(), dataset.storage.get_episode_metadata([1])
    seen = [fresh.reset(seed=int(reset["seed"]))[0]]
    seen += [fresh.step(action)[0] for action in dataset[1].actions]
    np.testing.assert_array_equal(dataset[1].observations, np.stack(seen), strict=True)
    assert fresh.spec.max_episode_steps == 5
    again = from_minari(folder)
    assert_same_steps(again, buffer)
    assert_same_steps(again, buffer, ("extras", "present"))


def test_values_that_are_wider_than_their_space_are_not_rounded_silently():
    episode = minari.data_collector.EpisodeBuffer(
        observations=column(1, 2),
        actions=np.array([[0.1]]),
        rewards=[0],
        terminations=[False],
        truncations=[False],
    )
    narrow, wide = spaces.Box(0, 9, (1,)), spaces.Box(0, 9, (1,), np.float64)
    minari.create_dataset_from_buffers(
        "wide-v0", [episode], observation_space=narrow, action_space=narrow
    )
    with notes("actions are float64, and were rounded", "neither flag"):
        assert story(from_minari("wide-v0")) == "1>2?"
    exact = from_minari("wide-v0", observation_space=narrow, action_space=wide)
    assert exact["action"].tolist() == [[0.1]]


def test_runs_of_steps_become_episodes(tmp_path):
    buffer = counters((4, True), capacity=4)
    for obs in (200, 205):
        buffer.add(column(obs)[0], [0.0], 1.0, column(obs + 1)[0], False, False)
    with notes("first steps of 1 episode", "marked 2 steps as truncated"):
        to_minari(buffer, tmp_path / "a")
    assert story(from_minari(tmp_path / "a")) == "102>103 103>104! 200>201? 205>206?"


def test_the_env_that_a_dataset_names_is_never_made(tmp_path, monkeypatch):
    (tmp_path / "named_env.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    path = to_minari(counters((2, True)), tmp_path / "a") / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    metadata["env_spec"] = gym.envs.registration.EnvSpec("X-v0", "named_env:Env").to_json()
    path.write_text(json.dumps(metadata))
    assert len(from_minari(tmp_path / "a")) == 2
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(gr.DatasetError, match="lacks 'action_space'"):
        from_minari(tmp_path / "a")
    assert not (tmp_path / "imported").exists()
    with pytest.raises(gr.DatasetError, match="minari download"):
        from_minari("toy/absent-v0")


@pytest.mark.parametrize("key", ["arm/left", 0])
def test_keys_that_minari_could_not_read_back_are_refused(tmp_path, key):
    space = spaces.Dict({key: spaces.Box(0, 999, (1,))})
    buffer = gr.ReplayBuffer(None, observation_space=space, action_space=spaces.Discrete(2))
    buffer.add_episode({key: column(100, 101)}, [0], [1.0], terminated=True)
    with pytest.raises(gr.InvalidInput, match=f"cannot hold the key {key!r} of obs"):
        to_minari(buffer, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("gravities", "wrapper", "has_spec"),
    [
        ((9.0, 9.0), lambda envs: envs, True),
        ((9.0, 1.0), lambda envs: envs, False),
        ((9.0, 9.0), gym.wrappers.vector.NormalizeReward, False),
    ],
)
def test_a_vector_env_gets_a_spec_only_if_that_makes_its_steps(
    tmp_path, gravities, wrapper, has_spec
):
    envs = gym.vector.SyncVectorEnv([lambda g=g: gym.make("Pendulum-v1", g=g) for g in gravities])
    envs = RecordVector(wrapper(envs), gr.ReplayBuffer(None))
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    folder = to_minari(envs.buffer, tmp_path / "out")
    assert (minari.MinariDataset(folder / "data").env_spec is not None) == has_spec
