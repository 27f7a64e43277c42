import zipfile
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.formats import QUIET, assert_same_steps, column, counters, notes, story

import gymreplay as gr
from gymreplay.formats import from_transitions, subsample, to_transitions

pytestmark = QUIET

EXPERT = {
    "states": column(100, 101, 105, 200, 204),
    "actions": column(1, 2, 3, 4, 5),
    "rewards": np.array([1, 2, 4, 8, 16], np.float32),
    "next_states": column(101, 102, 106, 201, 205),
    "terminals": np.array([0, 0, 1, 0, 0], np.float32),
    "timeouts": np.zeros(5, np.float32),
    "weights": np.array([1, 1, 0.25, 1, 1], np.float32),
    "num_trajectories": 2,
}
ABSORBING = {
    "states": np.array([[100, 0], [101, 0], [0, 1], [200, 0]], np.float32),
    "actions": column(100, 101, 0, 200),
    "rewards": np.array([100, 101, 0, 200.0]),
    "next_states": np.array([[101, 0], [0, 1], [0, 1], [201, 0]], np.float32),
    "terminals": np.zeros(4, bool),
    "timeouts": np.array([False, False, False, True]),
    "weights": np.ones(4),
    "num_trajectories": 2,
}


def test_nothing_reads_across_rows_that_are_not_consecutive(any_chunks):
    with notes("a gap before 2 rows"):
        buffer = from_transitions(EXPERT, view=gr.Transitions(n_step=3, gamma=0.5))
    assert story(buffer) == "100>101 101>102 105>106! 200>201 204>205"
    batch = next(buffer.batches(5, shuffle=False))
    assert batch.reward.tolist() == [2, 2, 4, 8, 16]
    assert batch.next_obs.ravel().tolist() == [102, 102, 106, 201, 205]
    assert batch.weight.tolist() == [1, 1, 0.25, 1, 1]
    np.testing.assert_equal(to_transitions(buffer), EXPERT)


@pytest.mark.parametrize("name", ["a.npz", "a.pt"])
def test_files_round_trip(tmp_path, name):
    buffer = from_transitions(EXPERT)
    to_transitions(buffer, tmp_path / name)
    load = np.load if name == "a.npz" else lambda path: torch.load(path, weights_only=True)
    loaded = {key: np.asarray(value) for key, value in load(tmp_path / name).items()}
    np.testing.assert_equal(loaded, EXPERT)
    again = from_transitions(tmp_path / name)
    assert_same_steps(again, buffer)
    assert again["weight"].tolist() == [1, 1, 0.25, 1, 1]


def test_absorbing_transitions_are_written_and_recognised(any_chunks):
    buffer = counters((2, True), (1, False), transforms=[gr.Absorbing()])
    np.testing.assert_equal(to_transitions(buffer), ABSORBING)
    again = from_transitions(ABSORBING, transforms=[gr.Absorbing()])
    assert story(again) == "100>101 101>0! 200>201?"
    batch = next(again.batches(9, shuffle=False))
    assert batch.absorbing.tolist() == [False, False, True, False]
    assert batch.next_obs.tolist() == ABSORBING["next_states"].tolist()
    np.testing.assert_equal(to_transitions(again), ABSORBING)
    assert len(from_transitions(ABSORBING, absorbing=False)) == 4


def test_one_hot_states_are_not_taken_for_absorbing_ones():
    rows = ABSORBING | {"rewards": np.ones(4)}
    assert from_transitions(rows)["obs"].tolist() == rows["states"].tolist()
    with pytest.raises(gr.InvalidInput, match="no reward"):
        from_transitions(rows, absorbing=True)


def test_bad_sources_are_refused(tmp_path):
    with pytest.raises(gr.InvalidInput, match="weights must be finite"):
        from_transitions(EXPERT | {"weights": np.full(5, -1)})
    torch.save({"states": Fraction(1, 2)}, tmp_path / "a.pt")
    with pytest.raises(gr.DatasetError, match="could run code"):
        from_transitions(tmp_path / "a.pt")
    torch.save({"rewards": torch.zeros(1).expand(10**12)}, tmp_path / "a.pt")
    with pytest.raises(gr.DatasetError, match="declares the shape"):
        from_transitions(tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as npz, npz.open("rewards.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(gr.DatasetError, match="declares the shape"):
        from_transitions(tmp_path / "a.npz")


def test_subsampling_keeps_every_mth_step_and_both_absorbing_transitions(any_chunks):
    expert = counters((7, True), (7, False), transforms=[gr.Absorbing()])
    terminated = {(100, 103, 106), (101, 104, 106), (102, 105, 106)}
    truncated = {(200, 203, 206), (201, 204), (202, 205)}
    seen = set()
    for seed in range(40):
        kept = subsample(expert, 3, seed=seed)
        batch = next(kept.batches(99, shuffle=False))
        obs = batch.obs[:, 0].tolist()
        assert batch.absorbing.tolist() == [value == 0 for value in obs]
        assert batch.weight.tolist() == pytest.approx([1, 1, 1 / 3, 1 / 3] + [1] * len(obs[4:]))
        assert (kept["step"] == kept["obs"].ravel() % 100).all()
        assert (kept["next_obs"] == kept["obs"] + 1).all()
        assert kept.stats.episodes == 2
        seen.add((tuple(obs[:3]), tuple(obs[4:])))
    assert seen == {(one, other) for one in terminated for other in truncated}


def test_subsampled_stacks_keep_their_real_frames():
    kept = subsample(counters((9, False), transforms=[gr.Stack(3)]), 4, seed=1)
    batch = next(kept.batches(9, shuffle=False))
    assert len(batch) >= 2
    for step, obs in zip(batch.step.tolist(), batch.obs[..., 0].tolist(), strict=True):
        assert obs == [100 + max(step - back, 0) for back in (2, 1, 0)]
