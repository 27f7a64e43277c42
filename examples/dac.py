"""Discriminator-Actor-Critic: imitation with absorbing states. It never reads a reward.

python examples/dac.py [key.path=value ...]
"""

import copy
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

import gymreplay as gr

CONFIG = Path(__file__).parents[1] / "configs/examples/dac.yaml"
EXPERT = 0  # Its place in the mix.
SCALE = torch.tensor([1.0, 30.0, 1.0])  # Position, speed and the absorbing indicator.


def expert(obs: Any) -> Any:
    """Push the way that the car is going."""
    return np.array([1.0 if obs[1] >= 0 else -1.0], np.float32)


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


class Agent(nn.Module):
    def __init__(self, learning_rate: float, device: torch.device) -> None:
        super().__init__()
        self.actor, self.critic, self.discriminator = mlp(3), mlp(4), mlp(4)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.scale = SCALE.to(device)
        self.to(device)
        self.optimizers = [
            torch.optim.Adam(network.parameters(), learning_rate, fused=True)
            for network in (self.discriminator, self.critic, self.actor)
        ]

    def act(self, obs: Tensor) -> Tensor:
        """The absorbing state has only the zero action."""
        return torch.tanh(self.actor(obs * self.scale)) * (1 - obs[..., -1:])

    @torch.no_grad()
    def policy(self, obs: Any) -> Any:
        return self.act(torch.as_tensor(obs, device=self.scale.device)).cpu().numpy()

    def pair(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.cat([obs * self.scale, action], dim=1)

    def learn(self, batch: gr.Batch) -> None:
        pairs, is_expert = self.pair(batch.obs, batch.action), batch.source == EXPERT
        logits = self.discriminator(pairs)[:, 0]
        # The weights undo the subsampling, which kept every absorbing transition.
        loss = nn.functional.binary_cross_entropy_with_logits(
            logits, is_expert.float(), batch.weight
        )
        between = torch.lerp(
            pairs[is_expert], pairs[~is_expert], torch.rand_like(pairs[is_expert, :1])
        )
        between.requires_grad_()
        [slope] = torch.autograd.grad(self.discriminator(between).sum(), between, create_graph=True)
        self.descend(0, loss + 0.1 * slope.square().sum(1).mean())

        with torch.no_grad():
            future = self.target(self.pair(batch.next_obs, self.act(batch.next_obs)))[:, 0]
            # Nothing terminates: the absorbing state earns its own learned reward for ever.
            goal = logits + batch.discount * future
        self.descend(1, (self.critic(pairs)[:, 0] - goal).square().mean())
        pushes = self.actor(batch.obs * self.scale)
        value = self.critic(self.pair(batch.obs, pushes.tanh()))
        # The second term keeps tanh from saturating, where it could not unlearn.
        self.descend(2, (1e-3 * pushes.square() - value)[~batch.absorbing].mean())
        for slow, fast in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.01)

    def descend(self, which: int, loss: Tensor) -> None:
        self.optimizers[which].zero_grad()
        torch.autograd.backward(loss)
        self.optimizers[which].step()


def evaluate(policy: Callable[[Any], Any], env: Any, episodes: int) -> float:
    total = 0.0
    for _ in range(episodes):
        obs, done = env.reset()[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            total, done = total + reward, terminated or truncated
    return total / episodes


def main(*overrides: str) -> tuple[float, gr.Mix]:
    config = gr.read_config(CONFIG, *overrides)
    run, settings = SimpleNamespace(**config["run"]), SimpleNamespace(**config["agent"])
    expert_env, recorded = gr.from_config(CONFIG, *overrides)
    expert_env.reset(seed=run.seed + 10_000)
    expert_score = evaluate(expert, expert_env, settings.expert_episodes)
    demonstrations = gr.formats.subsample(recorded, settings.subsample, seed=run.seed)

    env, buffer = gr.from_config(CONFIG, *overrides)
    mix = gr.Mix([demonstrations, buffer], [0.5, 0.5], seed=run.seed)
    torch.manual_seed(run.seed)
    random = np.random.default_rng(run.seed)
    agent = Agent(settings.learning_rate, buffer.device)
    obs, _ = env.reset(seed=run.seed)
    score, curve = 0.0, []
    for step in track(range(1, run.steps + 1), "DAC"):
        action = np.clip(agent.policy(obs) + random.normal(0, 0.3), -1, 1)
        action = env.action_space.sample() if step < settings.warm_up else action
        obs, reward, terminated, truncated, _ = env.step(action)
        score += reward  # For the picture only.
        if terminated or truncated:
            curve.append((step, score))
            obs, score = env.reset()[0], 0.0
        if step >= settings.warm_up:
            agent.learn(mix.sample(settings.batch_size))

    result = evaluate(agent.policy, env.env, settings.test_episodes)
    print(f"return {result:.1f}: {result / expert_score:.0%} of the expert's {expert_score:.1f}")
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="steps", ylabel="return", title="DAC")
    axes.axhline(expert_score, color="grey", linestyle="--")
    axes.plot(*np.reshape(curve, (-1, 2)).T)
    Path(settings.picture).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(settings.picture)
    return result / expert_score, mix


if __name__ == "__main__":
    main(*sys.argv[1:])
