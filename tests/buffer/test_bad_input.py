"""Each mistake gets one error that names its cause, and the buffer stays as it was."""

import numpy as np
import pytest
import torch
from support.counter_steps import add_counter, counter, everything, numbers

import gymreplay as gr


def obs(t, **changes):
    return {"position": np.float32([t, t]), "lives": np.uint8(3)} | changes


def good_step(t):
    return {
        "obs": obs(t),
        "action": 1,
        "reward": 1.0,
        "next_obs": obs(t + 1),
        "terminated": False,
        "truncated": False,
        "extras": {"state": np.float32([t, t, t])},
    }


def episode_obs(rows):
    return {"position": np.zeros((rows, 2), np.float32), "lives": np.zeros(rows, np.uint8)}


def good_episode():
    return {
        "obs": episode_obs(3),
        "action": np.array([1, 1]),
        "reward": np.ones(2),
        "terminated": True,
    }


def full_buffer():
    """Full and in mid-episode, so that a half-done write would evict a step or leave a gap."""
    buffer = gr.ReplayBuffer(3, gr.Transitions(n_step=2))
    for t in range(4):
        buffer.add(**good_step(t))
    return buffer


def contents(buffer):
    stats = buffer.stats
    counts = (stats.steps, stats.episodes, stats.total_steps, stats.total_episodes)
    return [buffer[i] for i in range(len(buffer))], counts, everything(buffer).discount


def assert_refused(call, names):
    buffer, untouched = full_buffer(), full_buffer()
    with pytest.raises(gr.InvalidInput, match=names):
        call(buffer)
    np.testing.assert_equal(contents(buffer), contents(untouched))
    for each in (buffer, untouched):
        each.add(**good_step(4))
    np.testing.assert_equal(contents(buffer), contents(untouched))


BAD_STEPS = [
    ({"obs": obs(4, position=np.zeros(3, np.float32))}, "position"),
    ({"next_obs": obs(5, position=np.zeros(1, np.float32))}, "position"),
    ({"next_obs": obs(5, position=np.zeros((1, 2), np.float32))}, "position"),
    ({"next_obs": obs(5, position=5.0)}, "position"),
    ({"next_obs": obs(5, position=[1.0, [2.0]])}, "position"),
    ({"next_obs": obs(5, position=np.array([1e300, 0]))}, "position"),
    ({"next_obs": obs(5, position=np.array([1j, 0]))}, "position"),
    ({"next_obs": obs(5, lives=256)}, "lives"),
    ({"next_obs": obs(5, lives=np.int64(-1))}, "lives"),
    ({"next_obs": obs(5, lives=2.5)}, "lives"),
    ({"next_obs": obs(5, lives=np.nan)}, "lives"),
    ({"next_obs": obs(5, lives=None)}, "lives"),
    ({"obs": obs(50), "next_obs": obs(5, lives=256)}, "lives"),
    ({"next_obs": {"position": np.float32([5, 5])}}, "lives"),
    ({"next_obs": obs(5, ammo=1)}, "ammo"),
    ({"next_obs": np.float32([5, 5])}, "obs"),
    ({"action": 0.5}, "action"),
    ({"action": 2**70}, "action"),
    ({"action": np.array([1, 2])}, "action"),
    ({"action": "1"}, "action"),
    ({"action": None}, "action"),
    ({"reward": np.ones(2)}, "reward"),
    ({"reward": "high"}, "reward"),
    ({"reward": None}, "reward"),
    ({"terminated": np.array([True, False])}, "terminated"),
    ({"truncated": {"lives": 3}}, "truncated"),
    ({"extras": {"fresh": 1.0, "state": np.zeros(4, np.float32)}}, "state"),
    ({"extras": {"fresh": object()}}, "fresh"),
    ({"extras": {"weight": np.ones(2)}}, "weight"),
    ({"extras": [1.0]}, "extras"),
    ({"step": -1}, "step"),
    ({"step": 1.5}, "step"),
    ({"step": 2**70}, "step"),
    ({"lane": -1}, "lane"),
    ({"lane": 0.5}, "lane"),
    ({"lane": 1, "action": 0.5}, "action"),
]


