"""File systems and neighbours that get in a writer's or a reader's way."""

import errno
import os
import shutil
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import gymreplay as gr
from gymreplay._buffer.checkpoint import stream_to_part
from gymreplay._buffer.core import core_of
from gymreplay._datasets import saving
from gymreplay._datasets.filesystem import retry
from gymreplay._datasets.filesystem.files import Damaged
from gymreplay._datasets.integrity import check_integrity
from gymreplay._datasets.multi_writer import SharedDataset, claim_part
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.reader import Dataset

deletes_open_files = pytest.mark.skipif(os.name == "nt", reason="Windows deletes no open file")
TAKEN = "was deleted, or replaced by another writer"


def add(buffer, *numbers):
    for number in numbers:
        buffer.add(np.array([number]), 0, 1.0, np.array([number + 1]), False, False)
    return buffer


def stream(path, *numbers):
    """With a flush, and so a segment, for each step."""
    buffer = gr.ReplayBuffer(100, path=path, flush_seconds=600)
    for number in numbers:
        add(buffer, number).flush()
    return buffer


def held(path):
    return gr.load(path)["obs"].ravel().tolist()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(retry, "time", type("Clock", (), {"sleep": taken.append}))
    return taken


@pytest.mark.parametrize("answer", ["nothing", "drops the source", "raises"])
@pytest.mark.parametrize("place", ["local", "fsspec"])
def test_a_rename_that_keeps_its_target_is_detected(tmp_path, monkeypatch, place, answer):
    root = str(tmp_path) if place == "local" else f"memory://{uuid.uuid4().hex}"
    files, replace, move = fsspec.core.url_to_fs(root)[0], os.replace, MemoryFileSystem.mv
    add(gr.ReplayBuffer(10), 1).save(f"{root}/save")
    running = stream(f"{root}/stream", 1)

    def rename(source, target):
        if not files.exists(str(target)):
            replace(source, target) if place == "local" else move(files, source, target)
        elif answer == "raises":
            raise FileExistsError(errno.EEXIST, "File exists")
        elif answer == "drops the source":
            files.rm(str(source))

    if place == "local":
        monkeypatch.setattr(os, "replace", rename)
    else:
        monkeypatch.setattr(MemoryFileSystem, "mv", lambda _, *names, **__: rename(*names))
    for write in (
        lambda: add(gr.ReplayBuffer(10), 2).save(f"{root}/save"),
        lambda: add(gr.ReplayBuffer(10), 2).save(f"{root}/new-save"),
        lambda: add(running, 2).flush(),
        lambda: stream(f"{root}/new-stream"),
    ):
        with pytest.raises(gr.DatasetError, match="renaming does not replace a file"):
            write()
    running.close()
    assert held(f"{root}/save") == held(f"{root}/stream") == [1]


@pytest.mark.parametrize(
    ("owner", "name"), [(os, "replace"), (Path, "unlink"), (Path, "open"), (Path, "read_bytes")]
)
def test_a_file_that_is_busy_for_a_moment_is_tried_again(
    tmp_path, monkeypatch, pauses, owner, name
):
    real, refused = getattr(owner, name), set()

    def busy_every_other_time(path, *arguments, **keywords):
        if tmp_path in Path(path).parents:
            refused.symmetric_difference_update({path})
            if path in refused:
                raise PermissionError(errno.EACCES, "The file is in use by another process")
        return real(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, busy_every_other_time)
        buffer = stream(tmp_path / "run", *range(10))
        buffer.save(tmp_path / "save")
        buffer.save(tmp_path / "save")
        buffer.close()
        assert held(tmp_path / "run") == held(tmp_path / "save") == list(range(10))
        assert Dataset(tmp_path / "run").stats()["steps"] == 10
    assert pauses
    assert [part.name for part in tmp_path.glob("save/part-*")] == ["part-0001"]


def test_a_lasting_refusal_is_raised_after_about_a_second(tmp_path, monkeypatch, pauses):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(gr.DatasetError, match="Permission denied.*check its permissions"):
        add(gr.ReplayBuffer(10), 1).save(tmp_path)
    assert 0.5 < sum(pauses) < 2


@deletes_open_files
@pytest.mark.parametrize("old_steps", [(), (1,), tuple(range(7))], ids=len)
@pytest.mark.parametrize("successor", ["none", "empty stream", "same steps", "save"])
def test_a_writer_whose_folder_was_reused_harms_nothing(tmp_path, old_steps, successor):
    old = stream(tmp_path, *old_steps)
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    if successor == "save":
        add(gr.ReplayBuffer(10), 50).save(tmp_path)
    elif successor != "none":
        stream(tmp_path, *(old_steps if successor == "same steps" else ())).close()
    before = contents(tmp_path)
    with pytest.raises(gr.DatasetError, match=TAKEN):
        add(old, 99).flush()
    old.close()
    assert contents(tmp_path) == before


