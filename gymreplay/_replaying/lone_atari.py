"""One game of ale-py's vector env, as a single env. Each has its own emulator and generator."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

ATARI_VECTOR_ENV = "ale_py.vector_env:AtariVectorEnv"

_OF_THE_BATCH = (
    *("num_envs", "batch_size", "vectorization_mode", "autoreset_mode"),
    *("num_threads", "thread_affinity_offset"),
)


def describe_one_game(description: Mapping[str, Any]) -> dict[str, Any]:
    """The provenance of such a vector env, as that of a `LoneAtari`."""
    kwargs = description.get("exact_kwargs", description["kwargs"])
    own = {name: value for name, value in kwargs.items() if name not in _OF_THE_BATCH}
    return {**description, "entry_point": ATARI_VECTOR_ENV, "exact_kwargs": own}


class LoneAtari(gym.Env[Any, Any]):
    """Over a vector env of one game. A reset by hand does there what an autoreset does."""

    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        self._envs = envs
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, _ = self._envs.reset(seed=seed)
        return obs[0], {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, rewards, terminated, truncated, _ = self._envs.step(np.array([action]))
        return obs[0], rewards[0], terminated[0], truncated[0], {}

    def close(self) -> None:
        self._envs.close()
