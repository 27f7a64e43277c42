"""TD3 in the style of FastTD3, on 1,024 pendulums whose steps never leave the device.

python examples/fasttd3.py [key.path=value ...]
"""

import copy
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector.utils import batch_space
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

import gymreplay as gr
from gymreplay.wrappers import RecordVector

CONFIG = Path(__file__).parents[1] / "configs/examples/fasttd3.yaml"
USED = {"env": ("id", "num_envs"), "buffer": ("capacity", "n_step", "gamma", "device")}
EPISODE = 200
ATOMS, LOWEST, HIGHEST = 41, -320.0, 0.0  # The returns to which a critic gives probabilities.

Obs = dict[str, Tensor]


class Pendulums(gym.vector.VectorEnv[Any, Any, Any]):
    """Pendulum-v1 in torch, with a mass for each episode that only the critic sees.

    As in Isaac Lab 3, an env resets in the step that ends its episode, and `final_obs` holds the
    whole batch's observations from before the resets.
    """

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.num_envs, self.device = num_envs, device
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_observation_space = gym.spaces.Dict(
            actor=gym.spaces.Box(-2, 2, (3,)), critic=gym.spaces.Box(-2, 2, (4,))
        )
        self.single_action_space = gym.spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """With the option `stagger`, the first episodes end at different times."""
        if seed is not None:
            torch.manual_seed(seed)
        self.state = self.first_state()
        stagger = bool(options and options.get("stagger"))
        self.age = torch.arange(self.num_envs, device=self.device) % (EPISODE if stagger else 1)
        return self.observe(), {}

    def step(self, action: Tensor) -> Any:
        (angle, speed, mass), torque = self.state.unbind(1), 2 * action[:, 0]
        tilt = (angle + math.pi) % math.tau - math.pi
        reward = -(tilt.square() + 0.1 * speed.square() + 0.001 * torque.square())
        speed = (speed + 0.05 * (15 * angle.sin() + 3 * torque / mass)).clamp(-8, 8)
        self.state = torch.stack([angle + 0.05 * speed, speed, mass], 1)
        info = {"final_obs": self.observe()}
        # Every env draws a new state, since asking which ones ended would wait for the device.
        self.age = (self.age + 1) % EPISODE
        truncated = self.age == 0
        self.state = torch.where(truncated[:, None], self.first_state(), self.state)
        return self.observe(), reward, torch.zeros_like(truncated), truncated, info

    def first_state(self) -> Tensor:
        draws = 2 * torch.rand(3, self.num_envs, device=self.device) - 1
        return torch.stack([math.pi * draws[0], draws[1], 1 + 0.2 * draws[2]], 1)

    def observe(self) -> Obs:
        angle, speed, mass = self.state.unbind(1)
        everything = torch.stack([angle.cos(), angle.sin(), speed / 4, mass], 1)
        return {"actor": everything[:, :3], "critic": everything}


gym.register("TorchPendulum-v0", vector_entry_point=Pendulums)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def logits(critics: nn.ModuleList, obs: Obs, action: Tensor) -> Tensor:
    """(2, B, ATOMS): each critic's distribution of the return."""
    pairs = torch.cat([obs["critic"], action], 1)
    return torch.stack([critic(pairs) for critic in critics])


def project(returns: Tensor, probabilities: Tensor) -> Tensor:
    """Share each return's probability between the two atoms beside it. All are (B, ATOMS)."""
    place = (returns.clamp(LOWEST, HIGHEST) - LOWEST) / (HIGHEST - LOWEST) * (ATOMS - 1)
    below = place.long().clamp(max=ATOMS - 2)
    upper_share = probabilities * (place - below)
    shares = torch.zeros_like(probabilities).scatter_add(1, below, probabilities - upper_share)
    return shares.scatter_add(1, below + 1, upper_share)


