"""Ape-X DQN: actors that explore at rates of their own, a sharded buffer, and one learner.

python examples/apex.py [key.path=value ...]
"""

import copy
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from matplotlib.figure import Figure
from torch import nn

import gymreplay as gr
from gymreplay.distributed import ShardedBuffer
from gymreplay.wrappers import Record

CONFIG = Path(__file__).parents[1] / "configs/examples/apex.yaml"


def make_network(env: gym.Env[Any, Any]) -> nn.Module:
    inputs, actions = (
        gym.spaces.flatdim(env.observation_space),
        gym.spaces.flatdim(env.action_space),
    )
    layers = [nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, actions))


@torch.no_grad()
def greedy(q: nn.Module, obs: Any) -> int:
    return int(q(torch.as_tensor(obs, device=next(q.parameters()).device)).argmax())


@ray.remote(num_cpus=0)
class Noticeboard:
    """The learner's latest weights; None tells the actors to stop."""

    def post(self, weights: Any) -> None:
        self.weights = weights

    def read(self) -> Any:
        return self.weights


@ray.remote
def act(env_id: str, buffer: Any, board: Any, epsilon: float, seed: int, refresh: int) -> Any:
    """Plays until told to stop. Gives the time and the return of each episode."""
    env = Record(gym.make(env_id), buffer)  # The only line that knows of the buffer.
    q, random = make_network(env), np.random.default_rng(seed)
    env.action_space.seed(seed)
    obs, score, curve = env.reset(seed=seed)[0], 0.0, []
    while (weights := ray.get(board.read.remote())) is not None:
        nn.utils.vector_to_parameters(torch.tensor(weights), q.parameters())
        for _ in range(refresh):
            action = env.action_space.sample() if random.random() < epsilon else greedy(q, obs)
            obs, reward, terminated, truncated, _ = env.step(action)
            score += float(reward)
            if terminated or truncated:
                curve.append((time.time(), score))
                obs, score = env.reset()[0], 0.0
    env.close()
    return curve


def evaluate(q: nn.Module, env: Any, episodes: int) -> float:
    total = 0.0
    for _ in range(episodes):
        obs, done = env.reset()[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(greedy(q, obs))
            total, done = total + reward, terminated or truncated
    return total / episodes


def learn(
    q: nn.Module, buffer: ShardedBuffer, board: Any, env: Any, steps: int, agent: Any
) -> None:
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), agent.learning_rate, fused=True)
    updates = int((steps - agent.warm_up) * agent.samples_per_insert / agent.batch_size)
    with buffer.stream(agent.batch_size) as batches:
        for update, batch in zip(range(1, updates + 1), batches, strict=False):
            with torch.no_grad():
                best = q(batch.next_obs).argmax(1, keepdim=True)
                goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, best)[:, 0]
            errors = q(batch.obs).gather(1, batch.action[:, None])[:, 0] - goal
            losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
            optimizer.zero_grad()
            (batch.weight * losses).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch.key, errors.abs())
            if update % agent.updates_per_target == 0:
                target.load_state_dict(q.state_dict())
                board.post.remote(weights_of(q))
                # In rounds, so that a poor policy is soon sent back to training.
                if all(evaluate(q, env, size) >= agent.target_return for size in (1, 4, 15)):
                    break
        buffer.lift_pace()  # Nobody samples from here on, and the actors must not wait for that.


def weights_of(q: nn.Module) -> Any:
    return nn.utils.parameters_to_vector(q.parameters()).numpy(force=True)


def main(*overrides: str) -> tuple[float, ShardedBuffer]:
    config = gr.read_config(CONFIG, *overrides)
    run, agent = SimpleNamespace(**config["run"]), SimpleNamespace(**config["agent"])
    env_id, settings = config["env"]["id"], config["buffer"]
    if not ray.is_initialized():
        ray.init(run.address or "local", include_dashboard=False)
    torch.manual_seed(run.seed)
    torch.set_num_threads(1)  # The actors and shards need the other cores.
    buffer = ShardedBuffer(
        settings["capacity"],
        gr.Transitions(settings["n_step"], settings["gamma"]),
        shards=agent.shards,
        priority=gr.Prioritized(**settings["priority"]),
        device=settings["device"],
        samples_per_insert=agent.samples_per_insert,
        min_steps=agent.warm_up,
        path=config["output"],
    )
    env = gym.make(env_id)
    env.reset(seed=run.seed)
    q, board = make_network(env).to(buffer.device), Noticeboard.remote()
    ray.get(board.post.remote(weights_of(q)))

    start, seeds = time.time(), np.random.SeedSequence(run.seed).generate_state(len(agent.epsilons))
    actors = [
        act.remote(env_id, buffer, board, epsilon, int(seed), agent.steps_per_refresh)
        for epsilon, seed in zip(agent.epsilons, seeds, strict=True)
    ]
    learn(q, buffer, board, env, run.steps, agent)
    board.post.remote(None)
    curves = ray.get(actors)
    buffer.close()

    result, steps = evaluate(q, env, agent.test_episodes), buffer.stats.total_steps
    print(f"return {result:.1f} after {steps:,} steps, in {time.time() - start:.0f} s")
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", ylabel="return", title="Ape-X DQN")
    for epsilon, curve in zip(agent.epsilons, curves, strict=True):
        axes.plot(*(np.reshape(curve, (-1, 2)) - (start, 0)).T, label=f"actor with ε = {epsilon}")
    axes.legend()
    Path(agent.picture).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(agent.picture)
    return result, buffer


if __name__ == "__main__":
    main(*sys.argv[1:])
