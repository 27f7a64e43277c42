"""Which leaves RandomShift moves, and along which axes."""

import itertools

import numpy as np
import pytest

import gymreplay as gr

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def counting(shape, dtype):
    return (np.arange(np.prod(shape)) % 251).astype(dtype).reshape(shape)


def sampled(obs, *transforms):
    buffer = gr.ReplayBuffer(10, transforms=transforms, seed=0)
    buffer.add(obs, 0, 0.0, obs, True, False)
    return buffer.sample(30).numpy().obs


def moves(batch):
    return bool((batch != batch[0]).any())


@pytest.mark.parametrize("axis", ["first", "last", "channels"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_stacked_state_stays_while_the_image_moves(axis, dtype):
    obs = {"image": counting((3, 20, 20), np.uint8), "state": counting((10,), dtype)}
    batch = sampled(obs, gr.Stack(10, axis=axis), gr.Scale(keys="image"), gr.RandomShift(4))
    assert moves(batch["image"])
    assert not moves(batch["state"])


@pytest.mark.parametrize(
    ("shape", "dtype", "is_image"),
    [
        ((4, 17), np.float32, False),
        ((4, 4), np.float32, False),
        ((17, 4), np.float64, False),
        ((50, 48), np.float32, False),
        ((4, 128), np.uint8, False),
        ((4, 5, 9), np.float32, False),
        ((64, 64), np.float32, True),
        ((1, 48, 64), np.float32, True),
        ((48, 64), np.uint16, True),
        ((7, 7, 3), np.uint8, True),
        ((10, 10, 4), bool, True),
    ],
)
def test_stacks_of_vectors_that_the_env_made_are_no_images(shape, dtype, is_image):
    obs = {"camera": counting((20, 20, 3), np.uint8), "other": counting(shape, dtype)}
    assert moves(sampled(obs, gr.RandomShift(2))["other"]) == is_image
    assert moves(sampled(obs, gr.RandomShift(2, keys="other"))["other"])


def test_without_a_clear_image_it_warns():
    with pytest.warns(UserWarning, match="no effect"):
        assert not moves(sampled(counting((9,), np.float32), gr.Stack(2), gr.RandomShift(2)))
    with pytest.warns(UserWarning, match="no clear image"):
        assert moves(sampled(counting((4, 9), np.float32), gr.RandomShift(2)))
    assert moves(sampled(counting((4, 9), np.float32), gr.RandomShift(2, channels_last=False)))


@pytest.mark.parametrize("axis", ["first", "last", "channels"])
@pytest.mark.parametrize(("shape", "height_axis"), [((6, 7), 0), ((6, 7, 3), 0), ((3, 6, 7), 1)])
@pytest.mark.parametrize("size", [4, 20])
def test_every_frame_of_a_stack_moves_along_its_own_height_and_width(
    axis, shape, height_axis, size
):
    frame = counting(shape, np.uint8)
    expected = set()
    for down, across in itertools.product((-1, 0, 1), repeat=2):
        moved = frame.take(np.arange(6) + down, height_axis, mode="clip")
        moved = moved.take(np.arange(7) + across, height_axis + 1, mode="clip")
        expected.add(np.stack([moved] * size, -1 if axis == "last" else 0).tobytes())
    seen = {each.tobytes() for each in sampled(frame, gr.Stack(size, axis=axis), gr.RandomShift(1))}
    assert len(seen) > 4
    assert seen <= expected
