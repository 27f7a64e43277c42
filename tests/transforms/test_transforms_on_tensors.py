"""Bound transforms on tensors: the host's results, with no wait for the device, also compiled."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.pretend_device import watch

import gymreplay as gr
from gymreplay._store.layout import Tree
from gymreplay._transforms import Levels
from gymreplay._transforms.chain import bind
from gymreplay._transforms.stack import join_frames

# More than two runs of noise, and an odd number of pixels.
PIXELS = np.random.default_rng(0).integers(256, size=(3, 3, 1001), dtype=np.uint8)
IMAGES = np.arange(6 * 2 * 5 * 4).reshape(3, 2, 2, 5, 4)
SHIFTS = np.array([[[0, 0], [2, -2]], [[-1, 0], [0, 1]], [[-2, 2], [1, 1]]])
SEED = 2**63 - 12345
POINTWISE = [gr.Scale(), gr.Dequantize(5), gr.Dequantize(8), Levels(-1, 3), gr.Absorbing()]


def bound_to(transform, values, batch_axes=2):
    space = spaces.Box(0, 255, values.shape[batch_axes:], values.dtype)
    [bound] = bind(Tree("obs", space), [transform])
    return bound


def shifted_by_hand():
    padded = np.pad(IMAGES, [(0, 0)] * 3 + [(2, 2)] * 2, "edge")
    crops = zip(padded.reshape(6, 2, 9, 8), SHIFTS.reshape(6, 2) + 2, strict=True)
    return np.reshape([image[:, y : y + 5, x : x + 4] for image, (y, x) in crops], IMAGES.shape)


@pytest.mark.parametrize("transform", POINTWISE, ids=repr)
def test_a_tensor_gets_the_bits_that_an_array_does(device, transform):
    bound = bound_to(transform, PIXELS)
    pixels, seed = torch.tensor(PIXELS, device=device), torch.tensor(SEED, device=device)
    assert bound.apply(pixels[:0], 1).shape[:2] == (0, 3)
    with watch() as seen:
        results = bound.apply(pixels, seed), bound.apply(pixels, SEED)
    assert seen.waits == seen.uploads == []
    for result in results:
        np.testing.assert_array_equal(result.cpu(), bound.apply(PIXELS, SEED), strict=True)


def test_float64_levels_are_float32_on_mps(device):
    bound = bound_to(Levels(0, 255, "float64"), PIXELS)
    result = bound.apply(torch.tensor(PIXELS, device=device))
    assert result.dtype == (torch.float32 if device.type == "mps" else torch.float64)
    np.testing.assert_allclose(result.cpu(), PIXELS, rtol=1e-15)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_shifts_on_the_device(device, dtype):
    images = IMAGES.astype(dtype)
    bound = bound_to(gr.RandomShift(2, channels_last=False), images)
    arguments = torch.tensor(images, device=device), torch.tensor(SHIFTS, device=device)
    with watch() as seen:
        result = bound.shift(*arguments)
    assert seen.waits == seen.uploads == []
    np.testing.assert_array_equal(result.cpu(), shifted_by_hand().astype(dtype), strict=True)


def test_calling_random_shift_draws_as_on_the_host(device):
    images = torch.tensor(IMAGES[:, 0])
    moved, shift = images.to(device), gr.RandomShift(2, channels_last=False)
    torch.manual_seed(0)
    with watch() as seen:
        result = shift(moved)
    assert not seen.waits or device.type == "mps"
    torch.manual_seed(0)
    assert torch.equal(result.cpu(), shift(images))


def test_all_compile_as_one_graph():
    pointwise = [bound_to(transform, PIXELS) for transform in POINTWISE]
    shift = bound_to(gr.RandomShift(2, channels_last=False), IMAGES.astype(np.uint8))
    stacks = [gr.Stack(2, axis=axis) for axis in ("first", "last", "channels")]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(pixels, seed, images, shifts):
        return (
            *(bound.apply(pixels, seed) for bound in pointwise),
            shift.shift(images, shifts),
            *(join_frames(stack, images, 1) for stack in stacks),
        )

    for seed in (SEED, 7):
        expected = [bound.apply(PIXELS, seed) for bound in pointwise]
        expected += (
            shifted_by_hand(),
            IMAGES,
            np.moveaxis(IMAGES, 1, -1),
            IMAGES.reshape(3, 4, 5, 4),
        )
        results = run(*map(torch.tensor, (PIXELS, seed, IMAGES, SHIFTS)))
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
