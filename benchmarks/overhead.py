"""What recording adds to the time of a real env."""

import itertools
import statistics
import time
from typing import Any

import gymnasium as gym

import gymreplay as gr
from benchmarks.timing import OURS, Call, Result
from gymreplay.wrappers import Record, make_atari

TURN = 64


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
