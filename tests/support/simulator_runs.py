"""Playing the imitated simulators, and comparing a buffer with their logs."""

from functools import partial

import pytest
import torch
from gymnasium.vector import AutoresetMode

from support.loop_log import everything
from support.simulators import IsaacLab2, IsaacLab3, ManiSkill, Mjlab, observation

LOSSY = {"autoreset_mode": "SameStep", "final_obs": "missing", "final_info": "step"}
# Each simulator, and what the manual says to pass for it.
SIMULATORS = {
    "maniskill": (ManiSkill, {}),
    "maniskill by hand": (partial(ManiSkill, auto_reset=False), {}),
    "isaac lab 3": (IsaacLab3, {"final_info": "step"}),
    "isaac lab 2": (IsaacLab2, LOSSY),
    "mjlab": (Mjlab, LOSSY),
    "mjlab by hand": (partial(Mjlab, auto_reset=False), {"autoreset_mode": AutoresetMode.DISABLED}),
}
each_simulator = pytest.mark.parametrize("name", SIMULATORS)


def reset_some(envs, ids):
    if isinstance(envs.env, ManiSkill):
        return envs.reset(options={"env_idx": ids})
    return envs.reset(env_ids=ids)


def play(envs, steps):
    for step in range(steps):
        values = [[step + env / 8, -step] for env in range(envs.num_envs)]
        _, _, terminated, truncated, _ = envs.step(torch.tensor(values, device=envs.device))
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            reset_some(envs, (terminated | truncated).nonzero()[:, 0])


def assert_holds(buffer, logs, info_keys=()):
    steps, batch = [step for log in logs for step in log], everything(buffer)
    for name in ("obs", "next_obs"):
        expected = [observation(getattr(step, name)) for step in steps]
        for group, values in getattr(batch, name).items():
            assert values.tolist() == [one[group] for one in expected]
    for name in ("action", "reward", "terminated", "truncated"):
        assert getattr(batch, name).tolist() == [getattr(step, name) for step in steps], name
    for key in info_keys:
        assert batch.present[key].all()
        assert batch.extras[key].tolist() == [step.info[key] for step in steps]
