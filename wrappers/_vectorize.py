"""One env or a vector env, from a preset's factory."""

from collections.abc import Callable
from functools import partial

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from gymreplay._checks import check_choice, check_int
from gymreplay.wrappers._conventions import checked_mode


def one_or_many(
    factory: Callable[[], gym.Env],
    max_episode_steps: int | None,
    num_envs: int | None,
    vectorization_mode: str,
    autoreset_mode: AutoresetMode | str,
) -> gym.Env | VectorEnv:
    if max_episode_steps is not None:
        factory = partial(_time_limited, factory, check_int("max_episode_steps", max_episode_steps))
    check_choice("vectorization_mode", vectorization_mode, ("sync", "async"))
    mode = checked_mode(autoreset_mode)
    if num_envs is None:
        return factory()
    factories = [factory] * check_int("num_envs", num_envs)
    if vectorization_mode == "sync":
        return SyncVectorEnv(factories, autoreset_mode=mode)
    # OpenGL drivers and thread pools do not survive a fork.
    return AsyncVectorEnv(factories, context="spawn", autoreset_mode=mode)


def _time_limited(factory: Callable[[], gym.Env], steps: int) -> gym.Env:
    return gym.wrappers.TimeLimit(factory(), steps)
