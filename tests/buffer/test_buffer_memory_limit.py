"""A capacity that cannot fit, in a process whose memory and CPU time are capped."""

import subprocess
import sys

import numpy as np
import pytest

import gymreplay as gr
from gymreplay._config.config import read_config
from gymreplay._runs.recording import open_recording
from gymreplay._store import budget

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is left")

OUTGROW = """
import re, resource, sys, warnings
import numpy as np
import gymreplay as gr

def fill(buffer, episodes):
    frames = np.random.default_rng(0).integers(256, size=(101, 100, 100), dtype=np.uint8)
    for _ in range(episodes):
        buffer.add_episode(frames, [0] * 100, [1.0] * 100, terminated=True)

small = gr.ReplayBuffer(500, compress=COMPRESS)  # Loads torch and the kernels before the cap.
fill(small, 2)
small.sample(1)

used = 1024 * int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + 400_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (200, 200))
buffer = gr.ReplayBuffer(1e9, compress=COMPRESS)
try:
    fill(buffer, 1000)
except gr.NotEnoughMemory as error:
    print(error, len(buffer), len(buffer.sample(4)), sep="\\n")
"""


@pytest.mark.parametrize("compress", [False, "auto"])
def test_it_warns_at_once_and_stops_in_time_with_its_steps(compress):
    script = OUTGROW.replace("COMPRESS", repr(compress))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "the buffer can never fill: 1,000,000,000 steps need at least" in done.stderr
    message, steps, sampled = done.stdout.splitlines()
    assert "give a lower capacity, or use storage='disk'" in message
    assert 30_000 < int(steps) < 40_000  # 400 MB would hold 39,000 rows of 10 kB.
    assert sampled == "4"


@pytest.mark.filterwarnings("error")
def test_a_capacity_that_fits_only_compressed_gives_no_warning(monkeypatch):
    monkeypatch.setattr(budget, "memory_left", lambda: 1e9)
    frame = np.zeros((84, 84), np.uint8)
    gr.ReplayBuffer(1e6).add(frame, 0, 0.0, frame, False, False)
    with pytest.warns(UserWarning, match="need at least 7.1 GB, and this process has room for 0.9"):
        gr.ReplayBuffer(1e6, compress=False).add(frame, 0, 0.0, frame, False, False)


def test_the_tightest_control_group_above_the_process_counts(monkeypatch):
    files = {
        "/proc/meminfo": "MemTotal:  64000000 kB\nSwapTotal: 0 kB\n",
        "/proc/self/status": "RssAnon:\t1000 kB\n",
        "/proc/self/cgroup": "0::/slurm/job/step\n",
        "/sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
        "/sys/fs/cgroup/slurm/job/memory.max": "4001024000\n",
    }
    monkeypatch.setattr(budget, "_text", lambda file: files.get(str(file), ""))
    assert budget.memory_left() == 4e9


@pytest.mark.filterwarnings("error")
def test_a_run_is_refused_only_if_its_steps_cannot_fit(tmp_path):
    huge = "buffer.capacity=1e15", f"output={tmp_path / 'run'}"
    refused = read_config("cartpole", [*huge, "run.steps=1e14"])
    with pytest.raises(gr.ConfigError, match="buffer.capacity cannot fit"), open_recording(refused):
        pass
    assert list(tmp_path.iterdir()) == []
    with open_recording(read_config("cartpole", [*huge, "run.steps=5"])) as recording:
        assert len(list(recording.progress)) == 5


def test_a_dataset_that_cannot_fit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        buffer.add_episode(np.zeros((1001, 100)), [0] * 1000, [1.0] * 1000, terminated=True)
    monkeypatch.setattr(budget, "memory_left", lambda: 500_000)
    with pytest.raises(gr.NotEnoughMemory, match="cannot be loaded: 1,001 steps need at least"):
        gr.load(tmp_path)
    assert len(gr.load(tmp_path, capacity=100)) == 100
    assert len(gr.load(tmp_path, storage="disk")) == 1000
