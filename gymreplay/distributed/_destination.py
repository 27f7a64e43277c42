"""The `Destination` of a sharded buffer: it gives each recorder of a process a `Sender`."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gymreplay._buffer.writers.env_writer import EnvWriter
from gymreplay._buffer.writers.vector_writer import VectorWriter
from gymreplay._schema import Source
from gymreplay._transforms.chain import Transforms
from gymreplay.distributed._ray import answer, answers, refuse_fork
from gymreplay.distributed._sender import Route, Sender


class ShardDestination:
    is_in_memory_only = False

    def __init__(self, registry: Any, shards: list[Any], is_paced: bool, timeout: float) -> None:
        self._registry, self._shards = registry, shards
        self._is_paced, self._timeout = is_paced, timeout
        self._senders: list[tuple[Sender, weakref.ref[EnvWriter | VectorWriter]]] = []
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Another process has recorders of its own."""
        return ShardDestination, (self._registry, self._shards, self._is_paced, self._timeout)

    def attach(self, source: Source) -> Transforms:
        refuse_fork(self._pid)
        found: Transforms = answer(self._registry.attach.remote(source), self._timeout)
        return found

    def open_writer(self) -> EnvWriter:
        sender = self._new_sender(1)
        writer = EnvWriter(sender.store, 0, sender.close)
        self._track(sender, writer)
        return writer

    def open_vector_writer(self, num_envs: int) -> VectorWriter:
        sender = self._new_sender(num_envs)
        writer = VectorWriter(sender.store, range(num_envs), sender.close)
        self._track(sender, writer)
        return writer

    def settle(self) -> None:
        """Wait until the shards have this process's steps, so that it can sample them."""
        refuse_fork(self._pid)
        for sender, _ in self._senders:
            sender.settle()

    def defer(self, call: Callable[[], None]) -> bool:
        """If a signal handler has interrupted a recorder's commit, leave the call until its end."""
        for sender, _ in self._senders:
            if sender.store.is_interrupted:
                sender.store.defer(call)
                return True
        return False

    def flush(self) -> None:
        for sender, _ in self._senders:
            sender.flush()

    def close(self) -> None:
        senders, self._senders = self._senders, []
        with ExitStack() as stack:  # One recorder's failure must not cost the others their steps.
            for sender, reference in senders:
                stack.callback(sender.close)
                if (writer := reference()) is not None:
                    stack.callback(writer.close)

    def _new_sender(self, lanes: int) -> Sender:
        self.settle()
        calls = {number: shard.silences.remote() for number, shard in enumerate(self._shards)}
        silences = answers(calls, self._timeout)
        lease = answer(self._registry.lease.remote(lanes, silences), self._timeout)
        shard = self._shards[lease.shard]
        return Sender(Route(lease, shard, self._registry, self._is_paced, self._timeout))

    def _track(self, sender: Sender, writer: EnvWriter | VectorWriter) -> None:
        weakref.finalize(writer, sender.leave)
        running = [pair for pair in self._senders if not pair[0].is_done]
        self._senders = [*running, (sender, weakref.ref(writer))]
