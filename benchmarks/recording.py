"""What recording adds to a step."""

import statistics
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

import gymreplay as gr
from benchmarks import peers
from benchmarks.overhead import overhead, stepper
from benchmarks.timing import OURS, Result, against_fastest, rounds_of
from gymreplay.wrappers import Record

CAPACITY = 100_000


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
