"""The room that is reserved is enough for any order of rows, in commits of any size."""

import numpy as np
import pytest

import gymreplay as gr


@pytest.mark.parametrize("seed", range(12))
def test_random_lanes_episodes_and_commits(seed):
    random = np.random.default_rng(seed)
    capacity, lanes = [1, 70, 900][seed % 3], [1, 5, 40, 200][seed % 4]
    size = [1, 1024][seed // 6]
    buffer, added = gr.ReplayBuffer(capacity), []
    for _ in range(60):
        lane, first = int(random.integers(lanes)), len(added)
        if random.random() < 0.2:
            numbers = first + np.arange(random.integers(2, 1500))
            obs = np.repeat(numbers[:, None].astype(np.int32), size, axis=1)
            rewards = np.zeros(len(obs) - 1)
            buffer.add_episode(obs, numbers[:-1], rewards, terminated=True, lane=lane)
            added += numbers[:-1].tolist()
            continue
        ending, reading, moving = random.choice([0, 0.1, 1], 3)
        for number in range(first, first + random.integers(1, 100)):
            lane = int(random.integers(lanes)) if random.random() < moving else lane
            obs, ends = np.full(size, number, np.int32), random.random() < ending
            buffer.add(obs, number, 0.0, obs + 1, ends, False, lane=lane)
            added.append(number)
            if random.random() < reading:
                assert len(buffer) == min(len(added), capacity)
    buffer.close()
    steps = buffer[:]
    assert sorted(steps["action"].tolist()) == added[-capacity:]
    assert (steps["obs"] == steps["action"][:, None]).all()
    assert (steps["next_obs"] == steps["obs"] + 1).all()
