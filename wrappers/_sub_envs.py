"""Reaching the sub-environments of Gymnasium's Sync and Async vector envs."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from gymreplay.wrappers._nested import copied

Result = TypeVar("Result")

_VISITOR = "_gymreplay_visitor"


def in_a_worker() -> bool:
    """Whether this process runs a sub-environment, for Gymnasium or Stable-Baselines3."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    module = getattr(target, "__module__", None) or ""
    return module.startswith(("gymnasium.vector.", "stable_baselines3.common.vec_env."))


def visit(
    core: VectorEnv[Any, Any, Any], function: Callable[[gym.Env[Any, Any]], Result]
) -> list[Result] | None:
    """`function` of each sub-environment, run where that lives; None if they are out of reach."""
    if isinstance(core, SyncVectorEnv):
        return [function(env) for env in core.envs]
    if not isinstance(core, AsyncVectorEnv) or core.worker is not None:
        return None
    # Only names that surely exist may be called: any error in a worker ends it.
    core.call("__setattr__", _VISITOR, _visit_in_worker)
    outcomes = core.call(_VISITOR, function)
    core.call("__delattr__", _VISITOR)
    if not all(succeeded for succeeded, _ in outcomes):
        return None
    return [result for _, result in outcomes]


def _visit_in_worker(function: Callable[[gym.Env[Any, Any]], Any]) -> tuple[bool, Any]:
    """Gymnasium can call an env's attribute but cannot pass it the env: take the caller's.

    The other ways are worse. Envs and their specs often do not pickle, and building a second env
    in the parent repeats its side effects.
    """
    try:
        return True, function(sys._getframe(1).f_locals["env"])
    except Exception:
        return False, None


class _TappedStep:
    """Stands in for a sub-environment's `step`: counts calls, and copies an episode's last values.

    Under SAME_STEP, Gymnasium resets before it hands the final observation over, so an env that
    reuses its array would report the reset observation as the final one.
    """

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step
        self.calls = 0

    def __call__(self, action: Any) -> Any:
        self.calls += 1
        result = self._step(action)
        return copied(result) if result[2] or result[3] else result


def tap(env: gym.Env[Any, Any]) -> int:
    """Taps the env's `step`, once, and gives the number of calls since."""
    step: Any = env.step
    if not isinstance(step, _TappedStep):
        step = vars(env)["step"] = _TappedStep(step)
    return int(step.calls)


def steps_taken(core: VectorEnv[Any, Any, Any]) -> NDArray[np.int64] | None:
    counts = visit(core, tap)
    return None if counts is None else np.array(counts, np.int64)
