import gymnasium as gym
import numpy as np
import pytest
from support.formats import QUIET, assert_same_steps, column, counters, notes, story

import gymreplay as gr
from gymreplay.formats import from_planet, to_planet
from gymreplay.wrappers import BitDepth, Record

pytestmark = QUIET


def write(path, pixels, nonterminal, idx, full, save=np.savez_compressed, **changes):
    frames = np.tile(np.array(pixels, np.uint8)[:, None, None, None], (1, 3, 64, 64))
    arrays = {
        "observations": frames,
        "actions": column(*pixels),
        "rewards": np.array(pixels, np.float32),
        "nonterminal": column(*nonterminal),
    }
    steps = idx + full * len(pixels)
    counts = {"idx": idx, "full": full, "steps": steps, "episodes": 1, "bit_depth": 5}
    save(path, **(arrays | counts | changes))
    return path


def test_rows_from_idx_on_are_never_read_unless_full(tmp_path, any_chunks):
    path = write(tmp_path / "a.npz", [8, 16, 24, 32, 99, 99], [1, 0, 1, 1, np.nan, 7], 4, False)
    with notes("read as terminations", "1 terminated episode", "1 truncated or unfinished"):
        buffer = from_planet(path)
    assert story(buffer) == "8>16 16>16! 24>32?"
    first = next(buffer.batches(1, shuffle=False)).obs  # Level 1 of 32.
    assert 1 / 32 - 0.5 <= first.min() < first.max() < 2 / 32 - 0.5


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_full_ring_starts_at_idx(tmp_path, any_chunks, save):
    path = write(tmp_path / "a.npz", [40, 48, 8, 16, 24, 32], [1, 0, 1, 0, 1, 1], 2, True, save)
    buffer = from_planet(path)
    assert story(buffer) == "8>16 16>16! 24>32 32>40 40>48 48>48!"
    assert buffer["reward"].tolist() == [8, 16, 24, 32, 40, 48]
    assert buffer["action"].ravel().tolist() == [8, 16, 24, 32, 40, 48]
    with notes("wrapped", "2 truncated or unfinished"):
        assert story(from_planet(path, ends="truncated")) == "8>16? 24>32 32>40 40>48?"
    to_planet(buffer, tmp_path / "b.npz")
    assert_same_steps(from_planet(tmp_path / "b.npz"), buffer)


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (3, 64, 64), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,))
    frames = np.random.default_rng(0).integers(256, size=(4, 3, 64, 64), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.frames[0], {}

    def step(self, action):
        self.t += 1
        return self.frames[self.t], 0.5, False, self.t == 3, {}


def test_a_recording_is_written_as_levels(tmp_path):
    buffer = gr.ReplayBuffer(None)
    env = Record(BitDepth(Noise(), 3), buffer)
    for length in (3, 2):
        env.reset()
        for _ in range(length):
            env.step(np.ones(2, np.float32))
    with notes("dropped 2 final observations", "nonterminal 0 for 1 step"):
        to_planet(buffer, tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as file:
        expected = Noise.frames[[0, 1, 2, 0, 1]] // 32 * 32
        np.testing.assert_array_equal(file["observations"], expected, strict=True)
        assert file["nonterminal"].tolist() == [[1], [1], [0], [1], [1]]
        names = ("idx", "full", "steps", "episodes", "bit_depth")
        assert [file[name].item() for name in names] == [0, True, 5, 1, 3]


def test_what_is_not_planet_is_refused(tmp_path):
    with pytest.raises(gr.InvalidInput, match="uint8 frames"):
        to_planet(counters((2, True)), tmp_path / "a.npz")
    assert not list(tmp_path.iterdir())
    with pytest.raises(gr.DatasetError, match="idx=3"):
        from_planet(write(tmp_path / "a.npz", [8, 16], [1, 0], 3, False))
    pickled = np.array([{}, {}], object)
    with pytest.raises(gr.DatasetError, match="pickle"):
        from_planet(write(tmp_path / "a.npz", [8, 16], [1, 0], 0, True, actions=pickled))
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:300])
    with pytest.raises(gr.DatasetError, match="a.npz cannot be read"):
        from_planet(tmp_path / "a.npz")
