import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support.loop_log import assert_replays, everything, play, play_vector

import gymreplay as gr
from gymreplay._buffer.core import core_of
from gymreplay.wrappers import Record, RecordVector, make_atari

AtariVectorEnv = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
FIRE = 1


def new_buffer():
    return gr.ReplayBuffer(2000, dtype=None)


def test_pong_replays_from_single_frames():
    buffer = new_buffer()
    env = Record(make_atari("ALE/Pong-v5", max_episode_steps=40), buffer)
    assert env.observation_space == gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25
    assert_replays(buffer, play(env, 90))
    assert core_of(buffer).schema.found == (gr.Stack(4),)
    assert core_of(buffer).schema.provenance["sources"][0]["fps"] == 15
    assert np.flatnonzero(everything(buffer).truncated).tolist() == [39, 79]


@pytest.mark.parametrize("grayscale", [True, False])
def test_frames_and_scores_equal_gymnasiums_within_an_episode(grayscale):
    raw = gym.make("ALE/SpaceInvaders-v5", frameskip=1)
    theirs = gym.wrappers.AtariPreprocessing(raw, screen_size=(60, 80), grayscale_obs=grayscale)
    ours = make_atari("ALE/SpaceInvaders-v5", size=(80, 60), grayscale=grayscale, stack=1)
    log = play(ours, 120)
    for one, other in zip(log, play(theirs, 120), strict=True):
        np.testing.assert_array_equal(one[3], other[3])
        assert one[2] == other[2]
    assert max(step[2] for step in log) > 1


def test_the_final_frame_is_the_screen_at_the_end():
    native = {"size": (210, 160), "noop_max": 0, "stack": 1}
    env = make_atari("PongNoFrameskip-v4", max_num_frames_per_episode=102, **native)
    raw = gym.make("PongNoFrameskip-v4", obs_type="grayscale")
    env.reset(seed=0)
    raw.reset(seed=0)
    screens = [raw.step(0)[0] for _ in range(102)]
    steps = [env.step(0) for _ in range(26)]
    assert steps[-1][3]
    np.testing.assert_array_equal(steps[-1][0], np.maximum(*screens[-2:]))
    assert (steps[-1][0] != steps[-2][0]).any()


def test_life_loss_ends_carry_the_game_on():
    buffer = new_buffer()
    env = Record(make_atari("ALE/Breakout-v5", terminal_on_life_loss=True), buffer)
    lives = [env.reset(seed=0)[1]["lives"]]
    while len(lives) < 7:
        obs, _, terminated, _, info = env.step(FIRE)
        if terminated:
            first, reset_info = env.reset()
            lives.append(reset_info["lives"])
            if info["lives"]:
                np.testing.assert_array_equal(first, obs[[-1] * 4])
    assert lives == [5, 4, 3, 2, 1, 5, 4]
    assert buffer.stats.total_episodes == 6
    while not env.step(FIRE)[2]:
        pass
    assert env.reset(seed=1)[1]["lives"] == 5


@pytest.mark.parametrize(("kind", "mode"), [("sync", "SameStep"), ("async", "NextStep")])
def test_vector_pong(kind, mode):
    inner = make_atari(
        "ALE/Pong-v5",
        max_episode_steps=20,
        num_envs=2,
        vectorization_mode=kind,
        autoreset_mode=mode,
    )
    buffer = new_buffer()
    envs = RecordVector(inner, buffer)
    assert_replays(buffer, play_vector(envs, 30, mode))
    assert core_of(buffer).schema.found == (gr.Stack(4),)
    envs.close()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("pong", {"max_num_frames_per_episode": 120}),
        ("breakout", {"episodic_life": True, "grayscale": False, "stack_num": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gives no .final_info")
def test_native_vector_env(game, options, mode):
    inner = AtariVectorEnv(game, 2, autoreset_mode=mode, **options)
    AtariVectorEnv("pong", 1, autoreset_mode="SameStep" if mode == "NextStep" else "NextStep")
    buffer = new_buffer()
    envs = RecordVector(inner, buffer, info_keys=["lives"])
    assert_replays(buffer, play_vector(envs, 70, mode))
    assert core_of(buffer).schema.found == (gr.Stack(options.get("stack_num", 4), padding="zero"),)
    assert buffer.stats.total_episodes >= 2
    # Under SAME_STEP the info beside an end is the next game's, so that step has none.
    batch = everything(buffer)
    lacks_info = (batch.terminated | batch.truncated) & (mode == "SameStep")
    assert batch.present["lives"].tolist() == (~lacks_info).tolist()


def test_native_partial_reset():
    buffer = new_buffer()
    envs = RecordVector(gym.make_vec("ALE/Pong-v5", 2), buffer)
    play_vector(envs, 2)
    obs, _ = envs.reset(options={"reset_mask": np.array([False, True])})
    envs.step(np.zeros(2, int))
    batch = everything(buffer)
    assert batch.step.tolist() == [0, 1, 2, 0, 1, 0]
    np.testing.assert_array_equal(batch.obs[[2, 5]], obs)


def test_native_options_that_break_the_contract_are_refused():
    with pytest.raises(gr.InvalidInput, match="batch_size"):
        RecordVector(AtariVectorEnv("pong", 2, batch_size=1), new_buffer())
    with pytest.raises(gr.InvalidInput, match="life_loss_info"):
        RecordVector(gym.make_vec("ALE/Breakout-v5", 1, life_loss_info=True), new_buffer())


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_life_loss_info_is_caught_at_the_first_lost_life(mode):
    inner = AtariVectorEnv("breakout", 1, life_loss_info=True, stack_num=1, autoreset_mode=mode)
    with pytest.raises(gr.InvalidInput, match="life_loss_info"):
        play_vector(RecordVector(inner, new_buffer()), 200, mode)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_check_env():
    check_env(make_atari("ALE/Pong-v5", terminal_on_life_loss=True), skip_render_check=True)


@pytest.mark.parametrize(
    ("env_id", "arguments", "message"),
    [
        ("CartPole-v1", {}, "not an Atari game"),
        ("ALE/Pong-v5", {"frameskip": 2}, "frame_skip"),
        ("ALE/Pong-v5", {"stack": 0}, "stack"),
        ("ALE/Pong-v5", {"num_envs": 2, "autoreset_mode": "never"}, "SameStep"),
    ],
)
def test_mistakes_are_named(env_id, arguments, message):
    with pytest.raises(gr.InvalidInput, match=message):
        make_atari(env_id, **arguments)
