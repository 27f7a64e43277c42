"""Compression and device storage are exact, and take the memory that they say."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.pretend_device import DEVICES

import gymreplay as gr
from gymreplay._store import memory, pool
from gymreplay._store.columns import ColumnReservation
from gymreplay._store.device import DeviceColumn


def frames_of(kind, count, shape=(84, 84), dtype=np.uint8):
    random = np.random.default_rng(0)
    size = int(np.prod(shape))
    if kind == "noise":
        return random.integers(0, 256, (count, *shape)).astype(dtype)
    if kind == "panning":
        scene = random.integers(0, 32, size + 3 * count) * 8
        return np.stack([scene[3 * t : 3 * t + size].reshape(shape) for t in range(count)]).astype(
            dtype
        )
    frames = np.tile(random.integers(0, 256, size), (count, 1))
    frames[np.arange(count), np.arange(count) * 37 % size] ^= 255
    frames[:, -1] = np.arange(count) % 256
    return frames.reshape(count, *shape).astype(dtype)


def holding(frames, capacity=None, **arguments):
    buffer, steps = gr.ReplayBuffer(capacity, dtype=None, seed=0, **arguments), len(frames) - 1
    buffer.add_episode(frames, np.zeros(steps, int), np.zeros(steps), terminated=True)
    return buffer


@pytest.mark.parametrize("compress", ["auto", True])
@pytest.mark.parametrize("kind", ["sprite", "panning", "noise"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((84, 84), np.uint8), ((33, 37), np.uint8), ((20, 21), np.float32)]
)
def test_frames_come_back_exactly(compress, kind, shape, dtype):
    frames = frames_of(kind, 400, shape, dtype)
    buffer = holding(frames, 300, compress=compress)
    np.testing.assert_array_equal(buffer["obs"], frames[99:-1], strict=True)
    batch = buffer.sample(77).numpy()
    np.testing.assert_array_equal(batch.next_obs, frames[batch.step + 1])


def test_frames_with_more_words_than_16_bits_can_number():
    frames = np.zeros((70, 725, 725), np.uint8)
    frames[:, -1, -40] = frames[:, 3, 3] = np.arange(70)
    buffer = holding(frames)
    assert buffer.stats.nbytes < 0.6 * 128 * 725**2
    np.testing.assert_array_equal(buffer["obs"], frames[:-1])


@pytest.mark.parametrize(
    ("kind", "compress", "least", "most"),
    [
        ("sprite", "auto", 0, 0.1),
        ("sprite", False, 1, 1.02),
        ("panning", "auto", 1, 1.02),
        ("panning", True, 0, 0.3),
        ("noise", "auto", 1, 1.02),
        ("noise", True, 1, 1.02),
    ],
)
def test_the_share_of_the_raw_size(kind, compress, least, most):
    frames = frames_of(kind, 2048)
    assert least <= holding(frames, compress=compress).stats.nbytes / frames.nbytes <= most


def test_evicting_frees_the_memory():
    buffer, sprites = holding(frames_of("noise", 2000), 2000), frames_of("sprite", 2201)
    before = buffer.stats.nbytes
    buffer.add_episode(sprites, np.zeros(2200, int), np.zeros(2200), terminated=True)
    assert buffer.stats.nbytes < before / 6


GROWTH = """
import sys, numpy as np, gymreplay as gr
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
random = np.random.default_rng(0)
frames = np.zeros((101, 84, 84), np.uint8)
frames[:, :12] = random.integers(0, 256, (101, 12, 84))
def fill(buffer, episodes):
    for _ in range(episodes):
        buffer.add_episode(frames, [0] * 100, [0.0] * 100, terminated=True)
    return buffer
