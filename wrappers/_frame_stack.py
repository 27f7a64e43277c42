"""The last few observations as one."""

from __future__ import annotations

from typing import Any, Literal

import gymnasium as gym
import numpy as np

from gymreplay._store.layout import Tree
from gymreplay._transforms import Stack
from gymreplay._transforms.protocol import Keys, checked_keys
from gymreplay.wrappers._arguments import one_env
from gymreplay.wrappers._nested import value_at, with_value
from gymreplay.wrappers._stale_space import DeclaredSpaces


class FrameStack(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Shows the last `size` observations, oldest first. A recorder stores each of them once.

    `axis` is "first" (k, ...), "last" (..., k) or "channels" (k*C, H, W). Before an episode has
    enough frames, `padding` fills the rest with its first frame ("reset") or with zeros ("zero").
    `keys` chooses entries of a Dict observation; the others pass through.

    >>> FrameStack(gym.make("CartPole-v1"), 3, axis="last").reset()[0].shape
    (4, 3)
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        size: int = 4,
        *,
        axis: Literal["first", "last", "channels"] = "first",
        padding: Literal["reset", "zero"] = "reset",
        keys: Keys = None,
    ) -> None:
        keys = checked_keys(keys)
        gym.utils.RecordConstructorArgs.__init__(
            self, size=size, axis=axis, padding=padding, keys=keys
        )
        gym.ObservationWrapper.__init__(self, one_env(self, env))
        self._transform = Stack(size, axis=axis, padding=padding, keys=keys)
        self._leaves = self._transform._chosen(Tree("obs", env.observation_space), self)
        size = self._transform.size
        self._frames = [np.zeros((size, *leaf.shape), leaf.dtype) for leaf in self._leaves]
        self._spaces = DeclaredSpaces(env)
        self.observation_space = self._transform._space(env.observation_space)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the env and starts a padded stack."""
        obs, info = self.env.reset(seed=seed, options=options)
        for leaf, frames in zip(self._leaves, self._frames, strict=True):
            try:
                frames[:] = value_at(obs, leaf.path) if self._transform.padding == "reset" else 0
            except ValueError:
                self._spaces.check(self.env, obs)
                raise
        return self.observation(obs), info

    def observation(self, observation: Any) -> Any:
        """Pushes the observation onto the stack, and returns the stack in new memory."""
        shown = observation
        for leaf, frames in zip(self._leaves, self._frames, strict=True):
            flat = frames.reshape(-1)  # With more axes, NumPy shifts through a temporary copy.
            flat[: flat.size - frames[0].size] = flat[frames[0].size :]
            try:
                frames[-1] = value_at(observation, leaf.path)
            except ValueError:
                self._spaces.check(self.env, observation)
                raise
            stacked = np.array(self._transform._join(frames), order="C")
            shown = with_value(shown, leaf.path, stacked)
        return shown
