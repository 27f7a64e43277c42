"""On a GPU, every view, transform and storage gives the CPU's batches, without waiting for it."""

import io
import multiprocessing
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
from support.pretend_device import pretend, watch
from torch.utils.data import DataLoader

import gymreplay as gr
from gymreplay._buffer.core import core_of
from gymreplay._sampling.batch import map_arrays
from gymreplay._store.device import DeviceColumn
from gymreplay._transforms import Levels
from gymreplay.distributed._messages import ShardBatch, ShardSize, pack_batch
from gymreplay.distributed._sampling import Request, _joined


def near(achieved, desired, info):
    return -np.abs(achieved - desired).sum(-1)


VIEWS = [
    gr.Transitions(3),
    gr.Sequences(5, boundary="pad", burn_in=2, next_obs=True),
    gr.Sequences(4, align="arrival", time_major=True),
    gr.Episodes(),
    gr.Unrolls(3, 2, all_obs=True),
    gr.Hindsight(near),
]
TRANSFORMS = [
    [],
    [gr.Stack(3, axis="channels", padding="zero", keys=["image", "state"]), gr.Scale()],
    [gr.Stack(4, axis="last", keys="image"), gr.Dequantize(), gr.ClipReward(0, 0.5)],
    [gr.RandomShift(2), gr.Dequantize(3)],
    [Levels(-1, 1), gr.Absorbing(keys="state")],
]


def filled(view=VIEWS[0], **arguments):
    """Several episodes, of which some are evicted, with every kind of leaf and extra."""
    buffer, random = gr.ReplayBuffer(40, view, seed=0, **arguments), np.random.default_rng(0)
    for number, steps in enumerate([9, 12, 3, 7, 1, 8, 6]):
        obs = {
            "image": random.integers(256, size=(steps + 1, 2, 6, 6), dtype=np.uint8),
            "state": random.random((steps + 1, 3)),
            "achieved_goal": random.random((steps + 1, 2), np.float32),
            "desired_goal": random.random((steps + 1, 2), np.float32),
        }
        extras = {
            "policy": random.random((steps, 2)),
            "value": random.random(steps),
            "weight": random.random(steps),
            "note": [f"episode {number}"] * steps,
        }
        action, reward = random.random((steps, 2), np.float32), random.random(steps)
        buffer.add_episode(obs, action, reward, terminated=number % 3 < 2, extras=extras)
    return buffer


def states(stored=np.float32, **arguments):
    """Step t goes from [t] to [t + 1], plus a fraction that float32 cannot hold."""
    buffer = gr.ReplayBuffer(100, seed=0, **arguments)
    obs = (np.arange(21)[:, None] + 2.0**-40).astype(stored)
    buffer.add_episode(obs, np.arange(20), np.arange(20), terminated=True)
    return buffer


def assert_same(batch, expected, device):
    places = set()
    map_arrays(lambda tensor: places.add(tensor.device), batch.as_dict())
    assert places == {device}
    np.testing.assert_equal(batch.numpy().as_dict(), expected.numpy().as_dict())
    assert repr(batch) == repr(expected)  # Dtypes and shapes.


def assert_no_waits(seen, device):
    """On MPS an upload has to block."""
    assert seen.waits == (seen.uploads if device.type == "mps" else [])


@pytest.mark.parametrize("storage", ["ram", "disk", "device"])
@pytest.mark.parametrize("view", VIEWS, ids=lambda view: type(view).__name__)
def test_batches_are_those_of_the_cpu(device, storage, view):
    settings = {"priority": gr.Prioritized()}
    buffer, on_cpu = (
        filled(view, device=device, storage=storage, **settings),
        filled(view, **settings),
    )
    # Hindsight refuses Absorbing, and Transitions with priorities cannot gain it later.
    for transforms in TRANSFORMS[: -1 if isinstance(view, gr.Hindsight | gr.Transitions) else None]:
        with watch() as seen:
            batch = buffer.sample(16, transforms=transforms)
        assert_no_waits(seen, device)
        assert_same(batch, on_cpu.sample(16, transforms=transforms), device)
        buffer.update_priorities(batch.key, batch.step + 1)
        on_cpu.update_priorities(batch.key.cpu(), batch.step.cpu() + 1)


