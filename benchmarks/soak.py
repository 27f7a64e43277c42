"""Records millions of steps into a small buffer while sampling it, and prints its memory.

python -m benchmarks.soak [--steps 5000000] [--dataset FOLDER]

Linux only. It measures no time, so the machine may be busy.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

import gymreplay as gr
from gymreplay._sampling.view import View
from gymreplay.wrappers import RecordVector

CAPACITY = 50_000
NUM_ENVS = 128
SIDE = 32
ACTIONS = 4
REPORTS = 10
CALLS_BETWEEN_SAMPLES = 8
OTHER_VIEWS = gr.Sequences(16), gr.Episodes(32), gr.Unrolls(5, 10)


class Dots(VectorEnv[Any, Any, Any]):
    """A dot crosses a frame, in episodes of 1 to 200 steps. No two episodes have the same text."""

    def __init__(self, num_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = num_envs
        self.single_observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (1, SIDE, SIDE), np.uint8), mission=spaces.Text(32)
        )
        self.single_action_space = spaces.Discrete(ACTIONS)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._places = np.zeros(num_envs, np.int64)
        self._steps_left = np.zeros(num_envs, np.int64)
        self._missions = [""] * num_envs
        self._episodes = 0

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._restart(np.arange(self.num_envs))
        return self._observe(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._places = (self._places + actions + 1) % SIDE**2
        self._steps_left -= 1
        self._restart(np.flatnonzero(self._steps_left < 0))
        ended, is_even = self._steps_left == 0, self._places % 2 == 0
        infos = {"score": self._places, "_score": ended}
        return self._observe(), is_even * 1.0, ended & is_even, ended & ~is_even, infos

    def _restart(self, envs: Any) -> None:
        self._steps_left[envs] = self.np_random.integers(1, 201, len(envs))
        for env in envs:
            self._episodes += 1
            self._missions[env] = f"mission{self._episodes}"

    def _observe(self) -> dict[str, Any]:
        images = np.zeros((self.num_envs, SIDE**2), np.uint8)
        images[np.arange(self.num_envs), self._places] = 255
        return {"image": images.reshape(-1, 1, SIDE, SIDE), "mission": tuple(self._missions)}


def anonymous_bytes() -> int:
    """Resident memory that no file backs: the system cannot take it away without swap."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:")) * 1024


def learn(buffer: gr.ReplayBuffer, view: View, rng: np.random.Generator) -> None:
    batch = buffer.sample(64)
    buffer.update_priorities(batch.key, rng.random(64))
    buffer.update(batch.key, {"value": rng.random(64, np.float32)})
    if buffer.count(view):
        buffer.sample(8, view)


def soak(steps: int, dataset: str | None) -> None:
    rng = np.random.default_rng(0)
    buffer = gr.ReplayBuffer(
        CAPACITY,
        gr.Transitions(3),
        transforms=[gr.Stack(4, keys="image")],
        priority=gr.Prioritized(),
        compress=True,
        path=dataset,
        seed=0,
    )
    envs = RecordVector(Dots(NUM_ENVS), buffer, info_keys="score")
    envs.reset(seed=0)
    print("| Steps | Episodes | Process, MB | `stats.nbytes`, MB |\n|---|---|---|---|")
    rounds = 0
    for report in range(1, REPORTS + 1):
        while (stats := buffer.stats).total_steps < steps * report // REPORTS:
            for _ in range(CALLS_BETWEEN_SAMPLES):
                policy = rng.random((NUM_ENVS, ACTIONS), np.float32)
                envs.annotate(policy=policy, value=policy[:, 0])
                envs.step(policy.argmax(1))
            learn(buffer, OTHER_VIEWS[rounds % len(OTHER_VIEWS)], rng)
            rounds += 1
        counts = f"{stats.total_steps:,} | {stats.total_episodes:,}"
        print(
            f"| {counts} | {anonymous_bytes() / 1e6:.1f} | {stats.nbytes / 1e6:.2f} |", flush=True
        )
    envs.close()
    buffer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Shows whether memory stays flat in a long run.")
    parser.add_argument("--steps", type=int, default=5_000_000)
    parser.add_argument("--dataset", metavar="FOLDER", help="also stream every step to this folder")
    arguments = parser.parse_args()
    soak(arguments.steps, arguments.dataset)


if __name__ == "__main__":
    main()
