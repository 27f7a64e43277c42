"""Real envs: the buffer against a plain log of the loop."""

import gymnasium as gym
import pytest
from support.loop_log import assert_replays, play, play_vector

import gymreplay as gr
from gymreplay.wrappers import Record, RecordVector

ENVS = {
    "CartPole-v1": None,
    "Pendulum-v1": None,
    "FrozenLake-v1": None,
    "Blackjack-v1": None,
    "MiniGrid-Fetch-5x5-N2-v0": "minigrid",
    "Hopper-v5": "mujoco",
}


@pytest.fixture(params=ENVS)
def env_id(request):
    if ENVS[request.param]:
        pytest.importorskip(ENVS[request.param])
    return request.param


def test_one_env(env_id):
    buffer = gr.ReplayBuffer(1000, dtype=None)
    play(Record(gym.make(env_id), buffer), 250)
    assert_replays(buffer, play(gym.make(env_id), 250))
    assert buffer.stats.total_episodes >= 1


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_sync_envs(env_id, mode):
    def make():
        factories = [lambda: gym.make(env_id, max_episode_steps=15)] * 2
        return gym.vector.SyncVectorEnv(factories, autoreset_mode=mode)

    buffer = gr.ReplayBuffer(1000, dtype=None)
    play_vector(RecordVector(make(), buffer), 40, mode)
    assert_replays(buffer, play_vector(make(), 40, mode))


def test_async_minigrid():
    pytest.importorskip("minigrid")
    arguments = {"vectorization_mode": "async", "vector_kwargs": {"shared_memory": False}}
    buffer = gr.ReplayBuffer(1000, dtype=None)
    envs = RecordVector(gym.make_vec("MiniGrid-Fetch-5x5-N2-v0", 2, **arguments), buffer)
    assert_replays(buffer, play_vector(envs, 40))
    envs.close()


def test_native_cartpole():
    buffer = gr.ReplayBuffer(1000, dtype=None)
    log = play_vector(RecordVector(gym.make_vec("CartPole-v1", 4), buffer), 100)
    assert_replays(buffer, log)
    assert len(log) < 400
