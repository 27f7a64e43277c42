"""RecordVector on batched simulators: the buffer holds what each one's own log says."""

import json
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support.loop_log import assert_replays, everything, play_vector
from support.loop_log import play as play_one
from support.simulator_runs import LOSSY, SIMULATORS, assert_holds, each_simulator, play, reset_some
from support.simulators import (
    IsaacLab2,
    IsaacLab3,
    ManiSkill,
    Mjlab,
    without_final_observations,
)
from support.wrapper_envs import FLOAT_IMAGE, IMAGE, Counter, Noise, pairs

import gymreplay as gr
from gymreplay._datasets.reader import Dataset
from gymreplay._runs.replay.verify import Replay
from gymreplay.wrappers import (
    AbsorbingState,
    BitDepth,
    FrameStack,
    Pixels,
    Quantize,
    Record,
    RecordVector,
)

NOTHING = np.zeros(2, int)


def recorded(sim, **arguments):
    return RecordVector(sim, gr.ReplayBuffer(5000, dtype=None, device="cpu"), **arguments)


def check_simulator(name, device):
    make, arguments = SIMULATORS[name]
    sim = make(6, device)
    envs = recorded(sim, info_keys=["success", "height"], **arguments)
    envs.reset(seed=0)
    play(envs, 7)
    reset_some(envs, torch.tensor([4, 1], device=device))
    play(envs, 9)
    logs = without_final_observations(sim.log) if arguments is LOSSY else sim.log
    assert_holds(envs.buffer, logs, ["success", "height"])
    return envs


@each_simulator
@pytest.mark.filterwarnings("error")
def test_the_buffer_holds_the_simulators_log(name):
    check_simulator(name, "cpu")


@each_simulator
def test_the_same_on_a_device(name, device):
    check_simulator(name, device)


def test_stacks_annotations_and_masks_on_a_device(device):
    class OnDevice(gym.vector.VectorObservationWrapper):
        def observations(self, observations):
            return torch.as_tensor(observations, device=device)

    envs = recorded(OnDevice(SyncVectorEnv([lambda: FrameStack(Counter(), 2)] * 2)), stacked=2)
    envs.recording = torch.tensor([True, False], device=device)
    envs.reset()
    envs.annotate(value=torch.tensor([0.5, 1.5], device=device))
    envs.step(torch.zeros(2, dtype=torch.int64, device=device))
    envs.reset(options={"reset_mask": torch.tensor([True, False], device=device)})
    batch = everything(envs.buffer)
    assert batch.next_obs.tolist() == [[[100], [101]]]
    assert (batch.extras["value"].tolist(), batch.truncated.tolist()) == ([0.5], [True])


@pytest.mark.parametrize(
    ("wrap", "space"),
    [
        (FrameStack, IMAGE),
        (partial(BitDepth, dequantize=False), IMAGE),
        (partial(Pixels, size=(6, 5)), IMAGE),
        (Quantize, FLOAT_IMAGE),
        (AbsorbingState, spaces.Box(0, 1, (3,))),
    ],
)
def test_observation_wrappers_take_tensors_on_a_device(wrap, space, device):
    moved = gym.wrappers.TransformObservation(
        Noise(space), partial(torch.as_tensor, device=device), space
    )
    env = Record(wrap(moved), gr.ReplayBuffer(100, dtype=None, device="cpu"))
    play_one(env, 4)
    assert_replays(env.buffer, play_one(wrap(Noise(space)), 4))


def test_a_replay_does_not_take_a_repeated_observation_for_a_difference(tmp_path):
    inner = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"})
    envs = recorded(inner, final_obs="missing")
    play_vector(envs, 40, "SameStep")
    assert envs.buffer["terminated"].any()
    envs.buffer.save(tmp_path / "saved")
    outcome = Replay(Dataset(tmp_path / "saved")).run()
    assert (outcome.difference, outcome.unchecked.total()) == (None, 80)


@each_simulator
def test_a_saved_run_loads_and_is_reported_as_not_replayed(name, tmp_path):
    buffer = check_simulator(name, "cpu").buffer
    buffer.save(tmp_path / "saved")
    assert len(gr.load(tmp_path / "saved")) == len(buffer)
    outcome = Replay(Dataset(tmp_path / "saved")).run()
    assert (outcome.difference, outcome.unchecked.total()) == (None, len(buffer))
    (source,) = json.loads((tmp_path / "saved/dataset.json").read_text())["provenance"]["sources"]
    assert source["num_envs"] == 6


