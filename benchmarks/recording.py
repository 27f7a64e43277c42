"""What recording adds to a step."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

import gymreplay as gr
from benchmarks import peers
from benchmarks.timing import OURS, Call, Result, against_fastest, rounds_of
from gymreplay.wrappers import Record, make_atari

CAPACITY = 100_000
TURN = 64


class StillEnv(gym.Env[Any, Any]):
    """HalfCheetah's spaces with no physics, whose noise would drown a microsecond."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (17,))
        self.action_space = gym.spaces.Box(0, 1, (6,))
        self._obs, self._steps = np.ones(17, np.float32), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._steps = 0
        return self._obs, {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        return self._obs, 1.0, False, self._steps == 1000, {}


def stepper(env: gym.Env[Any, Any]) -> Call:
    """Takes the next step of a run that is the same for every env of one kind."""
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = itertools.cycle([env.action_space.sample() for _ in range(1000)])

    def step() -> None:
        _, _, terminated, truncated, _ = env.step(next(actions))
        if terminated or truncated:
            env.reset()

    return step


def run() -> Iterator[Result]:
    buffer = gr.ReplayBuffer(CAPACITY)
    calls = {"bare": stepper(StillEnv()), OURS: stepper(Record(StillEnv(), buffer))}
    for _ in range(2 * CAPACITY):  # So that every timed step also evicts one.
        calls[OURS]()
    buffer.sample(1)  # So that an index is kept up to date too.
    rounds = rounds_of(calls | peers.state_adders(CAPACITY), rounds=21, seconds=0.03)
    rounds[OURS] = list(np.subtract(rounds[OURS], rounds.pop("bare")))
    assert len(buffer) == CAPACITY
    times = {name: statistics.median(own) for name, own in rounds.items()}
    yield against_fastest("Record a state step: wrapped minus bare", times, target=2)

    buffer = gr.ReplayBuffer(CAPACITY)
    yield overhead("Record Pong with compression", buffer, target=5)


def overhead(work: str, buffer: gr.ReplayBuffer, target: float) -> Result:
    """Two Pongs play the same game in turns of 64 steps, one of them recorded."""
    bare, recorded = make_atari("ALE/Pong-v5"), Record(make_atari("ALE/Pong-v5"), buffer)
    steps = {"bare": stepper(bare), OURS: stepper(recorded)}
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(20 + 200):
        for name, step in steps.items():
            start = time.perf_counter()
            for _ in range(TURN):
                step()
            rounds[name].append((time.perf_counter() - start) / TURN * 1e6)
    recorded.close()
    times = {name: statistics.mean(own[20:]) for name, own in rounds.items()}
    percent = 100 * (times[OURS] / times["bare"] - 1)
    return Result(work, f"{percent:.1f}% over the bare env", f"{target}%", percent <= target, times)
