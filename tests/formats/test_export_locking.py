"""An export is one read of the store."""

import numpy as np
import pytest

import gymreplay as gr
from gymreplay import formats
from gymreplay.formats._arrays import Chunked


def test_a_signal_handlers_steps_wait_until_the_export_ends(monkeypatch):
    buffer = gr.ReplayBuffer(3)
    buffer.add_episode(np.arange(4.0), [0, 0, 0], [0, 0, 0], terminated=True)
    whole, handled = Chunked.whole, []

    def interrupted(array):
        if not handled:
            for obs in range(100, 400):
                buffer.add(float(obs), 0, 0.0, obs + 1.0, False, False)
            handled.append(len(buffer))
        return whole(array)

    monkeypatch.setattr(Chunked, "whole", interrupted)
    assert formats.to_transitions(buffer)["states"].tolist() == [0, 1, 2]
    assert handled == [3]
    assert buffer["obs"].tolist() == [397, 398, 399]


def test_an_exports_warning_points_at_its_caller():
    buffer = gr.ReplayBuffer(3, transforms=[gr.ClipReward()])
    buffer.add_episode(np.arange(4.0), [0, 0, 0], [0, 0, 0], terminated=True)
    with pytest.warns(formats.ConversionWarning, match="ClipReward") as caught:
        formats.to_transitions(buffer)
    assert [warning.filename for warning in caught] == [__file__]
