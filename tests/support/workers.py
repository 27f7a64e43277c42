"""What the tests of both engines share: a config, ways to run it, and a plain model of its data."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
from typer.testing import CliRunner

import gymreplay as gr
from gymreplay._cli import app
from gymreplay._datasets.reader import Dataset
from gymreplay._runs.replay.verify import Replay
from gymreplay._runs.workers.coordinator import _Coordinator
from gymreplay._store.rows import RESETS, START
from support import worker_policy


def set_up(folder):
    """Writes run.yaml, with the policy's file beside it."""
    (folder / "notes").mkdir()
    shutil.copy(worker_policy.__file__, folder / "pilot.py")
    config = {
        "env": "CartPole-v1",
        "buffer": {"flush_seconds": 0.05},
        "policy": {"factory": "pilot.py:pilot", "kwargs": {"notes": str(folder / "notes")}},
        "run": {"steps": 301, "seed": 7, "workers": 2},
        "output": "out",
    }
    (folder / "run.yaml").write_text(json.dumps(config))


def record(*arguments, exits=0, config="run.yaml"):
    """In this process, and without the closing batch, which would load torch."""
    with mock.patch.object(sys.modules["gymreplay._cli.record"], "_show_batch"):
        result = CliRunner().invoke(app, ["record", config, *arguments], catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return result.output


@contextmanager
def command(*arguments):
    """As a shell starts it: in a process group of its own. It writes to the file log."""
    line = [sys.executable, "-m", "gymreplay", "record", "run.yaml", *arguments]
    marked = os.environ | {"WORKERS_TEST": str(Path.cwd())}
    with Path("log").open("w") as log:
        process = subprocess.Popen(line, stdout=log, stderr=log, env=marked, start_new_session=True)
    try:
        yield process
    finally:
        for pid in descendants():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


def hanging(**arguments):
    """The override that makes envs hang in their 31st step."""
    arguments = {"notes": str(Path("notes").absolute()), "at": 31} | arguments
    return f"wrappers={json.dumps([{'pilot.py:Hanging': arguments}])}"


def hung():
    return len(list(Path("notes").glob("*.hung")))


def descendants():
    """The living processes that `command` started in this folder, wherever they are by now."""
    mark, found = f"WORKERS_TEST={Path.cwd()}\0".encode(), []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if mark in file.read_bytes():
                found.append(int(file.parent.name))
    return found


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def notes():
    return [json.loads(file.read_text()) for file in sorted(Path("notes").glob("*.json"))]


def parts(path="out"):
    """For each part, what its steps led to."""
    return [
        [
            (*row["obs"].tolist(), int(row["action"]), float(row["reward"]))
            for rows in groups
            for row in rows.records
            if not row["flags"] & START
        ]
        for groups in Dataset(path).read_parts()
    ]


def counts(path="out"):
    """Of each part's steps, also while there is no dataset yet."""
    try:
        return [len(part) for part in parts(path)]
    except gr.DatasetError:
        return []


def seeds(path="out"):
    """For each part, the seeds of its resets."""
    return [
        [
            call["seed"]
            for rows in groups
            for calls in (rows.sparse[RESETS][1] if RESETS in rows.sparse else ())
            for call in calls
            if call["seed"] is not None
        ]
        for groups in Dataset(path).read_parts()
    ]


def plain_loop(seed, steps):
    env, taken = gym.make("CartPole-v1"), []
    obs, _ = env.reset(seed=seed)
    while len(taken) < steps:
        action = int(worker_policy.act(obs))
        obs, reward, terminated, truncated, _ = env.step(action)
        taken.append((*np.asarray(obs).tolist(), action, reward))
        if terminated or truncated:
            obs, _ = env.reset()
    return taken


def assert_whole(total, path="out"):
    """Exactly so many steps, none of them twice, and each as the env gives it again."""
    steps = [step for part in parts(path) for step in part]
    assert len(steps) == len(set(steps)) == total
    outcome = Replay(Dataset(path)).run()
    assert (outcome.matched, outcome.difference) == (total, None)


@contextmanager
def killing_a_held_worker(path="out", at=50):
    """Once both workers have written `at` steps and are held up, kills one and frees the other."""

    def kill():
        try:
            wait_until(lambda: counts(path) == [at, at])
            os.kill(notes()[0]["pid"], signal.SIGKILL)
        finally:
            Path("notes/go").touch()

    with ThreadPoolExecutor(1) as thread:
        killed = thread.submit(kill)
        yield
        killed.result()


@contextmanager
def timing_out_once_hung(monkeypatch, workers=2):
    """Moves the owner's clock on once an env hangs and the other workers have finished."""
    abort_hung, jumps = _Coordinator._abort_hung, [1001]

    def later(owner, engine):
        if jumps and hung() and len(owner._finished) == workers - 1:
            owner._clock += jumps.pop()
        abort_hung(owner, engine)

    monkeypatch.setattr(_Coordinator, "_abort_hung", later)
    yield
    assert not jumps


def assert_one_was_replaced_after(at, path="out"):
    """The steps before the kill are there once, and the replacement's follow from a new seed."""
    assert sorted(map(len, seeds(path))) == [1, 2]
    for part, own, share in zip(parts(path), seeds(path), (151, 150), strict=True):
        lengths = [share] if len(own) == 1 else [at, share - at]
        assert part == [
            step for pair in zip(own, lengths, strict=True) for step in plain_loop(*pair)
        ]
    assert_whole(301, path)
