"""Sends real signals to record-and-sample loops at seeded random moments, and checks what is left.

Each loop is forked from this process, once it is warm, and ends with `os._exit`. So nothing reaches
the disk unless the handler's own call put it there. An observation spells out its env, episode,
step and last action, so every stored step can be checked by itself.
"""

import argparse
import contextlib
import itertools
import mmap
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import gymreplay as gr
from benchmarks.kills import require
from gymreplay.wrappers import FrameStack, Record, RecordVector

ENVS = ("single", "vector", "pixels")
# What the handler calls, and how it ends. Plain Ctrl-C has no handler.
CASES = (
    *itertools.product(("flush", "close", "save"), ("return", "exit")),
    ("ctrl-c", "close"),
    ("ctrl-c", "go on"),
)
CAPACITY, LENGTH, STACK, SIDE = 150, 9, 3, 40
HANG_SECONDS = 60
# Places in the memory that a loop shares with this process.
STEPS, STEPS_AT_SIGNAL, IN_LIBRARY = range(3)


class Spelling(gym.Env[Any, Any]):
    action_space = gym.spaces.Discrete(100)

    def __init__(self, number: int, pixels: bool) -> None:
        self.number, self.pixels, self.episode, self.t = number, pixels, 0, 0
        self.observation_space = (
            gym.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
            if pixels
            else gym.spaces.Box(0, 2**20, (4,), np.int32)
        )

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.episode, self.t = self.episode + 1, 0
        return self.show(0), {}

    def step(self, action: Any) -> Any:
        self.t += 1
        return self.show(action), self.t / 4, self.t >= LENGTH + self.number, False, {"t": self.t}

    def show(self, action: int) -> np.ndarray:
        words = np.array([self.number, self.episode, self.t, action], np.int32)
        return drawn(words) if self.pixels else words


def drawn(words: np.ndarray) -> np.ndarray:
    frame = np.zeros((SIDE, SIDE), np.uint8)
    frame[0, :16] = words.view(np.uint8)
    frame[1 + words[2] % (SIDE - 1)] = words[1] % 251
    return frame


def spelled(frames: np.ndarray) -> np.ndarray:
    words = np.ascontiguousarray(frames[..., 0, :16]).view(np.int32)
    for frame, own in zip(frames.reshape(-1, SIDE, SIDE), words.reshape(-1, 4), strict=True):
        require(np.array_equal(frame, drawn(own)), "a frame is torn")
    return words


def check_batch(batch: Any) -> np.ndarray:
    """Gives the env, episode and step of each item."""
    obs, next_obs = batch.obs, batch.next_obs
    if obs.ndim == 4:
        stack, next_stack = spelled(obs), spelled(next_obs)
        obs, next_obs = stack[:, -1], next_stack[:, -1]
        ago = np.maximum(obs[:, 2:3] + np.arange(1 - STACK, 1), 0)
        require((stack[..., 2] == ago).all(), "a stack has the wrong frames")
        require((stack[..., 1] == obs[:, 1:2]).all(), "a stack crosses episodes")
        require((stack[:, 1:] == next_stack[:, :-1]).all(), "a stack does not follow on")
    require((next_obs[:, :3] - obs[:, :3] == [0, 0, 1]).all(), "next_obs does not follow obs")
    require((batch.action == next_obs[:, 3]).all(), "an action is wrong")
    require((batch.reward == next_obs[:, 2] / 4).all(), "a reward is wrong")
    require((batch.extras["t"] == next_obs[:, 2]).all(), "an extra is wrong")
    require((batch.terminated == (next_obs[:, 2] >= LENGTH + obs[:, 0])).all(), "an end is wrong")
    return obs[:, :3]


class Loop:
    def __init__(self, kind: str, folder: Path, shared: np.ndarray) -> None:
        self.shared, self.random = shared, np.random.default_rng(0)
        self.buffer = buffer = gr.ReplayBuffer(
            CAPACITY, priority=gr.Prioritized(), path=folder / "stream", flush_seconds=3600, seed=0
        )
        self.is_vector = kind == "vector"
        self.env: Any
        if self.is_vector:
            makers = [lambda number=number: Spelling(number, False) for number in range(3)]
            envs = gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
            self.env = RecordVector(envs, buffer, info_keys=["t"])
        else:
            env = Spelling(0, kind == "pixels")
            self.env = Record(
                FrameStack(env, STACK) if env.pixels else env, buffer, info_keys=["t"]
            )
        self.env.reset()
        self.batches: list[Any] = []

    def turn(self) -> None:
        """A step, a sample and an update."""
        try:
            result = self.env.step(self.random.integers(100, size=3 if self.is_vector else None))
        except gym.error.ResetNeeded:  # Ctrl-C fell in a reset, or in a vector env's step.
            self.env.reset()
            return
        self.shared[STEPS] += 3 if self.is_vector else 1
        if not self.is_vector and result[2]:
            self.env.reset()
        batch = self.buffer.sample(4)
        self.buffer.update_priorities(batch.key, self.random.random(4))
        self.batches.append(batch)


