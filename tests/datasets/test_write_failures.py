"""Failed writes at each stage, second writers, and what a long run leaves on disk and in memory."""

import errno
import os
import threading
import time
import tracemalloc

import numpy as np
import pytest

import gymreplay as gr
from gymreplay._datasets import parts, row_groups, saving, writer
from gymreplay._datasets.part_index import Segment
from gymreplay._datasets.reader import Dataset


def add(buffer, numbers):
    for number in numbers:
        buffer.add(np.array([number]), 0, 1.0, np.array([number + 1]), False, False)


def held(source):
    buffer = source if isinstance(source, gr.ReplayBuffer) else gr.load(source)
    return buffer["obs"].ravel().tolist()


def record_for_ever(buffer, start):
    for number in range(start, 1000):
        add(buffer, [number])
        buffer.flush()


def fill_the_disk(patch, call, name, passes=0):
    """From the file whose name has `name` on, after `passes` of them, nothing can be written."""
    real, matches = getattr(os, call), []

    def failing(target, *others):
        path = os.readlink(f"/proc/self/fd/{target}") if call == "fsync" else str(target)
        if name in os.path.basename(path):
            matches.append(path)
        if len(matches) > passes:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(target, *others)

    if call == "fsync" and not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc to name a descriptor's file")
    patch.setattr(os, call, failing)


def assert_nothing_is_lost(buffer, folder, flushed):
    recorded = held(buffer)
    assert recorded == list(range(len(recorded)))
    assert len(recorded) > flushed
    buffer.save(folder / "rescue")
    buffer.close()
    assert held(folder / "rescue") == recorded
    assert held(folder / "run") == list(range(flushed))
    with gr.ReplayBuffer(1000, path=folder / "run") as again:
        add(again, [500])
    assert held(folder / "run") == [*range(flushed), 500]
    files = [file for file in (folder / "run").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) == Dataset(folder / "run").size_on_disk


# Three steps are there already. Each flush adds a segment of one step, and eight make a merge.
@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("name", "passes", "flushed"),
    [
        pytest.param("dataset.json", 0, 3, id="manifest"),
        pytest.param(".parquet", 2, 5, id="segment"),
        pytest.param("index.json", 2, 5, id="index"),
        pytest.param("rows-000000000000-", 0, 8, id="merged segment"),
        pytest.param("index.json", 5, 8, id="index of a merge"),
    ],
)
def test_a_full_disk_raises_in_the_loop(tmp_path, monkeypatch, call, name, passes, flushed):
    with gr.ReplayBuffer(1000, path=tmp_path / "run") as first:
        for number in range(3):
            add(first, [number])
            first.flush()
    buffer = gr.ReplayBuffer(1000, path=tmp_path / "run")
    with monkeypatch.context() as patch:
        fill_the_disk(patch, call, name, passes)
        with pytest.raises(gr.DatasetError, match="No space left"):
            record_for_ever(buffer, 3)
    with pytest.raises(OSError, match="No space left"):  # the dataset takes no step after a hole
        add(buffer, [len(buffer)])
    assert_nothing_is_lost(buffer, tmp_path, flushed)


def test_a_real_limit_on_file_size(tmp_path):
    resource = pytest.importorskip("resource")
    buffer = gr.ReplayBuffer(1000, path=tmp_path / "run")
    add(buffer, range(4))
    buffer.flush()
    add(buffer, range(4, 9))
    len(buffer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # Python ignores SIGXFSZ
    try:
        with pytest.raises(gr.DatasetError, match=os.strerror(errno.EFBIG)):
            buffer.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_nothing_is_lost(buffer, tmp_path, 4)


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("name", [".parquet", "index.json", "state.npz", "dataset.json"])
def test_a_full_disk_leaves_the_older_save(tmp_path, monkeypatch, call, name):
    buffer = gr.ReplayBuffer(10)
    add(buffer, range(3))
    buffer.save(tmp_path)
    add(buffer, [3])
    with monkeypatch.context() as patch:
        fill_the_disk(patch, call, name)
        with pytest.raises(gr.DatasetError, match="No space left"):
            buffer.save(tmp_path)
    assert held(tmp_path) == [0, 1, 2]
    buffer.save(tmp_path)
    assert held(tmp_path) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["dataset.json", "index.json"])
