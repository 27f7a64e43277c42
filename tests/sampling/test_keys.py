"""Keys that come back from users: narrowed ones, and those that start no item."""

import numpy as np
import pytest
import torch
from support.counter_steps import add_counter

import gymreplay as gr

EXACT = gr.Prioritized(alpha=1, eps=0)


def with_lanes(count):
    buffer = gr.ReplayBuffer(100, priority=EXACT, seed=0)
    for lane in range(count):
        add_counter(buffer, lane, 4, "terminated", lane=lane)
    return buffer


NARROWINGS = {
    "int32": lambda keys: keys.astype(np.int32),
    "uint32": lambda keys: keys.astype(np.uint32),
    "tensor": lambda keys: torch.from_numpy(keys).int(),
    "list": lambda keys: list(keys.astype(np.int32)),
    "float32": lambda keys: keys.astype(np.float32),
}


@pytest.mark.parametrize("narrow", NARROWINGS.values(), ids=NARROWINGS)
def test_narrowed_keys_of_several_envs_are_refused(narrow):
    buffer, mix = with_lanes(3), gr.Mix([with_lanes(1), with_lanes(1)])
    for source in (buffer, mix, gr.Mix([buffer])):
        keys = narrow(source.sample(8).key.numpy())
        with pytest.raises(gr.InvalidInput, match="as int64"):
            source.update_priorities(keys, 9.0)
        with pytest.raises(gr.InvalidInput, match="as int64"):
            source.update(keys, {"value": np.ones(8)})
    with pytest.raises(gr.InvalidInput, match="as int64"):
        buffer.get(narrow(buffer["key"]))
    assert buffer.sample(50).probability.tolist() == pytest.approx([1 / 12] * 50)


def test_narrow_keys_work_where_they_lose_nothing():
    buffer = with_lanes(1)
    keys = buffer["key"].astype(np.int32)
    assert buffer.get(keys).obs[:, 0].tolist() == [0, 1, 2, 3]
    gr.Mix([buffer]).update_priorities(keys, [0, 0, 1, 0])
    assert buffer.sample(5).obs[:, 0].tolist() == [2] * 5
    add_counter(buffer, 1, 200)
    with pytest.raises(gr.InvalidInput, match="too narrow"):
        buffer.get(buffer["key"].astype(np.int8))


# Keys 0 to 4 are an episode whose first two steps are evicted, 5 to 9 a whole one, and 10 to 15 a
# running one with a gap between 12 and 13.
@pytest.mark.parametrize(
    ("key", "view", "cause"),
    [
        (1, gr.Transitions(), "it was evicted"),
        (-1, gr.Transitions(), "padding"),
        (9, gr.Transitions(), "held, but no step starts .* episode's end"),
        (15, gr.Transitions(), "held, but no step starts .* newest"),
        (7, gr.Sequences(3, boundary="within"), "held, but its episode's end .* too soon"),
        (11, gr.Sequences(2), "held, but a gap comes too soon"),
        (14, gr.Sequences(2), "held, but too few steps follow it so far"),
        (6, gr.Sequences(2, stride=2), "held, but is step 1 .* stride"),
        (6, gr.Episodes(), "held, but is step 1 of its episode"),
        (10, gr.Episodes(), "held, but its episode is still running"),
    ],
)
def test_get_names_why_a_key_starts_no_item(key, view, cause):
    buffer = gr.ReplayBuffer(10)
    add_counter(buffer, 0, 4, "terminated")
    add_counter(buffer, 1, 4, "terminated")
    add_counter(buffer, 2, 2)
    add_counter(buffer, 2, 2, start=7)
    with pytest.raises(gr.InvalidInput, match=cause):
        buffer.get([key], view)
