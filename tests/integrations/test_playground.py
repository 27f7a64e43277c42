"""MuJoCo Playground, whose autoreset overwrites the final observation, through `add_batch`."""

import jax
import numpy as np
import pytest
from mujoco_playground import dm_control_suite, wrapper
from support.loop_log import assert_replays, everything

import gymreplay as gr

ENVS, EPISODE, STEPS = 3, 6, 20
FARTHEST = 0.03  # Metres that a cart may move from its start.


class EndsOffCentre(wrapper.Wrapper):
    """CartpoleBalance only ever truncates. This also terminates, and keeps the true observation."""

    def reset(self, rng):
        state = self.env.reset(rng)
        return state.replace(info=state.info | {"reached": state.obs, "start": state.obs[0]})

    def step(self, state, action):
        state = self.env.step(state, action)
        done = (abs(state.obs[0] - state.info["start"]) > FARTHEST).astype(state.done.dtype)
        return state.replace(done=done, info=state.info | {"reached": state.obs})


@pytest.fixture(scope="module")
def run():
    """For each call of `step`: the arguments of `add_batch`, and the observation really reached."""
    # Unlike the locomotion and manipulation suites, this one never downloads robot models.
    env = dm_control_suite.load(
        "CartpoleBalance", config_overrides={"impl": "jax", "ctrl_dt": 0.02}
    )
    env = wrapper.wrap_for_brax_training(EndsOffCentre(env), episode_length=EPISODE)
    state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), ENVS))
    step, random, calls = jax.jit(env.step), np.random.default_rng(0), []
    for _ in range(STEPS):
        action = random.uniform(-0.1, 0.1, (ENVS, 1)).astype(np.float32)
        action[0] += 0.9  # So the first cart leaves the centre before the time limit.
        action, obs = jax.numpy.asarray(action), state.obs
        state = step(state, action)
        truncated = state.info["truncation"] > 0
        terminated = (state.done > 0) & ~truncated
        arguments = obs, action, state.reward, state.obs, terminated, truncated
        calls.append((arguments, state.info["reached"]))
    return calls


def steps_of(run, env):
    """One env's steps as they really happened."""
    for (obs, action, reward, _, terminated, truncated), reached in run:
        values = obs, action, reward, reached, terminated, truncated
        yield [np.asarray(each)[env] for each in values]


def test_the_run_has_both_ends_and_loses_their_observations(run):
    assert np.any([arguments[4] for arguments, _ in run])
    assert np.any([arguments[5] for arguments, _ in run])
    for (_, _, _, shown, terminated, truncated), reached in run:
        assert np.array_equal((shown != reached).any(axis=1), terminated | truncated)


@pytest.mark.parametrize("kind", [gr.ReplayBuffer, gr.DeviceBuffer])
def test_no_step_leads_to_a_reset(run, kind):
    buffer = kind(1000, device="cpu", dtype=None)
    for arguments, _ in run:
        buffer.add_batch(*arguments, final_obs="missing")
    buffer = buffer.to_host() if kind is gr.DeviceBuffer else buffer

    log = []
    for env in range(ENVS):
        for obs, action, reward, reached, terminated, truncated in steps_of(run, env):
            if truncated:
                log[-1][5] = np.True_
            else:
                log.append([obs, action, reward, obs if terminated else reached, terminated, False])
    assert_replays(buffer, log)
    assert everything(buffer).step.max() == EPISODE - 2


def test_a_wrapper_beneath_the_autoreset_keeps_every_step(run):
    buffer = gr.ReplayBuffer(1000, dtype=None)
    for (obs, action, reward, _, terminated, truncated), reached in run:
        buffer.add_batch(obs, action, reward, reached, terminated, truncated)
    assert_replays(buffer, [step for env in range(ENVS) for step in steps_of(run, env)])