@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_way_of_reading(device, storage, dtype):
    def batches(buffer):
        mix = gr.Mix([buffer, buffer], seed=0)
        keys = buffer.sample(5).key
        absorbing = buffer.sample(64, transforms=TRANSFORMS[-1])
        assert absorbing.absorbing.any()
        return absorbing, buffer.get(keys), buffer.get(keys[:0]), mix.sample(7), *buffer.batches(30)

    ours = batches(filled(device=device, storage=storage, dtype=dtype))
    for batch, expected in zip(ours, batches(filled(dtype=dtype)), strict=True):
        assert_same(batch, expected, device)


def test_the_batches_of_shards_are_joined_before_one_upload(device):
    def joined(place):
        draws = {at: ShardBatch(pack_batch(states().sample(3)), np.full(3, 0.05)) for at in (0, 1)}
        request = Request(6, VIEWS[0], True, True, None, place, 0.4, np.random.default_rng(0))
        return _joined(request, dict.fromkeys(draws, ShardSize(20, 20.0, False)), draws, 2)

    with watch() as seen:
        batch = joined(device)
    assert len(seen.uploads) <= 1
    assert_no_waits(seen, device)
    assert_same(batch, joined(torch.device("cpu")), device)


def test_hindsight_that_is_not_the_own_view_reads_goals_back_once(device):
    buffer = filled(device=device, storage="device")
    with watch() as seen:
        batch = buffer.sample(16, VIEWS[-1])
    assert len(set(seen.waits) - set(seen.uploads)) <= 1
    assert_same(batch, filled().sample(16, VIEWS[-1]), device)


def test_device_storage_on_the_cpu_draws_the_same_noise():
    batches = (
        filled(storage=kind).sample(8, transforms=[gr.Dequantize()]) for kind in ("device", "ram")
    )
    assert_same(*batches, torch.device("cpu"))


@pytest.mark.parametrize(
    ("dtype", "storage", "uploads"),
    [(np.float32, "ram", 1), (np.uint8, "ram", 2), (np.uint8, "device", 3)],
)
def test_a_batch_takes_few_uploads(dtype, storage, uploads):
    with pretend() as device:
        transforms = [gr.Stack(2), gr.Scale()] if dtype == np.uint8 else []
        buffer = states(dtype, device=device, storage=storage, transforms=transforms)
        with watch() as seen:
            buffer.sample(8)
    assert len(seen.uploads) == uploads


@pytest.mark.parametrize("storage", ["ram", "device"])
def test_fields_are_independent_tensors(device, storage):
    batch = states(device=device, storage=storage).sample(8)
    weight = torch.ones(1, device=device, requires_grad=True)
    loss = (batch.obs * weight).sum() + (batch.reward * weight).sum()
    batch.next_obs.zero_()
    batch.discount.zero_()
    [gradient] = torch.autograd.grad(loss, weight)
    assert gradient.item() == 2 * batch.step.sum().item()
    assert batch.reward.untyped_storage().nbytes() == 8 * 4
    torch.save(batch.as_dict(), io.BytesIO())


