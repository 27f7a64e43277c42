"""Double DQN with n-step returns and prioritised replay, on states or on Atari pixels.

python examples/dqn.py [configs/examples/dqn_pong.yaml] [key.path=value ...]
"""

import copy
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

import gymreplay as gr

CONFIG = Path(__file__).parents[1] / "configs/examples/dqn_cartpole.yaml"


def make_network(shape: tuple[int, ...], actions: int) -> nn.Module:
    if len(shape) == 1:
        layers = [nn.Linear(shape[0], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(128, actions))
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)),
    )


@torch.no_grad()
def greedy(q: nn.Module, obs: Any) -> int:
    inputs = torch.as_tensor(obs, device=next(q.parameters()).device)[None]
    return int(q(inputs / 255 if inputs.dtype == torch.uint8 else inputs).argmax())


def td_errors(q: nn.Module, target: nn.Module, batch: gr.Batch) -> Tensor:
    with torch.no_grad():
        best = q(batch.next_obs).argmax(1, keepdim=True)
        # The discount already knows of n, of terminations and of time limits.
        goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, best)[:, 0]
    return torch.sub(q(batch.obs).gather(1, batch.action[:, None])[:, 0], goal)


def evaluate(q: nn.Module, env: Any, episodes: int) -> float:
    total = 0.0
    for _ in range(episodes):
        obs, done = env.reset()[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(greedy(q, obs))
            total, done = total + reward, terminated or truncated
    return total / episodes


def passes(q: nn.Module, env: Any, target: float) -> bool:
    """Four rounds of five episodes, so that a poor policy is soon sent back to training."""
    return all(evaluate(q, env, 5) >= target for _ in range(4))


def main(*arguments: str) -> tuple[float, gr.ReplayBuffer]:
    has_file = bool(arguments) and "=" not in arguments[0]
    source, overrides = (arguments[0], arguments[1:]) if has_file else (CONFIG, arguments)
    config = gr.read_config(source, *overrides)
    run, agent = SimpleNamespace(**config["run"]), SimpleNamespace(**config["agent"])
    env, buffer = gr.from_config(source, *overrides)
    torch.manual_seed(run.seed)
    random = np.random.default_rng(run.seed)
    q = make_network(env.observation_space.shape, int(env.action_space.n)).to(buffer.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), agent.learning_rate, fused=True)

    obs, _ = env.reset(seed=run.seed)
    score, curve, start = 0.0, [], time.perf_counter()
    for step in track(range(1, run.steps + 1), "DQN"):
        explores = random.random() < max(0.02, 1 - step / agent.exploring_steps)
        action = env.action_space.sample() if explores else greedy(q, obs)
        obs, reward, terminated, truncated, _ = env.step(action)
        score += reward
        if terminated or truncated:
            curve.append((step, score))
            # env.env is the env beneath the recorder, so these episodes stay out of the buffer.
            if score >= agent.target_return and passes(q, env.env, agent.target_return):
                break
            obs, score = env.reset()[0], 0.0
        if step >= agent.warm_up and step % agent.steps_per_update == 0:
            buffer.beta = 0.4 + 0.6 * step / run.steps
            batch = buffer.sample(agent.batch_size)
            errors = td_errors(q, target, batch)
            losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
            optimizer.zero_grad()
            (batch.weight * losses).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch.key, errors.abs())
            if step % (agent.steps_per_update * agent.updates_per_target) == 0:
                target.load_state_dict(q.state_dict())

    rate, size = step / (time.perf_counter() - start), buffer.stats.nbytes / 1e6
    result = evaluate(q, env.env, agent.test_episodes)
    env.close()
    print(f"return {result:.1f} after {step:,} steps, {rate:,.0f} a second; buffer {size:,.1f} MB")
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="steps", ylabel="return", title="DQN")
    axes.plot(*np.reshape(curve, (-1, 2)).T)
    Path(agent.picture).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(agent.picture)
    return result, buffer


if __name__ == "__main__":
    main(*sys.argv[1:])
