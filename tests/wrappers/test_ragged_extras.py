"""Extras whose length changes, named in `ragged_keys`."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from support.loop_log import everything, play, play_vector
from support.wrapper_envs import Counter

import gymreplay as gr
from gymreplay.wrappers import Record, RecordVector

KEYS = {"info_keys": "hits", "obs_info_keys": "legal", "ragged_keys": ["hits", "legal", "plan"]}


def lists(value):
    t = value % 100
    return {"legal": [value] * (2 - t), "hits": [0.5] * t}


def assert_two_episodes(batch):
    assert batch.extras["legal"] == [[100, 100], [101], [200, 200], [201]]
    assert batch.next_extras["legal"] == [[101], [], [201], []]
    assert batch.extras["hits"] == [[0.5], [0.5, 0.5]] * 2


def test_one_env_and_its_dataset(tmp_path):
    with gr.ReplayBuffer(100, path=tmp_path / "run") as buffer:
        play(Record(Counter((2,), info=lists), buffer, **KEYS), 4)
    assert_two_episodes(everything(buffer))
    assert_two_episodes(everything(gr.load(tmp_path / "run")))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env(mode):
    buffer = gr.ReplayBuffer(100)
    envs = SyncVectorEnv([partial(Counter, (2,), info=lists)], autoreset_mode=mode)
    play_vector(RecordVector(envs, buffer, **KEYS), 5 if mode == "NextStep" else 4, mode)
    assert_two_episodes(everything(buffer))


def test_annotations_are_copied_and_may_be_absent():
    buffer = gr.ReplayBuffer(100)
    env = Record(Counter((9,)), buffer, **KEYS)
    env.reset()
    for plan in ([1], [2, 3], None):
        env.annotate(plan=plan)
        if plan:
            plan.clear()
        env.step(0)
    batch = everything(buffer)
    assert batch.extras["plan"] == [[1], [2, 3], None]
    assert batch.present["plan"].tolist() == [True, True, False]


def test_annotations_of_a_vector_env():
    buffer = gr.ReplayBuffer(100)
    envs = RecordVector(SyncVectorEnv([Counter] * 2), buffer, **KEYS)
    envs.reset()
    for plans in (np.array([[1], [2]]), [[3, 4], None]):
        envs.annotate(plan=plans)
        envs.step(np.zeros(2, int))
    plans = everything(buffer).extras["plan"]
    assert [plan if plan is None else list(plan) for plan in plans] == [[1], [3, 4], [2], None]


def test_a_name_that_is_not_ragged_keeps_one_shape():
    env = Record(Counter(info=lists), gr.ReplayBuffer(100), info_keys="hits")
    with pytest.raises(gr.InvalidInput, match="extras/hits holds numbers of shape"):
        play(env, 2)
