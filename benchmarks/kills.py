"""Kills recording processes with SIGKILL, and checks what each leaves against a reference run.

Each recorder is forked from this process, once it is warm. It streams a vector env to one dataset,
and saves its buffer over another again and again.
"""

import argparse
import mmap
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import gymreplay as gr
from gymreplay.wrappers import RecordVector

ENVS = 3
CALLS = 1500
CAPACITY = 100
FLUSH_EVERY, SAVE_EVERY = 11, 60
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")

# Where a kill is aimed: the function that it falls in, and how many file operations may come first.
STAGES = {"flush": ("seal", 300), "merge": ("_merge", 100), "save": ("write_save", 200)}
MOMENTS = ("any", "flush", "any", "merge", "any", "save")
FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}

Steps = dict[str, np.ndarray]


def make_envs() -> Any:
    return gym.make_vec("CartPole-v1", ENVS, vectorization_mode="sync", max_episode_steps=25)


def actions() -> Iterator[tuple[int, np.ndarray]]:
    return enumerate(np.random.default_rng(0).integers(2, size=(CALLS, ENVS)), start=1)


def reference_run() -> Steps:
    """The steps of the bare env, in the order in which they happened."""
    envs, steps = make_envs(), []
    obs, _ = envs.reset(seed=0)
    resetting = np.zeros(ENVS, bool)
    for call, action in actions():
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        for env in np.flatnonzero(~resetting):
            values = obs, action, reward, next_obs, terminated, truncated
            steps.append((call, env, *(value[env] for value in values)))
        obs, resetting = next_obs, terminated | truncated
    columns = map(np.array, zip(*steps, strict=True))
    return dict(zip(("call", "env", *FIELDS), columns, strict=True))


def record(folder: Path, reports: np.ndarray, on_call: Callable[[int], None]) -> None:
    """Keeps in `reports` the calls after which a flush, and a save, last returned."""
    buffer = gr.ReplayBuffer(CAPACITY, path=folder / "stream", flush_seconds=0.005)
    envs = RecordVector(make_envs(), buffer)
    envs.reset(seed=0)
    for call, action in actions():
        on_call(call)
        envs.annotate(env=np.arange(ENVS))
        envs.step(action)
        if call % FLUSH_EVERY == 0:
            buffer.flush()
            reports[0] = call
        if call % SAVE_EVERY == 1:
            buffer.save(folder / "save")
            reports[1] = call


def die_in(function: str, operations: int, reports: np.ndarray) -> None:
    """Makes this process kill itself at a file operation in `function`, after the first save."""
    countdown = iter(range(operations, -1, -1))

    def hook(event: str, _: Any) -> None:
        if event in FILE_EVENTS and reports[1]:
            callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
            in_save = "write_save" in callers
            if function in callers and in_save == (function == "write_save"):  # noqa: SIM102
                if next(countdown, 0) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def kill_one(folder: Path, moment: str, chance: random.Random) -> tuple[int, int]:
    """Records until the kill, and gives the last calls that were reported flushed and saved."""
    reports = np.frombuffer(mmap.mmap(-1, 16), np.int64)
    cue, delay = chance.randint(2, 400), chance.uniform(0, 0.02)
    operations = chance.randrange(STAGES[moment][1]) if moment in STAGES else 0
    hear, tell = os.pipe()
    if (child := os.fork()) == 0:
        try:
            if moment in STAGES:
                die_in(STAGES[moment][0], operations, reports)
            record(folder, reports, lambda call: call == cue and os.write(tell, b"."))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(tell)
    if moment == "any":
        os.read(hear, 1)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(hear)
    require(status == -signal.SIGKILL, "the recorder ended before its kill")
    return int(reports[0]), int(reports[1])


def require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def steps_of(buffer: gr.ReplayBuffer, env: int) -> Steps:
    if len(buffer) == 0:
        return {name: np.zeros(0) for name in FIELDS}
    stored = buffer[:]
    return {name: stored[name][stored["extras"]["env"] == env] for name in FIELDS}


def require_equal(actual: Steps, expected: Steps, what: str) -> None:
    for name in FIELDS:
        require(actual[name].tolist() == expected[name].tolist(), f"{what} differs in {name}")


def check_stream(path: Path, reference: Steps, flushed: int) -> int:
    buffer = gr.load(path)
    for env in range(ENVS):
        actual, own = steps_of(buffer, env), np.flatnonzero(reference["env"] == env)
        count = len(actual["obs"])
        require(count >= (reference["call"][own] <= flushed).sum(), f"env {env} lost flushed steps")
        expected = {name: reference[name][own[:count]] for name in FIELDS}
        expected["truncated"][-1:] |= ~expected["terminated"][-1:]  # the kill cut its episode
        require_equal(actual, expected, f"env {env} of the stream")
    return len(buffer)


def check_save(path: Path, reference: Steps, saved: int) -> None:
    buffer = gr.load(path)
    total = buffer.stats.total_steps
    allowed = [(reference["call"] <= call).sum() for call in (saved, saved + SAVE_EVERY)]
    require(total in allowed, "the save is neither the old one nor the new one")
    held = np.arange(max(total - CAPACITY, 0), total)
    for env in range(ENVS):
        own = held[reference["env"][held] == env]
        expected = {name: reference[name][own] for name in FIELDS}
        require_equal(steps_of(buffer, env), expected, f"env {env} of the save")


def check_next_writer(folder: Path, survived: int) -> None:
    """Both folders can be written again, which clears what the kill left half done."""
    with gr.ReplayBuffer(CAPACITY, path=folder / "stream") as buffer:
        envs = RecordVector(make_envs(), buffer)
        envs.reset(seed=1)
        envs.step(np.zeros(ENVS, np.int64))
        buffer.save(folder / "save")
    require(len(gr.load(folder / "stream")) == survived + ENVS, "carrying on lost steps")
    require(not list(folder.rglob("*.unfinished")), "an unfinished file was left")
    require(len(list(folder.glob("save/part-*"))) == 1, "an old save was left")


def warm_up(reference: Steps) -> None:
    """Loads the kernels once, rather than in every recorder."""
    with tempfile.TemporaryDirectory() as name:
        with gr.ReplayBuffer(CAPACITY, path=Path(name)) as buffer:
            envs = RecordVector(make_envs(), buffer)
            envs.reset(seed=0)
            for call, action in actions():
                if call <= 2 * SAVE_EVERY:
                    envs.annotate(env=np.arange(ENVS))
                    envs.step(action)
            buffer.save(Path(name) / "save")
        check_stream(Path(name), reference, 2 * SAVE_EVERY)
        check_save(Path(name) / "save", reference, 2 * SAVE_EVERY)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kills", description=__doc__)
    parser.add_argument("kills", type=int, nargs="?", default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, reference = random.Random(arguments.seed), reference_run()
    warm_up(reference)
    sound: Counter[str] = Counter()
    steps = 0
    for number in range(arguments.kills):
        moment = MOMENTS[number % len(MOMENTS)]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            try:
                flushed, saved = kill_one(folder, moment, chance)
                survived = check_stream(folder / "stream", reference, flushed)
                check_save(folder / "save", reference, saved)
                check_next_writer(folder, survived)
            except (AssertionError, gr.DatasetError) as fault:
                print(f"kill {number} ({moment}): {fault}", flush=True)
                continue
        sound[moment] += 1
        steps += survived
    by_moment = ", ".join(f"{moment} {count}" for moment, count in sound.items())
    print(f"{sound.total()} of {arguments.kills} sound ({by_moment}); {steps:,} steps compared")
    sys.exit(sound.total() != arguments.kills)


if __name__ == "__main__":
    main()
