"""Imitations of batched simulators that need a GPU, with their conventions and their quirks.

All play one task. Env i shows `10_000 * i + 100 * episode + t`, so a wrong step shows in the
numbers. Each keeps `log`, which is made from the task's own state and never from what `step`
returns. As in the real ones, a step reads one thing on the host: which envs to reset.
"""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

LENGTHS = (3, 1, 4, 2, 5)  # Episode e of env i lasts LENGTHS[(i + e) % 5] steps.


@dataclass
class LoggedStep:
    """`obs` and `next_obs` are the numbers that `observation` turns into arrays."""

    obs: int
    action: list
    reward: float
    next_obs: int
    terminated: bool
    truncated: bool
    info: dict = field(default_factory=dict)


def observation(number):
    """What an env shows for this number."""
    return {"critic": [number, -number, 0.5], "policy": [number, number + 0.25]}


class Task:
    """The physics. Episodes with an even `i + episode` terminate; the others run out of time."""

    def __init__(self, num_envs, device):
        self.ids = torch.arange(num_envs, device=device)
        self.episode = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.t = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._lengths = torch.tensor(LENGTHS, device=device)
        self._history = []

    def number(self):
        return 10_000 * self.ids + 100 * self.episode + self.t

    def observe(self):
        number = self.number().float()
        return {
            "critic": torch.stack([number, -number, torch.full_like(number, 0.5)], 1),
            "policy": torch.stack([number, number + 0.25], 1),
        }

    def describe(self):
        """An info of the present state."""
        return {"height": self.number().float() / 2, "success": self.t == self._length()}

    def _length(self):
        return self._lengths[(self.ids + self.episode) % len(LENGTHS)]

    def restart(self, ids):
        self.episode[ids] += 1
        self.t[ids] = 0

    def advance(self, action):
        before = self.number()
        self.t += 1
        ended, is_even = self.t >= self._length(), (self.ids + self.episode) % 2 == 0
        reward = action.detach()[:, 0].float() + self.t
        flags = ended & is_even, ended & ~is_even
        step = (before, action.detach().float(), reward, self.number(), *flags)
        self._history.append([part.clone() for part in step])
        return reward, *flags

    def log(self):
        """A list of true steps for each env. A step before a reset by hand reads truncated."""
        logs = [[] for _ in range(len(self.ids))]
        for parts in self._history:
            for log, row in zip(
                logs, zip(*(part.tolist() for part in parts), strict=True), strict=True
            ):
                step = LoggedStep(*row)
                step.info = {
                    "height": step.next_obs / 2,
                    "success": step.terminated or step.truncated,
                }
                log.append(step)
        for log, now in zip(logs, self.number().tolist(), strict=True):
            for step, following in zip(log, [*(one.obs for one in log[1:]), now], strict=False):
                step.truncated |= not step.terminated and following != step.next_obs
        return logs


def without_final_observations(logs):
    """What can be kept of a log when the env loses final observations."""
    kept = [[] for _ in logs]
    for own, log in zip(kept, logs, strict=True):
        for step in log:
            if step.terminated:
                own.append(LoggedStep(**{**vars(step), "next_obs": step.obs}))
            elif not (step.truncated and step.info["success"]):  # Not a time limit.
                own.append(LoggedStep(**vars(step)))
            elif own and own[-1].next_obs == step.obs:
                own[-1].truncated = True
    return kept


def _box(size):
    return spaces.Box(-np.inf, np.inf, (size,))


class _Simulator:
    def __init__(self, num_envs=4, device="cpu"):
        self.num_envs, self.device, self.task = num_envs, device, Task(num_envs, device)
        self.single_observation_space = spaces.Dict(critic=_box(3), policy=_box(2))
        self.single_action_space = _box(2)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    @property
    def log(self):
        return self.task.log()


