import copy
import json
import os
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.loop_log import assert_replays, everything, play, stored_resets
from support.wrapper_envs import Counter, Noise, pairs

import gymreplay as gr
from gymreplay._buffer.core import core_of
from gymreplay.wrappers import Record, RecordVector


def recorded(env, **arguments):
    buffer = gr.ReplayBuffer(1000, dtype=None)
    return Record(env, buffer, **arguments), buffer


def test_returns_the_envs_own_objects():
    info = {}
    inner = Counter(reuse=True, info=lambda value: info)
    env, _ = recorded(inner)
    assert env.reset()[0] is inner.array
    for _ in range(3):
        result = env.step(0)
        assert result[0] is inner.array
        assert result[4] is info


def test_a_time_limit_truncates():
    env, buffer = recorded(gym.wrappers.TimeLimit(Counter((9,)), 3))
    play(env, 4)
    batch = everything(buffer)
    assert pairs(buffer) == ["100>101", "101>102", "102>103", "200>201"]
    assert batch.truncated.tolist() == [False, False, True, False]
    assert not batch.terminated.any()
    assert batch.discount[2] == pytest.approx(0.99)


def test_reset_and_close_cut_and_empty_episodes_vanish():
    env, buffer = recorded(Counter((9,)))
    env.reset()
    env.step(0)
    env.reset()
    env.reset()
    env.step(0)
    env.close()
    env.close()
    assert pairs(buffer) == ["100>101", "300>301"]
    assert everything(buffer).truncated.all()
    assert buffer.stats.total_episodes == 2


def test_a_closed_recorder_that_is_reset_shares_no_lane():
    env, buffer = recorded(Counter((9,)))
    env.close()
    other = Record(Counter((9,), offset=1000), buffer)
    other.reset()
    env.reset()
    for _ in range(2):
        other.step(0)
        env.step(0)
    assert sorted(pairs(buffer)) == ["100>101", "101>102", "1100>1101", "1101>1102"]


def test_reused_arrays_and_dicts_keep_their_values():
    class InPlace(gym.Wrapper):
        observation_space = spaces.Dict(x=Counter().observation_space)
        action_space = spaces.Box(0, 9, (1,))
        shared = {"x": None}  # noqa: RUF012

        def reset(self, **arguments):
            self.shared["x"], info = self.env.reset(**arguments)
            return self.shared, info

        def step(self, action):
            action[:] = 0
            return (self.shared, *self.env.step(0)[1:])

    env, buffer = recorded(InPlace(Counter(reuse=True)))
    env.reset()
    action = np.zeros(1, np.float32)
    for value in (1, 2, 3):
        action[0] = value
        env.step(action)
    env.reset()
    batch = everything(buffer)
    assert batch.obs["x"][:, 0].tolist() == [100, 101, 102]
    assert batch.next_obs["x"][:, 0].tolist() == [101, 102, 103]
    assert batch.action[:, 0].tolist() == [1, 2, 3]


def test_nested_spaces_keep_dtypes_and_values():
    space = spaces.Dict(
        image=spaces.Box(0, 255, (4, 4), np.uint8),
        big=spaces.Box(2**53 + 1, 2**53 + 1, (1,), np.int64),
        parts=spaces.Tuple((spaces.Box(0, 1, (2,), np.float64), spaces.MultiBinary(3))),
        text=spaces.Text(5),
    )
    env, buffer = recorded(Noise(space))
    assert_replays(buffer, play(env, 12))


def test_an_autoreset_wrapper_makes_no_step():
    env, buffer = recorded(gym.wrappers.Autoreset(Counter((2,))))
    env.reset()
    for _ in range(4):
        env.step(0)
    assert pairs(buffer) == ["100>101", "101>102", "200>201"]