def test_a_dataset_that_could_not_be_started_can_be_started_later(tmp_path, monkeypatch, name):
    with monkeypatch.context() as patch:
        fill_the_disk(patch, "replace", name)
        with pytest.raises(gr.DatasetError, match="No space left"):
            gr.ReplayBuffer(10, path=tmp_path)
    with gr.ReplayBuffer(10, path=tmp_path) as buffer:
        add(buffer, [7])
    assert held(tmp_path) == [7]


@pytest.mark.skipif(os.name == "nt", reason="Windows deletes no open file")
def test_two_writers_do_no_damage_even_without_the_lock(tmp_path):
    first = gr.ReplayBuffer(10, path=tmp_path)
    add(first, [0, 1])
    first.flush()
    (tmp_path / ".lock").unlink()
    with gr.ReplayBuffer(10, path=tmp_path) as second:
        add(second, [2])
    add(first, [7])  # its segment would have the name of the other's
    with pytest.raises(gr.DatasetError, match="another writer"):
        first.flush()
    first.close()
    assert held(tmp_path) == [0, 1, 2]


def test_a_refused_source_leaves_the_dataset_as_it_was(tmp_path):
    with gr.ReplayBuffer(10, path=tmp_path) as buffer:
        add(buffer, [0])
    before = (tmp_path / "dataset.json").read_bytes()
    with gr.ReplayBuffer(99, gr.Sequences(2), path=tmp_path) as other:  # noqa: SIM117
        with pytest.raises(gr.InvalidInput, match="obs"):
            other.add(np.zeros(5), 0, 1.0, np.zeros(5), False, False)
    assert (tmp_path / "dataset.json").read_bytes() == before


@pytest.mark.parametrize("storage", ["ram", "disk"])
def test_the_timer_flushes_during_a_long_save(tmp_path, monkeypatch, storage):
    buffer = gr.ReplayBuffer(10, path=tmp_path / "run", flush_seconds=0.05, storage=storage)
    write_state = saving.write_state

    def once_the_stream_has_caught_up(*arguments):
        deadline = time.monotonic() + 60
        while Dataset(tmp_path / "run").stats()["steps"] < 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return write_state(*arguments)

    monkeypatch.setattr(saving, "write_state", once_the_stream_has_caught_up)
    with buffer._store.lock:  # so that no flush comes between the steps and the save
        add(buffer, range(3))
        buffer.save(tmp_path / "save")
    buffer.close()


def test_a_week_of_slow_flushes_leaves_few_files():
    """The merging rule alone, on a flush every 5 seconds of a step a second."""
    rows, row_bytes = 5, 60
    flushes, segments, most, rewritten = 7 * 24 * 720, [], 0, 0

    def segment(start, stop):
        return Segment(start, stop, 1, 100 * (stop - start), 3000 + row_bytes * (stop - start), "")

    for flush in range(flushes):
        segments.append(segment(flush * rows, (flush + 1) * rows))
        while small := parts.mergeable(segments):
            segments[-len(small) :] = [segment(small[0].start, small[-1].stop)]
            rewritten += segments[-1].rows
        most = max(most, len(segments))
    assert most <= 40 + flushes * rows * row_bytes / 2**21
    assert rewritten <= 12 * flushes * rows


def test_many_short_resumes_leave_few_files(tmp_path):
    for number in range(30):
        with gr.ReplayBuffer(100, path=tmp_path) as buffer:
            add(buffer, [number])
    assert len(list(tmp_path.rglob("*.parquet"))) < 10
    assert held(tmp_path) == list(range(30))


def test_memory_does_not_grow_with_the_recording(tmp_path, monkeypatch):
    """Frames that make 64 times a group's worth, and a disk that lags."""
    for module in (row_groups, writer):
        monkeypatch.setattr(module, "GROUP_BYTES", 1 << 20)
    monkeypatch.setattr(parts, "SEGMENT_BYTES", 1 << 20)
    write, threads = parts.PartWriter.write, set()

    def slowly(*arguments):
        threads.add(threading.current_thread())
        time.sleep(0.01)
        write(*arguments)

    monkeypatch.setattr(parts.PartWriter, "write", slowly)
    frame = np.random.default_rng(0).integers(256, size=1 << 16, dtype=np.uint8)
    with gr.ReplayBuffer(4, path=tmp_path, compress=False) as buffer:
        buffer.add(frame, 0, 1.0, frame, False, False)
        buffer.flush()
        tracemalloc.start()
        try:
            for _ in range(1024):
                buffer.add(frame, 0, 1.0, frame, False, False)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 16 << 20
    assert threading.current_thread() not in threads
    assert Dataset(tmp_path).stats()["steps"] == 1025
