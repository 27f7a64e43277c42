"""Calling Ray: placing an actor, awaiting answers, and telling an absent shard from a refusal."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from gymreplay._errors import GymReplayError, InvalidInput
from gymreplay._optional import require

RETRY_SECONDS = 0.1


class Stalled(GymReplayError, TimeoutError):
    """A sharded buffer waited for longer than its `timeout`."""


class Away(GymReplayError):
    """The actor is dead, restarting or still loading its dataset. Ask again later."""


def load_ray() -> ModuleType:
    return require("ray", "ray")


def refuse_fork(pid: int) -> None:
    """A forked child lacks the threads of its parent's Ray client, so a call there would hang."""
    if os.getpid() != pid:
        raise InvalidInput(
            "a ShardedBuffer cannot be used in a forked child, such as a DataLoader worker, since "
            "Ray's connection does not survive a fork; pass it to a Ray task or actor, or use "
            "stream() to prefetch batches"
        )


def on_this_node() -> Any:
    """The scheduling strategy for an actor that must outlive the loss of any other node."""
    ray = load_ray()
    if not ray.is_initialized():
        raise InvalidInput("Ray is not running in this process; call ray.init() first")
    node = ray.get_runtime_context().get_node_id()
    # Not soft: Ray would then put an actor that asks for no resources on any node.
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)


def answer(call: Any, timeout: float | None) -> Any:
    """The result of a remote call. Our own errors arrive as themselves."""
    ray = load_ray()
    errors = ray.exceptions
    try:
        return ray.get(call, timeout=timeout)
    except errors.RayTaskError as error:
        if isinstance(error.cause, GymReplayError):
            raise error.cause from None
        raise
    except errors.GetTimeoutError:
        raise Stalled(
            f"an actor of the sharded buffer did not answer in {timeout:g} s; see `ray status`, "
            "or give a longer timeout"
        ) from None
    except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
        raise Away(f"an actor of the sharded buffer is gone: {error}") from None


def answers(calls: Mapping[int, Any], timeout: float) -> dict[int, Any]:
    """The results of those shards that are there."""
    results = {}
    for shard, call in calls.items():
        try:
            results[shard] = answer(call, timeout)
        except Away:
            continue
    return results
