"""Subclasses of views and transforms work, or say that they cannot."""

import contextlib
import pickle

import pytest
from support.counter_steps import add_counter

import gymreplay as gr


class Doubled(gr.Transitions):
    def _read(self, reader, keys):
        batch = super()._read(reader, keys)
        batch.reward = 2 * batch.reward
        return batch


class Pair(gr.Stack):
    pass


def filled(*arguments, **keywords):
    buffer = gr.ReplayBuffer(10, *arguments, **keywords)
    add_counter(buffer, 0, 2, "terminated")
    return buffer


def test_a_pickle_keeps_a_subclass_and_a_dataset_says_that_it_cannot(tmp_path):
    buffer, lost = filled(Doubled()), "Doubled as the built-in Transitions; pass view="
    assert pickle.loads(pickle.dumps(buffer)).sample(1).reward.item() == 2
    with pytest.warns(UserWarning, match=lost):
        buffer.save(tmp_path / "save")
    with pytest.warns(UserWarning, match=lost):
        filled(Doubled(), path=tmp_path / "stream").close()
    for name in ("save", "stream"):
        assert gr.load(tmp_path / name, Doubled()).sample(1).reward.item() == 2


def test_a_dataset_warns_of_all_other_code(tmp_path):
    with pytest.warns(UserWarning, match="Pair as the built-in Stack; pass transforms="):
        filled(transforms=[Pair(2)]).save(tmp_path)
    with pytest.warns(UserWarning, match="Hindsight as the built-in Transitions"):
        filled(gr.Hindsight(max)).save(tmp_path)


@pytest.mark.parametrize("parent", [gr.RandomShift, gr.Scale, gr.Stack, gr.ClipReward])
def test_a_transform_that_overrides_call_is_warned_of(parent):
    class Mine(parent):
        def __call__(self, values):
            return values + 1

    with pytest.warns(UserWarning, match="Mine overrides __call__"):
        gr.ReplayBuffer(10, transforms=[Mine()])
    unsuited = contextlib.suppress(gr.InvalidInput)  # Some parents do not suit these steps.
    with pytest.warns(UserWarning, match="Mine overrides __call__"), unsuited:
        filled().sample(1, transforms=[Mine()])
