"""A DeviceBuffer and the list model agree on every field of every item, on random histories."""

from itertools import count, product

import numpy as np
import pytest
import torch
from support.list_agreement import Agreement
from support.list_model import ListModel
from support.list_rendering import ACTIONS, Look
from support.list_views import items_of

import gymreplay as gr

LOOKS = [
    Look(),
    Look(absorbing=True, clip=(0.5, 2.0)),
    Look(stack=gr.Stack(3), clip=(-1.0, 2.0)),
    Look(stack=gr.Stack(4, axis="last", padding="zero")),
    Look(images=True, stack=gr.Stack(2, axis="channels", keys=("image",))),
]
ALIGNMENTS = ({}, {"next_obs": True}, {"align": "arrival"})


def random_views(random):
    yield from (gr.Transitions(n_step, 0.5) for n_step in (1, 3))
    for boundary, alignment in product(("cross", "within", "pad"), ALIGNMENTS):
        yield gr.Sequences(
            int(random.integers(1, 7)),
            boundary=boundary,
            time_major=bool(random.integers(2)),
            burn_in=int(random.integers(3)),
            stride=int(random.integers(1, 3)),
            **alignment,
        )


def batched(values):
    if isinstance(values[0], dict):
        return {key: batched([value[key] for value in values]) for key in values[0]}
    return torch.from_numpy(np.stack(values))


class History:
    """Random steps of three envs, with ends, gaps, skipped rows and extras that come and go."""

    def __init__(self, capacity, look, seed, end_chance, **arguments):
        self.random, self.look, self.end_chance = np.random.default_rng(seed), look, end_chance
        self.buffer = gr.DeviceBuffer(
            capacity, device="cpu", transforms=look.transforms, seed=seed, **arguments
        )
        self.model, self.frames = ListModel(capacity), count(1)
        self.sources = [self.model.open() for _ in range(3)]
        self.shown = [next(self.frames) for _ in self.sources]

    def step(self, skip_chance=0.1):
        random, raw = self.random, self.look.raw
        mask = random.random(3) >= skip_chance
        terminated, truncated = random.random((2, 3)) < self.end_chance / 2
        obs = [next(self.frames) if random.random() < 0.03 else frame for frame in self.shown]
        next_obs = [next(self.frames) for _ in obs]
        action, reward = random.integers(ACTIONS, size=3), random.integers(-3, 4, 3) / 1.0
        extras = {"value": random.random(3, np.float32), "weight": random.random(3, np.float32)}
        extras = {name: rows for name, rows in extras.items() if random.random() < 0.7}
        self.buffer.add_batch(
            batched([raw(frame) for frame in obs]),
            *map(torch.from_numpy, (action, reward)),
            batched([raw(frame) for frame in next_obs]),
            *map(torch.from_numpy, (terminated, truncated)),
            extras=extras,
            mask=torch.from_numpy(mask),
        )
        for env in np.flatnonzero(mask):
            ends = bool(terminated[env]), bool(truncated[env])
            own = {name: rows[env] for name, rows in extras.items()}
            step = obs[env], int(action[env]), float(reward[env]), next_obs[env]
            self.model.write(self.sources[env], *step, ends, own)
            self.shown[env] = next(self.frames) if any(ends) else next_obs[env]

    def evict_as_the_buffer_did(self):
        """It may hold fewer steps than its capacity, but they must be the newest."""
        held = self.model.oldest_first
        while len(held) > len(self.buffer):
            held.pop(0).held = False


@pytest.mark.parametrize(("capacity", "end_chance"), [(40, 0.4), (100, 0.08), (1000, 0.2)])
@pytest.mark.parametrize("look", LOOKS, ids=["plain", "absorbing", "stack", "zeros", "dict"])
def test_every_item_of_every_view(look, capacity, end_chance):
    history = History(capacity, look, LOOKS.index(look) + capacity, end_chance)
    for steps in (2, 9, 70):
        for _ in range(steps):
            history.step()
        history.evict_as_the_buffer_did()
        assert len(history.buffer) >= min(len(history.model.steps), capacity // 2)
        # The copy on the host gives each item's key, and is itself checked against the model.
        agreement = Agreement(history.buffer.to_host(), history.model, look)
        for view in random_views(history.random):
            agreement.check_view(view)
            items = items_of(history.model, view, look)
            assert history.buffer.count(view) == len(items), view
            if items:
                every_item = history.buffer.sample(len(items), view, replace=False)
                agreement.check_drawn(every_item, items, view, look, distinct=True)
                agreement.check_drawn(history.buffer.sample(20, view), items, view, look)
        Agreement(history.buffer, history.model, look).check_stats()


def test_long_episodes_fill_the_whole_capacity():
    history = History(3000, Look(), seed=0, end_chance=0.005)
    for _ in range(1500):
        history.step(skip_chance=0)
    assert len(history.buffer) >= 2900


@pytest.mark.parametrize("view", [gr.Transitions(3, 0.5), gr.Sequences(3, stride=2)])
def test_priorities_follow_their_items_through_eviction(view):
    """Known items get priorities of 1 to 4. A new one has the highest so far."""
    look, priority = LOOKS[2], gr.Prioritized(alpha=1, beta=0, eps=0)
    history = History(60, look, seed=0, end_chance=0.1, view=view, priority=priority)
    buffer, given = history.buffer, {}
    for _ in range(8):
        for _ in range(9):
            history.step()
        history.evict_as_the_buffer_did()
        agreement = Agreement(buffer.to_host(priority=None), history.model, look)
        agreement.check_view(view)
        items = items_of(history.model, view, look)
        batch = buffer.sample(len(items), replace=False)
        agreement.check_drawn(batch, items, view, look, distinct=True)
        highest = max(given.values(), default=1)
        masses = np.array([given.get(key, highest) for key in batch.key.tolist()])
        np.testing.assert_allclose(batch.probability, masses / masses.sum(), rtol=1e-6)
        new = {key: float(history.random.integers(1, 4)) for key in batch.key[1::2].tolist()}
        new = {key: value for key, value in new.items() if key not in given}
        new |= {} if given else {int(batch.key[0]): 4.0}
        given |= dict.fromkeys(set(batch.key.tolist()) - set(given), highest) | new
        buffer.update_priorities(torch.tensor([*new]), torch.tensor([*new.values()]))