def test_lost_final_observations_worked_by_hand():
    # Episode 1 lasts 1 step and is truncated; 2 lasts 4 and terminates; 3 lasts 2 and is truncated.
    envs = recorded(IsaacLab2(1), **LOSSY)
    envs.reset()
    play(envs, 7)
    batch = everything(envs.buffer)
    assert batch.obs["policy"][:, 0].tolist() == [200, 201, 202, 203, 300]
    assert batch.next_obs["policy"][:, 0].tolist() == [201, 202, 203, 203, 301]
    assert batch.terminated.tolist() == [False, False, False, True, False]
    assert batch.truncated.tolist() == [False, False, False, False, True]


def test_a_lost_final_stack_repeats_its_newest_frame():
    inner = SyncVectorEnv([lambda: FrameStack(Counter((2,)), 2)], autoreset_mode="SameStep")
    envs = recorded(inner, final_obs="missing")
    play_vector(envs, 3, "SameStep")
    batch = everything(envs.buffer)
    assert batch.obs[..., 0].tolist() == [[100, 100], [100, 101], [200, 200]]
    assert batch.next_obs[..., 0].tolist() == [[100, 101], [101, 101], [200, 201]]


def test_maniskills_final_info_is_every_envs_info():
    sim = ManiSkill()
    keys = ["episode/reward", "reconfigure"]
    envs = recorded(sim, info_keys=keys, obs_info_keys=["elapsed_steps"])
    envs.reset()
    play(envs, 9)
    batch = everything(envs.buffer)
    assert batch.extras["episode/reward"].tolist() == batch.reward.tolist()
    assert batch.extras["elapsed_steps"].tolist() == batch.step.tolist()
    assert batch.next_extras["elapsed_steps"].tolist() == (batch.step + 1).tolist()
    assert "reconfigure" not in batch.extras  # Only a reset reports it.


def test_with_no_final_info_last_steps_have_none_and_one_warning_says_so():
    envs = recorded(IsaacLab3(), info_keys=["height"])
    envs.reset()
    with pytest.warns(UserWarning, match='final_info="step"') as caught:
        play(envs, 9)
    assert [one.filename for one in caught] == [play.__code__.co_filename]
    batch = everything(envs.buffer)
    assert batch.present["height"].tolist() == (~(batch.terminated | batch.truncated)).tolist()


@pytest.mark.filterwarnings("error")
def test_no_warning_where_no_info_is_recorded():
    sim = IsaacLab3()
    envs = recorded(sim)
    envs.reset()
    play(envs, 9)
    assert_holds(envs.buffer, sim.log)


def test_a_steps_own_info_is_not_given_to_the_next_episodes_first_observation():
    envs = recorded(IsaacLab3(1), obs_info_keys=["height"], final_info="step")
    envs.reset()
    play(envs, 3)
    batch = everything(envs.buffer)
    assert batch.present["height"].tolist() == [False, False, True]
    assert batch.next_extras["height"].tolist() == [50.5, 100.5, 101]


def test_it_returns_the_envs_own_objects_and_attributes():
    sim = Mjlab()
    envs = recorded(sim, **LOSSY)
    assert envs.reset()[0] is sim.obs_buf
    own = sim.obs_buf, sim.reward_buf, sim.reset_terminated, sim.reset_time_outs, sim.extras
    assert list(map(id, envs.step(torch.zeros(4, 2)))) == list(map(id, own))
    assert (envs.cfg, envs.unwrapped, envs.spec, envs.render_mode) == (sim.cfg, sim, None, None)
    assert envs.single_action_space == spaces.Box(-np.inf, np.inf, (2,))
    assert envs.action_space.sample().shape == (4, 2)
    assert "autoreset_mode" not in sim.metadata
    assert not hasattr(envs, "no_such_name")


def test_an_env_from_gymnasium_make_is_reached_through_its_wrappers():
    made = gym.make(gym.envs.registration.EnvSpec("Isaac-v0", IsaacLab3), disable_env_checker=True)
    envs = recorded(made)
    envs.reset()
    play(envs, 2)
    envs.reset(env_ids=[1])
    play(envs, 5)
    assert_holds(envs.buffer, made.unwrapped.log)


def test_env_ids_never_skip_a_wrapper_that_changes_observations():
    envs = recorded(gym.wrappers.TransformObservation(IsaacLab3(), dict, None))
    envs.reset()
    with pytest.raises(gr.InvalidInput, match="TransformObservation.reset takes no env_ids"):
        envs.reset(env_ids=[1])
    play(envs, 1)
    assert len(envs.buffer) == 4


