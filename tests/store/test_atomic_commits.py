"""A commit is whole or absent, whichever allocation fails and wherever Ctrl-C lands."""

import contextlib
import errno
import itertools
import linecache
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import gymreplay as gr
from gymreplay._store import device, memory, pool
from gymreplay._store.reservation import Reserver

STORAGES = ["ram", "disk", "device"]
SHAPE = (32, 32)


def frames(numbers):
    """Each shows its number, on a background that compresses."""
    images = np.full((len(numbers), *SHAPE), 7, np.uint8)
    images[:, 0, 0], images[:, -1, -1] = np.divmod(numbers, 256)
    return images


def has_image(numbers):
    return (numbers >= 70) | (numbers % 8 == 6)


def add_episode(buffer, first, length, score, lane=0):
    """The steps `first` onwards. An action is its step's number."""
    numbers = first + np.arange(length + 1)
    images = frames(numbers[:-1])
    if not has_image(numbers).all():
        images = [image if has_image(n) else None for n, image in enumerate(images, first)]
    extras = {"image": images, "score": np.full(length, score)}
    steps = frames(numbers), numbers[:-1], np.ones(length)
    buffer.add_episode(*steps, terminated=True, extras=extras, lane=lane)


def assert_holds(buffer, scores):
    """`scores` has the score of each step that must be held, by its number."""
    steps = buffer[:]
    numbers = steps["action"]
    assert sorted(numbers.tolist()) == sorted(scores)
    assert np.array_equal(steps["obs"], frames(numbers))
    assert np.array_equal(steps["next_obs"], frames(numbers + 1))
    present = has_image(numbers)
    assert np.array_equal(steps["present"]["image"], present)
    assert np.array_equal(steps["extras"]["image"], frames(numbers) * present[:, None, None])
    assert steps["extras"]["score"].tolist() == [scores[number] for number in numbers.tolist()]
    assert buffer.count() == len(buffer) == len(scores)
    batch = buffer.sample(16).numpy()
    assert np.array_equal(batch.obs, frames(batch.action))
    np.testing.assert_allclose(batch.probability, 1 / len(scores), rtol=1e-6)


def started(storage, capacity):
    buffer = gr.ReplayBuffer(capacity, storage=storage, priority=gr.Prioritized(), seed=0)
    add_episode(buffer, 0, 70, score=1)
    buffer.sample(1)
    return buffer, dict.fromkeys(range(70), 1)


def newest(scores, count):
    return dict(list(scores.items())[-count:])


class Allocations:
    """Lets so many allocations through, and fails all after them."""

    def __init__(self, monkeypatch):
        self.left, self.failed = None, False
        no_memory, no_space = (OSError(code, "none left") for code in (errno.ENOMEM, errno.ENOSPC))
        for name in ("_anonymous", "_enlarged"):
            monkeypatch.setattr(memory, name, self.failing(getattr(memory, name), no_memory))
        if hasattr(os, "posix_fallocate"):
            monkeypatch.setattr(os, "posix_fallocate", self.failing(os.posix_fallocate, no_space))
        on_device = torch.OutOfMemoryError("CUDA out of memory")
        monkeypatch.setattr(torch, "empty", self.failing(torch.empty, on_device))
        arrays = {
            name: self.failing(getattr(np, name), MemoryError()) for name in ("zeros", "tile")
        }
        monkeypatch.setattr(pool, "np", SimpleNamespace(**vars(np) | arrays))

    def failing(self, allocate, error):
        def allocate_or_fail(*arguments, **keywords):
            if self.left == 0:
                self.failed = True
                raise type(error)(*error.args)
            self.left = self.left and self.left - 1
            return allocate(*arguments, **keywords)

        return allocate_or_fail


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("capacity", "lane"), [(None, 0), (500, 2)])
def test_a_failure_at_each_allocation(storage, capacity, lane, monkeypatch, tmp_path):
    """The episode is longer than the capacity, widens an extra, and makes everything grow."""
    allocations, refusals = Allocations(monkeypatch), 0
    for allowed in itertools.count():
        buffer, before = started(storage, capacity)
        after = newest(before | dict.fromkeys(range(1000, 2200), 0.5), capacity or 2000)
        allocations.left, allocations.failed = allowed, False
        try:
            add_episode(buffer, 1000, 1200, 0.5, lane)
        except (gr.NotEnoughMemory, gr.DatasetError):
            refusals += 1
            assert len(buffer) == 70
            allocations.left = None
            assert_holds(buffer, before)
            assert buffer["score"].dtype.kind == "i"
            if refusals % 8 == 0:
                buffer.save(tmp_path)
                assert_holds(gr.load(tmp_path), before)
            add_episode(buffer, 1000, 1200, 0.5, lane)
        allocations.left = None
        assert_holds(buffer, after)
        if not allocations.failed:
            break
    assert refusals >= 5