@pytest.mark.parametrize(("changes", "names"), BAD_STEPS)
def test_a_bad_step(changes, names):
    assert_refused(lambda buffer: buffer.add(**good_step(4) | changes), names)


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ({"obs": episode_obs(2)}, "obs"),
        ({"obs": episode_obs(3) | {"lives": np.array([1, 1, 300])}}, "lives"),
        ({"obs": episode_obs(3) | {"position": np.zeros((3, 1))}}, "position"),
        ({"action": np.array([1, 1, 1])}, "action"),
        ({"action": np.array([1, 1.5])}, "action"),
        ({"reward": np.ones((2, 2))}, "reward"),
        ({"reward": 1.0}, "reward"),
        ({"terminated": np.array([False, True])}, "terminated"),
        ({"extras": {"fresh": np.ones(3)}}, "fresh"),
        ({"extras": {"fresh": np.ones(2), "state": np.ones((2, 4))}}, "state"),
    ],
)
def test_a_bad_episode(changes, names):
    assert_refused(lambda buffer: buffer.add_episode(**good_episode() | changes), names)


@pytest.mark.parametrize(
    ("extras", "names"),
    [
        ({"state": np.ones((2, 3))}, "state"),
        ({"state": np.ones((3, 4))}, "state"),
        ({"state": np.ones((3, 3)), "fresh": np.ones(2)}, "fresh"),
        ({"fresh": np.ones(3), "state": np.ones((3, 4))}, "state"),
    ],
)
def test_a_bad_update(extras, names):
    assert_refused(lambda buffer: buffer.update(buffer["key"], extras), names)


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ({name: obs(0, position=np.zeros(5, np.float32)) for name in ("obs", "next_obs")}, "obs"),
        ({"action": np.zeros(2)}, "action"),
        ({"extras": {"state": np.zeros(9)}}, "state"),
    ],
)
def test_extending_from_a_buffer_that_does_not_fit(changes, names):
    other = gr.ReplayBuffer(10)
    other.add(**good_step(0) | changes)
    assert_refused(lambda buffer: buffer.extend(other), names)


BAD_READS = [
    (lambda buffer: buffer.sample(-1), "-1"),
    (lambda buffer: buffer.sample(2.5), "2.5"),
    (lambda buffer: list(buffer.batches(0)), "0"),
    (lambda buffer: buffer.sample(1, "episodes"), "view"),
    (lambda buffer: buffer.sample(1, gr.Transitions), "view"),
    (lambda buffer: buffer.sample(1, gr.Unrolls(2, 2)), "policy"),
    (lambda buffer: buffer.sample(1, gr.Unrolls(2, 2, policy="state", value="v_hat")), "v_hat"),
    (lambda buffer: buffer.sample(1, gr.Unrolls(2, 2, policy="state", value="state")), "state"),
    (lambda buffer: buffer.sample(1, transforms=[gr.Scale(keys=["pixels"])]), "pixels"),
    (lambda buffer: buffer.sample(1, transforms=[gr.Scale(keys=["position"])]), "position"),
    (lambda buffer: buffer.sample(1, transforms=[gr.RandomShift(2)]), "RandomShift"),
    (lambda buffer: buffer.sample(1, transforms=[abs]), "transform"),
    (lambda buffer: buffer.get([-1]), "key"),
    (lambda buffer: buffer.get([2**62]), "key"),
    (lambda buffer: buffer.get(buffer["key"] + 0.5), "key"),
    (lambda buffer: buffer.get(buffer["key"], gr.Sequences(2)), "key"),
    (lambda buffer: buffer.get(buffer["key"], gr.Episodes()), "key"),
]


@pytest.mark.parametrize(("call", "names"), BAD_READS)
def test_a_bad_read(call, names):
    assert_refused(call, names)


def test_a_stale_key_never_fetches_the_step_that_took_its_place():
    buffer = gr.ReplayBuffer(64)
    add_counter(buffer, 1, 64)
    stale = buffer["key"]
    add_counter(buffer, 1, 192, start=64)
    for key in stale:
        with pytest.raises(gr.InvalidInput, match="key"):
            buffer.get([key])


def test_an_unknown_column():
    with pytest.raises((KeyError, gr.InvalidInput), match="rewards"):
        full_buffer()["rewards"]


