import importlib.util
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support.loop_log import assert_replays, play, play_vector

import gymreplay as gr
from gymreplay._buffer.core import core_of
from gymreplay.wrappers import BitDepth, Record, RecordVector, _gl, make_dmc

# Not importorskip: importing dm_control's renderer would settle its back end.
pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("dm_control") is None, reason="dm_control is not installed"
)


def run(program, **variables):
    """In a new process with no GL settings, since a back end is chosen once for a process."""
    unset = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY", "DISABLE_RENDER_THREAD_OFFLOADING")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    return subprocess.run(
        [sys.executable, "-c", "from gymreplay.wrappers import make_dmc\n" + program],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )


@pytest.mark.gl
def test_walker_replays_before_the_noise():
    buffer = gr.ReplayBuffer(100, dtype=None)
    inner = make_dmc("walker-walk", max_episode_steps=5)
    assert inner.observation_space == gym.spaces.Box(0, 255, (3, 64, 64), np.uint8)
    env = Record(BitDepth(inner), buffer)
    log = play(env, 8)
    assert_replays(buffer, log, lambda obs: np.floor((obs + 0.5) * 32))
    assert log[0][0].std() > 0.05
    assert (
        core_of(buffer).schema.provenance["sources"][0]["fps"] == env.metadata["render_fps"] == 20
    )
    env.close()


@pytest.mark.gl
def test_a_step_renders_once(monkeypatch):
    env = make_dmc("cartpole-swingup", size=(16, 24))
    env.reset()
    render, calls = env.unwrapped.render, []
    monkeypatch.setattr(env.unwrapped, "render", lambda: calls.append(1) or render())
    assert env.step(env.action_space.sample())[0].shape == (3, 16, 24)
    assert len(calls) == 1
    env.close()


@pytest.mark.parametrize(
    ("task", "repeat"),
    [
        ("cartpole-swingup", 8),
        ("reacher-easy", 4),
        ("finger-spin", 2),
        ("cheetah-run", 4),
        ("ball_in_cup-catch", 6),
        ("walker-walk", 2),
    ],
)
def test_state_is_flat_and_actions_repeat(task, repeat):
    env = make_dmc(f"dm_control/{task}-v0", pixels=False)
    raw = gym.make(f"dm_control/{task}-v0")
    env.reset(seed=0)
    raw.reset(seed=0)
    action = env.action_space.sample()
    obs, reward, *_ = env.step(action)
    steps = [raw.step(action) for _ in range(repeat)]
    np.testing.assert_array_equal(obs, gym.spaces.flatten(raw.observation_space, steps[-1][0]))
    assert reward == pytest.approx(sum(step[1] for step in steps))


def test_state_episodes_end_at_the_time_limit():
    buffer = gr.ReplayBuffer(200, dtype=None)
    env = Record(make_dmc("cartpole-swingup", pixels=False), buffer, info_keys="timestep.discount")
    log = play(env, 130)
    assert_replays(buffer, log)
    assert [index for index, step in enumerate(log) if step[5]] == [124]


@pytest.mark.gl
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_check_env():
    check_env(make_dmc("walker-walk", size=16))


@pytest.mark.gl
def test_async_envs_do_not_hang():
    buffer = gr.ReplayBuffer(100, dtype=None)
    envs = RecordVector(make_dmc("walker-walk", num_envs=2, vectorization_mode="async"), buffer)
    assert_replays(buffer, play_vector(envs, 3))
    envs.close()


@pytest.mark.gl
def test_after_import_shimmy_it_renders_and_a_fork_is_refused():
    result = run(
        "import shimmy, gymnasium as gym\n"
        "print(make_dmc('walker-walk').reset()[0].std() > 10)\n"
        "gym.vector.AsyncVectorEnv([lambda: make_dmc('walker-walk')], context='fork').reset()"
    )
    assert result.stdout.split() == ["True"]
    assert "InvalidInput: dm_control cannot render in a forked process" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs a choice")
def test_a_back_end_that_cannot_render_is_named():
    result = run("make_dmc('walker-walk')", MUJOCO_GL="off")
    assert "cannot render with MUJOCO_GL=off" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs a choice")
def test_without_any_back_end_the_packages_are_named(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(_gl, "_failure", lambda backend: "no library")
    with pytest.raises(gr.MissingExtra, match=r"libegl1.*libosmesa6"):
        make_dmc("walker-walk")


def test_an_unknown_task_gets_a_suggestion():
    with pytest.raises(gr.InvalidInput, match="did you mean walker-walk"):
        make_dmc("walker-wakl", pixels=False)


def test_a_camera_without_pixels_is_warned_of():
    with pytest.warns(UserWarning, match="size and camera_id have no effect"):
        make_dmc("cartpole-swingup", pixels=False, camera_id=1).close()
