"""Padded episodes and MuZero's unrolls, beside the per-item Python that research code uses."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import gymreplay as gr
from benchmarks.timing import OURS, Result, against_fastest, race

BATCH, EPISODES, LONGEST, ACTIONS = 256, 2000, 100, 4
UNROLL, N_STEP, GAMMA = 5, 10, 0.997
PLAIN = "plain Python"

Game = dict[str, Any]


def run() -> Iterator[Result]:
    random, buffer = np.random.default_rng(0), gr.ReplayBuffer(None, seed=0)
    games = [_game(number, random) for number in range(EPISODES)]
    for game in games:
        steps, search = (game["obs"], game["action"], game["reward"]), game["extras"]
        buffer.add_episode(*steps, terminated=True, extras=search)
    view: Any = gr.Episodes(LONGEST)
    batch = buffer.sample(BATCH, view)
    _check(batch, plain_episodes([games[int(number)] for number in batch.obs[:, 0, 0]]))
    rivals = {
        OURS: lambda: buffer.sample(BATCH, view),
        PLAIN: lambda: plain_episodes([games[i] for i in random.integers(EPISODES, size=BATCH)]),
    }
    yield against_fastest("Episodes, batch 256", race(rivals), target=10)

    view = gr.Unrolls(UNROLL, N_STEP, GAMMA)
    roots = [(game, step) for game in games for step in range(len(game["reward"]))]
    batch = buffer.sample(BATCH, view)
    drawn = zip(batch.obs[:, 0].int().tolist(), batch.step.tolist(), strict=True)
    expected = plain_unrolls([(games[number], step) for number, step in drawn], random)
    expected["action"] = torch.where(batch.mask[:, :-1], expected["action"], batch.action)
    _check(batch, expected)
    rivals[PLAIN] = lambda: plain_unrolls(
        [roots[i] for i in random.integers(len(roots), size=BATCH)], random
    )
    yield against_fastest("Unrolls, batch 256", race(rivals), target=10)


def plain_episodes(games: list[Game]) -> dict[str, Any]:
    items = []
    for game in games:
        length = len(game["reward"])
        item = {name: game[name] for name in ("obs", "action", "reward")}
        item |= {"mask": np.ones(length, bool), "done": np.arange(length) == length - 1}
        item |= game["extras"]
        for name, values in item.items():
            padding = np.full((LONGEST - length, *values.shape[1:]), name == "done", values.dtype)
            item[name] = np.concatenate([values, padding])
        items.append(item | {"length": np.array(length)})
    return _collate(items)


def plain_unrolls(roots: list[tuple[Game, int]], random: np.random.Generator) -> dict[str, Any]:
    items = []
    for game, root in roots:
        rewards, length = game["reward"].tolist(), len(game["reward"])
        item: Game = {name: [] for name in ("action", "reward", "value", "policy", "mask")}
        for step in range(root, root + UNROLL + 1):
            value = sum(GAMMA**k * r for k, r in enumerate(rewards[step : step + N_STEP]))
            if step + N_STEP < length:
                value += GAMMA**N_STEP * float(game["extras"]["value"][step + N_STEP])
            is_real = step < length
            item["value"].append(value)
            item["mask"].append(is_real)
            policy = game["extras"]["policy"][step] if is_real else [1 / ACTIONS] * ACTIONS
            item["policy"].append(policy)
            if step < root + UNROLL:
                item["reward"].append(rewards[step] if is_real else 0.0)
                item["action"].append(game["action"][step] if is_real else random.integers(ACTIONS))
        items.append(item | {"obs": game["obs"][root]})
    return _collate(items)


def _game(number: int, random: np.random.Generator) -> Game:
    """An observation's first number names its episode, for the checks."""
    length = int(random.integers(10, LONGEST + 1))
    obs = random.random((length + 1, 17), np.float32)
    obs[:, 0] = number
    policy, value = random.random((length, ACTIONS), np.float32), random.random(length, np.float32)
    return {
        "obs": obs,
        "action": random.integers(ACTIONS, size=length),
        "reward": random.random(length, np.float32),
        "extras": {"policy": policy, "value": value},
    }


def _collate(items: list[Game]) -> dict[str, Any]:
    return {name: torch.from_numpy(np.array([item[name] for item in items])) for name in items[0]}


def _check(batch: gr.Batch, expected: dict[str, Any]) -> None:
    for name, values in expected.items():
        ours = getattr(batch, name) if hasattr(batch, name) else batch.extras[name]
        assert torch.allclose(ours.double(), values.double()), name