def run_loop(kind: str, case: tuple[str, str], folder: Path, shared: np.ndarray, cue: Any) -> None:
    warnings.simplefilter("ignore")  # A loop that goes on after `close` is told so.
    (call, ending), loop, signals = case, Loop(kind, folder, shared), []

    def handler(number: int, frame: Any) -> None:
        shared[IN_LIBRARY] = str(Path(gr.__file__).parent) in frame.f_code.co_filename
        shared[STEPS_AT_SIGNAL] = shared[STEPS]
        signals.append(number)
        if call == "ctrl-c":
            signal.default_int_handler(number, frame)
        require(len(loop.buffer) <= CAPACITY, "len is wrong in the handler")
        getattr(loop.buffer, call)(*[folder / "save"] * (call == "save"))
        if ending == "exit":
            sys.exit(0)

    signal.signal(signal.SIGINT if call == "ctrl-c" else signal.SIGTERM, handler)
    with contextlib.suppress(SystemExit, KeyboardInterrupt):
        for turn in itertools.count():
            if signals:
                break
            cue(turn)
            loop.turn()
    if ending in ("return", "go on"):
        for _ in range(3 * LENGTH):
            loop.turn()
    if call == "ctrl-c":
        loop.buffer.close()
    for batch in [*loop.batches[-4 * LENGTH :], *loop.buffer.batches(CAPACITY)]:
        check_batch(batch.numpy())


def signal_one(kind: str, case: tuple[str, str], folder: Path, chance: random.Random) -> np.ndarray:
    shared = np.frombuffer(mmap.mmap(-1, 24), np.int64)
    turns, delay = chance.randint(2, 260), chance.uniform(0, 0.003)
    hear, tell = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(HANG_SECONDS)
            run_loop(kind, case, folder, shared, lambda at: at == turns and os.write(tell, b"."))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(tell)
    os.read(hear, 1)
    time.sleep(delay)
    os.kill(child, signal.SIGINT if case[0] == "ctrl-c" else signal.SIGTERM)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(hear)
    require(status != -signal.SIGALRM, "it hung")
    require(status == 0, f"the loop ended with status {status}")
    return shared


def check_dataset(folder: Path, case: tuple[str, str], steps_at_signal: int) -> int:
    buffer = gr.load(folder / ("save" if case[0] == "save" else "stream"), priority=None)
    require(buffer.stats.total_steps >= steps_at_signal, "steps before the signal were lost")
    places = check_batch(next(buffer.batches(len(buffer), shuffle=False)).numpy())
    for env in np.unique(places[:, 0]):
        _, episodes, steps = places[places[:, 0] == env].T
        counts = (episodes - 1) * (LENGTH + env) + steps
        if case != ("ctrl-c", "go on"):
            require((np.diff(counts) == 1).all(), "a step is missing or repeated")
        require((np.diff(counts) >= 1).all(), "a step is repeated")
        require(case[0] == "save" or counts[0] == 0, "the first steps are missing")
    return len(buffer)


def warm_up() -> None:
    """Loads the kernels once, rather than in every loop."""
    for kind in ENVS:
        with tempfile.TemporaryDirectory() as name:
            loop = Loop(kind, Path(name), np.zeros(3, np.int64))
            for _ in range(200):
                loop.turn()
            loop.buffer.save(Path(name, "save"))
            loop.buffer.close()
            check_dataset(Path(name), ("save", "return"), 200)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.signals", description=__doc__)
    parser.add_argument("signals", type=int, nargs="?", default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    warm_up()
    totals: Counter[str] = Counter()
    runs = itertools.cycle(itertools.product(ENVS, CASES))
    for number, (kind, case) in enumerate(itertools.islice(runs, arguments.signals)):
        with tempfile.TemporaryDirectory() as name:
            try:
                shared = signal_one(kind, case, Path(name), chance)
                steps = check_dataset(Path(name), case, shared[STEPS_AT_SIGNAL])
            except (AssertionError, gr.DatasetError) as fault:
                print(f"signal {number} ({kind}, {', '.join(case)}): {fault}", flush=True)
                continue
        totals.update(sound=1, steps=steps, inside=int(shared[IN_LIBRARY]))
    print(
        f"{totals['sound']} of {arguments.signals} sound; {totals['inside']} landed in gymreplay's "
        f"own code; {totals['steps']:,} steps checked"
    )
    sys.exit(totals["sound"] != arguments.signals)


if __name__ == "__main__":
    main()
