"""A live replay buffer whose shards are Ray actors. It needs the `ray` extra."""

from gymreplay.distributed._buffer import ShardedBuffer
from gymreplay.distributed._ray import Stalled

__all__ = ["ShardedBuffer", "Stalled"]
