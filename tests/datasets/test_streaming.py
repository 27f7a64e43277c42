"""path=: flushes, resuming, merging, failures and other processes."""

import errno
import os
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from support import TESTS
from support.datasets import (
    Counter,
    add,
    assert_same,
    contents,
    count,
    counted,
    counts,
    forge,
    items,
    play,
    segment_files,
    shown,
)

import gymreplay as gr
from gymreplay._datasets import parts, row_groups, writer
from gymreplay._datasets.reader import Dataset
from gymreplay.wrappers import FrameStack, Record, RecordVector


def recorded(folder, steps, **arguments):
    buffer = gr.ReplayBuffer(1000, path=folder, **arguments)
    count(buffer, steps)
    buffer.close()
    return buffer


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def python(code, *arguments):
    prelude = f"""
import os, sys
sys.path.insert(0, {str(TESTS)!r})
import gymreplay as gr
from support.datasets import *
"""
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_evicted_steps_are_kept_and_the_running_episode_is_cut(tmp_path):
    buffer = gr.ReplayBuffer(4, max_episodes=1, path=tmp_path)
    count(buffer, 8)
    buffer.flush()
    loaded = gr.load(tmp_path)
    assert shown(loaded) == [100, 101, 102, 200, 201, 202, 300, 301]
    assert shown(loaded, "terminated") == [0, 0, 1, 0, 0, 1, 0, 0]
    assert shown(loaded, "truncated") == [0, 0, 0, 0, 0, 0, 0, 1]
    assert list(counts(Dataset(tmp_path).stats()).values()) == [8, 3, 8, 3, 2, 8 / 3, 3, 8 / 3]
    assert counts(loaded.stats) == counts(Dataset(tmp_path).stats())
    buffer.close()


@pytest.mark.parametrize("flush_first", [False, True])
def test_cuts_are_written_or_implied(tmp_path, flush_first):
    buffer = gr.ReplayBuffer(100, path=tmp_path)
    for _ in range(2):
        env = count(buffer, 2)
        if flush_first:
            buffer.flush()
        env.close()
    buffer.close()
    assert shown(gr.load(tmp_path), "truncated") == [0, 1, 0, 1]
    rows = pd.concat(map(pd.read_parquet, segment_files(tmp_path)))
    assert rows["step"].tolist() == [0, 1, 2, 0, 1, 2]
    assert rows["truncated"].tolist() == [0, 0, not flush_first] * 2


def test_a_vector_env_of_stacks_over_many_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 24)
    monkeypatch.setattr(writer, "GROUP_ROWS", 24)
    buffer = gr.ReplayBuffer(5000, dtype=None, path=tmp_path)
    makers = [lambda length=length: FrameStack(Counter(length), 3) for length in (1, 4, 50)]
    envs = RecordVector(gym.vector.SyncVectorEnv(makers), buffer)
    envs.reset(seed=0)
    for step in range(300):
        envs.step(np.full(3, step))
        if step < 200 and step % 3 == 0:
            len(buffer)
        if step < 200 and step % 11 == 0:
            buffer.flush()
    envs.close()
    buffer.close()
    loaded = gr.load(tmp_path)
    for view in (gr.Transitions(2), gr.Sequences(5), gr.Episodes()):
        assert_same(items(loaded, view), items(buffer, view))
    assert counts(Dataset(tmp_path).stats()) == counts(buffer.stats)


def test_the_timer_flushes_while_the_env_is_idle(tmp_path):
    buffer = gr.ReplayBuffer(10, path=tmp_path, flush_seconds=0.01)
    count(buffer, 2)
    eventually(lambda: Dataset(tmp_path).stats()["steps"] == 2)
    buffer.close()


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "5"])
def test_flush_seconds_must_be_positive(tmp_path, seconds):
    with pytest.raises(gr.InvalidInput, match="flush_seconds"):
        gr.ReplayBuffer(10, path=tmp_path / "new", flush_seconds=seconds)
    assert not (tmp_path / "new").exists()


def test_carrying_on_adds_to_the_dataset(tmp_path):
    gr.ReplayBuffer(5, path=tmp_path).close()
    assert len(gr.load(tmp_path)) == 0
    recorded(tmp_path, 5)
    created = Dataset(tmp_path).provenance["created"]
    assert shown(recorded(tmp_path, 4)) == counted(5) + counted(4)
    buffer = gr.load(tmp_path, path=tmp_path)
    count(buffer, 1)
    buffer.close()
    loaded = gr.load(tmp_path)
    assert shown(loaded) == counted(5) + counted(4) + [100]
    assert np.flatnonzero(loaded["truncated"]).tolist() == [4, 8, 9]
    assert Dataset(tmp_path).provenance["created"] == created


