"""Small buffers whose observations are 100 * episode + t, and ways to compare them."""

import contextlib
import warnings

import numpy as np
import pytest

import gymreplay as gr
from gymreplay.formats import ConversionWarning

QUIET = pytest.mark.filterwarnings("ignore::gymreplay.formats.ConversionWarning")
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def column(*values):
    return np.array(values, np.float32)[:, None]


def counters(*episodes, capacity=None, **arguments):
    """Each episode is its length and whether it terminated. Actions and rewards repeat `obs`."""
    buffer = gr.ReplayBuffer(capacity, **arguments)
    for number, (length, terminated) in enumerate(episodes, 1):
        obs = column(*range(100 * number, 100 * number + length + 1))
        buffer.add_episode(obs, obs[:-1], obs[:-1, 0], terminated=terminated)
    return buffer


def story(buffer):
    """Such as "100>101 101>102! 200>201?", for a termination and a truncation."""
    steps = buffer[:]
    obs, after = (steps[name].reshape(len(buffer), -1)[:, 0] for name in ("obs", "next_obs"))
    rows = zip(obs, after, steps["terminated"], steps["truncated"], strict=True)
    return " ".join(f"{a:g}>{b:g}{'!' * int(end)}{'?' * int(cut)}" for a, b, end, cut in rows)


def assert_same_steps(one, other, fields=FIELDS):
    for name in fields:
        np.testing.assert_equal(one[name], other[name], err_msg=name)
        assert getattr(one[name], "dtype", None) == getattr(other[name], "dtype", None)


@contextlib.contextmanager
def notes(*expected):
    """Exactly one note for each of these phrases, and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(one.message) for one in caught if one.category is ConversionWarning]
    assert len(said) == len(expected), said
    for phrase in expected:
        assert any(phrase in message for message in said), said
