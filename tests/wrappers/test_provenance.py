"""Datasets name our wrappers by a module that stays, and those with older names keep working."""

import json

import gymnasium as gym
import pytest
from typer.testing import CliRunner

import gymreplay as gr
from gymreplay import wrappers
from gymreplay._cli import app
from gymreplay.wrappers import _provenance

CONFIG = """
env: {id: CartPole-v1}
wrappers: [{FrameStack: {size: 2}}]
run: {steps: 30}
"""
RELEASED_NAME = "gymreplay.wrappers._frame_stack:FrameStack"


class FrameStack(wrappers.FrameStack):
    """A user's class that has the name of one of ours."""


def entry_points(folder):
    """For each source, those of the wrappers that are not Gymnasium's."""
    sources = json.loads((folder / "dataset.json").read_text())["provenance"]["sources"]
    names = [[wrapper["entry_point"] for wrapper in source["wrappers"]] for source in sources]
    return [[name for name in own if not name.startswith("gymnasium.")] for own in names]


def run(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    assert result.exit_code == 0, result.output
    return result.output


def cartpole():
    env = wrappers.Pixels(gym.make("CartPole-v1", render_mode="rgb_array"), 8)
    return wrappers.FrameStack(wrappers.Quantize(wrappers.BitDepth(env), -0.5, 0.5))


def breakout():
    pytest.importorskip("ale_py")
    return wrappers.make_atari("ALE/Breakout-v5", terminal_on_life_loss=True)


def point_mass():
    pytest.importorskip("dm_control")
    return wrappers.AbsorbingState(wrappers.make_dmc("point_mass-easy", pixels=False))


def record_one_step(env, folder):
    with gr.ReplayBuffer(10, path=folder) as buffer, wrappers.Record(env, buffer) as recorder:
        recorder.reset(seed=0)
        recorder.action_space.seed(0)
        recorder.step(recorder.action_space.sample())


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (cartpole, ["Pixels", "BitDepth", "Quantize", "FrameStack"]),
        (breakout, ["AtariFrames", "LifeLossEnds"]),
        (point_mass, ["ControlTask", "AbsorbingState"]),
    ],
)
def test_our_wrappers_are_named_by_the_public_module(make, names, tmp_path):
    record_one_step(make(), tmp_path)
    assert entry_points(tmp_path) == [[f"gymreplay.wrappers:{name}" for name in names]]
    assert "The replay matches" in run("verify", "--replay", tmp_path)


def test_a_users_subclass_keeps_its_own_module(tmp_path):
    record_one_step(FrameStack(gym.make("CartPole-v1")), tmp_path)
    assert entry_points(tmp_path) == [[f"{__name__}:FrameStack"]]


def test_a_run_with_released_names_resumes_by_its_config_and_replays(tmp_path, monkeypatch):
    config, folder = tmp_path / "stacked.yaml", tmp_path / "out"
    config.write_text(CONFIG)
    current = _provenance._import_name
    with monkeypatch.context() as patch:
        patch.setattr(
            _provenance,
            "_import_name",
            lambda kind: RELEASED_NAME if kind is wrappers.FrameStack else current(kind),
        )
        run("record", config, f"output={folder}")
    run("record", config, f"output={folder}", "run.steps=50", "--resume")
    assert entry_points(folder) == [[RELEASED_NAME], ["gymreplay.wrappers:FrameStack"]]
    assert "matches in all 50 steps" in run("verify", "--replay", folder)