def test_infos_that_come_and_go():
    infos = {
        101: {"cost": 0, "word": "[b]one"},
        102: {"episode": {"r": 2.5, "tag": "x"}, "a/b": 7},
        103: {"cost": 2.5, "word": None},
    }
    keys = ["cost", "word", "episode", "episode/r", "a/b", "never"]
    env, buffer = recorded(Counter(info=lambda value: infos.get(value, {})), info_keys=keys)
    play(env, 3)
    batch = everything(buffer)
    assert batch.extras["cost"].tolist() == [0, 0, 2.5]
    assert batch.present["cost"].tolist() == [True, False, True]
    assert batch.extras["word"][0] == "[b]one"
    assert batch.present["word"].tolist() == [True, False, False]
    assert batch.extras["episode"][1] == {"r": 2.5, "tag": "x"}
    assert batch.extras["episode/r"].tolist() == [0, 2.5, 0]
    assert batch.extras["a/b"].tolist() == [0, 7, 0]


def test_obs_info_keys_cover_resets_and_final_observations():
    env, buffer = recorded(Counter((2,), info=lambda value: {"at": value}), obs_info_keys="at")
    play(env, 3)
    batch = everything(buffer)
    assert batch.extras["at"].tolist() == [100, 101, 200]
    assert batch.next_extras["at"].tolist() == [101, 102, 201]


def test_annotations_belong_to_the_next_step_only():
    env, buffer = recorded(Counter((9,)))
    env.reset()
    env.step(0)
    policy = torch.tensor([0.25, 0.75], requires_grad=True)
    value = np.array(3.0)
    env.annotate(policy=policy)
    env.annotate(value=value)
    value[...] = 9
    env.step(0)
    env.step(0)
    batch = everything(buffer)
    assert batch.extras["policy"][1].tolist() == [0.25, 0.75]
    assert batch.extras["value"].tolist() == [0, 3, 0]
    assert batch.present["policy"].tolist() == [False, True, False]


def test_a_bad_annotation_is_refused_at_the_call():
    env, buffer = recorded(Counter((9,)), info_keys=["cost"])
    env.reset()
    env.annotate(policy=np.ones(2))
    env.step(0)
    for name, value in [("policy", np.ones(3)), ("thing", object()), ("cost", 1.0)]:
        with pytest.raises(gr.InvalidInput, match=name):
            env.annotate(**{name: value})
    env.step(0)
    assert pairs(buffer) == ["100>101", "101>102"]


def test_a_step_needs_an_open_episode():
    inner = Counter((1,))
    env, buffer = recorded(inner)
    with pytest.raises(gym.error.ResetNeeded, match="not been reset"):
        env.step(0)
    env.reset()
    env.step(0)
    with pytest.raises(gr.GymReplayError, match="episode has ended"):
        env.step(0)
    assert inner.steps == len(buffer) == 1


@pytest.mark.parametrize("action", [0.5, np.zeros(2, int), "left", None])
def test_a_bad_action_is_refused_before_the_env_steps(action):
    inner = Counter((9,))
    env, buffer = recorded(inner)
    env.reset()
    env.step(299)
    with pytest.raises(gr.InvalidInput, match="action"):
        env.step(action)
    env.step(1)
    assert inner.steps == 2
    assert everything(buffer).action.tolist() == [299, 1]


def test_a_step_that_cannot_be_stored_requires_a_reset():
    def spoil(obs):
        return np.zeros(2, np.float32) if obs[0] == 103 else obs

    env, buffer = recorded(gym.wrappers.TransformObservation(Counter((9,)), spoil, None))
    play(env, 2)
    with pytest.raises(gr.InvalidInput, match="obs"):
        env.step(0)
    with pytest.raises(gym.error.ResetNeeded, match="could not be recorded"):
        env.step(0)
    play(env, 1)
    assert pairs(buffer) == ["100>101", "101>102", "200>201"]
    assert everything(buffer).truncated.tolist() == [False, True, False]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_from_the_env_leaves_a_gap(error):
    class Fails(Counter):
        def step(self, action):
            result = super().step(action)
            if action == 7:
                raise error
            return result

    env, buffer = recorded(Fails((5,), info=lambda value: {"at": value}), obs_info_keys="at")
    env.reset()
    env.step(0)
    env.annotate(value=2.0)
    with pytest.raises(error):
        env.step(7)
    for _ in range(3):
        env.step(0)
    batch = everything(buffer)
    assert pairs(buffer) == ["100>101", "103>104", "104>105"]
    assert buffer["step"].tolist() == [0, 3, 4]
    assert batch.extras["at"].tolist() == [100, 103, 104]
    assert "value" not in batch.extras
    assert not batch.truncated.any()
    assert buffer.stats.total_episodes == 1


