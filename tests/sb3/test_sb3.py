"""Inside real Stable-Baselines3 runs, the drop-in holds what the stock buffer holds."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import gymreplay as gr
from gymreplay.sb3 import ReplayBuffer


class Twinned(ReplayBuffer):
    """Passes every call of `add` to a stock buffer too."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        kind = buffers.NStepReplayBuffer if self.n_steps > 1 else buffers.ReplayBuffer
        is_dict = isinstance(self.observation_space, gym.spaces.Dict)
        self.stock = (buffers.DictReplayBuffer if is_dict else kind)(*arguments, **keywords)

    def add(self, *arguments):
        super().add(*arguments)
        self.stock.add(*arguments)


def assert_same(ours, stock, monkeypatch, normalizer=None):
    assert ours.size() == stock.size()
    assert len(ours.buffer) == stock.size() * stock.n_envs
    places = (np.arange(stock.size()) + (stock.pos if stock.full else 0)) % stock.buffer_size
    for env, batch in enumerate(ours.buffer.batches(stock.size(), shuffle=False)):
        with monkeypatch.context() as patch:  # The stock buffer picks its envs at random.
            patch.setattr(np.random, "randint", lambda *_, env=env, **__: np.full(len(places), env))
            expected = stock._get_samples(places, normalizer)
        samples = ours._as_samples(batch, normalizer)
        assert type(samples) is type(expected)
        torch.testing.assert_close(samples, expected)


def trained(algorithm, policy, envs, steps, buffer=Twinned, **keywords):
    settings = {"buffer_size": 90, "learning_starts": steps - 8, "batch_size": 8, "seed": 0}
    settings |= {"policy_kwargs": {"net_arch": [8]}, "replay_buffer_class": buffer}
    return algorithm(policy, envs, **settings | keywords).learn(steps)


def as_dict(env):
    space = gym.spaces.Dict(state=env.observation_space, side=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(
        env, lambda x: {"state": x, "side": int(x[0] > 0)}, space
    )


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "name"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1"), (TD3, "Pendulum-v1")]
)
def test_several_envs_with_time_limits(monkeypatch, algorithm, name, normalize, n_steps):
    envs = make_vec_env(name, 3, env_kwargs={"max_episode_steps": 14})
    envs = VecNormalize(envs, clip_reward=0.3) if normalize else envs
    keywords = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    buffer = trained(algorithm, "MlpPolicy", envs, 150, replay_buffer_kwargs=keywords).replay_buffer
    assert_same(buffer, buffer.stock, monkeypatch, envs if normalize else None)


@pytest.mark.parametrize(
    ("name", "policy", "wrapper"),
    [("CartPole-v1", "MultiInputPolicy", as_dict), ("FrozenLake-v1", "MlpPolicy", None)],
)
def test_dict_and_discrete_observations_through_a_second_learn(monkeypatch, name, policy, wrapper):
    model = trained(DQN, policy, make_vec_env(name, 2, wrapper_class=wrapper), 64).learn(40)
    assert_same(model.replay_buffer, model.replay_buffer.stock, monkeypatch)


def test_atari_frames_are_stored_once_and_survive_a_save(monkeypatch, tmp_path):
    gym.register_envs(pytest.importorskip("ale_py"))
    envs = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0), 4)
    model = trained(DQN, "CnnPolicy", envs, 304, buffer_size=340).learn(40)
    before = model.replay_buffer
    stock = vars(before).pop("stock")
    assert before.buffer["terminated"].any()
    assert before.buffer[0]["obs"].shape == (1, 84, 84)
    assert before.buffer.stats.nbytes < 340 * 84 * 84
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    assert (tmp_path / "buffer.pkl").stat().st_size < 340 * 84 * 84 / 4
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    assert model.replay_buffer is not before
    model.replay_buffer.stock = stock
    model.learn(16, reset_num_timesteps=False)
    assert model.replay_buffer.buffer[0]["obs"].shape == (1, 84, 84)
    assert_same(model.replay_buffer, stock, monkeypatch)


