"""Datasets at URIs that need no server. tests/cluster/test_s3.py has a real object store."""

import json
import pickle
import sys
import traceback
import uuid
from pathlib import Path

import fsspec
import gymnasium as gym
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.datasets import Script, add, count, counted, play, shown
from typer.testing import CliRunner

import gymreplay as gr
from gymreplay._cli import app
from gymreplay._datasets import parts
from gymreplay._datasets.filesystem.locations import as_location, without_secrets
from gymreplay._datasets.reader import Dataset
from gymreplay._viewer.page_api import PageApi
from gymreplay.wrappers import Record

MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def memory():
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture(params=["memory", "local"])
def uri(request, memory, tmp_path):
    """`local://` is fsspec's own driver for the disk, which has real folders."""
    return memory if request.param == "memory" else f"local://{tmp_path}/deep/run"


def files(uri):
    store, root = fsspec.core.url_to_fs(uri)
    return [name.removeprefix(f"{root}/") for name in store.find(root)]


def record(uri, steps):
    buffer = gr.ReplayBuffer(100, path=uri)
    count(buffer, steps)
    buffer.close()


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("s3://id:key@bucket/run?session_token=key", "s3://bucket/run"),
        ("s3://id:k/e+y@bucket/run/", "s3://bucket/run"),
        ("s3://id:123/key@bucket/run", "s3://bucket/run"),
        ("s3://bucket/run@2", "s3://bucket/run@2"),
        ("sftp://me:k@y@host:22/run?as=me@host", "sftp://host:22/run"),
        ("sftp://me:k?y@host/run", "sftp://host/run"),
        ("hdfs://host:8020/run@2", "hdfs://host:8020/run@2"),
        ("abfs://box:key@me.dfs.example/run?sig=key", "abfs://box@me.dfs.example/run"),
        ("s3:/id:key@bucket/run?token=key", "s3:/bucket/run"),
        ("simplecache::s3://id:key@bucket/run", "simplecache::s3://bucket/run"),
        ("runs/me:now@home?", "runs/me:now@home?"),
        ("C://runs/a@b", "C://runs/a@b"),
    ],
)
def test_keys_are_taken_out_of_a_uri(text, public):
    assert without_secrets(text) == public


def test_a_remote_path_is_a_value_that_shows_no_keys():
    folder = as_location("s3://id:key@bucket/run/?endpoint_override=one")
    part = pickle.loads(pickle.dumps(folder / "part-0000"))

    assert (str(part), part.name) == ("s3://bucket/run/part-0000", "part-0000")
    assert repr(folder) == "RemotePath('s3://bucket/run')"
    assert {part.parent, as_location("s3://bucket//run?endpoint_override=one")} == {folder}
    assert folder != as_location("s3://bucket/run?endpoint_override=two")


def test_a_file_uri_is_a_local_folder(tmp_path):
    assert as_location((tmp_path / "a run").as_uri()) == tmp_path / "a run"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (Path("memory://id:secret@bucket/run"), "memory:/bucket/run looks like a URI that lost"),
        ("nosuch://id:secret@bucket/run", "neither pyarrow nor fsspec knows nosuch://"),
        ("absent://id:secret@bucket/run", "needs a driver that is missing: Install absent"),
        ("simplecache::memory://id:secret@bucket/run", "chains file systems"),
        ("file://runs/pong", "names no local folder"),
    ],
)
def test_a_bad_uri_is_refused_and_makes_no_folder(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    driver = {"class": "absent_driver.Files", "err": "Install absent"}
    monkeypatch.setitem(sys.modules["fsspec.registry"].known_implementations, "absent", driver)

    for call in (gr.load, gr.ReplayBuffer(10).save, lambda path: gr.ReplayBuffer(10, path=path)):
        with pytest.raises(gr.GymReplayError, match=message) as caught:
            call(path)
        assert "secret" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_a_stream_is_merged_and_carried_on(uri):
    buffer = gr.ReplayBuffer(100, path=uri)
    env = count(buffer, 0)
    for _ in range(20):
        play(env, 1, reset=False)
        buffer.flush()
    buffer.close()
    record(uri, 4)

    assert shown(gr.load(uri)) == counted(20) + counted(4)
    [listed] = Dataset(uri).parts.values()
    assert len(listed) < 20
    assert files(uri) == [
        "dataset.json",
        "part-0000/index.json",
        *(f"part-0000/{segment.file}" for segment in listed),
    ]


def test_a_save_replaces_the_one_before(uri):
    buffer = gr.ReplayBuffer(10)
    for number in range(2):
        add(buffer, number)
        buffer.save(uri)

    assert shown(gr.load(uri)) == [0, 1]
    assert sorted(each.name for each in as_location(uri).iterdir()) == ["dataset.json", "part-0001"]


def test_an_interrupted_put_leaves_the_old_save_and_no_draft(memory, monkeypatch):
    buffer = gr.ReplayBuffer(10)
    add(buffer, 0)
    buffer.save(memory)
    before, move = files(memory), MemoryFileSystem.mv

    def interrupt(self, source, target, **_):
        if target.endswith("dataset.json"):
            raise KeyboardInterrupt
        move(self, source, target)

    monkeypatch.setattr(MemoryFileSystem, "mv", interrupt)
    add(buffer, 1)
    with pytest.raises(KeyboardInterrupt):
        buffer.save(memory)

    assert files(memory) == before
    assert shown(gr.load(memory)) == [0]


def test_a_save_keeps_its_part_when_the_last_put_may_yet_land(memory, monkeypatch):
    buffer = gr.ReplayBuffer(10)
    add(buffer, 0)
    buffer.save(memory)
    late, move = {}, MemoryFileSystem.mv

    def time_out(self, source, target, **_):
        if target.endswith("dataset.json"):
            late[target] = self.cat_file(source)
            raise TimeoutError
        move(self, source, target)

    monkeypatch.setattr(MemoryFileSystem, "mv", time_out)
    add(buffer, 1)
    with pytest.raises(gr.DatasetError, match="cannot be reached .TimeoutError"):
        buffer.save(memory)

    assert shown(gr.load(memory)) == [0]
    MEMORY.pipe(late)
    assert shown(gr.load(memory)) == [0, 1]


def test_a_store_that_fails_is_not_damage_and_its_error_shows_no_keys(memory, monkeypatch):
    record(memory, 5)
    key, opener = "hunter22", MemoryFileSystem._open

    def refuse(self, path, *arguments, **keywords):
        if path.endswith(".parquet"):
            raise ConnectionError(f"no answer for {key}")
        return opener(self, path, *arguments, **keywords)

    monkeypatch.setattr(MemoryFileSystem, "_open", refuse)
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda *_, **__: (MEMORY, ""))
    with pytest.raises(gr.DatasetError, match="parquet cannot be reached .no answer") as caught:
        gr.load(f"{memory}?token={key}", on_damage="skip")
    assert key not in "".join(traceback.format_exception(caught.value))


