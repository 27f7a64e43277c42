"""`gymreplay record --resume`."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import gymreplay as gr
from gymreplay._cli import app
from gymreplay._config.config import load_config
from gymreplay._datasets.reader import Dataset
from gymreplay._runs.recording import open_recording
from gymreplay.wrappers import Record


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = sys.modules["gymreplay._cli.record"]
    monkeypatch.setattr(command, "_show_batch", lambda *_: None)  # it would load torch
    Path("run.yaml").write_text("env: CartPole-v1\noutput: out")


def record(*arguments, exits=0):
    result = CliRunner().invoke(app, ["record", "run.yaml", *arguments], catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return result.output


def stop_after(calls, *overrides):
    """As Ctrl-C does."""
    with open_recording(load_config("run.yaml", overrides), resume=True) as recording:
        for _ in range(calls):
            next(recording.progress)


def files(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def observations(folder="out"):
    return [tuple(obs) for obs in gr.load(folder)["obs"].tolist()]


@pytest.mark.parametrize("num_envs", [1, 3])
def test_steps_reach_the_total_and_none_repeats(num_envs):
    before = set()
    for total in (50, 51, 122):
        output = record(f"run.steps={total}", f"env.num_envs={num_envs}", "--resume")
        assert f"Recorded {total} steps" in output
        now = observations()
        assert len(now) == len(set(now)) == total
        assert before < set(now)
        before = set(now)
    resumes = Dataset("out").provenance["resumes"]
    assert [entry["after_steps"] for entry in resumes] == [50, 51]
    assert [entry["earlier_config"]["run"]["steps"] for entry in resumes] == [50, 51]


def test_the_actions_do_not_repeat_either():
    record("run.steps=40")
    record("run.steps=80", "--resume")
    actions = gr.load("out")["action"].tolist()
    assert actions[:40] != actions[40:]


@pytest.mark.parametrize("num_envs", [1, 3])
def test_cut_episodes_do_not_count_but_time_limits_do(num_envs):
    """No pole falls in 5 steps, so every whole episode is truncated, as a cut one reads."""
    env = "env.kwargs.max_episode_steps=5", f"env.num_envs={num_envs}"
    record(*env, "run.steps=7")
    stop_after(2, *env, "run.episodes=9")
    stop_after(8, *env, "run.episodes=9")
    assert "and 9 complete episodes" in record(*env, "run.episodes=9", "--resume")
    buffer = gr.load("out")
    lengths = [len(buffer.episode(number)["action"]) for number in range(buffer.stats.episodes)]
    assert lengths.count(5) == 9
    assert len(lengths) > 9


def test_a_resumed_run_is_deterministic():
    record("run.steps=30", "output=plain")
    record("run.steps=30", "--resume")
    assert observations() == observations("plain")
    shutil.copytree("plain", "other")
    record("run.steps=90", "--resume", "output=plain")
    record("run.steps=90", "--resume")
    record("run.steps=90", "--resume", "output=other", "run.seed=1")
    assert observations() == observations("plain") != observations("other")


@pytest.mark.parametrize("goal", ["run.steps=60", "run.steps=10", "run.episodes=1"])
def test_a_dataset_that_has_the_total_is_left_alone(goal):
    record("run.steps=60")
    before = files()
    assert "out already has 60 steps" in record(goal, "buffer.capacity=7", "--resume")
    assert files() == before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "out already exists; add --resume"),
        (["--resume", "env.id=Acrobot-v1"], 'env.id is "Acrobot-v1", but out was recorded with'),
        (["--resume", "env.kwargs.sutton_barto_reward=true"], "env.kwargs is"),
        (["--resume", "wrappers=[{frame_stack: 2}]"], "wrappers is"),
        (["--resume", "policy=no_such_module:act"], "no_such_module"),
        (["--resume", "output=null"], "output is needed for --resume"),
        (["--resume", "output=."], "output cannot be used: .* is not a gymreplay dataset"),
    ],
)
def test_refusals_change_nothing(arguments, complaint):
    record("run.steps=10")
    before = files(".")
    with pytest.raises(gr.ConfigError, match=complaint):
        record("run.steps=20", *arguments)
    assert files(".") == before


def test_a_dataset_from_python_is_resumed_only_with_its_env():
    with gr.ReplayBuffer(10, path="out") as buffer:
        env = Record(gym.make("CartPole-v1"), buffer)
        env.reset(seed=0)
        env.step(0)
        with pytest.raises(gr.ConfigError, match="being written by another buffer"):
            record("run.steps=5", "--resume")
    before = files()
    with pytest.raises(gr.ConfigError, match="obs|action"):
        record("run.steps=5", "--resume", "env.id=Acrobot-v1")
    with pytest.raises(gr.ConfigError, match="env has the kwargs"):
        record("run.steps=5", "--resume", "env.kwargs.sutton_barto_reward=true")
    assert files() == before
    record("run.steps=5", "--resume", "env.num_envs=2")
    assert len(set(observations())) == 5


def test_a_full_disk_says_how_to_carry_on(monkeypatch):
    record("run.steps=10")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("gymreplay._datasets.parts.Draft.put", full)
        output = record("run.steps=20", "--resume", exits=1)
    assert "No space left on device" in output
    assert "carry on with --resume" in output
    assert "Resuming after 10 steps" in record("run.steps=20", "--resume")
    assert len(observations()) == 20


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_killed_command_is_resumed_to_its_total():
    command = [sys.executable, "-m", "gymreplay", "record", "run.yaml", "buffer.flush_seconds=0.01"]
    with subprocess.Popen([*command, "run.steps=1e9", "env.num_envs=2"]) as process:
        try:
            while not list(Path("out").glob("part-*/*.parquet")) or not len(gr.load("out")):
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    survived = gr.load("out")[:]
    total = len(survived["key"]) + 25
    record(f"run.steps={total}", "env.num_envs=2", "--resume")
    now = gr.load("out")[:]
    assert len(now["key"]) == len(set(observations())) == total
    kept = np.isin(now["key"], survived["key"])
    for name in ("obs", "action", "next_obs", "terminated", "truncated"):
        assert np.array_equal(now[name][kept], survived[name])