def test_tensors_and_lists_of_them_are_taken_from_any_device(device):
    buffer = gr.ReplayBuffer(10, priority=gr.Prioritized(alpha=1, eps=0), seed=0)
    obs = torch.arange(8.0, device=device).reshape(4, 2).requires_grad_()
    actions, flags = torch.arange(3, device=device), torch.arange(2, device=device).bool()
    extras = {"value": list(obs[:3, 0].bfloat16())}
    buffer.add_episode(
        list(obs), list(actions), list(obs[:3, 1]), terminated=flags[1], extras=extras
    )
    reward, extras = obs[2, 1].detach(), {"value": obs[3, 0]}
    buffer.add(list(obs[0]), actions[2], reward, obs[1], flags[0], flags[1], extras=extras)
    assert buffer["obs"].tolist() == [[0, 1], [2, 3], [4, 5], [0, 1]]
    assert buffer["reward"].tolist() == [1, 3, 5, 5]
    assert buffer["truncated"].tolist() == [False, False, False, True]
    assert buffer["value"].tolist() == [0, 2, 4, 6]

    for index in (actions[1:], list(actions[1:]), torch.tensor([0, 1, 1, 0], device=device).bool()):
        assert buffer[index]["reward"].tolist() == [3, 5]
    assert buffer[actions[1]]["obs"].tolist() == [2, 3]
    assert buffer.dataset()[actions[1]]["reward"] == 3

    keys = torch.tensor(buffer["key"], device=device)
    buffer.update(list(keys[:2]), {"value": list(obs[:2, 1])})
    assert buffer["value"].tolist() == [1, 3, 4, 6]
    buffer.update_priorities(keys, list(obs[:, 0] == 2))
    assert set(buffer.sample(20).reward.tolist()) == {3}
    with pytest.raises(gr.InvalidInput, match="array of numbers"):
        buffer.update_priorities(keys[:2], [obs[0], obs[0, 0]])


@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize("dtype", [None, "float64", "float32", "bfloat16"])
def test_float64_is_stored_exactly_and_rounded_only_for_mps(device, storage, dtype):
    buffer = states(np.float64, device=device, storage=storage, dtype=dtype)
    is_rounded = device.type == "mps" and dtype in (None, "float64")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batch = buffer.get(buffer["key"])
    assert any("has no float64" in str(one.message) for one in caught) == is_rounded
    wanted = torch.float32 if is_rounded else getattr(torch, dtype or "float64")
    exact = torch.arange(20, dtype=torch.float64)[:, None] + 2.0**-40
    torch.testing.assert_close(batch.obs.cpu(), exact.to(wanted), rtol=0, atol=0)
    assert buffer["obs"].tolist() == exact.tolist()