@deletes_open_files
def test_carrying_on_from_a_save_that_was_replaced_keeps_the_new_state(tmp_path):
    add(gr.ReplayBuffer(10), 1).save(tmp_path)
    old = stream(tmp_path)
    shutil.rmtree(tmp_path)
    add(gr.ReplayBuffer(10), 1).save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(gr.DatasetError, match=TAKEN):
        add(old, 2).flush()
    old.close()
    assert contents(tmp_path) == before


def test_a_writer_whose_uri_was_reused_harms_nothing():
    files, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    old = stream(f"{root}/run")
    stream(f"{root}/other").close()
    files.rm(f"{root}/run", recursive=True)
    files.cp(f"{root}/other", f"{root}/run", recursive=True)  # As another process would write it.
    before = files.cat(root, recursive=True, on_error="omit")
    with pytest.raises(gr.DatasetError, match=TAKEN):
        add(old, 1).flush()
    old.close()
    assert files.cat(root, recursive=True, on_error="omit") == before


@deletes_open_files
def test_the_writers_of_a_shared_dataset_that_was_replaced_harm_nothing(tmp_path):
    old, buffer = SharedDataset(tmp_path, 2), add(gr.ReplayBuffer(10), 0)
    stream_to_part(core_of(buffer), old.parts[0], claim_part(old.parts[0]), 600)
    late = claim_part(old.parts[1])  # Its worker is still making its env.
    shutil.rmtree(tmp_path)
    SharedDataset(tmp_path, 2).close()
    before = contents(tmp_path)
    for write in (
        lambda: add(buffer, 1).flush(),
        lambda: stream_to_part(core_of(gr.ReplayBuffer(10)), old.parts[1], late, 600),
        lambda: old.describe(core_of(buffer).manifest("stream")),
        lambda: old.ensure_parts(3),
    ):
        with pytest.raises(gr.DatasetError, match=TAKEN):
            write()
    buffer.close()
    late.release()
    old.close()
    assert contents(tmp_path) == before


@deletes_open_files
@pytest.mark.parametrize(
    ("owner", "after"), [(PartWriter, "write"), (PartWriter, "seal"), (saving, "write_state")]
)
def test_a_save_whose_folder_was_reused_harms_nothing(tmp_path, monkeypatch, owner, after):
    real, before = getattr(owner, after), {}

    def then_reuse(*arguments):
        result = real(*arguments)
        monkeypatch.undo()
        shutil.rmtree(tmp_path)
        add(gr.ReplayBuffer(10), 50).save(tmp_path)
        (tmp_path / "part-0001").mkdir()  # Its next save has begun.
        before.update(contents(tmp_path))
        return result

    monkeypatch.setattr(owner, after, then_reuse)
    with pytest.raises(gr.DatasetError, match=TAKEN):
        add(gr.ReplayBuffer(10), 1).save(tmp_path)
    assert contents(tmp_path) == before


def test_a_recording_outlives_the_purge_of_its_lock_file(tmp_path):
    buffer = stream(tmp_path, 1)
    if os.name != "nt":
        (tmp_path / ".lock").unlink()
    add(buffer, 2).close()
    assert held(tmp_path) == [1, 2]


@pytest.mark.parametrize("new_steps", [None, (), (7, 8), tuple(range(50, 60))], ids=repr)
def test_a_reader_says_that_its_dataset_was_deleted(tmp_path, new_steps):
    stream(tmp_path / "run", 1, 2, 3).close()
    groups = Dataset(tmp_path / "run").read()
    next(groups)
    shutil.rmtree(tmp_path / "run")
    if new_steps is not None:
        stream(tmp_path / "run", *new_steps).close()
    with pytest.raises(gr.DatasetError, match="run was deleted") as caught:
        list(groups)
    assert not isinstance(caught.value, Damaged)


def test_a_dataset_that_is_deleted_during_a_survey_is_not_called_damaged(tmp_path):
    stream(tmp_path / "run", 1, 2).close()
    with pytest.raises(gr.DatasetError, match="run was deleted"):
        check_integrity(tmp_path / "run", lambda _: shutil.rmtree(tmp_path / "run"))


@pytest.mark.parametrize("on_damage", ["raise", "skip"])
def test_loading_with_no_descriptors_left_says_so(tmp_path, on_damage):
    resource = pytest.importorskip("resource")
    stream(tmp_path, 1).close()
    gr.load(tmp_path, on_damage=on_damage)  # Imports need descriptors too.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(gr.DatasetError, match="Too many open files.*ulimit -n"):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            gr.load(tmp_path, on_damage=on_damage)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("name", ["dataset.json", "index.json", ".parquet"])
def test_a_file_that_cannot_be_opened_is_neither_skipped_nor_written_over(
    tmp_path, monkeypatch, name
):
    stream(tmp_path, 1).close()
    before, real = contents(tmp_path), Path.open

    def refuse(path, *arguments, **keywords):
        if path.name.endswith(name):
            raise OSError(errno.EMFILE, "Too many open files")
        return real(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        for call in (lambda: gr.load(tmp_path, on_damage="skip"), lambda: stream(tmp_path)):
            with pytest.raises(gr.DatasetError, match=f"{name} cannot be read .Too many open"):
                call()
    assert contents(tmp_path) == before
