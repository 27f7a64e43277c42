"""Chi-square tests of the draws. They are seeded, so a pass is not a matter of luck on the day."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import chisquare
from support.counter_steps import add_counter, counter, everything

import gymreplay as gr

DRAWS = 60_000
SIGNIFICANCE = 1e-3


def search_results(now):
    return {"policy": np.full(200, 1 / 200, np.float32), "value": np.float32(now)}


def unequal_lanes(**arguments):
    """Held: 60 of 80 steps, then 90; 2, 1 and 7; a running 3. The first 20 are evicted."""
    buffer = gr.ReplayBuffer(163, seed=0, **arguments)
    for lane, episode, steps, end in [
        (0, 1, 80, "terminated"),
        (1, 3, 2, "terminated"),
        (0, 2, 90, "truncated"),
        (1, 4, 1, "truncated"),
        (2, 6, 3, None),
        (1, 5, 7, "terminated"),
    ]:
        add_counter(buffer, episode, steps, end, extras=search_results, lane=lane)
    return buffer


def assert_proportional(drawn, shares):
    counts = Counter(drawn)
    assert set(counts) == set(shares)
    expected = np.array(list(shares.values())) * len(drawn) / sum(shares.values())
    assert chisquare([counts[item] for item in shares], expected).pvalue > SIGNIFICANCE


def assert_uniform(drawn, items):
    assert_proportional(drawn, dict.fromkeys(items, 1))


# The counts are worked by hand, lane by lane or episode by episode.
VIEWS = [
    (gr.Transitions(), 163),
    (gr.Transitions(n_step=5), 163),
    (gr.Sequences(3), 148 + 8 + 1),
    (gr.Sequences(3, boundary="within"), 58 + 88 + 5 + 1),
    (gr.Sequences(3, boundary="pad", burn_in=2), 160 + 1),
    (gr.Sequences(3, boundary="pad", stride=4), 15 + 23 + 1 + 1 + 2 + 1),
    (gr.Sequences(3, stride=2), 30 + 44 + 1 + 1 + 3 + 1),
    (gr.Sequences(3, align="arrival"), 150 + 11 + 2),
    (gr.Sequences(3, boundary="within", align="arrival"), 59 + 89 + 1 + 6 + 2),
    (gr.Episodes(), 4),
    (gr.Unrolls(1, 2), 163),
]


@pytest.mark.parametrize(("view", "items"), VIEWS, ids=repr)
def test_draws_are_uniform_over_unequal_lanes(view, items):
    buffer = unequal_lanes()
    keys = everything(buffer, view).key.tolist()
    assert len(set(keys)) == buffer.count(view) == items
    drawn = [key for _ in range(20) for key in buffer.sample(1000, view).key.tolist()]
    assert_uniform(drawn, keys)


@pytest.mark.parametrize(("view", "items"), VIEWS, ids=repr)
@pytest.mark.parametrize("share", [0.1, 0.8])
def test_draws_without_replacement_are_distinct_and_uniform(view, items, share):
    buffer = unequal_lanes()
    size = max(int(items * share), 1)
    batches = [buffer.sample(size, view, replace=False).key.tolist() for _ in range(300)]
    assert all(len(set(keys)) == size for keys in batches)
    assert_uniform([key for keys in batches for key in keys], everything(buffer, view).key.tolist())


def test_every_pair_is_as_likely_without_replacement():
    buffer = gr.ReplayBuffer(10, seed=0)
    add_counter(buffer, 1, 4)
    add_counter(buffer, 2, 1, lane=1)
    pairs = [tuple(buffer.sample(2, replace=False).key.tolist()) for _ in range(2000)]
    unordered = list(combinations(buffer["key"].tolist(), 2))
    assert_uniform(pairs, unordered + [pair[::-1] for pair in unordered])


def test_the_absorbing_item_is_as_likely_as_any():
    buffer = unequal_lanes(transforms=[gr.Absorbing()])
    keys = everything(buffer).key.tolist()
    assert len(set(keys)) == 163 + 3
    assert_uniform(buffer.sample(DRAWS).key.tolist(), keys)


def test_by_episode_draws_an_episode_and_then_a_step():
    held = {1: range(20, 80), 2: range(90), 3: range(2), 4: range(1), 5: range(7), 6: range(3)}
    shares = {100 * episode + t: 1 / len(held[episode]) for episode in held for t in held[episode]}
    buffer = unequal_lanes()
    batches = [buffer.sample(2000, gr.Unrolls(1, 2, by="episode")) for _ in range(10)]
    assert_proportional([now for batch in batches for now in batch.obs[:, 0].tolist()], shares)


def test_a_long_episode_is_no_likelier_and_its_stretch_is_uniform():
    buffer = gr.ReplayBuffer(100, gr.Episodes(max_length=3), seed=0)
    add_counter(buffer, 1, 7, "terminated")
    add_counter(buffer, 2, 2, "terminated", lane=1)
    shares = {100: 1, 101: 1, 102: 1, 103: 1, 104: 1, 200: 5}
    assert_proportional(buffer.sample(DRAWS).obs[:, 0, 0].tolist(), shares)


def test_a_shuffled_pass_has_every_item_once_in_a_uniform_order():
    buffer = gr.ReplayBuffer(10, seed=0)
    add_counter(buffer, 1, 4)
    add_counter(buffer, 2, 1, lane=1)
    placings = []
    for _ in range(500):
        order = [now for batch in buffer.batches(3) for now in batch.obs[:, 0].tolist()]
        assert sorted(order) == [100, 101, 102, 103, 200]
        placings.append((order[0], order[-1]))
    assert_uniform(placings, [(a, b) for a in order for b in order if a != b])


def test_draws_stay_uniform_while_the_buffer_turns_over():
    buffer = gr.ReplayBuffer(20, gr.Sequences(2), seed=0)
    ages = []
    for t in range(300):
        buffer.add(counter(t), 0, 0.0, counter(t + 1), False, False)
        if t >= 20:
            ages += (t - buffer.sample(20).obs[:, 0, 0]).tolist()
    assert_uniform(ages, range(1, 20))


def test_the_seed_decides_the_draws():
    def draws(seed):
        buffer = gr.ReplayBuffer(100, seed=seed)
        add_counter(buffer, 1, 50)
        return [buffer.sample(20).obs[:, 0].tolist() for _ in range(2)]

    first, second = draws(1)
    assert first != second
    assert draws(1) == [first, second]
    assert draws(2) != [first, second]
    assert draws(None) != draws(None)
