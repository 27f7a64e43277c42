"""Several datasets in one buffer."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from support.damage import Counter, flip, play, stream_counters

import gymreplay as gr
from gymreplay._datasets import row_groups
from gymreplay.wrappers import FrameStack, Record


def saved(folder, env, steps, capacity=100):
    buffer = gr.ReplayBuffer(capacity, gr.Transitions(n_step=2))
    play(Record(env, buffer), steps, seed=0)
    buffer.save(folder)
    return folder


def test_there_is_room_for_all_and_nothing_runs_from_one_into_the_next(tmp_path):
    first = saved(tmp_path / "a", FrameStack(Counter(9), 2), 5, capacity=3)
    stream_counters(tmp_path / "b", [2, 9], flushes=1, every=3, stack=2)
    gr.ReplayBuffer(5).save(tmp_path / "empty")
    buffer = gr.load((first, str(tmp_path / "empty"), tmp_path / "b", first), dtype=None)
    assert (buffer.capacity, buffer.view) == (None, gr.Transitions(n_step=2))
    [batch] = buffer.batches(100, shuffle=False)
    of_first = [[101, 102], [102, 103], [103, 104]]
    of_second = [[100, 100], [100, 101], [200, 200]]
    of_second += [[10100, 10100], [10100, 10101], [10101, 10102]]
    assert batch.obs.squeeze(-1).tolist() == of_first + of_second + of_first
    assert buffer.count(gr.Sequences(3)) == 4
    assert buffer.count(gr.Sequences(4)) == 0
    assert len(gr.load(iter([first, first]), capacity=4)) == 4


def test_datasets_that_differ_are_refused_by_name(tmp_path):
    plain = saved(tmp_path / "plain", Counter(), 3)
    stacked = saved(tmp_path / "stacked", FrameStack(Counter(), 2), 3)
    cartpole = saved(tmp_path / "cartpole", gym.make("CartPole-v1"), 3)
    for other, cause in ((stacked, "Stack"), (cartpole, "float32")):
        with pytest.raises(gr.DatasetError, match=f"{other} cannot join.*{plain}.*{cause}"):
            gr.load([plain, other], path=tmp_path / "merged")
    with pytest.raises(gr.DatasetError, match="absent"):
        gr.load([plain, tmp_path / "absent"], path=tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
    with pytest.raises(gr.InvalidInput, match="no paths"):
        gr.load([])
    with pytest.raises(gr.InvalidInput, match="must name a folder, not 3"):
        gr.load([plain, 3])
    with pytest.raises(gr.DatasetError, match="new folder"):
        gr.load([plain, plain], path=plain)


def test_one_damaged_among_several(tmp_path):
    stream_counters(tmp_path / "a", [3], flushes=1, every=3)
    flip(stream_counters(tmp_path / "b", [3], flushes=2, every=3)[0])
    with pytest.raises(gr.DatasetError, match="b/part"):
        gr.load([tmp_path / "a", tmp_path / "b"])
    with pytest.warns(UserWarning, match="b is damaged; 3 steps"):
        buffer = gr.load([tmp_path / "a", tmp_path / "b"], on_damage="skip")
    assert buffer["obs"].ravel().tolist() == [100, 101, 102, 200, 201, 202]


def test_a_merged_dataset_replays_each_env_with_its_own_arguments(command, tmp_path):
    first = saved(tmp_path / "a", gym.make("Pendulum-v1", g=3.0), 9)
    second = saved(tmp_path / "b", gym.make("Pendulum-v1"), 8)
    gr.load([first, second], path=tmp_path / "both").close()
    status, output = command("verify", tmp_path / "both", "--replay")
    assert status == 0
    assert "matches in all 17 steps" in output


def test_memory_does_not_grow_with_what_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_BYTES", 1 << 18)
    buffer = gr.ReplayBuffer(None, compress=False)
    frames = np.zeros((1001, 64, 64), np.uint8)
    buffer.add_episode(frames, np.zeros(1000, int), np.zeros(1000), terminated=True)
    buffer.save(tmp_path)
    gr.load([tmp_path], capacity=10, compress=False)  # compiles
    tracemalloc.start()
    try:
        loaded = gr.load([tmp_path] * 5, capacity=10, compress=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert loaded.stats.total_steps == 5000
    assert peak < frames.nbytes
