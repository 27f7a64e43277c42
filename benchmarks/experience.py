"""The data that every library is filled with. Frames are real, and cached between runs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

import gymreplay as gr
from gymreplay.wrappers import make_atari, make_dmc

Array = NDArray[Any]

CACHE = Path("runs/bench-frames")
GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest", "Enduro")
STACK = 4


@dataclass(frozen=True)
class Episode:
    """T+1 observations and T of the rest. It terminates."""

    obs: Array
    action: Array
    reward: Array

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def done(self) -> Array:
        return np.arange(len(self)) == len(self) - 1

    def stacks(self) -> Array:
        """(T+1, 4, ...), padded with the first frame."""
        times = np.arange(len(self) + 1)[:, None] + np.arange(1 - STACK, 1)
        return self.obs[np.maximum(times, 0)]


def state_episodes(steps: int, length: int = 1000) -> list[Episode]:
    """HalfCheetah's shapes. An action's first number names its step, for the checks."""
    random, episodes = np.random.default_rng(0), []
    for start in range(0, steps, length):
        action = random.random((length, 6), np.float32)
        action[:, 0] = start + np.arange(length)
        obs = random.random((length + 1, 17), np.float32)
        episodes.append(Episode(obs, action, random.random(length, np.float32)))
    return episodes


def atari_episodes(game: str, steps: int) -> list[Episode]:
    """12,000 frames of random play, repeated to fill `steps`. A reward names its step."""
    played = _played(game, 12_000, lambda: make_atari(f"ALE/{game}-v5"), lambda stack: stack[-1])
    return list(_repeated(played, steps, np.zeros((), np.int64)))


def walker_episodes(steps: int) -> list[Episode]:
    """1,500 frames of random play at 5 bits, repeated to fill `steps`."""
    played = _played("walker", 1500, lambda: make_dmc("walker-walk"), lambda frame: frame & 0xF8)
    return list(_repeated(played, steps, np.zeros(6, np.float32)))


def filled(episodes: list[Episode], *view: Any, **arguments: Any) -> gr.ReplayBuffer:
    buffer = gr.ReplayBuffer(sum(map(len, episodes)), *view, seed=0, **arguments)
    for episode in episodes:
        buffer.add_episode(episode.obs, episode.action, episode.reward, terminated=True)
    return buffer


def _repeated(played: list[Array], steps: int, action: Array) -> Iterator[Episode]:
    start = 0
    for frames in itertools.cycle(played):
        length = min(len(frames) - 1, steps - start)
        if not length:
            return
        actions = np.repeat(action[None], length, axis=0)
        yield Episode(frames[: length + 1], actions, start + np.arange(length, dtype=np.float32))
        start += length


def _played(name: str, steps: int, make: Any, frame_of: Any) -> list[Array]:
    path = CACHE / f"{name}-{steps}.npz"
    if not path.exists():
        env: gym.Env[Any, Any] = make()
        env.action_space.seed(0)
        episodes: list[list[Array]] = []
        while sum(map(len, episodes)) < steps:
            episodes.append([frame_of(env.reset(seed=len(episodes))[0])])
            terminated = truncated = False
            while not (terminated or truncated):
                obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
                episodes[-1].append(frame_of(obs))
        env.close()
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(path, *map(np.stack, episodes))
    with np.load(path) as stored:
        return [stored[name] for name in stored.files]
