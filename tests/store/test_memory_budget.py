"""A capacity that cannot fit, in a process whose memory and CPU time are capped."""

import subprocess
import sys

import numpy as np
import pytest

import gymreplay as gr
from gymreplay._config.config import load_config
from gymreplay._runs.recording import open_recording
from gymreplay._store import memory_budget

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is left")

OUTGROW = """
import re, resource, sys
import numpy as np
import gymreplay as gr

limit, used, room, compress, folder = sys.argv[1:]
frames = np.random.default_rng(0).integers(256, size=(101, 100, 100), dtype=np.uint8)
status = open("/proc/self/status").read()
cap = 1024 * int(re.search(used + r":\\s+(\\d+)", status)[1]) + int(room) * 10**6
resource.setrlimit(getattr(resource, limit), (cap, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_CPU, (200, 200))
buffer = gr.ReplayBuffer(1e9, compress=compress == "auto" and "auto", priority=gr.Prioritized())
try:
    for episodes in range(2000):
        buffer.add_episode(frames, [0] * 100, [1.0] * 100, terminated=True)
except gr.NotEnoughMemory as error:
    print(error, episodes, len(buffer), sep="\\n")
assert "pyarrow" not in sys.modules
assert np.array_equal(buffer[-1]["next_obs"], frames[-1])
buffer.save(folder)
buffer.close()
"""


@pytest.mark.parametrize(
    ("limit", "used", "room", "compress"),
    [("RLIMIT_DATA", "VmData", 500, "auto"), ("RLIMIT_AS", "VmSize", 950, "off")],
)
def test_it_warns_at_once_stops_in_time_and_saves(limit, used, room, compress, tmp_path):
    command = [sys.executable, "-c", OUTGROW, limit, used, str(room), compress, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "the buffer can never fill: 1,000,000,000 steps need at least" in done.stderr
    message, episodes, steps = done.stdout.splitlines()
    assert "can be sampled and saved; give a lower capacity, or use storage='disk'" in message
    assert int(steps) == 100 * int(episodes) > 4000
    saved = gr.load(tmp_path, storage="disk")
    assert len(saved) == int(steps)
    assert len(saved.sample(4)) == 4


def test_a_buffer_at_its_limit_refuses_only_new_steps(monkeypatch, tmp_path):
    monkeypatch.setattr(
        memory_budget, "memory_left", lambda: 8e6
    )  # Three quarters are for the buffer.
    buffer, frames = gr.ReplayBuffer(None, compress=False), np.ones((101, 50, 50), np.uint8)
    with pytest.raises(gr.NotEnoughMemory, match="has grown to 6 MB"):  # noqa: PT012
        for _ in range(100):
            buffer.add_episode(frames, [0] * 100, [1.0] * 100, terminated=True)
    assert len(buffer) in (2100, 2200)
    assert buffer.stats.nbytes <= 6e6
    assert len(buffer.sample(4)) == 4
    buffer.save(tmp_path)
    buffer.close()


def test_an_extra_is_not_widened_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(memory_budget, "memory_left", lambda: 8e6)
    buffer, codes = gr.ReplayBuffer(None), np.ones((1000, 1000), np.uint8)
    steps = np.zeros((1001, 1)), [0] * 1000, [1.0] * 1000
    buffer.add_episode(*steps, terminated=True, extras={"code": codes})
    with pytest.raises(gr.NotEnoughMemory):
        buffer.update(buffer["key"][0], {"code": np.full(1000, 0.1)})
    np.testing.assert_array_equal(buffer["code"], codes, strict=True)


def test_the_guard_counts_a_block_for_each_env(monkeypatch):
    monkeypatch.setattr(memory_budget, "memory_left", lambda: 40e6)
    buffer, frame = gr.ReplayBuffer(None), np.ones((3, 64, 64), np.uint8)
    with pytest.raises(gr.NotEnoughMemory):  # noqa: PT012
        for lane in range(100):
            buffer.add(frame, 0, 0.0, frame, False, False, lane=lane)
            len(buffer)
    assert 30 < len(buffer) <= 30e6 // (64 * frame.nbytes)


@pytest.mark.filterwarnings("error")
def test_a_capacity_that_fits_only_compressed_gives_no_warning(monkeypatch):
    monkeypatch.setattr(memory_budget, "memory_left", lambda: 1e9)
    frame = np.zeros((84, 84), np.uint8)
    gr.ReplayBuffer(1e6).add(frame, 0, 0.0, frame, False, False)
    with pytest.warns(UserWarning, match="need at least 7.1 GB, and this process has room for 0.8"):
        gr.ReplayBuffer(1e6, compress=False).add(frame, 0, 0.0, frame, False, False)


def test_the_tightest_control_group_above_the_process_counts(monkeypatch):
    files = {
        "/proc/meminfo": "MemTotal:  64000000 kB\nSwapTotal: 0 kB\n",
        "/proc/self/status": "RssAnon:\t1000 kB\n",
        "/proc/self/cgroup": "0::/slurm/job/step\n",
        "/sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
        "/sys/fs/cgroup/slurm/job/memory.max": "4001024000\n",
    }
    monkeypatch.setattr(memory_budget, "_text", lambda file: files.get(str(file), ""))
    assert memory_budget.memory_left() == 4e9


@pytest.mark.filterwarnings("error")
def test_a_run_is_refused_only_if_its_steps_cannot_fit(tmp_path):
    huge = "buffer.capacity=1e15", f"output={tmp_path / 'run'}"
    refused = load_config("cartpole", [*huge, "run.steps=1e14"])
    with pytest.raises(gr.ConfigError, match="buffer.capacity cannot fit"), open_recording(refused):
        pass
    assert list(tmp_path.iterdir()) == []
    with open_recording(load_config("cartpole", [*huge, "run.steps=5"])) as recording:
        assert len(list(recording.progress)) == 5


def test_a_dataset_that_cannot_fit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        buffer.add_episode(np.zeros((1001, 100)), [0] * 1000, [1.0] * 1000, terminated=True)
    monkeypatch.setattr(memory_budget, "memory_left", lambda: 500_000)
    with pytest.raises(gr.NotEnoughMemory, match="cannot be loaded: 1,001 steps need at least"):
        gr.load(tmp_path)
    assert len(gr.load(tmp_path, capacity=100)) == 100
    assert len(gr.load(tmp_path, storage="disk")) == 1000