@pytest.mark.filterwarnings("ignore:an episode was cut")
@pytest.mark.parametrize("storage", STORAGES)
def test_after_a_refusal_only_recording_raises(storage, monkeypatch, tmp_path):
    allocations = Allocations(monkeypatch)
    buffer = gr.ReplayBuffer(None, storage=storage)

    def add(number, lane=0):
        obs, next_obs = frames([number, number + 1])
        buffer.add(obs, number, 1.0, next_obs, False, False, lane=lane)

    add(0)
    add(50_000, lane=1)
    assert buffer.count() == 2
    allocations.left = 0
    with pytest.raises((gr.NotEnoughMemory, gr.DatasetError)):  # noqa: PT012
        for number in range(1, 5000):
            add(number)
    assert len(buffer) == 2
    refusals = 0
    for number in range(6000, 7000):  # Single steps fit in the room that is left, for a while.
        try:
            add(number)
        except (gr.NotEnoughMemory, gr.DatasetError):
            refusals += 1
        held = len(buffer)
    assert refusals > 0
    buffer.close()
    allocations.left = None
    steps = buffer[:]
    assert steps["action"].tolist() == [0, *range(6000, 6000 + held - 2), 50_000]
    assert np.array_equal(steps["next_obs"], frames(steps["action"] + 1))
    assert steps["truncated"][[0, -2, -1]].all()
    buffer.save(tmp_path)
    assert len(gr.load(tmp_path)) == held


@pytest.mark.parametrize("storage", STORAGES)
def test_a_long_episode_reserves_little_more_than_the_capacity(storage):
    buffer, _ = started(storage, 200)
    add_episode(buffer, 100, 20_000, score=1)
    assert buffer._store.pool.allocated_rows <= 1024
    assert_holds(buffer, dict.fromkeys(range(19_900, 20_100), 1))


def test_most_small_commits_do_not_work_out_their_needs(monkeypatch):
    calls, reserve = [], Reserver.reserve
    monkeypatch.setattr(Reserver, "reserve", lambda *given: calls.append(1) or reserve(*given))
    buffer = gr.ReplayBuffer(100)
    for t in range(640):
        buffer.add([float(t)], 0, 0.0, [t + 1.0], False, False)
        len(buffer)
    assert len(calls) <= 3


@pytest.mark.parametrize("is_sink_broken", [False, True])
def test_every_step_commits_until_memory_and_sink_have_both_recovered(is_sink_broken, monkeypatch):
    buffer = gr.ReplayBuffer(100)
    store = buffer._store
    buffer.add([0.0], 0, 0.0, [1.0], False, False)
    with monkeypatch.context() as patch:
        patch.setattr(store, "_reserve", Mock(side_effect=MemoryError))
        with pytest.raises(gr.NotEnoughMemory):
            len(buffer)
    store.is_sink_broken = is_sink_broken
    assert store.commit_every_step
    for _ in range(2):
        buffer.add_episode(np.zeros((5001, 1)), [0] * 5000, [0.0] * 5000, terminated=True)
    assert store.commit_every_step == is_sink_broken