def test_other_spaces_are_refused_on_carrying_on(tmp_path):
    recorded(tmp_path, 5)
    before = contents(tmp_path)
    buffer = gr.ReplayBuffer(1000, path=tmp_path)
    with pytest.raises(gr.InvalidInput, match="obs|action"):
        Record(gym.make("CartPole-v1"), buffer)
    buffer.close()
    assert contents(tmp_path) == before


def test_a_save_becomes_a_stream_only_when_a_step_is_added(tmp_path):
    buffer = gr.ReplayBuffer(4)
    count(buffer, 8, length=20)
    buffer.save(tmp_path)
    before = contents(tmp_path)
    recorded(tmp_path, 0)
    assert contents(tmp_path) == before
    recorded(tmp_path, 2)
    assert shown(gr.load(tmp_path)) == [104, 105, 106, 107, 100, 101]
    assert not list(tmp_path.glob("*/state.npz"))


def test_loading_with_another_path_copies_the_dataset(tmp_path):
    recorded(tmp_path / "old", 5)
    buffer = gr.load(tmp_path / "old", path=tmp_path / "new")
    count(buffer, 1)
    buffer.close()
    assert shown(gr.load(tmp_path / "new")) == [*counted(5), 100]
    assert len(gr.load(tmp_path / "old")) == 5
    with pytest.raises(gr.DatasetError, match="another dataset"):
        gr.load(tmp_path / "old", path=tmp_path / "new")


def test_each_part_has_lanes_of_its_own(tmp_path):
    recorded(tmp_path / "one", 2)
    recorded(tmp_path / "two", 2)
    (tmp_path / "two" / "part-0000").rename(tmp_path / "one" / "part-0001")
    forge(tmp_path / "one" / "dataset.json", lambda it: it["parts"].append("part-0001"))
    loaded = gr.load(tmp_path / "one")
    assert shown(loaded) == [100, 101, 100, 101]
    assert loaded.count(gr.Sequences(3)) == 0
    gr.load(tmp_path / "one", path=tmp_path / "copy").close()
    assert shown(recorded(tmp_path / "copy", 1)) == [100, 101, 100, 100, 101]
    recorded(tmp_path / "one", 3)  # Carries on in the last part.
    assert shown(gr.load(tmp_path / "one")) == [100, 101, 100, 101, 100, 101, 102]


def test_tiny_segments_are_merged_under_a_reader(tmp_path):
    buffer = gr.ReplayBuffer(10, path=tmp_path)
    for number in range(150):
        extras = {"late": number / 2 if number > 60 else number} if number > 20 else None
        add(buffer, number, extras=extras)
        buffer.flush()
        if number == 4:
            early = Dataset(tmp_path)
            reading = early.read()
            seen = [next(reading)]
    buffer.close()
    assert len(segment_files(tmp_path)) < 16
    observations = np.concatenate([rows.records["obs"] for rows in [*seen, *reading]])
    assert observations.ravel().tolist() == list(range(6))
    assert early.stats()["steps"] == 5
    batch = items(gr.load(tmp_path))
    assert batch["obs"].ravel().tolist() == list(range(150))
    expected = [0] * 21 + list(range(21, 61)) + [number / 2 for number in range(61, 150)]
    assert batch["extras"]["late"].tolist() == expected


def test_recording_waits_for_a_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 4)
    disk, write, added = threading.Event(), parts.PartWriter.write, []
    monkeypatch.setattr(parts.PartWriter, "write", lambda *given: disk.wait() and write(*given))
    buffer = gr.ReplayBuffer(1000, path=tmp_path)

    def record():
        for number in range(100):
            add(buffer, number)
            added.append(len(buffer))

    thread = threading.Thread(target=record)
    thread.start()
    eventually(lambda: len(added) >= 6)  # The seventh step fills a second group, and may wait.
    thread.join(0.2)
    ahead = len(added)
    disk.set()
    thread.join()
    buffer.close()
    assert ahead <= 12
    assert shown(gr.load(tmp_path)) == list(range(100))


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("stage", range(4))
def test_a_failed_write_loses_nothing_that_was_flushed(tmp_path, monkeypatch, call, stage):
    """The eighth flush puts a segment and the index, then a merged segment and the index."""
    buffer = gr.ReplayBuffer(100, path=tmp_path)
    env = count(buffer, 0, length=50)
    for _ in range(7):
        play(env, 1, reset=False)
        buffer.flush()
    real, calls = getattr(os, call), iter(range(999))

    def failing(*arguments):
        # Every other fsync is a folder's.
        if next(calls) == stage * (2 if call == "fsync" else 1):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(os, call, failing)
    play(env, 1, reset=False)
    with pytest.raises(gr.DatasetError, match="No space left"):  # noqa: PT012
        buffer.flush()
        buffer.flush()
    with pytest.raises(OSError, match="No space left"):
        env.step(0)
    buffer.close()
    assert len(buffer) == 9
    kept = counted(7 if stage < 2 else 8, 50)
    assert shown(gr.load(tmp_path)) == kept
    recorded(tmp_path, 1)
    assert shown(gr.load(tmp_path)) == [*kept, 100]


