"""The recording loops. Each yields after every call of `step`, so its caller can stop it there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gymreplay._config.settings import RecordSettings, RunSettings, Settings
from gymreplay._runs.build import Recorder
from gymreplay._runs.policies import Policy
from gymreplay._store.values import as_array
from gymreplay.wrappers import Record, RecordVector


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


def play(env: Recorder, policy: Policy, settings: Settings) -> Iterator[Tally]:
    """Step a recording env until exactly `run.steps` or `run.episodes` are recorded."""
    run = settings.run
    if 0 in (run.steps, run.episodes):
        return iter(())
    if isinstance(env, RecordVector):
        return _play_vector(env, policy, run, settings.record)
    return _play_single(env, policy, run)


def _play_single(env: Record, policy: Policy, run: RunSettings) -> Iterator[Tally]:
    steps = episodes = 0
    obs, _ = env.reset(seed=run.seed)
    ended = False
    while steps != run.steps and episodes != run.episodes:
        if ended:
            obs, _ = env.reset()
        obs, _, terminated, truncated, _ = env.step(_act(env, policy, obs))
        ended = bool(terminated or truncated)
        steps += 1
        episodes += ended
        yield Tally(steps, episodes)


def _play_vector(
    env: RecordVector, policy: Policy, run: RunSettings, record: RecordSettings
) -> Iterator[Tally]:
    """Neither a next-step autoreset nor a step that the recorder drops counts as a step."""
    count = env.num_envs
    # Each env plays a fixed share. Taking the first episodes to finish would favour short ones.
    remaining = np.full(count, math.inf)
    if run.episodes is not None:
        remaining[:] = run.episodes // count
        remaining[: run.episodes % count] += 1
    steps = episodes = 0
    resetting = has_steps = np.zeros(count, dtype=bool)
    env.recording[:] = remaining > 0
    obs, _ = env.reset(seed=run.seed)

    while steps != run.steps and episodes != run.episodes:
        stepping = env.recording & ~resetting
        if run.steps is not None and run.steps - steps < count:
            extra = np.flatnonzero(stepping)[run.steps - steps :]
            if len(extra):
                env.buffer.flush()  # A cut after a flush is not stored as an episode's end.
            env.recording[extra] = stepping[extra] = False
        obs, _, terminated, truncated, _ = env.step(_act(env, policy, obs))
        terminated = as_array("terminated", terminated).astype(bool)
        ended = terminated | as_array("truncated", truncated).astype(bool)
        finished = stepping & ended
        if record.autoreset_mode != "SameStep":
            resetting = ended
        elif record.final_obs == "missing":
            stepping &= terminated | ~ended
            finished &= stepping | has_steps  # Else its only step was dropped.
            has_steps = ~ended
        steps += int(np.count_nonzero(stepping))
        episodes += int(np.count_nonzero(finished))
        remaining -= finished
        env.recording &= remaining > 0
        yield Tally(steps, episodes)


def _act(env: Recorder, policy: Policy, obs: object) -> object:
    action, extras = policy(obs)
    if extras:
        env.annotate(**extras)
    return action
