"""Five kinds of research buffer, each replaced the way its user would replace it."""

import numpy as np
import pytest
import torch
from support.counter_steps import add_counter, counter, everything, numbers
from torch.utils.data import DataLoader

import gymreplay as gr


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_planet_chunks(tmp_path):
    view = gr.Sequences(5, time_major=True)
    buffer = gr.ReplayBuffer(100, view, transforms=[gr.Dequantize(5)], seed=0)
    frames = noise(2, 4, 3, 64, 64)
    actions = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    for episode in range(2):
        buffer.add_episode(frames[episode], actions[episode], [1, 2, 3], terminated=episode == 0)
    buffer.save(tmp_path / "experience")
    loaded = gr.load(tmp_path / "experience", view, transforms=[gr.Dequantize(5)])
    for each in (buffer, loaded):
        assert (each.stats.total_steps, each.stats.total_episodes) == (6, 2)
        chunks = everything(each)
        assert chunks.obs.shape == (5, 2, 3, 64, 64)
        levels = np.floor((chunks.obs[:, 1] + 0.5) * 32)
        np.testing.assert_array_equal(levels, np.concatenate([frames[0, 1:3], frames[1, :3]]) // 8)
        assert chunks.action[:, 1, 0].tolist() == [2, 4, 6, 8, 10]
        assert chunks.reward[:, 1].tolist() == [2, 3, 1, 2, 3]
        assert chunks.first[:, 1].tolist() == [False, False, True, False, False]
        assert chunks.terminated[:, 1].tolist() == [False, True, False, False, False]
        assert chunks.truncated[:, 1].tolist() == [False, False, False, False, True]


def expert_data():
    """Every third step of an episode that terminates, then a whole one that times out."""
    expert = gr.ReplayBuffer(None, gr.Transitions(2, 0.5), transforms=[gr.Absorbing()])
    for t in (1, 4, 7):
        obs, next_obs = counter(100 + t), counter(101 + t)
        extras = {"weight": 1 / (t + 1)}
        expert.add(obs, np.float32([t]), 1.0, next_obs, t == 7, False, step=t, extras=extras)
    expert.add_episode([[200], [201], [202]], np.float32([[8], [9]]), [1, 1], terminated=False)
    return expert


def test_dac_absorbing_states_and_weights():
    batch = everything(expert_data())
    assert batch.obs.tolist() == [[101, 0], [104, 0], [107, 0], [0, 1], [200, 0], [201, 0]]
    assert batch.next_obs.tolist() == [[102, 0], [105, 0], [0, 1], [0, 1], [202, 0], [202, 0]]
    assert numbers(batch.action) == [1, 4, 7, 0, 8, 9]
    assert batch.reward.tolist() == [1, 1, 1, 0, 1.5, 1]
    assert batch.discount.tolist() == [0.5, 0.5, 0.5, 0.5, 0.25, 0.5]
    assert batch.step.tolist() == [1, 4, 7, 8, 0, 1]
    assert batch.weight.tolist() == pytest.approx([0.5, 0.2, 0.125, 0.125, 1, 1])
    assert batch.absorbing.tolist() == [False, False, False, True, False, False]
    assert batch.truncated.tolist() == [False, False, False, False, True, True]
    assert not batch.terminated.any()


def test_dac_transfer_between_buffers():
    agent = gr.ReplayBuffer(100)
    agent.add(counter(900), np.float32([0]), 0.0, counter(901), False, False)
    agent.extend(expert_data())
    agent.add(counter(901), np.float32([0]), 0.0, counter(902), False, False)
    batch = everything(agent, gr.Transitions(n_step=2))
    assert numbers(batch.obs) == [900, 901, 101, 104, 107, 200, 201]
    assert numbers(batch.next_obs) == [902, 902, 102, 105, 108, 202, 202]
    assert batch.step.tolist() == [0, 1, 1, 4, 7, 0, 1]
    assert batch.weight.tolist() == pytest.approx([1, 1, 0.5, 0.2, 0.125, 1, 1])
    assert batch.terminated.nonzero()[0].tolist() == [4]
    assert agent.stats.episodes == 2


def test_transfer_from_a_wrapped_buffer_in_mid_episode():
    source = gr.ReplayBuffer(2, transforms=[gr.Stack(3)])
    add_counter(source, 1, 70)
    target = gr.ReplayBuffer(10, transforms=[gr.Stack(3)])
    target.extend(source)
    add_counter(source, 1, 1, start=70)
    batch = everything(target)
    assert numbers(batch.obs) == [[166, 167, 168], [167, 168, 169]]
    assert batch.step.tolist() == [68, 69]
    assert target.stats.total_steps == 2
    assert not source["truncated"].any()


def test_the_buffer_is_a_dataset_of_real_steps():
    """Only some of these steps have a weight extra, and torch's collation must cope."""
    first, second = DataLoader(expert_data(), batch_size=4)
    assert numbers(first["obs"]) == [101, 104, 107, 200]
    assert numbers(first["next_obs"]) == [102, 105, 108, 201]
    assert first["terminated"].tolist() == [False, False, True, False]
    assert first["step"].tolist() == [1, 4, 7, 0]
    assert first["weight"].tolist() == pytest.approx([0.5, 0.2, 0.125, 1])
    assert first["present"]["weight"].tolist() == [True, True, True, False]
    assert second["truncated"].tolist() == [True]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_views_dataset_is_transformed(workers):
    dataset = expert_data().dataset()
    assert len(dataset) == 6
    loader = DataLoader(dataset, batch_size=4, shuffle=True, num_workers=workers)
    seen = sorted(torch.cat([batch["obs"] for batch in loader]).tolist())
    assert seen == [[0, 1], [101, 0], [104, 0], [107, 0], [200, 0], [201, 0]]


def test_a_dataset_of_episodes_of_unequal_length_collates_with_max_length():
    buffer = gr.ReplayBuffer(10)
    add_counter(buffer, 1, 1, "terminated")
    add_counter(buffer, 2, 2, "terminated")
    (batch,) = DataLoader(buffer.dataset(gr.Episodes(max_length=2)), batch_size=2)
    assert numbers(batch["obs"]) == [[100, 101, 0], [200, 201, 202]]


def test_recurrent_agents_get_padded_episodes():
    buffer = gr.ReplayBuffer(100, gr.Episodes(), transforms=[gr.Scale()])
    buffer.add_episode(np.uint8([[255], [51]]), [1], [2.0], terminated=True)
    buffer.add_episode(
        np.uint8([[51], [102], [153], [204]]), [2, 1, 2], [1, 1, 3], terminated=False
    )
    batch = everything(buffer)
    np.testing.assert_allclose(batch.obs[..., 0], [[1, 0.2, 0, 0], [0.2, 0.4, 0.6, 0.8]], rtol=1e-6)
    assert batch.action.tolist() == [[1, 0, 0], [2, 1, 2]]
    assert batch.reward.tolist() == [[2, 0, 0], [1, 1, 3]]
    assert batch.mask.tolist() == [[True, False, False], [True, True, True]]
    assert batch.done.tolist() == [[True, True, True], [False, False, True]]
    assert batch.length.tolist() == [1, 3]
    stats = buffer.stats
    assert (stats.min_length, stats.mean_length, stats.max_length) == (1, 2, 3)
    assert stats.mean_return == 3.5


@pytest.mark.parametrize("align", ["action", "arrival"])
@pytest.mark.parametrize("time_major", [False, True])
def test_recurrent_state_written_back_returns_on_the_same_rows(align, time_major):
    view = gr.Sequences(3, boundary="pad", burn_in=1, align=align, time_major=time_major)
    buffer = gr.ReplayBuffer(100, view)
    add_counter(buffer, 1, 4, "terminated", extras=lambda now: {"state": counter(-1)})
    (before,) = buffer.batches(10, shuffle=False)
    buffer.update(before.keys, {"state": (2 * before.obs).requires_grad_()})
    after = buffer.get(before.key)
    has_state = after.present["state"]
    assert torch.equal(has_state, before.mask)
    assert torch.equal(after.extras["state"][has_state], 2 * before.obs[has_state])


def search_results(now):
    return {"policy": np.float32([0.5, 0.25, 0.125, 0.125]), "value": 8.0 * (now % 100 + 1)}


def muzero_game(end):
    """Rewards 1, 2, 4, 8 and stored values 8, 16, 24, 32; two-step targets with gamma 1/2."""
    buffer = gr.ReplayBuffer(None, gr.Unrolls(3, 2, 0.5), max_episodes=2, seed=0)
    add_counter(buffer, 1, 4, end, rewards=[1, 2, 4, 8], extras=search_results)
    return buffer


def test_muzero_targets_past_a_termination():
    buffer = muzero_game("terminated")
    batch = everything(buffer)
    assert batch.value[0].tolist() == [1 + 1 + 6, 2 + 2 + 8, 4 + 4, 8]
    assert batch.value[2].tolist() == [8, 8, 0, 0]
    assert batch.reward[2].tolist() == [4, 8, 0]
    assert batch.policy[2, :, 0].tolist() == [0.5, 0.5, 0.25, 0.25]
    assert batch.mask[2].tolist() == [True, True, False, False]
    assert batch.value_mask.all()
    assert batch.reward_mask.all()
    actions = buffer.get(np.repeat(batch.key[2], 200)).action
    assert actions[:, :2].tolist() == [[2, 3]] * 200
    assert set(actions[:, 2].tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("end", ["truncated", None])
def test_muzero_targets_shrink_where_the_future_is_unknown(end):
    batch = everything(muzero_game(end))
    assert batch.value[1, :2].tolist() == [2 + 2 + 8, 4 + 16]
    assert batch.value_mask[1].tolist() == [True, True, False, False]
    assert batch.mask[1].tolist() == [True, True, True, False]
    assert batch.reward_mask[2].tolist() == [True, True, False]


def test_muzero_reanalysis_and_capacity_in_games():
    buffer = muzero_game("terminated")
    keys = buffer.episode(0)["keys"]
    buffer.update(keys, {"value": np.array([0.0, 0, 40, 80])})
    assert everything(buffer).value[0].tolist() == [2 + 10, 4 + 20, 8, 8]
    for game in (2, 3):
        add_counter(buffer, game, 2, "terminated", extras=search_results)
    buffer.update(keys, {"value": np.zeros(4)})
    batch = everything(buffer)
    assert numbers(batch.obs) == [200, 201, 300, 301]
    assert batch.extras["value"][:, 0].tolist() == [8, 16, 8, 16]
    assert (buffer.stats.episodes, buffer.stats.total_episodes) == (2, 3)


@pytest.mark.parametrize(("axis", "position"), [("first", 0), ("last", -1)])
def test_dqn_stores_each_frame_once(axis, position):
    frames = noise(1201, 84, 84)
    stack = gr.Stack(4, axis=axis, padding="zero")
    buffer = gr.ReplayBuffer(1_000_000, gr.Transitions(3, 0.5), transforms=[stack], seed=0)
    for t in range(1200):
        buffer.add(frames[t], t % 6, 1.0, frames[t + 1], False, False)
    assert 1200 * 7056 <= buffer.stats.nbytes < 2 * 1200 * 7056
    batch = buffer.sample(32, replace=False).numpy()
    assert len(set(batch.step.tolist())) == 32
    padded = np.concatenate([np.zeros((3, 84, 84), np.uint8), frames])
    for obs, next_obs, t in zip(batch.obs, batch.next_obs, batch.step, strict=True):
        for seen, at in ((obs, t), (next_obs, min(t + 3, 1200))):
            expected = np.moveaxis(padded[at : at + 4], 0, position)
            np.testing.assert_array_equal(seen, expected, strict=True)


@pytest.mark.parametrize("arguments", [{"capacity": 200}, {"capacity": None, "max_episodes": 4}])
def test_memory_stops_growing_once_the_buffer_is_full(arguments):
    buffer = gr.ReplayBuffer(**arguments)
    frames = noise(51, 32, 32)
    sizes = []
    for _ in range(200):
        extras = {"state": np.ones((50, 64))}
        buffer.add_episode(frames, np.zeros(50, int), np.ones(50), terminated=True, extras=extras)
        sizes.append(buffer.stats.nbytes)
    assert len(buffer) == 200
    assert max(sizes[100:]) <= max(sizes[:100])  # Blocks come and go, every 64 episodes alike.
