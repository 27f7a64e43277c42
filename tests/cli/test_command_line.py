"""The real command, in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import TESTS
from support.run_envs import COUNTER

import gymreplay as gr
from gymreplay._cli.terminal import status

COMMAND = [sys.executable, "-m", "gymreplay"]

# A policy that logs what it is shown: a record of the run that owes nothing to the buffer.
WITNESS = """
import numpy as np

def make(action_space):
    def act(obs):
        with open("seen.npy", "ab") as log:
            np.save(log, obs)
        return action_space.sample()
    return act
"""
WATCHED = "policy={factory: 'witness.py:make'}"

# Says when it has acted 50 times, and waits for leave to go on.
PAUSING = """
import itertools, sys

def make(action_space):
    calls = itertools.count(1)
    def act(obs):
        if next(calls) == 50:
            print("paused", flush=True)
            sys.stdin.readline()
        return action_space.sample()
    return act
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)


def gymreplay(*arguments, exits=0):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == exits, done.stderr
    return done


def witnessed(calls):
    with open("seen.npy", "rb") as log:
        return np.stack([np.load(log) for _ in range(calls)])


def in_order(path, view=None):
    [batch] = gr.load(path).batches(10_000, view, shuffle=False)
    return batch


def test_pong_gives_back_the_frames_that_the_agent_saw():
    Path("witness.py").write_text(WITNESS)
    done = gymreplay("record", "pong", "run.steps=400", WATCHED)

    assert "Recorded 400 steps" in done.stdout
    assert "obs (4, 4, 84, 84) uint8" in " ".join(done.stdout.split())
    env_by_env = witnessed(100).swapaxes(0, 1).reshape(400, 4, 84, 84)
    assert len({stack.tobytes() for stack in env_by_env}) > 200
    np.testing.assert_array_equal(in_order("runs/pong").obs.numpy(), env_by_env, strict=True)


@pytest.mark.gl
def test_walker_gives_back_the_frames_that_the_agent_saw_before_the_noise(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.delenv("PYOPENGL_PLATFORM", raising=False)
    Path("witness.py").write_text(WITNESS)
    done = gymreplay("record", "walker", "run.steps=50", WATCHED)

    assert "obs (50, 4, 3, 64, 64) float32" in " ".join(done.stdout.split())
    seen = witnessed(50)
    sampled = in_order("runs/walker", gr.Sequences(50)).obs[0].numpy()
    seen_levels, levels = (np.floor((x.astype(float) + 0.5) * 32) for x in (seen, sampled))
    assert len({frame.tobytes() for frame in seen_levels}) == 50
    np.testing.assert_array_equal(levels, seen_levels)
    assert not np.array_equal(sampled, seen)


def test_the_same_seed_gives_the_same_data_in_workers_too(command):
    shared = ["record", "cartpole", "env.num_envs=2", "run.steps=301"]
    assert command(*shared, "output=sync")[0] == 0
    gymreplay(*shared, "output=async", "env.vectorization=async")
    first, second = in_order("sync"), in_order("async")
    assert len(first.obs) == 301
    for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated"):
        assert getattr(first, name).equal(getattr(second, name))


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize(
    ("stop", "overrides"),
    [(signal.SIGINT, []), (signal.SIGTERM, []), (signal.SIGINT, ["env.vectorization=async"])],
)
def test_stopping_finishes_the_step_in_hand_and_keeps_everything(stop, overrides):
    Path("pausing.py").write_text(PAUSING)
    arguments = [f"env.id={COUNTER}", "run.seed=1000", "policy={factory: 'pausing:make'}"]
    with subprocess.Popen(
        [*COMMAND, "record", "cartpole", *arguments, *overrides],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.stdout.readline() == "paused\n"
        os.killpg(process.pid, stop)  # to the whole group, as a terminal does
        out, errors = process.communicate("\n", timeout=120)

    assert process.returncode == 1
    assert "Stopped early, with 50 steps" in out
    assert "Traceback" not in errors
    batch = in_order("runs/cartpole", gr.Transitions())
    assert batch.obs[:, 0].tolist() == list(range(100, 150))
    assert batch.truncated.tolist() == [False] * 49 + [True]


def test_info_and_a_second_recording_into_the_same_output():
    name = "[bold]my run"  # text, not markup
    Path("run.yaml").write_text(f"env: {COUNTER}\nrun: {{episodes: 3}}\noutput: '{name}'")
    assert f"6 steps and 3 complete episodes in {name}" in gymreplay("record", "run.yaml").stdout
    refusal = gymreplay("record", "run.yaml", exits=2).stderr
    assert refusal.startswith(f"error: run.yaml:3: output {name} already exists")

    summary = json.loads(gymreplay("info", name, "--json").stdout)
    assert [summary[key] for key in ("steps", "episodes", "mean_length")] == [6, 3, 2]
    assert summary["mean_return"] == 2
    assert summary["action_space"] == "Discrete(3, start=-1)"
    files = [path for path in Path(name).rglob("*") if path.is_file()]
    assert summary["size_on_disk"] == sum(path.stat().st_size for path in files)
    assert summary["provenance"]["config"]["run"].items() >= {"episodes": 3, "seed": 0}.items()

    lines = [" ".join(line.split()) for line in gymreplay("info", name).stdout.splitlines()]
    assert {f"path {name}", "steps 6", "action_space Discrete(3, start=-1)"} <= set(lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["record", "pongg"], "did you mean pong?"),
        (["record", "cartpole", "buffer.device=cuda:99"], "cuda:99"),
        (["record", "cartpole", "policy=absent.py:act"], "absent.py"),
        (["info", "no\x1b[2Jwhere"], "no\\x1b[2Jwhere"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(arguments, message):
    done = gymreplay(*arguments, exits=2)
    [line] = done.stderr.splitlines()
    assert message in line
    assert not Path("runs/cartpole").exists()


def test_a_fault_in_the_users_code_keeps_its_traceback():
    Path("faulty.py").write_text("def act(obs):\n    return 1 / 0\n")
    done = gymreplay("record", "cartpole", "policy=faulty:act", exits=1)
    assert 'faulty.py", line 2, in act' in done.stderr


def test_help_is_light_and_points_to_the_shipped_configs():
    timed = [sys.executable, "-X", "importtime", *COMMAND[1:], "record", "--help"]
    done = subprocess.run(timed, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numba", "pyarrow", "cv2"}
    assert "gymreplay configs" in " ".join(done.stdout.split())


def test_the_status_line_has_the_rate_and_the_time_left():
    by_steps = "500/2,000 steps, 3 episodes, 250 steps/s, 0:00:06 left"
    assert status(500, 3, rate=250, goal=2000, unit="steps") == by_steps
    by_episodes = "0/5 episodes, 1 step, 0.5 steps/s, ? left"
    assert status(1, 0, rate=0.5, goal=5, unit="episodes") == by_episodes
