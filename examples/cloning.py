"""Behaviour cloning from a recorded dataset, in epochs.

python examples/cloning.py [key.path=value ...]
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import nn

import gymreplay as gr

CONFIG = Path(__file__).parents[1] / "configs/examples/cloning.yaml"


def expert(obs: Any) -> int:
    position, speed, angle, spin = obs
    return int(0.1 * position + 0.3 * speed + 3 * angle + spin > 0)


def record(steps: int, seed: int, overrides: tuple[str, ...]) -> None:
    env, buffer = gr.from_config(CONFIG, *overrides)
    with buffer, env:
        obs, _ = env.reset(seed=seed)
        for _ in track(range(steps), "Recording"):
            obs, _, terminated, truncated, _ = env.step(expert(obs))
            if terminated or truncated:
                obs, _ = env.reset()


@torch.no_grad()
def evaluate(policy: nn.Module, env: gym.Env[Any, Any], episodes: int) -> float:
    total, device = 0.0, next(policy.parameters()).device
    for _ in range(episodes):
        obs, done = env.reset()[0], False
        while not done:
            action = int(policy(torch.as_tensor(obs, device=device)).argmax())
            obs, reward, terminated, truncated, _ = env.step(action)
            total, done = total + float(reward), terminated or truncated
    return total / episodes


def main(*overrides: str) -> tuple[float, gr.ReplayBuffer]:
    config = gr.read_config(CONFIG, *overrides)
    run, agent = SimpleNamespace(**config["run"]), SimpleNamespace(**config["agent"])
    if not Path(config["output"]).exists():
        record(run.steps, run.seed, overrides)
    buffer = gr.load(config["output"], device=config["buffer"]["device"], seed=run.seed)

    torch.manual_seed(run.seed)
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)).to(buffer.device)
    optimizer = torch.optim.Adam(policy.parameters(), agent.learning_rate, fused=True)
    env = gym.make(config["env"]["id"])
    env.reset(seed=run.seed + 10_000)
    curve = [evaluate(policy, env, 2)]
    for _ in track(range(agent.epochs), "Cloning"):
        for batch in buffer.batches(agent.batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(policy(batch.obs), batch.action).backward()
            optimizer.step()
        curve.append(evaluate(policy, env, 2))

    result, recorded = evaluate(policy, env, agent.test_episodes), buffer.stats.mean_return
    print(f"return {result:.1f}: {result / recorded:.0%} of the recorded policy's {recorded:.1f}")
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="epochs", ylabel="return", title="Behaviour cloning")
    axes.axhline(recorded, color="grey", linestyle="--")
    axes.plot(curve)
    Path(agent.picture).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(agent.picture)
    return result / recorded, buffer


if __name__ == "__main__":
    main(*sys.argv[1:])
