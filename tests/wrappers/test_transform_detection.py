"""Whatever lies beneath the recorder, replay shows what the agent saw."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TimeLimit, TransformObservation
from support.loop_log import assert_replays, everything, play
from support.wrapper_envs import FLOAT_IMAGE, IMAGE, Counter, Noise

import gymreplay as gr
from gymreplay._buffer.core import core_of
from gymreplay.wrappers import AbsorbingState, BitDepth, FrameStack, Quantize, Record

MIXED = spaces.Dict(camera=IMAGE, depth=FLOAT_IMAGE, joint=spaces.Discrete(5))
SIGNED = spaces.Box(-1.0, 1.0, (4, 4), np.float64)


def recorded(env, **arguments):
    buffer = gr.ReplayBuffer(1000, dtype=None)
    return Record(env, buffer, **arguments), buffer


def found(buffer):
    return " ".join(type(transform).__name__ for transform in core_of(buffer).schema.found)


def hidden(env):
    return TransformObservation(env, lambda obs: obs, None)


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("axis", ["first", "last", "channels"])
def test_a_long_then_a_short_episode(axis, padding):
    env, buffer = recorded(FrameStack(Counter((6, 1), reuse=True), 4, axis=axis, padding=padding))
    assert_replays(buffer, play(env, 7))
    assert found(buffer) == "Stack"
    assert everything(buffer).terminated.sum() == 2


EXACT = {
    "gymnasium": (lambda: FrameStackObservation(Noise(IMAGE), 3), "Stack"),
    "gymnasium zero": (
        lambda: FrameStackObservation(Noise(IMAGE), 3, padding_type="zero"),
        "Stack",
    ),
    "gymnasium dict": (lambda: FrameStackObservation(Noise(MIXED), 2), None),
    "gymnasium discrete": (lambda: FrameStackObservation(Noise(spaces.Discrete(9)), 2), None),
    "custom padding": (
        lambda: FrameStackObservation(Counter(), 3, padding_type=np.ones(1, np.float32)),
        "",
    ),
    "zero outside the space": (
        lambda: FrameStackObservation(Noise(spaces.Box(1, 2, (2,))), 3, padding_type="zero"),
        "",
    ),
    "size one": (lambda: FrameStack(Noise(IMAGE), 1), "Stack"),
    "size one last": (lambda: FrameStack(Noise(IMAGE), 1, axis="last"), "Stack"),
    "scalars": (lambda: FrameStack(Noise(spaces.Box(0, 1, ())), 3), "Stack"),
    "one key": (lambda: FrameStack(Noise(MIXED), 2, keys="camera"), "Stack"),
    "through harmless wrappers": (
        lambda: gym.wrappers.ClipReward(TimeLimit(FrameStack(Noise(IMAGE)), 3), 0, 1),
        "Stack",
    ),
    "changed above": (lambda: gym.wrappers.FlattenObservation(FrameStack(Noise(IMAGE))), ""),
    "repeated above": (lambda: gym.wrappers.RepeatAction(FrameStack(Noise(IMAGE, 9)), 2), ""),
    "stack of stacks": (lambda: FrameStack(FrameStack(Counter((6,)), 2), 3), "Stack"),
    "cleared bits": (lambda: BitDepth(FrameStack(Noise(IMAGE)), dequantize=False), "Stack"),
    "noise hidden": (lambda: FrameStack(hidden(BitDepth(Noise(IMAGE)))), "Stack"),
    "quantize": (lambda: Quantize(Noise(FLOAT_IMAGE)), "Levels"),
    "quantize one of a dict": (lambda: Quantize(Noise(MIXED)), "Levels"),
    "quantize a stack": (
        lambda: Quantize(FrameStack(Noise(FLOAT_IMAGE), padding="zero")),
        "Stack Levels",
    ),
    "quantize signed zeros": (
        lambda: Quantize(FrameStack(Noise(SIGNED), padding="zero"), -1, 1),
        "Levels",
    ),
    "stack signed levels": (
        lambda: FrameStack(Quantize(Noise(SIGNED), -1, 1), padding="zero"),
        "Levels Stack",
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_replay_is_exact(name):
    make, expected = EXACT[name]
    env, buffer = recorded(make())
    assert_replays(buffer, play(env, 13))
    assert expected is None or found(buffer) == expected


def levels(obs):
    """The level beneath the noise; exact zeros, which are padding, are told from level 16."""
    is_padding = (obs == 0).all(axis=(1, 2, 3), keepdims=True)
    return np.where(is_padding, -1, np.floor((obs + 0.5) * 32))


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_a_stack_above_and_beneath_bit_depth(padding):
    env, buffer = recorded(FrameStack(BitDepth(Noise(IMAGE)), 3, padding=padding))
    assert_replays(buffer, play(env, 8), levels)
    assert found(buffer) == "Dequantize Stack"
    env, buffer = recorded(BitDepth(FrameStack(Noise(IMAGE), 3, padding=padding)))
    assert_replays(buffer, play(env, 8), levels)
    assert found(buffer) == "Stack Dequantize"


def test_absorbing_state_is_found():
    env, buffer = recorded(AbsorbingState(Counter((2,))))
    play(env, 2)
    batch = everything(buffer)
    assert batch.obs.tolist() == [[100, 0], [101, 0], [0, 1]]
    assert batch.next_obs.tolist() == [[101, 0], [0, 1], [0, 1]]


def test_a_stack_above_autoreset_is_stored_whole():
    env, buffer = recorded(FrameStack(gym.wrappers.Autoreset(Counter((1,))), 2))
    env.reset()
    for _ in range(3):
        env.step(0)
    assert everything(buffer).obs[:, :, 0].tolist() == [[100, 100], [101, 200]]


def test_gymnasiums_stack_over_a_reused_array_is_caught():
    env, buffer = recorded(FrameStackObservation(Counter(reuse=True), 3))
    env.reset()
    with pytest.raises(gr.InvalidInput, match="reuses its array"):
        env.step(0)
    assert len(buffer) == 0
    env, buffer = recorded(FrameStackObservation(Counter(reuse=True), 3), stacked=False)
    assert_replays(buffer, play(env, 5))


@pytest.mark.parametrize("axis", ["first", "last", "channels"])
def test_a_true_claim_stores_frames_once(axis):
    stacked = 4 if axis == "first" else gr.Stack(4, axis=axis)
    env, buffer = recorded(hidden(FrameStack(Noise(IMAGE), axis=axis)), stacked=stacked)
    assert_replays(buffer, play(env, 12))
    assert found(buffer) == "Stack"


def test_nan_frames_are_no_false_claim():
    inner = TransformObservation(Counter(), lambda obs: obs * np.nan, None)
    env, buffer = recorded(FrameStack(inner, 2))
    assert_replays(buffer, play(env, 4))


def test_false_claims_are_refused():
    with pytest.raises(gr.InvalidInput, match="not 4 frames on the first axis"):
        recorded(Noise(IMAGE), stacked=4)
    with pytest.raises(gr.InvalidInput, match="leave stacked out"):
        recorded(FrameStack(Noise(IMAGE), 2), stacked=4)
    env, _ = recorded(hidden(FrameStack(Noise(IMAGE), padding="zero")), stacked=4)
    with pytest.raises(gr.InvalidInput, match="at a reset"):
        env.reset()
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize("axis", ["first", "last"])
def test_a_stack_that_skips_frames_is_refused(axis):
    skipping = gym.wrappers.RepeatAction(FrameStack(Noise(IMAGE), axis=axis), 2)
    env, _ = recorded(skipping, stacked=gr.Stack(4, axis=axis))
    env.reset()
    with pytest.raises(gr.InvalidInput, match="older frames"):
        env.step(0)
