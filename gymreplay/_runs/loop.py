"""The recording loops. Each yields after every call of `step`, so its caller can stop it there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from gymreplay._config.settings import RunSettings
from gymreplay._runs.policies import Policy


@dataclass(frozen=True)
class Tally:
    """Steps and finished episodes recorded so far."""

    steps: int = 0
    episodes: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.steps + other.steps, self.episodes + other.episodes)

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(self.steps - other.steps, self.episodes - other.episodes)

    def of(self, unit: str) -> int:
        return self.steps if unit == "steps" else self.episodes


def play(env: Any, policy: Policy, run: RunSettings) -> Iterator[Tally]:
    """Step a recording env until exactly `run.steps` or `run.episodes` are recorded."""
    if 0 in (run.steps, run.episodes):
        return iter(())
    if isinstance(env, VectorEnv):
        return _play_vector(env, policy, run)
    return _play_single(env, policy, run)


def _play_single(env: Any, policy: Policy, run: RunSettings) -> Iterator[Tally]:
    steps = episodes = 0
    obs, _ = env.reset(seed=run.seed)
    ended = False
    while steps != run.steps and episodes != run.episodes:
        if ended:
            obs, _ = env.reset()
        obs, _, terminated, truncated, _ = _step(env, policy, obs)
        ended = bool(terminated or truncated)
        steps += 1
        episodes += ended
        yield Tally(steps, episodes)


def _play_vector(env: Any, policy: Policy, run: RunSettings) -> Iterator[Tally]:
    """For an env that autoresets on the step after an end, which is then not a step."""
    count = env.num_envs
    # Each env owes its share. Taking the first episodes to finish would favour short ones.
    owed = np.full(count, math.inf)
    if run.episodes is not None:
        owed[:] = run.episodes // count
        owed[: run.episodes % count] += 1
    steps = episodes = 0
    resetting = np.zeros(count, dtype=bool)
    env.recording[:] = owed > 0
    obs, _ = env.reset(seed=run.seed)

    while steps != run.steps and episodes != run.episodes:
        stepping = env.recording & ~resetting
        if run.steps is not None and run.steps - steps < count:
            surplus = np.flatnonzero(stepping)[run.steps - steps :]
            if len(surplus):
                env.buffer.flush()  # so that their cuts are implied, and not taken for ends
            env.recording[surplus] = stepping[surplus] = False
        obs, _, terminated, truncated, _ = _step(env, policy, obs)
        resetting = terminated | truncated
        finished = stepping & resetting
        steps += int(np.count_nonzero(stepping))
        episodes += int(np.count_nonzero(finished))
        owed -= finished
        env.recording &= owed > 0
        yield Tally(steps, episodes)


def _step(env: Any, policy: Policy, obs: Any) -> Any:
    action, extras = policy(obs)
    if extras:
        env.annotate(**extras)
    return env.step(action)
