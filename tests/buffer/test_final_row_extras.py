"""`update` at keys that no step leaves: final observations, and an env's newest."""

import pickle

import numpy as np
import pytest
from support.counter_steps import add_counter, everything

import gymreplay as gr

ROWS = gr.Sequences(1, align="arrival")


def three_episodes(**arguments):
    """Rows 0-2, 100-102, and 200-202 of an episode that is still running."""
    buffer = gr.ReplayBuffer(100, **arguments)
    for episode, end in enumerate(("terminated", "truncated", None)):
        add_counter(buffer, episode, 2, end)
    return buffer


def copied(buffer, how, folder):
    if how == "pickle":
        return pickle.loads(pickle.dumps(buffer))
    if how == "save":
        buffer.save(folder)
        return gr.load(folder)
    if how == "extend":
        other = gr.ReplayBuffer(100)
        other.extend(buffer)
        return other
    return buffer


@pytest.mark.parametrize("how", ["same", "pickle", "save", "extend"])
@pytest.mark.parametrize("time_major", [False, True])
def test_every_row_of_an_arrival_sequence_keeps_its_latent(how, time_major, tmp_path):
    buffer, view = three_episodes(), gr.Sequences(4, align="arrival", time_major=time_major)
    batch = everything(buffer, view)
    notes = batch.obs[..., 0].astype(int).astype(str).tolist()
    buffer.update(batch.keys, {"latent": batch.obs + np.float32([0.5, 1]), "note": notes})
    after = everything(copied(buffer, how, tmp_path), view)
    np.testing.assert_array_equal(after.extras["latent"], batch.obs + np.float32([0.5, 1]))
    assert after.present["latent"].all()
    assert after.extras["note"] == notes
    assert after.start_extras["latent"][:, 0].tolist() == [0.5, 1.5, 2.5, 100.5, 101.5, 102.5]
    assert set(after.extras) == {"latent", "note"}
    assert set(buffer[0]["extras"]) == {"latent", "note"}
    assert "next_extras" not in buffer[0]


@pytest.mark.parametrize("how", ["same", "save"])
def test_an_extra_that_only_final_rows_have(how, tmp_path):
    buffer = three_episodes()
    keys = everything(buffer, ROWS).key
    buffer.update(keys[[2, 5]], {"value": [1, 2]})
    buffer.update(keys[[5]], {"value": [2.5]})
    after = everything(copied(buffer, how, tmp_path), ROWS)
    assert after.extras["value"][:, 0].tolist() == [0, 0, 1, 0, 0, 2.5, 0, 0, 0]
    assert np.flatnonzero(after.present["value"]).tolist() == [2, 5]


@pytest.mark.parametrize(("recorded", "expected"), [(None, 7), (9, 9)])
def test_the_newest_row_keeps_its_value_unless_its_step_records_one(recorded, expected):
    buffer = three_episodes()
    newest = everything(buffer, ROWS).key[-1:]
    buffer.update(newest, {"value": [7]})
    add_counter(buffer, 2, 1, start=2, extras=lambda _: {"value": recorded})
    assert buffer["value"][-1] == buffer.get(newest).extras["value"].item() == expected
    buffer.update(newest, {"value": [3]})
    assert buffer.get(newest, ROWS).extras["value"].item() == 3


def test_values_go_with_their_evicted_rows():
    buffer = three_episodes()
    buffer.update(everything(buffer, ROWS).key, {"value": np.ones(9)})
    for episode in range(3, 200):
        add_counter(buffer, episode, 2, "terminated")
        assert len(buffer) <= 100
    assert not everything(buffer, ROWS).present["value"].any()


def test_absorbing_items_keep_their_extras_and_weights():
    buffer = three_episodes(transforms=[gr.Absorbing()])
    buffer.update(everything(buffer).key, {"value": np.arange(7), "weight": np.arange(7) / 2})
    batch = everything(buffer)
    assert np.flatnonzero(batch.absorbing).tolist() == [2]
    assert batch.extras["value"].tolist() == (2 * batch.weight).tolist() == list(range(7))