def test_a_failure_on_the_timer_raises_in_a_slow_loop_or_at_close(tmp_path, monkeypatch):
    buffers = [gr.ReplayBuffer(9, path=tmp_path / name, flush_seconds=0.01) for name in "ab"]
    envs = [count(buffer, 0) for buffer in buffers]
    monkeypatch.setattr(parts.Draft, "put", lambda *_: os.close(-1))
    for env in envs:
        env.step(0)
    eventually(lambda: all(buffer._store.commit_every_step for buffer in buffers))
    with pytest.raises(gr.DatasetError, match="could not write"):
        envs[0].step(0)
    buffers[0].close()
    with pytest.raises(gr.DatasetError, match="could not write"):
        buffers[1].close()


@pytest.mark.parametrize("where", ["size_of", "_raw", "after"])
def test_ctrl_c_in_the_sink_neither_loses_nor_doubles_a_step(tmp_path, monkeypatch, where):
    buffer = gr.ReplayBuffer(100, path=tmp_path)
    add(buffer, 0, extras={"own": 0})
    len(buffer)
    add(buffer, 1, extras={"own": 1})

    def interrupt(*_):
        patch.undo()  # Before the writer's thread can meet it.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        if where == "after":
            patch.setattr(row_groups.GroupBuilder, "full", property(interrupt))
        else:
            patch.setattr(row_groups, where, interrupt)
        with pytest.raises(KeyboardInterrupt):
            len(buffer)
    add(buffer, 2, extras={"own": 2})
    buffer.close()
    batch = items(gr.load(tmp_path))
    assert batch["obs"].ravel().tolist() == batch["extras"]["own"].tolist() == [0, 1, 2]


def test_a_second_writer_is_refused_until_the_first_closes(tmp_path):
    first = gr.ReplayBuffer(10, path=tmp_path)
    env = count(first, 2)
    with pytest.raises(gr.DatasetError, match="being written by another buffer"):
        gr.ReplayBuffer(10, path=tmp_path)
    del first, env
    assert shown(recorded(tmp_path, 1)) == [100, 101, 100]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_exit_flushes_and_a_forked_child_leaves_the_dataset_alone(tmp_path):
    process = python(
        """
buffer = gr.ReplayBuffer(10, path=sys.argv[1], flush_seconds=3600)
env = count(buffer, 2)
if os.fork() == 0:
    print(len(buffer))
    try:
        play(env, 1, reset=False)
        len(buffer)
    except gr.DatasetError as error:
        print(error)
    buffer.close()
    sys.exit()
assert os.wait()[1] == 0
play(env, 3, reset=False)
print("torch" in sys.modules, "pandas" in sys.modules)
""",
        tmp_path,
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    length, refusal, imported = output.splitlines()
    assert (length, imported) == ("2", "False False")
    assert "forked from" in refusal
    assert shown(gr.load(tmp_path)) == counted(5)


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.0, 0.07, 0.23])
def test_a_killed_recording_is_an_exact_prefix(tmp_path, delay):
    code = """
buffer = gr.ReplayBuffer(10, path=sys.argv[1], flush_seconds=0.002)
env = count(buffer, 50)
buffer.flush()
print("flushed", flush=True)
while True:
    play(env, 20, reset=False)
    len(buffer)
"""
    with python(code, tmp_path) as process:
        try:
            assert process.stdout.readline() == "flushed\n"
            with pytest.raises(gr.DatasetError, match="being written"):
                gr.ReplayBuffer(10, path=tmp_path)
            time.sleep(delay)
        finally:
            process.kill()
    survived = shown(gr.load(tmp_path))
    assert len(survived) >= 50
    assert survived == counted(len(survived))
    recorded(tmp_path, 1)
    assert shown(gr.load(tmp_path)) == [*survived, 100]
    assert sum(map(len, contents(tmp_path).values())) == Dataset(tmp_path).size_on_disk


def test_pong_takes_at_most_60_bytes_a_step(tmp_path):
    pytest.importorskip("ale_py")
    from gymreplay.wrappers import make_atari

    buffer = gr.ReplayBuffer(100, path=tmp_path)
    env = Record(make_atari("ALE/Pong-v5"), buffer)
    env.action_space.seed(0)
    seen, (obs, _) = [], env.reset(seed=0)
    for _ in range(2000):
        seen.append(obs)
        obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            obs, _ = env.reset()
    env.close()
    buffer.close()
    assert_same(items(gr.load(tmp_path))["obs"], np.stack(seen))
    assert Dataset(tmp_path).size_on_disk <= 60 * 2000
