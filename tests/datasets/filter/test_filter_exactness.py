"""What is sampled from a target is what the agent saw."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from support.filtering import add, items, numbers, write

import gymreplay as gr
from gymreplay._datasets import row_groups
from gymreplay._datasets.reader import Dataset
from gymreplay.wrappers import FrameStack, Record, RecordVector


@pytest.fixture
def run(monkeypatch, command, tmp_path):
    monkeypatch.chdir(tmp_path)

    def succeeds(line, status=0):
        code, printed = command("filter", *line.split())
        assert code == status, printed
        return printed

    return succeeds


def test_windows_cross_only_between_neighbours(run):
    write("a", [(1, 1.0), (1, 1.0), (1, 0.0), (1, 1.0), (1, 1.0)])
    write("b", [(1, 1.0), (1, 1.0)], first=6)
    run("a b -o out --min-return 1")
    windows = items(gr.load("out"), gr.Sequences(2)).obs[..., 0]
    assert windows.tolist() == [[100, 200], [400, 500], [600, 700]]
    assert gr.load("out").count(gr.Episodes()) == 6


def test_a_merged_dataset_can_be_carried_on(run):
    write("a", [(1, 0.0)])
    write("b", [(1, 0.0)], first=2)
    run("a b -o out")
    with gr.ReplayBuffer(None, path="out") as buffer:
        add(buffer, 3, 1, lane=1)
    assert items(gr.load("out"), gr.Sequences(2)).obs[..., 0].tolist() == [[200, 300]]


def test_an_extra_with_another_dtype_in_each_source(run):
    for name, values in (("a", [7]), ("b", [0.1]), ("c", np.float32([0.5]))):
        with gr.ReplayBuffer(None, path=name) as buffer:
            add(buffer, 1, 1, extras={"x": values})
    run("a b c -o out")
    assert gr.load("out")["x"].tolist() == [7, 0.1, 0.5]


def test_a_split_of_a_vector_recording_has_each_episode_once(run, monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 40)  # So that episodes span groups.
    envs = gym.make_vec("CartPole-v1", 3, "sync", wrappers=[lambda env: FrameStack(env, 3)])
    running, log = [[], [], []], []
    with gr.ReplayBuffer(None, path="a") as buffer:
        envs = RecordVector(envs, buffer)
        obs, done = envs.reset(seed=0)[0], np.zeros(3, bool)
        for actions in np.random.default_rng(0).integers(2, size=(150, 3)):
            after, _, terminated, truncated, _ = envs.step(actions)
            for lane in np.flatnonzero(~done):
                running[lane].append((obs[lane].tobytes(), actions[lane], after[lane].tobytes()))
                if terminated[lane] or truncated[lane]:
                    log.append(running[lane])
                    running[lane] = []
            obs, done = after, terminated | truncated
    run("a -o x -o y --split 2,1 --min-length 15")

    found = []
    for target in "xy":
        batch = items(gr.load(target), gr.Episodes())
        for obs, actions, length in zip(batch.obs, batch.action, batch.length, strict=True):
            found.append(
                [(obs[t].tobytes(), actions[t], obs[t + 1].tobytes()) for t in range(length)]
            )
    expected = [episode for episode in log + running if len(episode) >= 15]
    assert 5 < len(expected) < len(log)
    assert sorted(found) == sorted(expected)


def test_extras_gaps_and_text_stay_with_their_steps(run):
    def seen(number):
        return {"big": np.int64(2**53 + number), "word": f"w{number}"}

    spaces = {"big": gym.spaces.Box(0, 2**60, (), np.int64), "word": gym.spaces.Text(8)}
    declared = {
        "observation_space": gym.spaces.Dict(spaces),
        "action_space": gym.spaces.Discrete(2),
    }
    with gr.ReplayBuffer(None, path="a", **declared) as buffer:
        buffer.add(seen(0), 0, 0.0, seen(1), True, False, extras={"note": "gone", "weight": 3.0})
        buffer.add(seen(12), 1, 1 + 2**-40, seen(13), False, False, step=2, extras={"weight": 0.5})
        buffer.add(seen(16), 0, 2.0, seen(17), False, True, step=6, extras={"note": "kept"})
    run("a -o out --last 1")
    loaded = gr.load("out")
    assert loaded["obs"]["big"].tolist() == [2**53 + 12, 2**53 + 16]
    assert loaded["next_obs"]["word"] == ["w13", "w17"]
    assert loaded["reward"].tolist() == [1 + 2**-40, 2.0]
    assert (loaded["step"].tolist(), loaded["weight"].tolist()) == ([2, 6], [0.5, 1.0])
    assert (loaded["note"], loaded["truncated"].tolist()) == ([None, "kept"], [False, True])
    assert loaded.count(gr.Sequences(2)) == 0


def test_resets_and_found_transforms(run):
    for name, size in (("a", 2), ("b", 3)):
        with gr.ReplayBuffer(None, path=name) as buffer:
            env = Record(FrameStack(gym.make("CartPole-v1"), size), buffer)
            for seed in (5, 6, 7):
                env.reset(seed=seed)
                env.step(0)
    run("a -o out --last 2")
    assert [calls[0]["seed"] for _, calls in Dataset("out").resets()] == [6, 7]
    assert Dataset("out").found == (gr.Stack(2),)
    assert gr.load("out")["truncated"].tolist() == [True, True]
    assert "the wrappers differ" in run("a b -o both", status=2)


def test_a_save_with_a_partly_evicted_and_a_running_episode(run):
    buffer = gr.ReplayBuffer(5, transforms=[gr.Stack(3)])
    add(buffer, 1, 50)
    add(buffer, 2, 2)
    buffer.add(np.array([300]), 0, 0.0, np.array([301]), False, False)
    buffer.save("a")
    write("b", [(1, 0.0)], first=4, transforms=[gr.Stack(3)])

    printed = run("b a -o all")
    assert "left of 1 partly evicted episode" in printed
    assert "Cut 1 running episode" in printed
    batch = items(gr.load("all"))
    assert batch.obs[..., 0].tolist() == [
        [400, 400, 400],
        [146, 147, 148],
        [147, 148, 149],
        [200, 200, 200],
        [200, 200, 201],
        [300, 300, 300],
    ]
    assert batch.truncated.tolist() == [False] * 5 + [True]

    printed = run("a -o judged --max-length 9")
    assert "Left out 1 partly evicted episode" in printed
    assert "Left out 1 running" in printed
    assert numbers("judged") == [2]


def test_memory_does_not_grow_with_the_source(run, monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_BYTES", 1 << 20)
    frames = np.zeros((65, 128, 128), np.uint8)
    with gr.ReplayBuffer(100, path="a") as buffer:
        for number in range(64):  # 68 MB
            buffer.add_episode(frames + number, [0] * 64, [1.0] * 64, terminated=True)
    tracemalloc.start()
    try:
        run("a -o out --last 60")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(gr.load("out")) == 60 * 64
    assert peak < 17e6
