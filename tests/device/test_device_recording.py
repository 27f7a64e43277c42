"""RecordVector on a DeviceBuffer stores each env's own log, and never waits for the device."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.loop_log import FIELDS, assert_same, everything, play_vector
from support.pretend_device import watch
from support.simulator_runs import LOSSY, SIMULATORS, assert_holds, each_simulator, play, reset_some
from support.simulators import IsaacLab2, IsaacLab3, ManiSkill, Mjlab, without_final_observations

import gymreplay as gr
from gymreplay.wrappers import AbsorbingState, FrameStack, RecordVector

MODES = ["NextStep", "SameStep", "Disabled"]


def our_waits(seen):
    return [wait for wait in seen.waits if " at simulator" not in wait and " at test_" not in wait]


def recorded(sim, **arguments):
    return RecordVector(sim, gr.DeviceBuffer(500, device=sim.device, dtype=None), **arguments)


@each_simulator
@pytest.mark.filterwarnings("error")
def test_the_buffer_holds_the_simulators_log(name, device):
    make, arguments = SIMULATORS[name]
    sim = make(4, device)
    envs = recorded(sim, info_keys=["success", "height"], **arguments)
    with watch() as seen:
        envs.reset(seed=0)
        play(envs, 4)
        reset_some(envs, torch.tensor([3, 1], device=device))
        play(envs, 4)
    assert not our_waits(seen)
    logs = without_final_observations(sim.log) if arguments is LOSSY else sim.log
    assert_holds(envs.buffer.to_host(), logs, ["success", "height"])
    batch = envs.buffer.sample(len(envs.buffer), replace=False)
    found = zip(
        *(each["policy"][:, 0].tolist() for each in (batch.obs, batch.next_obs)), strict=True
    )
    assert sorted(found) == [(step.obs, step.next_obs) for log in logs for step in log]


class Stacking:
    """Env i shows its last three numbers, 100 i + 10 episode + t. Its episodes last i + 2 steps."""

    num_envs, single_action_space = 3, spaces.Box(-1, 1, (1,))
    single_observation_space = spaces.Box(0, np.inf, (3,))

    def __init__(self, mode, device="cpu"):
        self.metadata, self.mode, self.device = {"autoreset_mode": mode}, mode, device
        self.episode, self.t, self.log = [-1] * 3, [0] * 3, [[], [], []]
        self.ended = [False] * 3

    def stack(self, env):
        start = 100 * env + 10 * self.episode[env]
        return [float(start + max(self.t[env] - back, 0)) for back in (2, 1, 0)]

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def observe(self):
        return self.tensor([self.stack(env) for env in range(3)])

    def restart(self, envs):
        for env in envs:
            self.episode[env], self.t[env], self.ended[env] = self.episode[env] + 1, 0, False

    def reset(self, seed=None, options=None, env_ids=None):
        self.restart(range(3) if env_ids is None else env_ids.tolist())
        return self.observe(), {"time": self.tensor(self.t)}

    def step(self, actions):
        for env in range(3):
            if self.ended[env]:
                self.restart([env])
                continue
            before, self.t[env] = self.stack(env), self.t[env] + 1
            self.ended[env] = self.t[env] == env + 2
            self.log[env].append((before, self.stack(env), self.ended[env], self.t[env]))
        ended, info = self.tensor(self.ended), {"time": self.tensor(self.t)}
        if self.mode == "SameStep" and any(self.ended):
            final = {"final_obs": self.observe(), "final_info": info}
            self.restart([env for env in range(3) if self.ended[env]])
            info = {"time": self.tensor(self.t), **final}
        return self.observe(), ended.float(), ended, torch.zeros_like(ended), info


@pytest.mark.parametrize("mode", MODES)
def test_stacks_and_extras_in_every_autoreset_mode(mode, device):
    sim = Stacking(mode, device)
    envs = recorded(sim, stacked=3, obs_info_keys="time")
    with watch() as seen:
        envs.reset()
        for _ in range(7):
            envs.annotate(shown=sim.observe()[:, -1])
            terminated = envs.step(torch.zeros(3, 1, device=device))[2]
            if mode == "Disabled":
                envs.reset(env_ids=terminated.nonzero()[:, 0])
    assert not our_waits(seen)
    batch = envs.buffer.sample(len(envs.buffer), replace=False)
    fields = batch.obs, batch.next_obs, batch.terminated, batch.next_extras["time"]
    found = zip(*(field.tolist() for field in fields), strict=True)
    assert sorted(found) == [step for log in sim.log for step in log]
    assert batch.extras["time"].tolist() == batch.step.tolist()
    assert batch.extras["shown"].tolist() == batch.obs[:, -1].tolist()


@pytest.mark.parametrize("mode", MODES)
def test_gymnasiums_envs_with_their_wrappers_found(mode):
    def make():
        wrappers = [AbsorbingState, lambda env: FrameStack(env, 3)]
        return gym.make_vec(
            "CartPole-v1", 3, "sync", {"autoreset_mode": mode}, wrappers, max_episode_steps=12
        )

    on_device = RecordVector(make(), gr.DeviceBuffer(500, device="cpu", dtype=None))
    on_host = RecordVector(make(), gr.ReplayBuffer(500, device="cpu", dtype=None))
    log = play_vector(on_device, 40, mode)
    play_vector(on_host, 40, mode)
    assert len(on_device.buffer) == len(log)
    expected = everything(on_host.buffer)
    batch = on_device.buffer.sample(on_device.buffer.count(), replace=False).numpy()
    order = batch.key.argsort()
    for name in (*FIELDS, "absorbing", "key"):
        assert_same(getattr(batch, name)[order], getattr(expected, name), name)
    real = batch.obs[order][~batch.absorbing[order]]
    assert np.array_equal(real, [step[0] for step in log])


@pytest.mark.parametrize(
    ("sim", "arguments", "message", "steps"),
    [
        # Env 0's first episode lasts one step, and env 1's four.
        (lambda: IsaacLab3(2, compute_final_obs=False), {}, "no final observation", 3),
        (lambda: IsaacLab3(2), {"autoreset_mode": "NextStep"}, '"SameStep"', 2),
        (lambda: ManiSkill(2, auto_reset=False), {}, "in no episode", 3),
    ],
)
def test_a_wrong_setting_stores_no_wrong_step(sim, arguments, message, steps):
    envs = recorded(sim(), **arguments)
    envs.reset()
    for _ in range(2):
        envs.step(torch.zeros(2, 2))
    with pytest.raises(gr.InvalidInput, match=message):
        len(envs.buffer)
    batch = envs.buffer.sample(steps, replace=False)
    assert len(envs.buffer) == steps
    assert (batch.next_obs["policy"] - batch.obs["policy"] == 1).all()


def test_a_stack_that_is_none_is_left_out():
    envs = recorded(Stacking("SameStep"), stacked=gr.Stack(3, padding="zero"))
    envs.reset()
    envs.step(torch.zeros(3, 1))
    with pytest.raises(gr.InvalidInput, match="stacked=False"):
        len(envs.buffer)
    assert envs.buffer.sample(5).next_obs.tolist() == [[0, 0, 1]] * 5  # Env 0 does start at zero.


def test_last_steps_without_a_final_info_have_no_entries_and_warn_once():
    envs = recorded(IsaacLab3(2), info_keys="height")
    envs.reset()
    play(envs, 4)
    with pytest.warns(UserWarning, match='no "final_info"'):
        batch = envs.buffer.sample(8, replace=False)
    assert batch.present["height"].tolist() == (~batch.terminated & ~batch.truncated).tolist()
    play(envs, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(envs.buffer) == 16


def test_steps_that_are_not_recorded_cut_their_episode():
    envs = recorded(IsaacLab3(2))
    envs.reset()
    play(envs, 1)
    envs.recording[1] = False
    play(envs, 1)
    envs.recording = True
    play(envs, 3)
    batch = everything(envs.buffer.to_host())
    assert batch.obs["policy"][:, 0].tolist() == [100, 200, 201, 202, 203, 10100, 10200]
    assert batch.truncated[5]


def test_a_failed_step_leaves_out_the_rest_of_the_episode(monkeypatch):
    sim = IsaacLab3(1)
    envs = recorded(sim)
    envs.reset()
    play(envs, 2)

    def interrupted(actions, step=sim.step):
        step(actions)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(sim, "step", interrupted)
        play(envs, 1)
    with pytest.warns(UserWarning, match="failed or was interrupted"):
        play(envs, 3)
    assert everything(envs.buffer.to_host()).obs["policy"][:, 0].tolist() == [100, 200, 300]


def test_bad_actions_are_not_taken_and_nothing_is_lost():
    sim = Mjlab(2)
    envs = recorded(sim, **LOSSY)
    with pytest.raises(gym.error.ResetNeeded):
        play(envs, 1)
    envs.reset()
    for actions in (torch.zeros(3, 2), torch.zeros(2, 2, device="meta")):
        with pytest.raises(gr.InvalidInput, match=r"3 rows|is on meta"):
            envs.step(actions)
    play(envs, 5)
    assert_holds(envs.buffer.to_host(), without_final_observations(sim.log))


def test_recording_in_inference_mode_gives_batches_that_can_be_trained_on():
    sim = IsaacLab2(2)
    with torch.inference_mode():
        envs = recorded(sim, **LOSSY)
        envs.reset()
        play(envs, 3)
    play(envs, 1)
    weight = torch.ones(2, requires_grad=True)
    obs = envs.buffer.sample(4).obs["policy"]
    (obs * weight).sum().backward()
    assert torch.equal(weight.grad, obs.sum(0))