@pytest.mark.parametrize("rows", [[2], np.array([False, False, True, False]), slice(2, 3), [-2]])
def test_the_forms_of_a_partial_reset(rows):
    sim = ManiSkill()
    envs = recorded(sim)
    envs.reset()
    play(envs, 1)
    envs.reset(seed=[7], options={"env_idx": rows})
    play(envs, 3)
    assert_holds(envs.buffer, sim.log)


@pytest.mark.parametrize("option", ["reset_mask", "env_idx"])
def test_an_option_that_the_env_ignores_cuts_all_envs(option):
    sim = IsaacLab3()
    envs = recorded(sim)
    envs.reset()
    play(envs, 2)
    envs.reset(options={option: torch.tensor([True, False, False, False])})
    play(envs, 3)
    assert_holds(envs.buffer, sim.log)


def test_observations_that_a_partial_reset_redraws_are_stored_as_the_agent_saw_them():
    class Noisy(IsaacLab3):
        def reset(self, seed=None, env_ids=None, options=None):
            obs, info = super().reset(seed, env_ids, options)
            obs["policy"] += 0.5 * (env_ids is not None)
            return obs, info

    envs = recorded(Noisy(2))
    envs.reset()
    play(envs, 1)
    with pytest.warns(UserWarning, match="other envs"):
        envs.reset(env_ids=[0])
    play(envs, 1)
    assert everything(envs.buffer).obs["policy"][:, 0].tolist() == [100, 300.5, 10100, 10101.5]


def test_env_ids_on_gymnasiums_envs():
    envs = recorded(SyncVectorEnv([Counter, partial(Counter, offset=1000)]))
    play_vector(envs, 1)
    envs.reset(env_ids=torch.tensor([0]))
    envs.step(NOTHING)
    assert pairs(envs.buffer) == ["100>101", "200>201", "1100>1101", "1101>1102"]


def test_a_bad_reset_changes_nothing():
    sim = IsaacLab3()
    envs = recorded(sim)
    envs.reset()
    play(envs, 1)
    for ids in ([4], [0.5], "all", np.ones(3, bool)):
        with pytest.raises(gr.InvalidInput, match="env_ids must be indices below 4"):
            envs.reset(env_ids=ids)
    with pytest.raises(gr.InvalidInput, match="only one"):
        envs.reset(env_ids=[0], options={"env_idx": [1]})
    play(envs, 3)
    assert_holds(envs.buffer, sim.log)


def test_an_env_that_does_not_say_its_mode_is_asked_for_it():
    with pytest.raises(gr.InvalidInput, match=r'autoreset_mode .*"SameStep" if .* Isaac Lab'):
        recorded(IsaacLab2())


@pytest.mark.parametrize("make", [IsaacLab2, partial(IsaacLab3, compute_final_obs=False)])
def test_a_lost_final_observation_is_refused_unless_declared(make):
    envs = recorded(make(), autoreset_mode="SameStep")
    envs.reset()
    with pytest.raises(gr.InvalidInput, match='compute_final_obs=True.*final_obs="missing"'):
        play(envs, 1)
    assert len(envs.buffer) == 0


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
@pytest.mark.parametrize("make", [ManiSkill, IsaacLab3])
def test_a_mode_that_the_env_contradicts_stores_nothing(make, mode):
    envs = recorded(make(), autoreset_mode=mode)
    envs.reset()
    with pytest.raises(gr.InvalidInput, match='pass "SameStep"'):
        play(envs, 1)
    assert len(envs.buffer) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"autoreset_mode": "same"}, "'NextStep', 'SameStep', 'Disabled'"),
        ({"autoreset_mode": "SameStep"}, "does not change the env"),
        ({"final_obs": None}, "'required', 'missing'"),
        ({"final_obs": "missing"}, "is for envs that reset in the step"),
        ({"final_info": True}, "'separate', 'step'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(gr.InvalidInput, match=message):
        recorded(SyncVectorEnv([Counter]), **arguments)


class Bare:
    """The least that can be recorded. Env 0 ends at its second step, and shows 100 after it."""

    num_envs = 2
    single_observation_space = spaces.Box(0, 999, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, info, convert=np.float32):
        self.info, self.convert = info, convert

    def reset(self):
        self.steps = iter([([[1], [11]], [0, 0]), ([[100], [12]], [1, 0]), ([[101], [13]], [0, 0])])
        return self.convert([[0], [10]]), {}

    def step(self, actions):
        obs, ended = next(self.steps)
        return *map(self.convert, (obs, [1, 1], ended, [0, 0])), self.info


def play_bare(sim):
    envs = recorded(sim, autoreset_mode="SameStep")
    envs.reset()
    for _ in range(3):
        envs.step(NOTHING)
    envs.close()
    return pairs(envs.buffer)


BARE_STEPS = ["0>1", "1>2", "100>101", "10>11", "11>12", "12>13"]
FINAL = np.array([2], np.float32)


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
@pytest.mark.parametrize(
    "final",
    [
        [FINAL, None],
        (torch.tensor([2.0]), None),
        np.array([FINAL, None], object),
        np.array([[2], [np.nan]], np.float32),
        np.array([[2], [1e300]]),  # The unused row fits no float32.
    ],
)
def test_the_forms_of_a_final_observation(key, final):
    assert play_bare(Bare({key: final})) == BARE_STEPS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_require_gradients(dtype):
    convert = partial(torch.tensor, dtype=dtype, requires_grad=True)
    assert play_bare(Bare({"final_obs": convert([[2], [0]])}, convert)) == BARE_STEPS


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"final_obs": [None, FINAL]}, 'has no "final_obs"'),
        ({"final_obs": np.zeros((2, 1)), "_final_obs": [False, True]}, 'has no "final_obs"'),
        ({"final_obs": np.zeros((1, 1))}, r"shape \(1, 1\)"),
        ({"final_obs": [FINAL]}, "1 rows for 2 envs"),
    ],
)
def test_a_final_observation_that_is_not_the_ended_envs(info, message):
    with pytest.raises(gr.InvalidInput, match=message):
        play_bare(Bare(info))


