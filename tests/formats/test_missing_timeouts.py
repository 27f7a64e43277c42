"""A source with no timeouts is read with its terminals alone, and says so."""

import h5py
import numpy as np
import pytest

from gymreplay import formats

STATES = np.float32([[0], [1], [2]])
REST = {"actions": np.zeros((2, 1)), "rewards": np.ones(2), "terminals": np.array([False, True])}


@pytest.mark.parametrize("name", ["d4rl", "transitions"])
def test_only_terminals_end_an_episode(tmp_path, name):
    source = {"states": STATES[:-1], "next_states": STATES[1:], **REST}
    if name == "d4rl":
        source = tmp_path / "steps.hdf5"
        with h5py.File(source, "w") as file:
            file.update(observations=STATES[:-1], next_observations=STATES[1:], **REST)
    with pytest.warns(formats.ConversionWarning, match="no timeouts"):
        buffer = getattr(formats, f"from_{name}")(source)
    assert buffer["terminated"].tolist() == [False, True]
    assert buffer["truncated"].tolist() == [False, False]


def test_a_missing_array_is_named_beside_those_that_the_source_has():
    source = {"states": STATES[:-1], "next_states": STATES[1:], **REST}
    source["dones"] = source.pop("terminals")
    message = "no array 'terminals', only states, next_states, actions, rewards, dones; it needs"
    with pytest.raises(ValueError, match=message):
        formats.from_transitions(source)
