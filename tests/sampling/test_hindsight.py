"""Hindsight relabelling, by hand and on Gymnasium-Robotics."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import chisquare

import gymreplay as gr
from gymreplay.wrappers import Record


def distance(achieved, desired, info):
    return -np.abs(achieved - desired).sum(axis=-1)


def walks(capacity=100, **arguments):
    """Achieves 100 to 104 and terminates; then 200 to 203, and is still running."""
    buffer = gr.ReplayBuffer(capacity, seed=0, **arguments)
    for place in (100, 101, 102, 103, 200, 201, 202):
        obs, next_obs = (
            {"achieved_goal": np.float32([x, 0]), "desired_goal": np.float32([-1, 0])}
            for x in (place, place + 1)
        )
        buffer.add(obs, 0, 7.0, next_obs, place == 103, False, extras={"cost": place})
    return buffer


@pytest.mark.parametrize(
    ("strategy", "from_102", "from_201"),
    [
        ("future", [103, 104], [202, 203]),
        ("final", [104], [203]),
        ("episode", [102, 103, 104], [201, 202, 203]),  # The step to 101 has been evicted.
    ],
)
def test_goals_are_drawn_evenly_from_the_right_steps(strategy, from_102, from_201):
    batch = walks(6).sample(12_000, gr.Hindsight(distance, strategy, 0.75, gamma=0.5)).numpy()
    place, goal = batch.obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0]
    assert batch.relabelled.mean() == pytest.approx(0.75, abs=0.02)
    assert (goal[~batch.relabelled] == -1).all()
    np.testing.assert_array_equal(batch.next_obs["desired_goal"], batch.obs["desired_goal"])
    np.testing.assert_array_equal(batch.reward, np.where(goal < 0, 7, -abs(place + 1 - goal)))
    np.testing.assert_array_equal(batch.discount, np.where(place == 103, 0, 0.5))
    for start, expected in ((102, from_102), (201, from_201)):
        goals, counts = np.unique(goal[batch.relabelled & (place == start)], return_counts=True)
        assert goals.tolist() == expected
        assert len(counts) == 1 or chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("size", [2, 50])
def test_functions_of_one_step_get_its_extras_and_decide_its_end(size):
    view = gr.Hindsight(
        lambda achieved, desired, info: info["cost"],
        share=1,
        compute_terminated=lambda achieved, desired, info: achieved[0] == desired[0],
    )
    batch = walks().sample(size, view).numpy()
    np.testing.assert_array_equal(batch.reward, batch.obs["achieved_goal"][:, 0])
    is_reached = batch.next_obs["achieved_goal"][:, 0] == batch.obs["desired_goal"][:, 0]
    np.testing.assert_array_equal(batch.terminated, is_reached)
    np.testing.assert_array_equal(batch.discount == 0, is_reached)


def test_a_real_maze_whose_episodes_end_at_the_goal(tmp_path):
    gym.register_envs(pytest.importorskip("gymnasium_robotics"))
    maze = gym.make("PointMaze_UMaze-v3", continuing_task=False, max_episode_steps=150)
    buffer = gr.ReplayBuffer(
        1000, gr.Hindsight(maze), dtype=None, priority=gr.Prioritized(), seed=0
    )
    env, episodes = Record(maze, buffer), []
    for seed in range(3):
        episodes.append([env.reset(seed=seed)[0]["achieved_goal"].tolist()])
        done = False
        while not done:
            obs, _, terminated, truncated, _ = env.step(np.float32([1 - seed, 0.5]))
            episodes[-1].append(obs["achieved_goal"].tolist())
            done = terminated or truncated
    batch = buffer.sample(300).numpy()
    goals, reached = batch.obs["desired_goal"], batch.next_obs["achieved_goal"]
    is_near = np.linalg.norm(goals - reached, axis=1) <= 0.45
    assert 0 < is_near.mean() < 1
    np.testing.assert_array_equal(batch.reward, is_near)
    np.testing.assert_array_equal(batch.terminated, is_near)
    for item in np.flatnonzero(batch.relabelled):
        [episode] = [one for one in episodes if reached[item].tolist() in one]
        assert goals[item].tolist() in episode[batch.step[item] + 1 :]
    buffer.save(tmp_path / "saved")
    loaded = gr.load(tmp_path / "saved", buffer.view)
    np.testing.assert_array_equal(loaded.sample(9).reward, buffer.sample(9).reward)


def test_mistakes_name_their_fix():
    with pytest.raises(gr.InvalidInput, match="compute_reward"):
        gr.Hindsight(gym.make("CartPole-v1"))
    with pytest.raises(gr.InvalidInput, match="achieved="):
        walks().sample(1, gr.Hindsight(distance, achieved="position"))
    with pytest.raises(gr.InvalidInput, match="keys="):
        walks(transforms=[gr.Stack(2)]).sample(1, gr.Hindsight(distance))