def test_an_env_with_the_old_interface_is_named():
    sim = Bare({})
    sim.step = lambda actions: Bare.step(sim, actions)[:4]
    with pytest.raises(gr.InvalidInput, match="step must return"):
        play_bare(sim)
    sim.reset = lambda: np.zeros((2, 1))
    with pytest.raises(gr.InvalidInput, match="reset must return"):
        play_bare(sim)


class Pool(gym.vector.VectorEnv):
    """EnvPool's ways: a spec of its own, and only the reset rows from a partial reset."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    num_envs, spec = 3, SimpleNamespace(config={})
    observation_space = single_observation_space = spaces.Box(0, 9999, (1,))
    action_space = single_action_space = spaces.Discrete(2)

    def __init__(self, batch_size=3):
        self.config, self.obs = {"batch_size": batch_size}, np.float32([[0], [1000], [2000]])

    def reset(self, *, seed=None, options=None):
        ids = np.flatnonzero(options["reset_mask"] if options else [True] * 3)
        self.obs[ids] = self.obs[ids] // 100 * 100 + 100
        return self.obs[ids][: self.config["batch_size"]], {"env_id": ids}

    def step(self, actions):
        self.obs += 1
        return self.obs, np.ones(3), np.zeros(3, bool), np.zeros(3, bool), {"env_id": np.arange(3)}

    def send(self, actions):
        self.obs += 1


class FromEnvPool(Pool):
    __module__ = "envpool.python.api"


@pytest.mark.parametrize("kind", [Pool, FromEnvPool])
def test_a_partial_reset_that_returns_only_its_rows(kind):
    envs = recorded(kind(), obs_info_keys=["env_id"])
    envs.reset()
    envs.step(np.zeros(3, int))
    for mask in ([False, False, True], [True, False, True]):
        obs, _ = envs.reset(options={"reset_mask": np.array(mask)})
    assert obs.tolist() == [[200], [2300]]
    envs.step(np.zeros(3, int))
    assert pairs(envs.buffer) == [
        *("100>101", "200>201", "1100>1101", "1101>1102", "2100>2101", "2300>2301")
    ]
    batch = everything(envs.buffer)
    assert batch.extras["env_id"].tolist() == [0, 0, 1, 1, 2, 2]
    assert batch.truncated.tolist() == [True, False, False, False, True, False]


def test_a_pool_that_steps_only_some_envs_is_refused():
    with pytest.raises(gr.InvalidInput, match="leave batch_size out"):
        recorded(FromEnvPool(batch_size=2))
    with pytest.raises(gr.InvalidInput, match="2 rows, but num_envs is 3"):
        recorded(Pool(batch_size=2)).reset()
    with pytest.raises(AttributeError, match="unrecorded"):
        recorded(Pool()).send(np.zeros(3, int))
