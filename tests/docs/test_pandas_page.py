"""The code of docs/pandas.md, on real recordings, against a log of what the envs returned."""

import re

import gymnasium as gym
import numpy as np
import pytest
from support.doc_pages import ROOT, blocks_of

import gymreplay as gr
from gymreplay.wrappers import Record, RecordVector, make_atari

pytest.importorskip("pandas")
pytest.importorskip("ale_py")

READING = [block.text for block in blocks_of(ROOT / "docs/pandas.md") if block.kind == "python"]


def record_cartpole(path, seed):
    """Each env's steps as [obs, action, reward, next_obs, terminated, truncated], env by env."""
    lanes = [[], [], []]
    with gr.ReplayBuffer(50, path=path) as buffer:
        envs = RecordVector(gym.make_vec("CartPole-v1", 3, "sync", max_episode_steps=20), buffer)
        obs, done = envs.reset(seed=seed)[0], np.zeros(3, bool)
        for time, actions in enumerate(np.random.default_rng(seed).integers(2, size=(70, 3))):
            after, rewards, terminated, truncated, _ = envs.step(actions)
            for lane in np.flatnonzero(~done):
                fields = obs, actions, rewards, after, terminated, truncated
                lanes[lane].append([field[lane].tolist() for field in fields])
            obs, done = after, terminated | truncated
            if time % 23 == 0:  # The last flush leaves the cuts without a flag.
                buffer.flush()
    for steps in lanes:
        steps[-1][5] |= not steps[-1][4]
    return [step for steps in lanes for step in steps]


def record_pong(path):
    seen = []
    with gr.ReplayBuffer(None, path=path) as buffer:
        env = Record(make_atari("ALE/Pong-v5"), buffer)
        for seed in (0, 1):
            seen.append(np.array(env.reset(seed=seed)[0]))
            seen += [np.array(env.step(2 + time // 4 % 2)[0]) for time in range(20)]
    return np.stack(seen)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    runs = tmp_path_factory.mktemp("page") / "runs"
    log = record_cartpole(runs / "cartpole", 0) + record_cartpole(runs / "other", 10)
    # The format allows several parts, and files that no list names.
    (runs / "other/part-0000").rename(runs / "cartpole/part-0001")
    description = runs / "cartpole/dataset.json"
    description.write_text(description.read_text().replace('-0000"', '-0000", "part-0001"'))
    segment = next(runs.glob("cartpole/part-0000/*.parquet"))
    segment.with_name("rows-000000000000-000000999999.parquet").write_bytes(segment.read_bytes())
    names = {"log": log, "seen": record_pong(runs / "pong")}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(runs.parent)
        exec("\n".join(READING), names)
    return names


def test_the_reading_code_imports_only_pandas_and_its_needs():
    imported = re.findall(r"^\s*(?:import|from) (\w+)", "\n".join(READING), re.MULTILINE)
    assert set(imported) == {"json", "numpy", "pandas", "pathlib"}


def test_transitions(page):
    table = page["transitions"]
    columns = page["obs"], table["action"], table["reward"], page["next_obs"]
    columns += table["terminated"], table["truncated"]
    found = zip(*(column.tolist() for column in columns), strict=True)
    assert [list(step) for step in found] == page["log"]
    assert page["obs"].dtype == np.float32


def test_episode_returns(page):
    expected, places, rewards = [], [], []
    for _, _, reward, _, terminated, truncated in page["log"]:
        places.append(len(rewards))
        rewards.append(reward)
        if terminated or truncated:
            expected.append((len(rewards), sum(rewards), terminated))
            rewards = []
    assert list(page["episodes"].itertuples(index=False, name=None)) == expected
    assert page["transitions"]["step"].tolist() == places


def test_frames(page):
    np.testing.assert_array_equal(page["frames"], page["seen"][:, -1], strict=True)
    np.testing.assert_array_equal(page["stacks"], page["seen"], strict=True)


def test_a_save_with_evicted_steps_a_gap_and_a_sparse_extra(page, tmp_path):
    buffer = gr.ReplayBuffer(4)
    buffer.add_episode(np.arange(100, 106)[:, None], np.arange(5), np.zeros(5), terminated=True)
    buffer.add(np.array([200]), 0, 0.0, np.array([201]), False, False, extras={"id": 2**53 + 1})
    buffer.add(np.array([205]), 0, 0.0, np.array([206]), False, False, step=5)
    buffer.save(tmp_path)
    rows = page["read_rows"](tmp_path)
    table = page["transitions_of"](rows, page["steps_of"](rows, "save"))
    assert np.concatenate(table["obs"].tolist()).tolist() == [103, 104, 200, 205]
    assert np.concatenate(table["next_obs"].tolist()).tolist() == [104, 105, 201, 206]
    assert table["truncated"].tolist() == [False] * 4
    assert table["extras/id"].dropna().tolist() == [2**53 + 1]
