"""save() and gr.load."""

import json
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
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
    shown,
)

import gymreplay as gr
from gymreplay._datasets import parts, row_groups
from gymreplay._datasets.manifest import holds_dataset
from gymreplay._datasets.reader import Dataset
from gymreplay.wrappers import FrameStack, Record

VIEWS = [
    gr.Transitions(3, 0.5),
    gr.Sequences(3, boundary="pad", burn_in=2),
    gr.Sequences(2, align="arrival"),
    gr.Episodes(),
]


def saved(folder, steps):
    buffer = gr.ReplayBuffer(1000)
    count(buffer, steps)
    buffer.save(folder)
    return buffer


@pytest.mark.parametrize("capacity", [23, 150, 1000])
def test_a_wrapped_around_buffer_of_stacks_comes_back_whole(tmp_path, monkeypatch, capacity):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 16)
    monkeypatch.setattr(parts, "SEGMENT_BYTES", 4000)
    buffer = gr.ReplayBuffer(capacity, dtype=None)
    envs = [play(Record(FrameStack(Counter(length), 4), buffer), 0) for length in (2, 7, 90)]
    for turn in np.random.default_rng(0).integers(0, 3, 400):
        play(envs[turn], 1, reset=False)
    buffer.save(tmp_path)
    loaded = gr.load(tmp_path)

    for view in VIEWS:
        assert_same(items(loaded, view), items(buffer, view))
    assert counts(loaded.stats) == counts(buffer.stats) == counts(Dataset(tmp_path).stats())
    assert loaded.stats.total_steps == 400
    assert_same(loaded.sample(64).numpy().key, buffer.sample(64).numpy().key)


def test_the_oldest_steps_still_go_first_after_a_load(tmp_path):
    buffer = gr.ReplayBuffer(6)
    for number, lane in enumerate([1, 0, 0, 2, 1, 0]):
        add(buffer, 10 * number, lane=lane)
    buffer.save(tmp_path)
    assert sorted(shown(gr.load(tmp_path, capacity=3))) == [30, 40, 50]
    loaded = gr.load(tmp_path)
    add(loaded, 60)
    add(loaded, 70)
    assert sorted(shown(loaded)) == [20, 30, 40, 50, 60, 70]


def test_gaps_and_running_episodes_stay_as_they_were(tmp_path):
    buffer = gr.ReplayBuffer(10, gr.Transitions(2, 0.5))
    for number in (5, 6, 20):
        add(buffer, number, step=number)
    buffer.save(tmp_path)
    batch = items(gr.load(tmp_path))
    assert batch["next_obs"].ravel().tolist() == [7, 7, 21]
    assert batch["step"].tolist() == [5, 6, 20]
    assert not batch["truncated"].any()
    assert Dataset(tmp_path).stats()["episodes"] == 0


def test_settings_come_back_unless_others_are_given(tmp_path):
    settings = {
        "view": gr.Sequences(2, boundary="within", time_major=True),
        "transforms": (gr.Stack(2, axis="last"), gr.ClipReward(-float("inf"), 0.5)),
        "dtype": "float64",
        "capacity": 50,
        "max_episodes": 2,
    }
    buffer = gr.ReplayBuffer(**settings)
    count(buffer, 12)
    buffer.save(tmp_path)
    assert Dataset(tmp_path).settings.items() >= settings.items()
    batch = gr.load(tmp_path).sample(5).numpy()
    assert batch.obs.shape == (2, 5, 1, 2)
    assert_same(batch.reward, np.full((2, 5), 0.5))
    other = gr.load(tmp_path, gr.Transitions(), transforms=(), dtype="float32").sample(5).numpy()
    assert_same(other.reward, np.ones(5, np.float32))