def test_lanes_have_their_own_keys_where_the_default_integer_has_32_bits(monkeypatch):
    def narrow(make):
        def made(*arguments, **keywords):
            array = make(*arguments, **keywords)
            has_dtype = "dtype" in keywords or any(isinstance(a, type) for a in arguments)
            return array if has_dtype or array.dtype != np.int64 else array.astype(np.int32)

        return made

    makers = {name: narrow(getattr(np, name)) for name in ("arange", "full", "array")}
    monkeypatch.setattr(pool, "np", SimpleNamespace(**vars(np) | makers))
    buffer = gr.ReplayBuffer(300)
    for t, lane in itertools.product(range(200), range(3)):
        buffer.add([float(t)], lane, 0.0, [t + 1.0], False, False, lane=lane)
    expected = [(lane << 40) + t for lane in range(3) for t in range(100, 200)]
    assert buffer["key"].tolist() == expected


class CtrlC:
    """Raises at the n-th run of one line of the store. Without a line, it only counts runs."""

    FOLDER = str(Path(pool.__file__).parent)
    OTHERS = ("locking.py", "values.py", "layout.py")

    def __init__(self, line=None, run=0):
        self.target, self.runs = (line, run), {}

    def __enter__(self):
        self.previous = sys.gettrace()
        sys.settrace(self.on_call)
        return self

    def __exit__(self, kind, *_):
        sys.settrace(self.previous)
        return kind is KeyboardInterrupt

    def on_call(self, frame, *_):
        name = frame.f_code.co_filename
        is_ours = name.startswith(self.FOLDER) and not name.endswith(self.OTHERS)
        return self.on_line if is_ours and frame.f_code.co_name != "__del__" else None

    def on_line(self, frame, event, _):
        line = frame.f_code.co_filename, frame.f_lineno
        # No signal lands between a `with` block and the release of a built-in lock.
        if event == "line" and "with self.lock" not in linecache.getline(*line):
            self.runs[line] = self.runs.get(line, 0) + 1
            if (line, self.runs[line]) == self.target:
                raise KeyboardInterrupt
        return self.on_line


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives back pages")
@pytest.mark.parametrize("storage", [*STORAGES, "many lanes"])
@pytest.mark.slow
def test_ctrl_c_at_each_line(storage, monkeypatch):
    """Through new lanes, growth, eviction, sealing and widening; at a line's first and last run."""

    def interrupted(ctrl_c, storage):
        buffer, before = started(storage, 200)
        with ctrl_c:
            add_episode(buffer, 1000, 198, 0.5, lane=1)
        if len(buffer) == 70:
            assert buffer["action"].tolist() == list(before)
            add_episode(buffer, 1000, 198, 0.5, lane=1)
        after = newest(before | dict.fromkeys(range(1000, 1198), 0.5), 200)
        assert_holds(buffer, after)
        add_episode(buffer, 2000, 70, 2)
        assert_holds(buffer, newest(after | dict.fromkeys(range(2000, 2070), 2), 200))

    def runs_of_lines(storage):
        interrupted(contextlib.nullcontext(), storage)  # Kernels are compiled here.
        interrupted(counter := CtrlC(), storage)
        return counter.runs

    lines = in_ram = runs_of_lines("ram")
    if storage == "many lanes":
        monkeypatch.setattr(pool, "_MAX_OVERHEAD_BYTES", 0)
    if storage == "device":  # Without headroom, its columns grow in the interrupted call.
        monkeypatch.setattr(device, "grow_with_headroom", lambda grow, rows, _: grow(rows))
    if storage != "ram":
        storage = storage.replace("many lanes", "ram")
        lines = {line: runs for line, runs in runs_of_lines(storage).items() if line not in in_ram}
    assert len(in_ram) > 250
    assert len(lines) > 15
    for line, runs in lines.items():
        for run in {1, runs}:
            try:
                interrupted(CtrlC(line, run), storage)
            except Exception as error:
                raise AssertionError(f"after Ctrl-C at run {run} of {line}") from error
