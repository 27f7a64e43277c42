"""Every reader, on a dataset of several parts of which some are empty."""

import json

import gymnasium as gym
import numpy as np
import pytest
from support.datasets import play
from typer.testing import CliRunner

import gymreplay as gr
from gymreplay import formats
from gymreplay._buffer.checkpoint import stream_to_part
from gymreplay._buffer.core import core_of
from gymreplay._cli import app
from gymreplay._datasets.multi_writer import SharedDataset, claim_part
from gymreplay._viewer.page_api import PageApi
from gymreplay.wrappers import Record

# For each part, the seed and the length of each lane's one episode.
PLAN = [[], [(1, 3), (2, 5)], [], [(3, 4)], []]
EPISODES = [episode for lanes in PLAN for episode in lanes]


def make_env(length):
    return gym.make("CartPole-v1", max_episode_steps=length)


def seen(episodes):
    """The observations that bare envs give, episode after episode."""
    observations = []
    for seed, length in episodes:
        env = make_env(length)
        observations.append(env.reset(seed=seed)[0])
        observations += [env.step(0)[0] for _ in range(length - 1)]
    return np.array(observations).tolist()


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path):
    shared, sources = SharedDataset(tmp_path / "shared", len(PLAN)), []
    for part, lanes in zip(shared.parts, PLAN, strict=True):
        buffer = gr.ReplayBuffer(100)
        stream_to_part(core_of(buffer), part, claim_part(part), flush_seconds=600)
        for env, (seed, length) in [(Record(make_env(each[1]), buffer), each) for each in lanes]:
            env.reset(seed=seed)
            for _ in range(length):
                env.step(0)
        if lanes:
            manifest = core_of(buffer).manifest("stream")
            sources += manifest.schema.provenance["sources"]
            manifest.schema.provenance["sources"] = sources
            shared.describe(manifest)
        buffer.close()
    shared.close()
    return shared.folder


def test_load_and_info_count_every_part(folder):
    summary = json.loads(run("info", folder, "--json").output)

    assert gr.load(folder)["obs"].tolist() == seen(EPISODES)
    assert [summary[key] for key in ("steps", "episodes", "mean_return")] == [12, 3, 4.0]
    assert summary["warnings"] == []


def test_each_part_is_replayed_with_its_own_seeds(folder):
    result = run("verify", folder, "--replay")

    assert "The replay matches in all 12 steps" in result.output
    assert result.exit_code == 0


def test_filter_chooses_across_parts(folder, tmp_path):
    run("filter", folder, "-o", tmp_path / "long", "--min-length", 4)

    assert gr.load(tmp_path / "long")["obs"].tolist() == seen(EPISODES[1:])
    assert "matches in all 9 steps" in run("verify", tmp_path / "long", "--replay").output


def test_convert_takes_every_part(folder, tmp_path):
    run("convert", folder, tmp_path / "all.npz", "--to", "transitions")

    assert formats.from_transitions(tmp_path / "all.npz")["obs"].tolist() == seen(EPISODES)


def test_the_viewer_numbers_episodes_as_load_does(folder):
    answers, buffer = PageApi(folder), gr.load(folder)
    answers.overview({})

    for number, (_, length) in enumerate(EPISODES):
        assert answers.episode({"episode": str(number)})["places"] == length + 1
        assert buffer.episode(number)["obs"][:-1].tolist() == seen([EPISODES[number]])


@pytest.mark.parametrize(
    ("lost", "left"),
    [
        ("part-0001/*.parquet", EPISODES[2:]),
        ("part-0003/index.json", EPISODES[:2]),
        ("part-0002/index.json", EPISODES),
    ],
)
def test_damage_in_one_part_spares_the_others(folder, lost, left):
    [file] = folder.glob(lost)
    file.unlink()

    assert run("verify", folder).exit_code == 1
    with pytest.warns(UserWarning, match=f"{file.name} is missing"):
        assert gr.load(folder, on_damage="skip")["obs"].tolist() == seen(left)


def test_one_buffer_carries_on_after_several(folder):
    buffer = gr.ReplayBuffer(100, path=folder)
    env = Record(make_env(6), buffer)
    env.reset(seed=4)
    play(env, 6, reset=False)
    buffer.close()

    assert gr.load(folder)["obs"].tolist() == seen([*EPISODES, (4, 6)])
    assert "matches in all 18 steps" in run("verify", folder, "--replay").output


def test_a_dataset_whose_parts_are_all_empty_has_no_steps(tmp_path):
    SharedDataset(tmp_path, 3).close()

    assert len(gr.load(tmp_path)) == 0
    assert json.loads(run("info", tmp_path, "--json").output)["steps"] == 0
    assert run("verify", tmp_path, "--replay").exit_code == 0
    with pytest.raises(gr.InvalidInput, match="has no episode 0; it has none yet"):
        PageApi(tmp_path).episode({"episode": "0"})
