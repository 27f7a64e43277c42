"""Each example runs for a few seconds, and shows something that wrong data would spoil."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import gymreplay as gr

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    def run_example(name, *arguments):
        main = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]
        results = main(*arguments, "agent.picture=picture.png", "buffer.device=cpu")
        assert Path("picture.png").read_bytes().startswith(b"\x89PNG")
        return results

    yield run_example
    torch.set_num_threads(threads)


def pushed(obs, actions):
    """Where CartPole's own physics goes from `obs`."""
    env = gym.make("CartPole-v1").unwrapped
    env.reset()
    env.state = np.asarray(obs, np.float64)
    for action in actions:
        obs = env.step(int(action))[0]
    return obs


def test_dqn_trains_on_true_n_step_transitions(run):
    _, buffer = run("dqn", "run.steps=600", "agent.warm_up=200", "agent.test_episodes=1")
    batch = buffer.sample(64).numpy()
    assert len(set(batch.probability)) > 10
    keys, actions = buffer["key"].tolist(), buffer["action"]
    for item, key in enumerate(batch.key):
        steps = round(np.log(1 - 0.01 * batch.reward[item]) / np.log(0.99))  # Each pays 1.
        place = keys.index(key)
        expected = pushed(batch.obs[item], actions[place : place + steps])
        np.testing.assert_allclose(batch.next_obs[item], expected, atol=1e-5)


def test_dqn_trains_on_pong(run):
    config = str(ROOT / "configs/examples/dqn_pong.yaml")
    short = "run.steps=120", "agent.warm_up=108", "env.kwargs.max_episode_steps=50"
    _, buffer = run("dqn", config, *short, "agent.test_episodes=1")
    batch = buffer.sample(32, gr.Transitions())
    assert 0.3 < batch.obs.mean() < batch.obs.max() <= 1
    assert torch.equal(batch.obs[:, 1:], batch.next_obs[:, :-1])
    assert np.flatnonzero(buffer["truncated"]).tolist() == [49, 99, 119]  # close() cuts the last.


def test_cloning_reaches_the_recorded_policy(run):
    share, _ = run("cloning", "agent.test_episodes=3")
    assert share >= 0.9


def test_only_the_recurrent_agent_remembers(run):
    short = "run.episodes=250", "env.kwargs.longest=3", "agent.test_episodes=100"
    with_memory, without = run("recurrent", *short)
    assert with_memory == 1
    assert without < 0.7


def test_dac_sees_weighted_absorbing_states_and_the_experts_actions(run):
    short = "run.steps=150", "agent.warm_up=100", "agent.test_episodes=1"
    _, mix = run("dac", *short, "agent.expert_episodes=2")
    batch = mix.sample(2000).numpy()
    is_expert, arrives = batch.source == 0, batch.next_obs[:, 2] == 1
    assert (batch.absorbing & is_expert).any()
    assert not batch.terminated.any()
    np.testing.assert_array_equal(batch.weight, np.where(arrives & is_expert, 0.25, 1))
    pushes = np.where(batch.absorbing, 0, np.where(batch.obs[:, 1] >= 0, 1, -1))
    np.testing.assert_array_equal(batch.action[is_expert, 0], pushes[is_expert])


def test_muzero_unrolls_follow_the_physics_and_are_reanalysed(run):
    _, buffer = run("muzero", "run.steps=800", "agent.warm_up=400", "agent.simulations=4")
    batch = buffer.sample(32).numpy()
    np.testing.assert_allclose(batch.policy.sum(2)[batch.mask], 1, atol=1e-6)
    for item in np.flatnonzero(batch.mask[:, -1]):
        expected = pushed(batch.obs[item, 0], batch.action[item])
        np.testing.assert_allclose(batch.obs[item, -1], expected, atol=1e-5)
    # The first steps were searched with an untrained model, whose values were all alike.
    early = buffer["value"][buffer["key"] % 2**40 < 20]
    assert early.max() - early.min() > 3


@pytest.mark.gl
def test_the_world_model_is_fed_dequantised_frames(run):
    short = "run.steps=25", "agent.held_out_steps=12", "agent.batch_size=4"
    error, buffer = run("world_model", *short, "agent.updates=3")
    assert 0 < error < 1.5
    batch = buffer.sample(2).numpy()
    stored = dict(zip(buffer["key"].tolist(), buffer["obs"], strict=True))
    for key, frame in zip(batch.keys.ravel(), batch.obs.reshape(-1, 3, 64, 64), strict=True):
        np.testing.assert_array_equal(np.floor((frame + 0.5) * 32) * 8, stored[key])
    assert len({frame.tobytes() for frame in stored.values()}) == 25