def test_real_damage_is_named_and_skipped(memory):
    record(memory, 3)
    record(memory, 6)
    index = f"{memory}/part-0000/index.json"
    MEMORY.rm(f"{memory}/{files(memory)[-1]}")
    MEMORY.pipe(index, MEMORY.cat(index)[:-5])

    with pytest.raises(gr.DatasetError, match="index.json is damaged .its checksum"):
        gr.load(memory)
    with pytest.warns(UserWarning, match="3 steps were rescued"):
        assert shown(gr.load(memory, on_damage="skip")) == counted(3)


def test_a_second_writer_in_this_process_is_refused(memory):
    first = gr.ReplayBuffer(10, path=memory)
    add(first, 1)
    with pytest.raises(gr.DatasetError, match="is being written by another buffer"):
        gr.ReplayBuffer(10, path=memory)

    del first
    second = gr.ReplayBuffer(10, path=memory)
    second.close()
    assert shown(second) == [1]


def test_opening_a_part_spares_the_segment_that_its_writer_is_about_to_list(memory, monkeypatch):
    buffer, write_index = gr.ReplayBuffer(10, path=memory), parts.write_index

    def open_first(part, *arguments):
        parts.PartWriter(part)
        return write_index(part, *arguments)

    monkeypatch.setattr(parts, "write_index", open_first)
    add(buffer, 1)
    buffer.close()

    assert shown(gr.load(memory)) == [1]


def test_commands_take_uris(memory, tmp_path):
    record(memory, 6)

    assert json.loads(run("info", memory, "--json").output)["path"] == memory
    assert f"{memory} is sound: 6 steps" in run("verify", memory).output
    run("convert", memory, f"{memory}-copy")
    run("filter", f"{memory}-copy", "-o", tmp_path / "last", "--last", 1)
    assert shown(gr.load(tmp_path / "last")) == [200, 201, 202]
    assert PageApi(memory).episode({"episode": "1"})["places"] == 4
    with pytest.raises(gr.DatasetError, match="already exists"):
        run("convert", memory, f"{memory}-copy")


def test_a_video_is_made_from_a_uri(memory, tmp_path):
    frames = [np.full((16, 16, 3), 50 * shade, np.uint8) for shade in range(4)]
    buffer = gr.ReplayBuffer(10, path=memory)
    play(Record(Script(gym.spaces.Box(0, 255, (16, 16, 3), np.uint8), frames), buffer), 3)
    buffer.close()

    assert "Episode 0: 3 steps" in run("video", memory, "-o", tmp_path / "run.gif").output
    assert (tmp_path / "run.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize(
    "arguments",
    [("filter", "-o"), ("video", "-o"), ("convert", "--to=d4rl"), ("convert", "--to=minari")],
)
def test_targets_that_must_be_local_refuse_a_uri(arguments, memory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(memory, 3)

    with pytest.raises(gr.InvalidInput, match="memory://bucket/out.gif is a URI, and .* be local"):
        run(arguments[0], memory, arguments[1], "memory://id:key@bucket/out.gif")
    assert list(tmp_path.iterdir()) == []