def test_a_refused_first_step_fixes_no_shapes():
    buffer = gr.ReplayBuffer(10)
    with pytest.raises(gr.InvalidInput, match="obs"):
        buffer.add(np.zeros(3), 0, 1.0, np.zeros(4), False, False, extras={"state": np.zeros(2)})
    add_counter(buffer, 1, 1, extras=lambda now: {"state": np.zeros(5)})
    assert numbers(everything(buffer).obs) == [100]


def test_values_that_fit_are_taken_in_any_form():
    buffer = full_buffer()
    next_obs = {"lives": 255.0, "position": torch.tensor([0.1, 2], dtype=torch.float64)}
    with pytest.warns(UserWarning, match="position"):
        buffer.add(obs(4), torch.tensor(2), np.float32(0.5), next_obs, np.True_, 0)
    step = buffer[-1]
    np.testing.assert_array_equal(step["next_obs"]["position"], np.float32([0.1, 2]), strict=True)
    assert (step["next_obs"]["lives"], step["action"], step["reward"]) == (255, 2, 0.5)
    assert (step["terminated"], step["truncated"]) == (True, False)


def test_a_nan_that_carries_on_is_no_gap():
    buffer = gr.ReplayBuffer(10, gr.Sequences(2))
    buffer.add(counter(0), 0, 0.0, counter(np.nan), False, False)
    buffer.add(counter(np.nan), 0, 0.0, counter(2), False, False)
    assert buffer.count() == 1


@pytest.mark.parametrize("view", [gr.Transitions(), gr.Sequences(2), gr.Episodes()], ids=repr)
def test_an_empty_buffer(view):
    buffer = gr.ReplayBuffer(10, view)
    assert (len(buffer), buffer.count(), buffer.stats.episodes) == (0, 0, 0)
    with pytest.raises(gr.NotEnoughData):
        buffer.sample(1)


def test_too_few_items_to_draw_without_replacement():
    with pytest.raises(gr.NotEnoughData, match="3"):
        full_buffer().sample(4, replace=False)


BAD_SETTINGS = [
    (lambda: gr.ReplayBuffer(0), "capacity"),
    (lambda: gr.ReplayBuffer(1.5), "capacity"),
    (lambda: gr.ReplayBuffer(True), "capacity"),
    (lambda: gr.ReplayBuffer(10, "sequences"), "view"),
    (lambda: gr.ReplayBuffer(10, max_episodes=0), "max_episodes"),
    (lambda: gr.ReplayBuffer(10, dtype="int32"), "dtype"),
    (lambda: gr.ReplayBuffer(10, device="cuda:99"), "cuda:99"),
    (lambda: gr.ReplayBuffer(10, device="gpu"), "gpu"),
    (lambda: gr.ReplayBuffer(10, transforms=[gr.Scale]), "transform"),
    (lambda: gr.Transitions(n_step=0), "n_step"),
    (lambda: gr.Transitions(gamma=1.5), "gamma"),
    (lambda: gr.Transitions(gamma=float("nan")), "gamma"),
    (lambda: gr.Sequences(0), "length"),
    (lambda: gr.Sequences(2.5), "length"),
    (lambda: gr.Sequences(2, boundary="wrap"), "boundary"),
    (lambda: gr.Sequences(2, burn_in=-1), "burn_in"),
    (lambda: gr.Sequences(2, stride=0), "stride"),
    (lambda: gr.Sequences(2, align="reward"), "align"),
    (lambda: gr.Sequences(2, align="arrival", next_obs=True), "next_obs"),
    (lambda: gr.Episodes(0), "max_length"),
    (lambda: gr.Unrolls(-1, 1), "unroll"),
    (lambda: gr.Unrolls(1, 0), "n_step"),
    (lambda: gr.Unrolls(1, 1, by="lane"), "by"),
    (lambda: gr.Stack(0), "size"),
    (lambda: gr.Stack(2, axis="middle"), "axis"),
    (lambda: gr.Stack(2, padding="edge"), "padding"),
    (lambda: gr.Dequantize(0), "bits"),
    (lambda: gr.Dequantize(9), "bits"),
    (lambda: gr.RandomShift(-1), "pad"),
    (lambda: gr.ClipReward(1, -1), "high"),
]


@pytest.mark.parametrize(("make", "names"), BAD_SETTINGS, ids=[names for _, names in BAD_SETTINGS])
def test_a_bad_setting(make, names):
    with pytest.raises(gr.InvalidInput, match=names):
        make()