class Agent(nn.Module):
    def __init__(self, learning_rate: float, device: torch.device) -> None:
        super().__init__()
        self.actor = nn.Sequential(mlp(3, 1), nn.Tanh())
        self.critics = nn.ModuleList([mlp(5, ATOMS), mlp(5, ATOMS)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.atoms = torch.linspace(LOWEST, HIGHEST, ATOMS, device=device)
        self.to(device)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), learning_rate / 3)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), learning_rate)

    @torch.no_grad()
    def act(self, obs: Obs, noise: Tensor | float = 0.0) -> Tensor:
        action: Tensor = self.actor(obs["actor"])
        return (action + noise * torch.randn_like(action)).clamp(-1, 1)

    def train_critics(self, batch: gr.Batch) -> None:
        with torch.no_grad():
            next_action = self.act(batch.next_obs, 0.1)
            first, second = logits(self.targets, batch.next_obs, next_action).softmax(2)
            # Clipped double Q: the distribution with the lower mean.
            lower = torch.where(((first - second) @ self.atoms < 0)[:, None], first, second)
            # At a time limit next_obs is the final observation, so the target bootstraps there.
            goal = project(batch.reward[:, None] + batch.discount[:, None] * self.atoms, lower)
        predicted = logits(self.critics, batch.obs, batch.action).log_softmax(2)
        descend(self.critic_optimizer, -(goal * predicted).sum(2).mean())
        for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)

    def train_actor(self, batch: gr.Batch) -> None:
        action = self.actor(batch.obs["actor"])
        values = logits(self.critics, batch.obs, action).softmax(2) @ self.atoms
        descend(self.actor_optimizer, -values.amin(0).mean())


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def evaluate(policy: Callable[[Obs], Tensor], envs: Any, seed: int) -> float:
    """The mean return of one episode in each env."""
    obs, total = envs.reset(seed=seed)[0], 0
    for _ in range(EPISODE):
        obs, reward, *_ = envs.step(policy(obs))
        total = total + reward
    return float(total.mean())


def main(*overrides: str) -> tuple[float, float, gr.DeviceBuffer]:
    config, shipped = gr.read_config(CONFIG, *overrides), gr.read_config(CONFIG)
    for section, keys in USED.items():
        for key, value in config[section].items():
            if key not in keys and value != shipped[section].get(key):
                sys.exit(f"{section}.{key} has no effect in this example, which reads {keys}")
    env, replay, run, settings = (
        SimpleNamespace(**config[section]) for section in ("env", "buffer", "run", "agent")
    )
    view = gr.Transitions(replay.n_step, replay.gamma)
    buffer = gr.DeviceBuffer(replay.capacity, view, device=replay.device, seed=run.seed)
    device = buffer.device
    envs = RecordVector(gym.make_vec(env.id, env.num_envs, device=device), buffer)
    torch.manual_seed(run.seed)
    agent = Agent(settings.learning_rate, device)
    # Each env explores with a noise of its own size.
    noise = torch.linspace(settings.least_noise, settings.most_noise, env.num_envs, device=device)

    obs, _ = envs.reset(seed=run.seed, options={"stagger": True})
    steps = range(env.num_envs, run.steps + 1, env.num_envs)
    rewards, start = [], time.perf_counter()
    for step in track(steps, "FastTD3"):
        obs, reward, *_ = envs.step(agent.act(obs, noise[:, None]))
        rewards.append(reward.mean())  # Read after the loop, so that nothing here waits.
        if step >= settings.warm_up:
            for _ in range(2):
                batch = buffer.sample(settings.batch_size)
                agent.train_critics(batch)
            agent.train_actor(batch)
    curve = torch.stack(rewards).tolist()
    rate, size = step / (time.perf_counter() - start), buffer.stats.nbytes / 1e6

    tests, seed = gym.make_vec(env.id, env.num_envs, device=device), run.seed + 10_000
    result = evaluate(agent.act, tests, seed)
    chance = evaluate(lambda _: 2 * torch.rand(env.num_envs, 1, device=device) - 1, tests, seed)
    print(f"return {result:.0f}, where random play scores {chance:.0f}")
    print(f"{step:,} steps on {device}, {rate:,.0f} a second; buffer {size:,.1f} MB")
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="thousand steps", ylabel="reward a step", title="FastTD3")
    axes.axhline(chance / EPISODE, color="grey", linestyle="--")
    axes.plot([step / 1000 for step in steps], curve)
    Path(settings.picture).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(settings.picture)
    return result, chance, buffer


if __name__ == "__main__":
    main(*sys.argv[1:])
