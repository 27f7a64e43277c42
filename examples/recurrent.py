"""Recurrent Q-learning on whole episodes, beside the same agent without its memory.

python examples/recurrent.py [key.path=value ...]
"""

import copy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

import gymreplay as gr

CONFIG = Path(__file__).parents[1] / "configs/examples/recurrent.yaml"


class Corridor(gym.Env[Any, Any]):
    """A sign at the start says which way to turn at the end. The right turn pays 1."""

    def __init__(self, longest: int) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (2,))  # The sign, and "this is the end".
        self.action_space = gym.spaces.Discrete(2)
        self.longest = longest

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.left = int(self.np_random.integers(2, self.longest + 1))
        return np.array([2 * self.side - 1, 0], np.float32), {}

    def step(self, action: Any) -> Any:
        self.left -= 1
        reward = float(self.left == 0 and action == self.side)
        return np.array([0, self.left == 1], np.float32), reward, self.left == 0, False, {}


gym.register("Corridor-v0", entry_point=Corridor)  # type: ignore[arg-type]


class QNetwork(nn.Module):
    def __init__(self, remembers: bool) -> None:
        super().__init__()
        self.remembers = remembers
        self.gru, self.head = nn.GRU(2, 32, batch_first=True), nn.Linear(32, 2)

    def forward(self, obs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """`obs` is (B, T, 2). Without memory, every step starts from a blank state."""
        if self.remembers:
            features, state = self.gru(obs, state)
            return self.head(features), state
        features, _ = self.gru(obs.reshape(-1, 1, 2))
        return self.head(features).reshape(*obs.shape[:2], 2), None


@torch.no_grad()
def play(q: QNetwork, env: Any, epsilon: float, random: np.random.Generator) -> float:
    obs, state, done = env.reset()[0], None, False
    while not done:
        values, state = q(torch.as_tensor(obs, device=q.head.weight.device)[None, None], state)
        action = random.integers(2) if random.random() < epsilon else int(values.argmax())
        obs, reward, done, _, _ = env.step(action)
    return float(reward)


def loss_of(q: QNetwork, target: QNetwork, batch: gr.Batch, gamma: float) -> Tensor:
    # obs has T+1 rows, so one pass gives the values of both obs and next_obs.
    taken = q(batch.obs)[0][:, :-1].gather(2, batch.action[..., None])[..., 0]
    with torch.no_grad():
        goal = batch.reward + gamma * ~batch.terminated * target(batch.obs)[0][:, 1:].amax(2)
    return torch.square(taken - goal)[batch.mask].mean()


def train(remembers: bool, overrides: tuple[str, ...]) -> tuple[float, list[float], Any]:
    config = gr.read_config(CONFIG, *overrides)
    run, agent = SimpleNamespace(**config["run"]), SimpleNamespace(**config["agent"])
    env, buffer = gr.from_config(CONFIG, *overrides)
    torch.manual_seed(run.seed)
    random = np.random.default_rng(run.seed)
    q = QNetwork(remembers).to(buffer.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), agent.learning_rate, fused=True)
    env.reset(seed=run.seed)
    returns = []
    for episode in track(range(run.episodes), "With memory" if remembers else "Without"):
        returns.append(play(q, env, max(0.05, 1 - 2 * episode / run.episodes), random))
        optimizer.zero_grad()
        loss_of(q, target, buffer.sample(agent.batch_size), agent.gamma).backward()
        optimizer.step()
        if episode % 20 == 0:
            target.load_state_dict(q.state_dict())
    tests = [play(q, env.env, 0, random) for _ in range(agent.test_episodes)]
    return float(np.mean(tests)), returns, buffer


def main(*overrides: str) -> tuple[float, float]:
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="episodes", ylabel="right turns", title="Recurrent Q-learning")
    results = []
    for remembers, label in ((True, "with memory"), (False, "without")):
        result, returns, buffer = train(remembers, overrides)
        lengths = f"{buffer.stats.min_length} to {buffer.stats.max_length}"
        print(f"{label}: {result:.0%} right turns, in corridors of {lengths} steps")
        axes.plot(np.convolve(returns, np.full(50, 1 / 50), "valid"), label=label)
        results.append(result)
    axes.legend()
    picture = Path(gr.read_config(CONFIG, *overrides)["agent"]["picture"])
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture)
    return results[0], results[1]


if __name__ == "__main__":
    main(*sys.argv[1:])