def test_recording_stops_and_resumes_at_the_next_episode():
    env, buffer = recorded(Counter((4,)))
    play(env, 2)
    env.recording = False
    env.step(0)
    env.recording = np.True_
    assert env.step(0)[2]
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    play(env, 1)
    assert pairs(buffer) == ["100>101", "101>102", "200>201"]
    assert everything(buffer).truncated.tolist() == [False, True, False]
    for bad in (0, [True], "no"):
        with pytest.raises(gr.InvalidInput, match="one bool"):
            env.recording = bad
    assert env.recording is True


def test_mistakes_at_construction_are_named():
    _, buffer = recorded(Counter())
    with pytest.raises(gr.InvalidInput, match="a buffer of its own"):
        Record(gym.make("CartPole-v1"), buffer)
    with pytest.raises(gr.InvalidInput, match="RecordVector"):
        Record(gym.make_vec("CartPole-v1", 2), buffer)
    with pytest.raises(gr.InvalidInput, match="use Record"):
        RecordVector(Counter(), buffer)
    with pytest.raises(gr.InvalidInput, match="ReplayBuffer"):
        Record(Counter(), 1000)
    with pytest.raises(gr.InvalidInput, match="both"):
        Record(Counter(), buffer, info_keys=["a"], obs_info_keys=["a"])
    with pytest.raises(gr.InvalidInput, match="items"):
        recorded(Noise(spaces.Dict(items=spaces.Space())))


def test_every_reset_that_a_replay_needs_is_kept():
    env, buffer = recorded(Counter((1,)))
    env.reset(seed=3)
    env.reset(options={"level": (1, 2), "hook": print})
    env.step(0)
    env.reset()
    env.step(0)
    env.reset(seed=4)
    env.step(0)
    options = {"level": (1, 2), "hook": "<builtins:print>"}
    source = core_of(buffer).schema.provenance["sources"][0]["id"]
    assert stored_resets(buffer) == [
        [{"seed": 3, "options": None, "source": source}, {"seed": None, "options": options}],
        [{"seed": 4, "options": None, "source": source}],
    ]


def test_provenance_is_json_and_has_the_true_rate():
    inner = gym.wrappers.RepeatAction(gym.make("Pendulum-v1", g=np.float64(5)), 2)
    _, buffer = recorded(gym.wrappers.TransformReward(inner, abs))
    (source,) = json.loads(json.dumps(core_of(buffer).schema.provenance, allow_nan=False))[
        "sources"
    ]
    assert (source["env_id"], source["kwargs"], source["fps"]) == ("Pendulum-v1", {"g": 5.0}, 10)
    assert [(one["name"], one["kwargs"]) for one in source["wrappers"][-3:]] == [
        ("TimeLimit", {"max_episode_steps": 200}),
        ("RepeatAction", {"num_repeats": 2}),
        ("TransformReward", {"func": "<builtins:abs>"}),
    ]


def test_a_second_recorder_into_the_same_buffer_warns():
    env, buffer = gr.from_config("cartpole", "output=null")
    with pytest.warns(UserWarning, match="each step will be stored twice"):
        Record(env, buffer)


def test_a_planner_is_told_what_to_copy():
    env, buffer = recorded(Counter())
    env.reset()
    with pytest.raises(gr.InvalidInput, match=r"deepcopy\(recorder.env\)"):
        copy.deepcopy(env)
    copy.deepcopy(env.env).step(0)
    assert len(buffer) == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("has_a_dataset", [False, True])
def test_a_recorder_in_a_worker_warns_unless_it_has_a_dataset(tmp_path, has_a_dataset):
    parents = gr.ReplayBuffer(10)

    def make():
        own = gr.ReplayBuffer(10, path=tmp_path / str(os.getpid())) if has_a_dataset else None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            env = Record(Counter(), parents if own is None else own)
        env.said = [str(one.message) for one in caught]
        return env

    envs = gym.vector.AsyncVectorEnv([make], context="fork")
    [said] = envs.get_attr("said")
    envs.close()
    assert ["put RecordVector around" in line for line in said] == [True] * (not has_a_dataset)