class ManiSkill(_Simulator, gym.vector.VectorEnv):
    """ManiSkill 3's `ManiSkillVectorEnv`."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}  # Even with no auto_reset.

    def __init__(self, num_envs=4, device="cpu", *, auto_reset=True):
        super().__init__(num_envs, device)
        self.auto_reset = auto_reset

    @property
    def unwrapped(self):
        return self.task  # The base env, which is no vector env.

    def reset(self, *, seed=None, options=None):
        self.task.restart((options or {}).get("env_idx", self.task.ids))
        return self.task.observe(), {**self._info(), "reconfigure": False}

    def _info(self):
        return {**self.task.describe(), "elapsed_steps": self.task.t.clone()}

    def step(self, actions):
        reward, terminated, truncated = self.task.advance(actions)
        obs, info, ended = self.task.observe(), self._info(), terminated | truncated
        info["episode"] = {"reward": reward.clone()}  # As with record_metrics=True.
        if self.auto_reset and ended.any():
            whole_batch = {"final_observation": obs, "final_info": info}
            obs, info = self.reset(options={"env_idx": self.task.ids[ended]})
            masks = dict.fromkeys(("_final_observation", "_final_info", "_elapsed_steps"), ended)
            info |= whole_batch | masks
        return obs, reward, terminated, truncated, info

    def close(self):
        pass


class _ManagerBased(_Simulator):
    """Isaac Lab's interface: every step returns the same tensors and dicts, overwritten."""

    is_vector_env = True

    def __init__(self, num_envs=4, device="cpu", *, auto_reset=True, compute_final_obs=False):
        super().__init__(num_envs, device)
        self.cfg = SimpleNamespace(auto_reset=auto_reset, compute_final_obs=compute_final_obs)
        self.obs_buf, self.extras = self.task.observe(), {}
        self.reward_buf = torch.zeros(num_envs, device=device)
        self.reset_terminated = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.reset_time_outs = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def reset(self, seed=None, env_ids=None, options=None):
        self._reset_idx(self.task.ids if env_ids is None else env_ids)
        return self._observe(), self.extras

    def _reset_idx(self, ids):
        self.task.restart(ids)
        self.extras["log"] = {"Episode_Reward/alive": self.reward_buf.mean()}

    def _observe(self):
        for group, values in self.task.observe().items():
            self.obs_buf[group].copy_(values)
        return self.obs_buf

    def step(self, action):
        outputs = self.reward_buf, self.reset_terminated, self.reset_time_outs
        for output, values in zip(outputs, self.task.advance(action), strict=True):
            output.copy_(values)
        self.extras.update(self.task.describe())  # Before the reset, so it describes the step.
        ids = (self.reset_terminated | self.reset_time_outs).nonzero().squeeze(-1)
        if self.cfg.auto_reset and len(ids):
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self.task.observe()  # No mask, and never removed.
            self._reset_idx(ids)
        return self._observe(), *outputs, self.extras

    def close(self):
        pass


class IsaacLab2(_ManagerBased, gym.Env):
    """Isaac Lab 2.3: a `gym.Env` that does not say its mode, and loses final observations."""

    metadata: ClassVar = {"render_modes": []}

    def __init__(self, num_envs=4, device="cpu"):
        super().__init__(num_envs, device)


class IsaacLab3(_ManagerBased, gym.Env):
    """Isaac Lab 3.0. In the real one `compute_final_obs` is off by default."""

    metadata: ClassVar = {"render_modes": [], "autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs=4, device="cpu", *, compute_final_obs=True):
        super().__init__(num_envs, device, compute_final_obs=compute_final_obs)


@dataclass
class _OwnBox:
    shape: tuple
    dtype: str = "float32"
    low: float = -math.inf
    high: float = math.inf


@dataclass
class _OwnDict:
    spaces: dict


class Mjlab(_ManagerBased):
    """mjlab: no Gymnasium class, not even for its spaces. Without `auto_reset`, you reset it."""

    metadata: ClassVar = {"render_modes": []}

    def __init__(self, num_envs=4, device="cpu", *, auto_reset=True):
        super().__init__(num_envs, device, auto_reset=auto_reset)
        self.single_observation_space = _OwnDict({"critic": _OwnBox((3,)), "policy": _OwnBox((2,))})
        self.single_action_space = _OwnBox((2,))
        self._pending = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def _reset_idx(self, ids):
        super()._reset_idx(ids)
        self._pending[ids] = False

    def step(self, action):
        if not self.cfg.auto_reset and self._pending.any():
            raise RuntimeError("reset(env_ids=...) the envs that have ended")
        result = super().step(action)
        if not self.cfg.auto_reset:
            self._pending |= result[2] | result[3]
        return result
