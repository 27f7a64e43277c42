"""A small recurrent state-space model, as PlaNet's, learned from 5-bit walker pixels.

python examples/world_model.py [key.path=value ...]
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

import gymreplay as gr

CONFIG = Path(__file__).parents[1] / "configs/examples/world_model.yaml"
BELIEF, STATE, FEATURES, ACTIONS = 128, 48, 128, 6


class WorldModel(nn.Module):
    """Frames go in and come out as their difference from the mean image."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.ELU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ELU()),
            *(nn.Flatten(), nn.Linear(32 * 8 * 8, FEATURES), nn.ELU()),
        )
        self.decoder = nn.Linear(BELIEF + STATE, 3 * 32 * 32)
        self.cell = nn.GRUCell(STATE + ACTIONS, BELIEF)
        self.prior = nn.Linear(BELIEF, 2 * STATE)
        self.posterior = nn.Linear(BELIEF + FEATURES, 2 * STATE)

    def forward(self, frames: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """A frame for each of the (L, B) actions, though `frames` may end sooner; and the KL."""
        features = self.encoder(10 * frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        belief, divergence, latents = actions.new_zeros(actions.shape[1], BELIEF), 0, []
        for time, action in enumerate(actions):
            guess = prior = _normal(self.prior(belief))
            if time < len(frames):
                guess = _normal(self.posterior(torch.cat([belief, features[time]], dim=1)))
                divergence += torch.distributions.kl_divergence(guess, prior).sum(1).mean()
            state = guess.rsample() if self.training else guess.mean
            latents.append(torch.cat([belief, state], dim=1))
            belief = self.cell(torch.cat([state, action], dim=1), belief)
        small = 0.03 * self.decoder(torch.cat(latents)).unflatten(1, (3, 32, 32))
        images = nn.functional.interpolate(small, scale_factor=2.0)
        return images.unflatten(0, actions.shape[:2]), torch.as_tensor(divergence / len(frames))


def _normal(parameters: Tensor) -> Any:
    mean, spread = parameters.chunk(2, dim=1)
    return torch.distributions.Normal(mean, nn.functional.softplus(spread) + 0.1, False)


def random_play(folder: Path, steps: int, seed: int, overrides: tuple[str, ...]) -> Path:
    """Rendering is slow, so a recording is kept for the next run."""
    if not folder.exists():
        env, buffer = gr.from_config(CONFIG, *overrides, f"output={folder}", f"run.seed={seed}")
        with buffer, env:
            env.reset(seed=seed)
            for _ in track(range(steps), f"Recording {folder.name}"):
                if any(env.step(env.action_space.sample())[2:4]):
                    env.reset()
    return folder


def main(*overrides: str) -> tuple[float, gr.ReplayBuffer]:
    config = gr.read_config(CONFIG, *overrides)
    run, agent = SimpleNamespace(**config["run"]), SimpleNamespace(**config["agent"])
    output, context = Path(config["output"]), agent.context
    place = {"device": config["buffer"]["device"], "seed": run.seed}
    buffer = gr.load(random_play(output / "train", run.steps, 0, overrides), **place)
    held_out = gr.load(random_play(output / "test", agent.held_out_steps, 1, overrides), **place)
    frames = buffer.batches(256, gr.Transitions())
    mean_image = sum(batch.obs.sum(0) for batch in frames) / len(buffer)

    torch.manual_seed(run.seed)
    model = WorldModel().to(buffer.device)
    optimizer = torch.optim.Adam(model.parameters(), agent.learning_rate, fused=True)
    for _ in track(range(agent.updates), "World model"):
        batch = buffer.sample(agent.batch_size)  # (L, B, 3, 64, 64), with fresh noise.
        targets = batch.obs - mean_image
        predicted, divergence = model(targets[:context], batch.action)
        loss = (predicted - targets).square().sum((2, 3, 4)).mean() + 0.05 * divergence
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    error = baseline = 0.0
    with torch.no_grad():
        for batch in held_out.batches(32):
            targets = batch.obs - mean_image
            predicted = model.eval()(targets[:context], batch.action)[0]
            error += float((predicted - targets)[context:].square().sum())
            baseline += float(targets[context:].square().sum())
    print(f"held-out prediction error: {error / baseline:.2f} of the mean image's")
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    strips = torch.stack([targets[:, 0], predicted[:, 0]]) + mean_image + 0.5
    axes = figure.add_subplot(xticks=[], yticks=[32, 96], yticklabels=["true", "model"])
    axes.imshow(
        strips.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).clamp(0, 1).numpy(force=True)
    )
    axes.axvline(64 * context - 0.5, color="white")
    axes.set_title("A held-out chunk: shown to the model, then predicted from the actions")
    Path(agent.picture).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(agent.picture)
    return error / baseline, buffer


if __name__ == "__main__":
    main(*sys.argv[1:])