def test_images_that_only_seemed_to_be_stacks_are_kept_whole(monkeypatch):
    space = gym.spaces.Box(0, 255, (3, 8, 8), np.uint8)
    buffer = Twinned(8, space, gym.spaces.Discrete(2), "cpu", n_envs=2)
    images = np.random.default_rng(0).integers(0, 256, (7, 2, 3, 8, 8), np.uint8)
    images[:4] = 0  # A black screen fits any stack.

    def add(step):
        rest = np.zeros(2, int), np.full(2, step), np.zeros(2, bool), [{}, {}]
        buffer.add(images[step], images[step + 1], *rest)

    for step in range(3):
        add(step)
    with pytest.warns(UserWarning, match="stores them whole"):
        add(3)
    add(4)
    assert_same(buffer, buffer.stock, monkeypatch)


def test_optimize_memory_usage_is_accepted_and_unknown_arguments_are_not():
    model = trained(DQN, "MlpPolicy", "CartPole-v1", 20, ReplayBuffer, optimize_memory_usage=True)
    with pytest.warns(UserWarning, match="truncated"):
        assert model.learn(20).replay_buffer.size() == 40
    with pytest.raises(gr.InvalidInput, match="n_step'"):
        trained(
            DQN, "MlpPolicy", "CartPole-v1", 9, ReplayBuffer, replay_buffer_kwargs={"n_step": 3}
        )


def test_no_stack_is_padded_after_the_buffer_has_cut_its_episode():
    space = gym.spaces.Box(0, 255, (2, 1, 1), np.uint8)
    buffer = ReplayBuffer(8, space, gym.spaces.Discrete(2), "cpu")
    frames = np.arange(4, dtype=np.uint8).reshape(1, 4, 1, 1)
    rest = np.zeros(1), np.zeros(1), np.zeros(1), [{}]
    buffer.add(frames[:, 0:2], frames[:, 1:3], *rest)
    buffer.buffer.close()
    with pytest.warns(UserWarning, match="stores them whole"):
        buffer.add(frames[:, 1:3], frames[:, 2:4], *rest)
    (batch,) = buffer.buffer.batches(2, shuffle=False)
    assert batch.obs.reshape(2, 2).tolist() == [[0, 1], [1, 2]]


def test_a_gamma_with_no_n_step_return_to_discount_warns():
    with pytest.warns(UserWarning, match="algorithm's own gamma"):
        ReplayBuffer(8, gym.spaces.Discrete(2), gym.spaces.Discrete(2), "cpu", gamma=0.9)


def test_images_from_beneath_the_transpose_are_refused_and_not_scrambled():
    def as_image(env):
        space = gym.spaces.Box(0, 255, (6, 8, 3), np.uint8)
        return gym.wrappers.TransformObservation(env, lambda _: space.sample(), space)

    envs = VecNormalize(make_vec_env("CartPole-v1", 2, wrapper_class=as_image), norm_obs=False)
    with pytest.raises(gr.InvalidInput, match=r"\(2, 6, 8, 3\), not \(2, 3, 6, 8\).*VecNormalize"):
        trained(DQN, "MlpPolicy", envs, 10, ReplayBuffer)


@pytest.mark.parametrize("saved", [None, "now", "by version 0.1"])
def test_a_reset_to_the_same_frame_starts_an_episode_in_that_env_alone(saved):
    space = gym.spaces.Box(0, 255, (2, 1, 1), np.uint8)
    buffer = ReplayBuffer(12, space, gym.spaces.Discrete(2), "cpu", n_envs=3)

    def add(obs, next_obs, done):
        stacks = (np.array(one, np.uint8).reshape(3, 2, 1, 1) for one in (obs, next_obs))
        buffer.add(*stacks, np.zeros(3), np.zeros(3), np.array(done), [{}] * 3)

    add([[0, 1], [0, 4], [0, 7]], [[1, 2], [4, 5], [7, 8]], [False, False, True])
    if saved:
        state = buffer.__getstate__()
        if saved != "now":
            state["_expected"] = [[bytes([1, 2])], [bytes([4, 5])], None]
        buffer = ReplayBuffer.__new__(ReplayBuffer)
        buffer.__setstate__(state)
    add([[1, 2], [0, 5], [0, 8]], [[2, 3], [5, 6], [8, 9]], [False] * 3)
    (batch,) = buffer.buffer.batches(6, shuffle=False)
    assert batch.obs.reshape(6, 2).tolist() == [[0, 1], [1, 2], [0, 4], [0, 5], [0, 7], [0, 8]]
    assert batch.step.tolist() == [0, 1, 0, 0, 0, 0]
    assert batch.truncated.tolist() == [0, 0, 1, 0, 0, 0]
    assert buffer.buffer[0]["obs"].shape == (1, 1, 1)