def test_a_given_seed_replaces_the_saved_random_state(tmp_path):
    saved(tmp_path, 300)
    draws = [gr.load(tmp_path, seed=seed).sample(20).key.tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


def test_the_device_is_no_part_of_the_data(tmp_path):
    buffer = gr.ReplayBuffer(10, device="meta")
    count(buffer, 4)
    buffer.save(tmp_path)
    assert "device" not in (tmp_path / "dataset.json").read_text()
    forge(tmp_path / "dataset.json", lambda it: it["settings"].update(device="cuda", path="x"))
    assert gr.load(tmp_path).sample(2).obs.device.type == "cpu"


def test_updated_extras_are_saved_and_recorded_ones_are_streamed(tmp_path):
    buffer = gr.ReplayBuffer(10, path=tmp_path / "stream")
    add(buffer, 0, extras={"value": 1.0, "note": "old"})
    buffer.update(items(buffer)["key"], {"value": np.array([2.0]), "note": ["new"]})
    buffer.save(tmp_path / "save")
    buffer.close()
    for name, expected in (("save", [2.0, "new"]), ("stream", [1.0, "old"])):
        extras = items(gr.load(tmp_path / name))["extras"]
        assert [extras["value"][0], extras["note"][0]] == expected


def test_provenance_names_the_env_and_the_packages(tmp_path):
    buffer = gr.ReplayBuffer(10)
    play(Record(gym.make("CartPole-v1"), buffer), 3)
    buffer.save(tmp_path / "first")
    gr.load(tmp_path / "first").save(tmp_path / "second")
    provenance = Dataset(tmp_path / "second").provenance
    assert provenance == Dataset(tmp_path / "first").provenance
    assert "CartPole-v1" in json.dumps(provenance["sources"])
    assert provenance["versions"]["gymnasium"] == gym.__version__
    assert provenance["created"].endswith("+00:00")


@pytest.mark.parametrize("attached", [False, True])
def test_an_empty_buffer_saves_and_loads(tmp_path, attached):
    buffer = gr.ReplayBuffer(4)
    if attached:
        count(buffer, 0)
    buffer.save(tmp_path)
    assert set(counts(Dataset(tmp_path).stats()).values()) == {0}
    loaded = gr.load(tmp_path)
    count(loaded, 6)
    assert shown(loaded) == counted(6)[2:]


def test_only_real_steps_are_written(tmp_path):
    buffer = gr.ReplayBuffer(1_000_000)
    frames = np.random.default_rng(0).integers(0, 256, (11, 84, 84), np.uint8)
    buffer.add_episode(frames, np.zeros(10, int), np.zeros(10), terminated=True)
    buffer.save(tmp_path)
    size = sum(map(len, contents(tmp_path).values()))
    assert size == Dataset(tmp_path).size_on_disk
    assert frames.nbytes < size < frames.nbytes + 10_000


def test_a_save_replaces_an_older_one_and_spares_other_files(tmp_path):
    saved(tmp_path, 9)
    (tmp_path / "notes.txt").write_text("mine")
    reader = Dataset(tmp_path)
    saved(tmp_path, 4)
    assert shown(gr.load(tmp_path)) == counted(4)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert len(list(tmp_path.glob("part-*"))) == 1
    with pytest.raises(gr.DatasetError, match="saved over while it was being read"):
        list(reader.read())


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("stage", range(5))
def test_a_save_that_fails_at_any_file_leaves_the_older_one(tmp_path, monkeypatch, stage, error):
    saved(tmp_path, 9)
    before, replace, calls = contents(tmp_path), os.replace, iter(range(99))

    def failing(source, target):
        if next(calls) == stage:
            raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(gr.DatasetError if isinstance(error, OSError) else KeyboardInterrupt):
        saved(tmp_path, 4)
    assert contents(tmp_path) == before
    saved(tmp_path, 5)
    assert shown(gr.load(tmp_path)) == counted(5)


def test_a_first_save_that_fails_does_not_pass_for_an_empty_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parts.PartWriter, "seal", lambda self: os.close(-1))
        with pytest.raises(OSError, match="could not write"):
            saved(tmp_path, 4)
    with pytest.raises(gr.DatasetError, match="never finished"):
        gr.load(tmp_path)
    saved(tmp_path, 4)
    assert len(gr.load(tmp_path)) == 4


@pytest.mark.parametrize("name", ["thesis.tex", "dataset.json", "part-0000"])
def test_a_folder_of_other_files_is_never_written_to(tmp_path, name):
    (tmp_path / name).write_text('{"format": "other"}')
    before = contents(tmp_path)
    assert not holds_dataset(tmp_path)
    for folder, problem in ((tmp_path, "not a gymreplay dataset"), (tmp_path / name, "is a file")):
        with pytest.raises(gr.DatasetError, match=problem):
            saved(folder, 1)
        with pytest.raises(gr.DatasetError, match=problem):
            gr.ReplayBuffer(5, path=folder)
        with pytest.raises(gr.DatasetError, match=problem):
            gr.load(folder)
    assert contents(tmp_path) == before


def test_a_save_does_not_replace_a_recording(tmp_path):
    buffer = gr.ReplayBuffer(2, path=tmp_path)
    count(buffer, 9)
    for _ in range(2):
        with pytest.raises(gr.DatasetError, match="holds a recording"):
            buffer.save(tmp_path)
        buffer.close()
    assert len(gr.load(tmp_path)) == 9


def test_paths_that_name_no_dataset(tmp_path):
    with pytest.raises(gr.DatasetError, match="does not exist"):
        gr.load(tmp_path / "absent")
    for path in (None, 3, ""):
        with pytest.raises(gr.InvalidInput, match="folder"):
            gr.load(path)


LARGE_SAVE = """
import json, sys
import numpy as np
import gymreplay as gr

def memory(name):
    lines = [line.split() for line in open("/proc/self/status")]
    return 1024 * next(int(line[1]) for line in lines if line[0] == name + ":")

folder, episodes = sys.argv[1], int(sys.argv[2])
def frames(episode):
    noise = np.random.default_rng(episode).bit_generator.random_raw(101 * 3528)
    return noise.view(np.uint8).reshape(101, 4, 84, 84)

buffer = gr.ReplayBuffer(100 * episodes)
for episode in range(episodes):
    buffer.add_episode(frames(episode), np.zeros(100, int), np.zeros(100), terminated=True)
    if episode == 0:  # Imports and compiles, which is no cost of the size.
        buffer.save(folder)
        gr.load(folder)
before = memory("VmRSS")
buffer.save(folder)
saving = memory("VmHWM") - before
loaded = gr.load(folder)
loading = memory("VmHWM") - before
exact = all(np.array_equal(loaded.episode(at)["obs"], frames(at)) for at in range(episodes))
size = episodes * frames(0).nbytes
print(json.dumps({"size": size, "saving": saving, "loading": loading - size, "exact": exact}))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_a_large_column_needs_a_small_fixed_amount_of_memory(tmp_path):
    """GYMREPLAY_TEST_SAVE_GB=4.6 passes the 2**32 bytes at which offsets overflow."""
    episodes = int(float(os.environ.get("GYMREPLAY_TEST_SAVE_GB", "0.5")) * 1e9 / 2_850_624) + 1
    command = [sys.executable, "-c", LARGE_SAVE, str(tmp_path), str(episodes)]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for file in tmp_path.glob("*/*.parquet"):
        file.unlink()
    print(result)
    assert result["exact"]
    assert max(result["saving"], result["loading"]) < 250e6
