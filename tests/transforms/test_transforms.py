"""What each transform and the `dtype` argument do to a batch."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare, kstest
from support.counter_steps import add_counter, everything

import gymreplay as gr

ALL_BYTES = np.arange(256, dtype=np.uint8).reshape(1, 16, 16)
PICTURE = np.arange(1, 2 * 6 * 7 + 1, dtype=np.uint8).reshape(2, 6, 7)


def still(obs, *transforms, steps=3, action=0, **arguments):
    """A buffer with one episode, all of whose observations are `obs`."""
    buffer = gr.ReplayBuffer(10, transforms=transforms, seed=0, **arguments)
    extras = {"policy": np.array([0.5, 0.5]), "value": 1 + 2**-20}
    for t in range(steps):
        buffer.add(obs, action, 1 + 2**-20, obs, t == steps - 1, False, extras=extras)
    return buffer


def noise_of(obs, bits):
    return (obs.astype(np.float64) + 0.5) * 2**bits - ALL_BYTES // 2 ** (8 - bits)


@pytest.mark.parametrize("bits", range(1, 9))
def test_dequantize_gives_the_level_plus_uniform_noise(bits):
    obs = still(ALL_BYTES, gr.Dequantize(bits)).sample(2000).numpy().obs
    assert obs.dtype == np.float32
    assert -0.5 <= obs.min() < obs.max() < 0.5
    noise = noise_of(obs, bits)
    assert 0 <= noise.min() < noise.max() < 1
    assert kstest(noise[:100].ravel(), "uniform").pvalue > 1e-3


def test_dequantize_noise_is_fresh_everywhere():
    buffer = still(ALL_BYTES, gr.Dequantize(5), steps=1)
    first, second = (buffer.sample(200).numpy() for _ in range(2))
    noise = noise_of(first.obs, 5)
    others = {
        "next batch": noise_of(second.obs, 5),
        "next_obs": noise_of(first.next_obs, 5),
        "next item": np.roll(noise, 1, axis=0),
        **{f"{far} pixels on": np.roll(noise, far) for far in (1, 2, 4, 16)},
    }
    for name, other in others.items():
        assert abs(np.corrcoef(noise.ravel(), other.ravel())[0, 1]) < 0.02, name


def test_two_images_get_different_noise():
    obs = still({"left": ALL_BYTES, "right": ALL_BYTES}, gr.Dequantize(5)).sample(4).obs
    assert (obs["left"] == obs["right"]).float().mean() < 0.01


def test_scale_maps_bytes_onto_the_unit_interval():
    obs = still(ALL_BYTES, gr.Scale()).sample(1).numpy().obs[0]
    assert (obs.dtype, obs.min(), obs.max()) == (np.float32, 0, 1)
    np.testing.assert_allclose(obs, ALL_BYTES / 255, rtol=2e-7)


@pytest.mark.parametrize("transform", [gr.Dequantize(5), gr.Scale(), gr.RandomShift(2)], ids=repr)
def test_padding_is_zeros_after_the_transforms(transform):
    buffer = still(np.full((1, 6, 6), 255, np.uint8), transform, gr.Stack(2))
    padded = everything(buffer, gr.Sequences(3, boundary="pad", burn_in=1, next_obs=True))
    for obs in (padded.obs, padded.next_obs):
        assert obs[padded.mask].all()
        assert not obs[~padded.mask].any()
    episode = everything(buffer, gr.Episodes(5))
    assert episode.obs[0, :4].all()
    assert not episode.obs[0, 4:].any()


def shift_of(shifted, pad):
    """The one offset at which every picture in `shifted` was cut from the edge-padded PICTURE."""
    padded = np.pad(PICTURE, [(0, 0), (pad, pad), (pad, pad)], mode="edge")
    pictures = shifted.reshape(-1, *PICTURE.shape)
    (offset,) = [
        (down, right)
        for down in range(2 * pad + 1)
        for right in range(2 * pad + 1)
        if (pictures == padded[:, down : down + 6, right : right + 7]).all()
    ]
    return offset


def test_random_shift_is_uniform_and_independent_for_next_obs():
    batch = still(PICTURE, gr.RandomShift(1)).sample(2000).numpy()
    assert batch.obs.dtype == np.uint8
    pairs = zip(batch.obs, batch.next_obs, strict=True)
    counts = Counter((shift_of(obs, 1), shift_of(next_obs, 1)) for obs, next_obs in pairs)
    assert len(counts) == 9 * 9
    assert chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("axis", ["first", "last", "channels"])
@pytest.mark.parametrize(
    "view",
    [
        gr.Transitions(),
        gr.Sequences(3),
        gr.Sequences(3, time_major=True),
        gr.Episodes(),
        gr.Episodes(time_major=True),
    ],
    ids=repr,
)
def test_one_shift_serves_a_whole_stack_and_sequence(view, axis):
    obs = still(PICTURE, gr.Stack(3, axis=axis), gr.RandomShift(2)).sample(40, view).numpy().obs
    if getattr(view, "time_major", False):
        obs = obs.swapaxes(0, 1)
    if axis == "last":
        obs = np.moveaxis(obs, -1, -4)
    assert len({shift_of(item, 2) for item in obs}) > 10


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_random_shift_is_callable_on_a_tensor(dtype):
    pictures = torch.from_numpy(PICTURE).to(dtype).repeat(60, 1, 1, 1)
    shifted = gr.RandomShift(2)(pictures)
    assert (shifted.shape, shifted.dtype) == (pictures.shape, dtype)
    assert len({shift_of(picture, 2) for picture in shifted.numpy()}) > 10
    assert (pictures.numpy() == PICTURE).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda keys: gr.Stack(2, keys=keys),
        lambda keys: gr.Dequantize(5, keys=keys),
        lambda keys: gr.Scale(keys=keys),
        lambda keys: gr.RandomShift(2, keys=keys),
    ],
)
def test_keys_choose_the_leaves(make):
    obs = still({"left": PICTURE, "right": PICTURE}, make(["left"])).sample(20).numpy().obs
    untouched = np.stack([PICTURE] * 20)
    np.testing.assert_array_equal(obs["right"], untouched, strict=True)
    assert not np.array_equal(obs["left"], untouched)


def test_clipping_comes_before_the_sum_and_scores_stay_true():
    buffer = gr.ReplayBuffer(10, gr.Transitions(3, 0.5), transforms=[gr.ClipReward(-1, 1)])
    add_counter(buffer, 1, 3, "terminated", rewards=[400, 0.5, -1000])
    assert everything(buffer).reward.tolist() == [1 + 0.25 - 0.25, 0.5 - 0.5, -1]
    assert buffer["reward"].tolist() == [400, 0.5, -1000]
    assert buffer.stats.mean_return == -599.5


def test_transforms_given_to_sample_replace_the_constructors_for_one_call():
    buffer = still(PICTURE, gr.Scale(), gr.ClipReward(0, 0.5))
    plain = buffer.sample(1, transforms=()).numpy()
    np.testing.assert_array_equal(plain.obs[0], PICTURE, strict=True)
    assert plain.reward[0] > 1
    assert buffer.sample(1, transforms=[gr.Stack(2)]).obs.shape == (1, 2, *PICTURE.shape)
    assert buffer.sample(1).reward.tolist() == [0.5]
    assert buffer.sample(1).obs.dtype == torch.float32


@pytest.mark.parametrize(
    ("dtype", "floats", "sums"),
    [
        ("float32", torch.float32, torch.float32),
        ("float64", torch.float64, torch.float64),
        ("float16", torch.float16, torch.float32),
        ("bfloat16", torch.bfloat16, torch.float32),
        (torch.float16, torch.float16, torch.float32),
    ],
)
def test_dtype_casts_the_floats_and_nothing_else(dtype, floats, sums):
    obs = {"state": np.array([1 + 2**-40]), "count": np.int16(3), "a": PICTURE, "b": PICTURE}
    buffer = still(obs, gr.Scale(keys=["a"]), action=np.float32([0.5]), dtype=dtype)
    batch = buffer.sample(2)
    for seen in (batch.obs, batch.next_obs):
        assert seen["state"].dtype == seen["a"].dtype == batch.action.dtype == floats
        assert (seen["count"].dtype, seen["b"].dtype) == (torch.int16, torch.uint8)
    assert batch.reward.dtype == batch.discount.dtype == batch.weight.dtype == sums
    assert batch.reward.tolist() == [1 + 2**-20] * 2
    assert batch.terminated.dtype == batch.truncated.dtype == batch.absorbing.dtype == torch.bool
    assert batch.key.dtype == torch.int64
    assert buffer[0]["obs"]["state"][0] == 1 + 2**-40
    unrolls = still(obs, dtype=dtype).sample(2, gr.Unrolls(1, 1))
    assert (unrolls.policy.dtype, unrolls.value.dtype, unrolls.reward.dtype) == (floats, sums, sums)


def test_dtype_none_keeps_what_is_stored():
    obs = (np.float16([0.5]), np.float64([1 + 2**-40]))
    batch = still(obs, dtype=None).sample(1)
    assert isinstance(batch.obs, tuple)
    assert [leaf.dtype for leaf in batch.obs] == [torch.float16, torch.float64]
    assert batch.obs[1].item() == 1 + 2**-40
    assert batch.reward.item() == 1 + 2**-20


def test_a_batch_moves_whole():
    batch = still({"picture": PICTURE}).sample(2)
    moved = batch.to("meta")
    for tensor in (moved.obs["picture"], moved.key, moved.extras["value"], moved.present["value"]):
        assert tensor.device.type == "meta"
    assert batch.obs["picture"].device.type == "cpu"
    assert still(PICTURE, device="meta").sample(2).obs.device.type == "meta"
