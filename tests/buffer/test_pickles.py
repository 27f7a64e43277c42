"""New pickles name public classes, so that private modules are free to move."""

import pickle
import re

import numpy as np
import pytest

import gymreplay as gr


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_names_no_private_module_but_the_one_that_never_moves(protocol):
    transforms = [gr.Stack(2), gr.Scale(), gr.ClipReward(0, 2)]
    buffer = gr.ReplayBuffer(10, gr.Sequences(2), transforms=transforms, priority=gr.Prioritized())
    obs = np.array([[0], [51], [255]], np.uint8)
    buffer.add_episode(obs, [3, 4], [1.0, 5.0], terminated=True, extras={"note": ["a", "b"]})

    data = pickle.dumps((buffer, buffer.sample(1), buffer.stats), protocol)
    assert set(re.findall(rb"gymreplay[a-z_.]*", data)) == {b"gymreplay._legacy"}
    copy, batch, stats = pickle.loads(data)
    for each in (copy.sample(1), batch):
        assert each.obs.ravel().tolist() == pytest.approx([0, 0, 0, 0.2])
        assert (each.reward.tolist(), each.extras["note"]) == ([[1, 2]], [["a", "b"]])
    assert (stats.steps, stats.mean_return) == (2, 6)