@pytest.mark.parametrize(("lanes", "length"), [(1, 200), (1, 20), (1, 1), (64, 20)])
def test_device_storage_does_not_copy_itself_when_nearly_full(lanes, length, monkeypatch):
    capacity, peaks, empty = 20_000, [], DeviceColumn._empty

    def measured(column, shape, dtype):
        peaks.append(sum(map(len, column._parts)) + shape[0])
        return empty(column, shape, dtype)

    monkeypatch.setattr(DeviceColumn, "_empty", measured)
    buffer, source = gr.ReplayBuffer(capacity, storage="device", seed=0), gr.ReplayBuffer(None)
    for number in range(200 // length):
        obs = np.arange(length + 1) + 1000 * number
        source.add_episode(obs, obs[:-1], obs[:-1], terminated=True)
    rows = next(core_of(source).store.export())
    core_of(buffer).adopt(core_of(source).store.layout)
    for turn in range(capacity // 200 * 3 // 2):
        rows.records["lane"] = turn % lanes
        core_of(buffer).store.append(rows)
    # A row for each step and final observation. A lane adds its history, about a block that is
    # partly used, and two that are reserved ahead.
    assert max(peaks) <= 1.3 * (capacity + capacity // length + 224 * lanes)
    batch = buffer.sample(2000).numpy()
    np.testing.assert_equal([batch.obs, batch.action, batch.next_obs - 1], [batch.reward] * 3)


def test_rows_beyond_the_first_tensor_are_read_without_waiting(device):
    buffer = gr.ReplayBuffer(2000, device=device, storage="device", seed=0)
    for t in range(2000):
        buffer.add([t], t, t, [t + 1], True, False)
    assert len(buffer) == 2000
    assert len(core_of(buffer).store.columns["obs"]._parts) > 1
    with watch() as seen:
        batch = buffer.sample(500, gr.Sequences(2, boundary="pad"))
    assert_no_waits(seen, device)
    batch = batch.numpy()
    np.testing.assert_equal([batch.obs[..., 0], batch.action], [batch.reward] * 2)


@pytest.mark.parametrize("storage", ["ram", "device"])
def test_a_stream_gives_the_cpus_batches(device, storage):
    buffer, on_cpu = states(device=device, storage=storage), states()
    with watch() as seen, buffer.stream(4) as batches:
        ours = [next(batches) for _ in range(3)]
    for batch in ours:
        assert_same(batch, on_cpu.sample(4), device)
    if device.type == "mps":
        assert seen.threads <= {threading.current_thread().name}


def test_a_stream_follows_the_callers_device_and_cuda_stream():
    with pretend():
        buffer = states(device="auto")
        torch.cuda.set_device(1)
        first, second = torch.cuda.Stream(), torch.cuda.Stream()
        with buffer.stream(4) as batches:
            with watch() as seen, torch.cuda.stream(first):
                assert next(batches).obs.device == torch.device("cuda:1")
            assert seen.streams == {first}
            with torch.cuda.stream(second):
                batch = next(batches)  # It was prefetched on the first.
        assert (first.waited_for, second.waited_for) == ([], [first])
        assert batch.obs.recorded_streams == batch.key.recorded_streams == [second]


def test_device_storage_orders_a_read_after_a_write_on_another_stream():
    with pretend() as device:
        buffer, side = states(device=device, storage="device"), torch.cuda.Stream()
        with torch.cuda.stream(side):
            buffer.sample(4)
        assert set(side.waited_for) == {torch.cuda.current_stream()}


def test_the_flush_timer_leaves_mps_alone_and_still_flushes(tmp_path):
    with pretend("mps") as device, watch() as seen:
        with gr.ReplayBuffer(10, device=device, storage="device", path=tmp_path) as buffer:
            for t in range(3):
                buffer.add([t], 0, 0.0, [t + 1], False, False)
            timer = threading.Thread(target=core_of(buffer).stream._timed_flush, args=(1,))
            timer.start()
            timer.join()
            assert gr.load(tmp_path)["obs"].tolist() == [[0], [1], [2]]
        assert seen.threads == {threading.current_thread().name}


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_loader_workers_stay_on_the_host(device):
    def first_batch(buffer):
        assert buffer.dataset()[0]["obs"].device == device
        loader = DataLoader(buffer.dataset(), 20, num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        try:
            return next(batches)
        finally:
            list(batches)  # This ends the worker, which otherwise takes seconds after an error.

    items = first_batch(states(np.uint8, device=device))
    assert items["obs"].device.type == "cpu"
    assert items["obs"].ravel().tolist() == list(range(20))
    with pytest.raises(gr.InvalidInput, match="num_workers=0"):
        first_batch(states(device=device, storage="device"))


def test_stable_baselines3_stores_on_its_device(device):
    pytest.importorskip("stable_baselines3")
    from gymnasium import spaces
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    from gymreplay.sb3 import ReplayBuffer

    envs = VecNormalize(make_vec_env("CartPole-v1"), clip_obs=1000, clip_reward=1000)
    buffer = ReplayBuffer(9, envs.observation_space, spaces.Discrete(2), device, storage="device")
    for t in range(5):
        buffer.add(np.full((1, 4), t), np.full((1, 4), t + 1), [0], [t], [False], [{}])
    for one in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert one.buffer.device.type == device.type
        for samples in (one.sample(8), one.sample(8, envs)):
            assert samples.observations.device.type == device.type
            assert torch.allclose(samples.observations[:, :1], samples.rewards)