compress = sys.argv[1] == "auto" and "auto"
fill(gr.ReplayBuffer(100, compress=compress), 3)
before = resident()
buffer = fill(gr.ReplayBuffer(40_000 if compress else 10_000, compress=compress), 800)
print((resident() - before) / buffer.stats.nbytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("compress", ["auto", "off"])
def test_nbytes_is_what_the_process_holds(compress):
    ratio = float(subprocess.check_output([sys.executable, "-c", GROWTH, compress], text=True))
    assert 0.85 < ratio < 1.2


MANY_ENVS = """
import sys, numpy as np, gymreplay as gr
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
noise = np.random.default_rng(0).integers(0, 256, (2048, 3, 64, 64), np.uint8)
def record(buffer, envs, steps):
    for t in range(steps):
        for env in range(envs):
            obs, next_obs = noise[env + t], noise[env + t + 1]
            buffer.add(obs, env + t, 0.0, next_obs, False, False, lane=env)
        yield t
compress = sys.argv[1] == "auto" and "auto"
list(record(gr.ReplayBuffer(100, compress=compress), 4, 200))
before, most, most_counted = resident(), 0, 0
buffer = gr.ReplayBuffer(10_000, compress=compress)
for t in record(buffer, 1024, 70):
    most_counted = max(most_counted, buffer.stats.nbytes)
    most = max(most, resident() - before)
batch = buffer.sample(500, transforms=[gr.Stack(4)]).numpy()
assert np.array_equal(batch.next_obs, noise[batch.action[:, None] + np.arange(-2, 2)])
try:
    buffer.sample(1, transforms=[gr.Stack(8)])
except gr.InvalidInput as error:
    print(most, most_counted, error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("compress", ["auto", "off"])
def test_many_envs_take_at_most_twice_their_frames(compress):
    printed = subprocess.check_output([sys.executable, "-c", MANY_ENVS, compress], text=True)
    resident, counted, error = printed.split(maxsplit=2)
    assert max(int(resident), int(counted)) <= 2 * 10_000 * 3 * 64 * 64
    assert 0.9 < int(resident) / int(counted) < 1.1
    assert "further back than the 4 kept" in error


@pytest.mark.parametrize("compress", ["auto", False])
@pytest.mark.parametrize("kind", ["sprite", "noise"])
def test_many_envs_keep_the_frames_of_their_own_stack(kind, compress, monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "_MAX_OVERHEAD_BYTES", 0)
    monkeypatch.setattr(pool, "_MIN_TOTAL_HISTORY", 0)
    frames = frames_of(kind, 300, (50, 50))
    buffer = gr.ReplayBuffer(80, compress=compress, transforms=[gr.Stack(9)])
    for t in range(200):
        for env in range(8):
            image = frames[env + t].astype(np.uint8 if t < 195 else np.int16) * (1 + (t >= 195))
            pair = frames[env + t : env + t + 2]
            buffer.add(pair[0], env + t, 0, pair[1], 0, 0, extras={"image": image}, lane=env)
    buffer.save(tmp_path)
    for each in (buffer, gr.load(tmp_path)):
        [batch] = (batch.numpy() for batch in each.batches(80))
        np.testing.assert_array_equal(batch.obs, frames[batch.action[:, None] + np.arange(-8, 1)])
        factors = 1 + (batch.step >= 195)[:, None, None]
        np.testing.assert_array_equal(batch.extras["image"], frames[batch.action] * factors)


@pytest.mark.parametrize(
    ("storage", "compress"), [("ram", "auto"), ("ram", True), ("device", "auto"), ("disk", "auto")]
)
def test_an_image_extra_is_compressed_and_can_be_rewritten(storage, compress, tmp_path):
    kind = "panning" if compress is True else "sprite"
    images, present = frames_of(kind, 1000, (24, 24, 3)), np.arange(1000) % 64 != 62
    buffer = gr.ReplayBuffer(900, storage=storage, compress=compress)
    given = [image if has else None for image, has in zip(images, present, strict=True)]
    steps = np.zeros((1001, 2)), np.arange(1000), np.zeros(1000)
    buffer.add_episode(*steps, terminated=True, extras={"image": given})
    expected, present = (images * present[:, None, None, None])[100:], present[100:]

    def check(buffer):
        steps = buffer[:]
        np.testing.assert_array_equal(steps["extras"]["image"], expected, strict=True)
        np.testing.assert_array_equal(steps["present"]["image"], present)
        assert storage == "disk" or buffer.stats.nbytes < 0.5 * expected.nbytes

    check(buffer)
    places = np.array([899, 26, 500, 3, 27, 501])
    buffer.update(buffer["key"][places], {"image": images[:6]})
    expected[places], present[places] = images[:6], True
    check(buffer)
    expected = expected.astype(np.int16)
    expected[7] = -300
    buffer.update(buffer["key"][7], {"image": expected[7]})
    check(buffer)
    buffer.save(tmp_path)
    check(gr.load(tmp_path, storage=storage, compress=compress))


@pytest.mark.parametrize("compress", ["auto", False])
@pytest.mark.parametrize("as_extra", [True, False])
@pytest.mark.filterwarnings("ignore:the buffer can never fill")
def test_large_images_take_memory_as_they_come(as_extra, compress, monkeypatch):
    def anonymous(size, make=memory._anonymous):
        if size > 200e6:
            raise OSError("no memory")
        return make(size)

    monkeypatch.setattr(memory, "_anonymous", anonymous)
    images, buffer = frames_of("sprite", 6, (224, 224, 3)), gr.ReplayBuffer(1e6, compress=compress)
    for t in range(5):
        obs, next_obs = ([t], [t + 1]) if as_extra else images[t : t + 2]
        extras = {"image": images[t]} if as_extra else None
        buffer.add(obs, 0, 0.0, next_obs, False, False, extras=extras)
    np.testing.assert_array_equal(buffer["image" if as_extra else "obs"], images[:5])
    assert buffer.stats.nbytes < 11e6  # One block.


def test_writes_to_a_device_pass_through_tensors_that_were_reserved():
    column = DeviceColumn((3,), np.dtype(np.int16), "cpu", None)
    column.reserve(ColumnReservation(64, 64, 0, np.zeros(0, np.int64), 1, frees_pages=False))
    column._staging = torch.empty(4, dtype=torch.int64), torch.empty((4, 6), dtype=torch.uint8)
    rows, values = np.arange(10, dtype=np.int64)[::-1] * 5, np.arange(30, dtype=np.int16)
    column.write(rows, values.reshape(10, 3))
    assert column.gather(rows).ravel().tolist() == values.tolist()


@pytest.mark.parametrize("device", ["cpu", *DEVICES], indirect=True)
@pytest.mark.parametrize("storage", ["ram", "device"])
def test_transforms_on_tensors_follow_their_formulas(device, storage):
    frames = frames_of("noise", 10, (3, 12, 12))
    buffer = holding(frames, device=device, storage=storage)

    batch = buffer.sample(50, transforms=[gr.Scale()])
    assert batch.obs.device == batch.reward.device == batch.key.device == device
    batch = batch.numpy()
    np.testing.assert_array_equal(batch.obs, frames[batch.step] / np.float32(255))

    view = gr.Sequences(12, boundary="pad")
    batch = buffer.sample(50, view, transforms=[gr.Dequantize(5)]).numpy()
    steps = (batch.step[:, None] + np.arange(12))[batch.mask]
    noise = (batch.obs[batch.mask] + 0.5) * 32 - (frames[steps] >> 3)
    assert 0 <= noise.min() < 0.01
    assert 0.99 < noise.max() < 1
    assert not batch.obs[~batch.mask].any()

    batch = buffer.sample(200, transforms=[gr.RandomShift(1)]).numpy()
    shifts = set()
    for obs, step in zip(batch.obs, batch.step, strict=True):
        padded = np.pad(frames[step], ((0, 0), (1, 1), (1, 1)), "edge")
        crops = {(y, x): padded[:, y : y + 12, x : x + 12] for y in range(3) for x in range(3)}
        [shift] = [shift for shift, crop in crops.items() if np.array_equal(crop, obs)]
        shifts.add(shift)
    assert len(shifts) == 9


@pytest.mark.parametrize("device", ["cpu", *(d for d in DEVICES if "cuda" in d)], indirect=True)
@pytest.mark.parametrize("dtype", [bool, np.uint16, np.uint64, np.int64, np.float16, np.float64])
def test_device_storage_keeps_every_dtype_as_it_grows(device, dtype, tmp_path):
    values = np.arange(3000).reshape(1000, 3).astype(dtype)
    buffer = holding(values[:2], device=device, storage="device")
    with torch.inference_mode():
        buffer.add_episode(values, [0] * 999, [0.0] * 999, terminated=True)
        buffer.sample(1)
    buffer.add_episode(values[:2], [0], [0.0], terminated=True)
    batch = buffer.sample(99).numpy()
    np.testing.assert_array_equal(batch.obs, values[batch.step], strict=True)
    buffer.save(tmp_path / "saved")
    np.testing.assert_array_equal(gr.load(tmp_path / "saved")["obs"][1:-1], values[:-1])


def test_settings_that_do_not_go_together():
    with pytest.raises(gr.InvalidInput, match="storage='ram'"):
        gr.ReplayBuffer(5, compress=True, storage="device")
    with pytest.raises(gr.InvalidInput, match="compress"):
        gr.ReplayBuffer(5, compress="zstd")
    with pytest.raises(gr.InvalidInput, match="storage"):
        gr.ReplayBuffer(5, storage="gpu")
