"""Configs that name a batched simulator or an EnvPool env. tests/integrations has the real pool."""

import sys

import gymnasium as gym
import pytest
import torch
from jsonschema import Draft7Validator
from support.loop_log import everything
from support.simulators import IsaacLab3, ManiSkill, without_final_observations

import gymreplay as gr
from gymreplay._config.config import load_config
from gymreplay._runs.json_schema import config_schema
from gymreplay._runs.recording import open_recording

POOL = {"id": "CartPole-v1", "preset": "envpool"}
LOSES_FINAL_OBS = {"autoreset_mode": "SameStep", "final_obs": "missing"}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Batched-v0", IsaacLab3, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)


def push(obs):
    return torch.ones(len(obs["policy"]), 2)


def as_maniskill(env):
    return ManiSkill(env.unwrapped.num_envs)


def batched(record, **kwargs):
    env = {"id": "Batched-v0", "kwargs": {"num_envs": 3, "compute_final_obs": False} | kwargs}
    return {"env": env, "record": record, "policy": f"{__name__}:push"}


def test_the_recorder_gets_the_arguments():
    record = LOSES_FINAL_OBS | {"final_info": "step", "info_keys": "height"}
    env, buffer = gr.from_config(batched(record))
    obs, _ = env.reset()
    for _ in range(12):
        obs = env.step(push(obs))[0]
    kept = [step for log in without_final_observations(env.unwrapped.log) for step in log]
    batch = everything(buffer)
    assert batch.next_obs["policy"][:, 0].tolist() == [step.next_obs for step in kept]
    assert batch.terminated.tolist() == [step.terminated for step in kept]
    assert batch.present["height"].all()


@pytest.mark.parametrize(
    "config",
    [
        batched(LOSES_FINAL_OBS),
        batched({"autoreset_mode": "samestep"}, compute_final_obs=True),
        batched({"autoreset_mode": "SameStep"}) | {"wrappers": f"{__name__}:as_maniskill"},
    ],
    ids=["missing", "final_obs", "vector wrapper"],
)
def test_a_run_records_exactly_its_goal(config):
    for goal in (*(f"steps={count}" for count in range(1, 14)), "episodes=1", "episodes=7"):
        with open_recording(load_config(config, [f"run.{goal}"])) as recording:
            *_, tally = recording.progress
        unit, _, count = goal.partition("=")
        assert tally.of(unit) == int(count)
        batch = everything(recording.buffer)
        assert len(batch.step) == tally.steps
        if unit == "episodes":
            assert (batch.step == 0).sum() == tally.episodes


def test_a_run_refuses_to_reset_envs_itself():
    config = load_config(batched({"autoreset_mode": "Disabled"}), ["run.steps=5"])
    with pytest.raises(gr.ConfigError, match="needs a loop of your own"), open_recording(config):
        pass


@pytest.mark.parametrize(
    ("env", "others", "message"),
    [
        (POOL | {"vectorization": "sync"}, {}, "env.vectorization is not for EnvPool"),
        (POOL | {"kwargs": {"num_envs": 2}}, {}, "set env.num_envs instead"),
        (POOL | {"kwargs": {"seed": 2}}, {}, "set run.seed instead"),
        (POOL | {"kwargs": {"batch_size": 2}}, {}, "steps all envs together"),
        (POOL, {"wrappers": ["frame_stack"]}, "wrappers wrap single envs"),
        (POOL, {"record": {"autoreset_mode": "NextStep"}}, "does not go with"),
        ({"id": "CartPole-v1", "num_envs": 2}, {"record": LOSES_FINAL_OBS}, "does not go with"),
        ("CartPole-v1", {"record": LOSES_FINAL_OBS}, "CartPole-v1 is one env; remove it"),
        ("CartPole-v1", {"record": {"final_obs": "missing"}}, "record.final_obs is only for"),
        (
            "Batched-v0",
            {"record": {"autoreset_mode": "NextStep", "final_info": "step"}},
            "record.final_info is only for",
        ),
        ("Batched-v0", {"record": {"autoreset_mode": "same"}}, "must be 'NextStep', 'SameStep'"),
        ({"id": "Batched-v0", "kwargs": {"num_envs": 2}}, {}, "set record.autoreset_mode"),
    ],
)
def test_what_cannot_apply_is_refused(env, others, message):
    with pytest.raises(gr.ConfigError, match=message):
        gr.from_config({"env": env, **others})


def test_envpool_is_needed_only_to_make_the_env(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    assert gr.read_config({"env": POOL})["env"]["preset"] == "envpool"
    with pytest.raises(gr.GymReplayError, match="envpool is not installed"):
        gr.from_config({"env": POOL})


def test_the_schema_has_the_settings():
    validator = Draft7Validator(config_schema())
    validator.validate({"env": POOL | {"kwargs": {"episodic_life": True}}})
    validator.validate(batched(LOSES_FINAL_OBS | {"final_info": "step"}))
    assert not validator.is_valid(batched({"final_obs": "lost"}))
