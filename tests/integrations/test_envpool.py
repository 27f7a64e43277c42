"""The real EnvPool under `RecordVector`: samples equal a plain log of the loop."""

import envpool
import numpy as np
import pytest
import torch
from support.loop_log import assert_replays, everything, row

import gymreplay as gr
from gymreplay._datasets.reader import Dataset
from gymreplay.wrappers import RecordVector

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")  # Of EnvPool's own spaces.


def make(name, num_envs=2, **kwargs):
    return envpool.make_gymnasium(name, num_envs=num_envs, seed=0, **kwargs)


def play(envs, steps, resets=None):
    """The steps, env by env. `resets` has the envs to reset before some calls of `step`."""
    count, space = envs.num_envs, envs.single_action_space
    space.seed(0)
    logs, ended = [[] for _ in range(count)], np.zeros(count, bool)
    obs = envs.reset()[0]
    obs = [row(obs, env) for env in range(count)]
    for call in range(steps):
        if chosen := (resets or {}).get(call):
            rows, _ = envs.reset(options={"reset_mask": np.isin(range(count), chosen)})
            for place, env in enumerate(chosen):
                if not ended[env] and logs[env][-1][3] is obs[env]:
                    logs[env][-1][5] = True
                obs[env], ended[env] = row(rows, place), False
        actions = np.array([space.sample() for _ in range(count)])
        reached, rewards, terminated, truncated, _ = envs.step(actions)
        for env, log in enumerate(logs):
            before, obs[env] = obs[env], row(reached, env)
            if not ended[env]:
                outcome = rewards[env], obs[env], terminated[env], truncated[env]
                log.append([before, actions[env], *outcome])
        ended = terminated | truncated
    return [step for log in logs for step in log]


def record(envs, steps, resets=None, **arguments):
    buffer = gr.ReplayBuffer(10_000, dtype=None)
    return buffer, play(RecordVector(envs, buffer, **arguments), steps, resets)


def stored_shape(buffer, folder):
    buffer.save(folder / "saved")
    return Dataset(folder / "saved").layout.obs.space.shape


def ends(log):
    return sum(step[4] for step in log), sum(step[5] for step in log)


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "CartpoleBalance-v1"]
)
def test_classic_control_and_other_spaces(name):
    buffer, log = record(make(name, 3, max_episode_steps=15), 80)
    assert sum(ends(log)) >= 15
    assert_replays(buffer, log)


def test_partial_resets_cut_only_their_envs():
    resets = {3: [1], 4: [0, 2], 5: [1], 6: [1], 9: [0, 2], 10: [0, 1, 2]}  # 9 follows an end.
    buffer, log = record(make("Pendulum-v1", 3, max_episode_steps=5), 20, resets)
    assert_replays(buffer, log)
    assert everything(buffer).step[:11].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 0]


@pytest.mark.parametrize(
    ("options", "frame"),
    [
        ({}, (84, 84)),
        ({"stack_num": 2, "img_height": 40, "img_width": 32}, (40, 32)),
        ({"stack_num": 1}, (1, 84, 84)),
        ({"stack_num": 3, "gray_scale": False}, (3, 84, 84)),
    ],
    ids=str,
)
def test_an_atari_stack_is_found_and_each_frame_stored_once(options, frame, tmp_path):
    buffer, log = record(make("Pong-v5", max_episode_steps=30, **options), 70, {40: [1]})
    assert ends(log) == (0, 5)  # Two time limits in each env, and the reset.
    assert_replays(buffer, log)
    assert stored_shape(buffer, tmp_path) == frame


@pytest.mark.parametrize(
    ("options", "frame"),
    [({}, (84, 84)), ({"stack_num": 2, "gray_scale": False}, (3, 84, 84))],
    ids=str,
)
def test_stacks_carry_on_past_a_lost_life(options, frame, tmp_path):
    envs = make("Breakout-v5", episodic_life=True, **options)
    buffer, log = record(envs, 260, {40: [1]})
    first = everything(buffer).obs[everything(buffer).step == 0]
    is_padded = [np.array_equal(*np.split(stack, 2)) for stack in first]
    assert is_padded.count(False) >= 8  # Lives.
    assert is_padded.count(True) >= 4  # Two first games, the reset, and one after a game's end.
    assert_replays(buffer, log)
    assert stored_shape(buffer, tmp_path) == frame
    assert_replays(gr.load(tmp_path / "saved"), log)


@pytest.mark.parametrize("stacked", [False, 4])
def test_the_stacked_argument_still_works(stacked, tmp_path):
    buffer, log = record(make("Breakout-v5", 1, episodic_life=True), 60, stacked=stacked)
    assert ends(log)[0] >= 1
    assert_replays(buffer, log)
    assert stored_shape(buffer, tmp_path) == ((84, 84) if stacked else (4, 84, 84))


def test_a_device_buffer_gets_the_same_stacks():
    buffer = gr.DeviceBuffer(200, device="cpu", dtype=None)
    log = play(RecordVector(make("Breakout-v5", episodic_life=True), buffer), 60)
    assert ends(log)[0] >= 2
    batch = everything(buffer.to_host())
    assert np.array_equal(batch.obs, [step[0] for step in log])
    assert np.array_equal(batch.next_obs, [step[3] for step in log])


def test_clipped_rewards_are_stored_and_the_score_can_be_an_extra():
    buffer, log = record(make("MsPacman-v5", 1, reward_clip=True), 100, info_keys="reward")
    assert_replays(buffer, log)
    (batch,) = buffer.batches(100, shuffle=False)
    assert batch.reward.max() == 1
    assert torch.equal(batch.extras["reward"], 10 * batch.reward.float())  # A pellet scores 10.


def test_a_pool_that_returns_a_subset_is_refused():
    with pytest.raises(gr.InvalidInput, match="batch_size=2 .* leave batch_size out"):
        RecordVector(make("CartPole-v1", 4, batch_size=2), gr.ReplayBuffer(10))


def test_a_pool_of_several_players_is_refused():
    with pytest.raises(gr.InvalidInput, match="max_num_players=2"):
        RecordVector(make("TicTacToe-v1"), gr.ReplayBuffer(10))


def test_a_replay_says_why_it_cannot_make_the_pool_again(command, tmp_path):
    record(make("CartPole-v1"), 5)[0].save(tmp_path / "saved")
    _, printed = command("verify", tmp_path / "saved", "--replay")
    assert "does not know its id" in " ".join(printed.split())
