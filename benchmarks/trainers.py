"""Stable-Baselines3 with its own buffer and with ours: learning, memory and time. Linux only.

python -m benchmarks.trainers cartpole|pong stock|gymreplay [SEED]
"""

import sys
import time
from typing import Any

import ale_py
import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.million import megabytes
from gymreplay.sb3 import ReplayBuffer

N_STEPS, GAMMA = 5, 0.99


def cartpole(is_ours: bool, seed: int) -> tuple[DQN, int]:
    buffer: dict[str, Any] = {"n_steps": N_STEPS}
    if is_ours:
        buffer = {"replay_buffer_class": ReplayBuffer}
        buffer["replay_buffer_kwargs"] = {"n_steps": N_STEPS, "gamma": GAMMA}
    model = DQN(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 4, seed),
        learning_rate=1e-3,
        buffer_size=50_000,
        learning_starts=1000,
        batch_size=128,
        gamma=GAMMA,
        train_freq=1,
        target_update_interval=400,
        exploration_fraction=0.3,
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
        **buffer,
    )
    return model, 20_000


def pong(is_ours: bool, seed: int) -> tuple[DQN, int]:
    """Too short to learn: this shows the memory. It trains over its last 400 steps."""
    gym.register_envs(ale_py)
    envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 4, seed), 4)
    kind = ReplayBuffer if is_ours else None
    settings: dict[str, Any] = {"buffer_size": 20_000, "learning_starts": 19_600, "train_freq": 1}
    return DQN("CnnPolicy", envs, replay_buffer_class=kind, seed=seed, **settings), 20_000


def main(task: str, buffer: str, seed: str = "0") -> None:
    torch.set_num_threads(1)
    model, steps = {"cartpole": cartpole, "pong": pong}[task](buffer == "gymreplay", int(seed))
    start = time.perf_counter()
    model.learn(steps)
    report = f"{task}, {buffer}, seed {seed}: {time.perf_counter() - start:.0f} s"
    report += f", process {megabytes('VmHWM'):,.0f} MB, buffer {_size(model) / 1e6:,.1f} MB"
    if task == "cartpole":
        report += (
            f", return {evaluate_policy(model, make_vec_env('CartPole-v1', 10, 99), 20)[0]:.0f}"
        )
    print(report)


def _size(model: DQN) -> int:
    buffer = model.replay_buffer
    if isinstance(buffer, ReplayBuffer):
        return buffer.buffer.stats.nbytes
    assert buffer is not None
    arrays = [value for value in vars(buffer).values() if hasattr(value, "nbytes")]
    return sum(array[: buffer.size()].nbytes for array in arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
