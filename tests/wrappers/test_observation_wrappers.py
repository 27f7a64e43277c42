import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from support.wrapper_envs import FLOAT_IMAGE, IMAGE, Counter, Noise

import gymreplay as gr
from gymreplay.wrappers import AbsorbingState, BitDepth, FrameStack, Pixels, Quantize, Record


def showing(obs):
    space = spaces.Box(0, 255, obs.shape, obs.dtype)
    return gym.wrappers.TransformObservation(Counter(), lambda _: obs, space)


def test_frame_stack_by_hand():
    env = FrameStack(Counter((9,), reuse=True), 3, padding="zero")
    stacks = [env.reset()[0], *(env.step(0)[0] for _ in range(3)), env.reset()[0]]
    assert [stack[:, 0].tolist() for stack in stacks] == [
        [0, 0, 100],
        [0, 100, 101],
        [100, 101, 102],
        [101, 102, 103],
        [0, 0, 200],
    ]


@pytest.mark.parametrize(
    ("axis", "join"),
    [("first", np.stack), ("last", lambda f: np.stack(f, -1)), ("channels", np.concatenate)],
)
def test_frame_stack_axes(axis, join):
    plain, env = Noise(IMAGE), FrameStack(Noise(IMAGE), 3, axis=axis)
    first, second = plain.reset(seed=0)[0], plain.step(0)[0]
    env.reset(seed=0)
    np.testing.assert_array_equal(env.step(0)[0], join([first, first, second]))


@pytest.mark.parametrize("bits", [1, 5, 8])
def test_bit_depth_follows_its_equation(bits):
    pixels = np.tile(np.arange(256, dtype=np.uint8), (16, 1))
    level = pixels.astype(int) // 2 ** (8 - bits)
    obs, _ = BitDepth(showing(pixels), bits).reset(seed=0)
    noise = (obs.astype(float) + 0.5) * 2**bits - level
    assert obs.dtype == np.float32
    assert 0 <= noise.min() < 0.01
    assert 0.99 < noise.max() < 1
    cleared, _ = BitDepth(showing(pixels), bits, dequantize=False).reset()
    np.testing.assert_array_equal(cleared, level * 2 ** (8 - bits))


def test_bit_depth_noise_is_fresh_and_seeded():
    env = BitDepth(showing(np.zeros((4, 4), np.uint8)))
    first, second = env.reset(seed=1)[0], env.step(0)[0]
    assert (first != second).any()
    np.testing.assert_array_equal(env.reset(seed=1)[0], first)


def test_quantize_rounds_and_clips():
    obs, _ = Quantize(showing(np.array([[-9, 0.9, 1.1, 509, 999]], np.float32)), 0, 510).reset()
    np.testing.assert_allclose(obs[0, [0, 1, 2, 4]], [0, 0, 2, 510], atol=1e-4)
    with pytest.raises(gr.InvalidInput, match="NaN"):
        Quantize(showing(np.full((2, 2), np.nan))).reset()


@pytest.mark.parametrize("channels_first", [False, True])
def test_pixels_average_and_keep_colours(channels_first):
    image = np.zeros((4, 8, 3), np.uint8)
    image[:, :4, 0] = 200
    image[::2, 4:, 2] = 100
    source = showing(image.transpose(2, 0, 1) if channels_first else image)
    assert Pixels(source, (1, 2)).reset()[0].tolist() == [[[200, 0]], [[0, 0]], [[0, 50]]]
    grey, _ = Pixels(source, (1, 2), grayscale=True).reset()
    assert grey.tolist() == [[[round(0.299 * 200), round(0.114 * 50)]]]


def test_pixels_fall_back_on_render():
    env = Pixels(gym.make("CartPole-v1", render_mode="rgb_array"), (400, 600))
    obs, _ = env.reset(seed=0)
    np.testing.assert_array_equal(obs, env.render().transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Pixels(gym.make("CartPole-v1")), 'render_mode="rgb_array"'),
        (lambda: Pixels(FrameStack(Noise(IMAGE))), "beneath the stack"),
        (lambda: Pixels(Noise(IMAGE), (0, 4)), "size"),
        (lambda: BitDepth(Counter()), "uint8"),
        (lambda: BitDepth(Noise(IMAGE), 9), "bits"),
        (lambda: Quantize(Noise(IMAGE)), "float image"),
        (lambda: Quantize(Noise(FLOAT_IMAGE), 1, 0), "low"),
        (lambda: FrameStack(Counter(), 0), "size"),
        (lambda: FrameStack(Counter(), axis="middle"), "axis"),
        (lambda: FrameStack(Noise(spaces.Dict(a=IMAGE)), keys="b"), "'b'"),
        (lambda: AbsorbingState(Noise(IMAGE)), "one axis"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(gr.InvalidInput, match=message):
        build()


def test_a_broken_opencv_names_both_fixes(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(gr.MissingExtra, match=r"libgl1.*opencv-python-headless"):
        Pixels(Noise(IMAGE), 2).reset()


def frames():
    return Pixels(gym.make("CartPole-v1", render_mode="rgb_array"), 16)


CHECKED = {
    "Pixels": frames,
    "BitDepth": lambda: BitDepth(frames()),
    "BitDepth as bytes": lambda: BitDepth(frames(), dequantize=False),
    "Quantize": lambda: Quantize(BitDepth(frames()), -0.5, 0.5),
    "FrameStack": lambda: FrameStack(gym.make("CartPole-v1"), axis="last"),
    "FrameStack of Discrete": lambda: FrameStack(gym.make("FrozenLake-v1"), padding="zero"),
    "AbsorbingState": lambda: AbsorbingState(gym.make("CartPole-v1")),
    "Record": lambda: Record(FrameStack(gym.make("CartPole-v1")), gr.ReplayBuffer(100)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CHECKED)
def test_check_env_and_spec(name, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    env = CHECKED[name]()
    check_env(env)
    again = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    np.testing.assert_array_equal(again.reset(seed=1)[0], env.reset(seed=1)[0])


def test_recording_imports_neither_torch_nor_opencv():
    program = """
import sys, gymnasium as gym, gymreplay as gr
from gymreplay.wrappers import FrameStack, Record
env = Record(FrameStack(gym.make("CartPole-v1")), gr.ReplayBuffer(10))
env.reset(); env.step(0); env.close()
assert not {"torch", "cv2"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("wrapper", [AbsorbingState, BitDepth, FrameStack, Pixels, Quantize])
def test_a_vector_env_is_refused_with_the_fix(wrapper):
    with pytest.raises(gr.InvalidInput, match=rf"wrappers=\[{wrapper.__name__}\]"):
        wrapper(gym.make_vec("CartPole-v1", 2))
