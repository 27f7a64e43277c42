"""The Ray engine: a task for each worker, which Ray retries, and an actor that relays messages."""

import dataclasses
import logging
import os
import re
import signal
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from gymreplay._config.config import Config
from gymreplay._optional import require
from gymreplay._runs.loop import Tally
from gymreplay._runs.workers.protocol import Failure, Message, Ready, Share
from gymreplay._runs.workers.ray_working_dir import Folders, shipped
from gymreplay._runs.workers.worker import work
from gymreplay.distributed._ray import on_this_node

ray: Any = require("ray", "ray")

_MAX_GRACE_SECONDS = 6.0
_ADMISSION_SECONDS = 0.05
_CONNECT_SECONDS = 10.0
_HOST_AND_PORT = re.compile(r"(?:ray://)?\[?(?P<host>[^/]+?)\]?:(?P<port>[0-9]{1,5})")
_DIED = Failure("died, or its node did")
_ENDED_FROM_OUTSIDE = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.TaskCancelledError,
)


class RayTasks:
    """An `Engine`."""

    def __init__(self, shares: Sequence[Share]) -> None:
        config = shares[0].config
        self._shares, self._retries = shares, config.settings.run.retries
        self._tasks: dict[int, Any] = {}
        self._failures: Counter[int] = Counter()
        self._aborted_as: dict[int, Failure] = {}
        self._is_stopping = False
        # A stuck worker's timer still writes its steps.
        self._grace_seconds = min(config.settings.buffer.flush_seconds + 1, _MAX_GRACE_SECONDS)
        with ExitStack() as stack:
            self._folders, runtime_env = stack.enter_context(shipped(config))
            stack.callback(ray.shutdown)
            _connect(config, runtime_env)
            self._mailbox = ray.remote(num_cpus=0, scheduling_strategy=on_this_node())(
                _Mailbox
            ).remote()
            self._task = ray.remote(**_task_options(config))(_record_share)
            for share in shares:
                self._submit(share.worker)
            self._connection = stack.pop_all()

    @property
    def is_running(self) -> bool:
        return bool(self._tasks)

    def receive(self, seconds: float) -> Iterator[tuple[int, Message]]:
        ended, _ = ray.wait(list(self._tasks.values()), timeout=seconds)
        try:
            messages = ray.get(self._mailbox.collect.remote())
        except ray.exceptions.RayError as error:
            raise ConnectionError(f"Ray has gone away ({_first_line(error)})") from error
        self._failures.update(worker for worker, each in messages if isinstance(each, Failure))
        yield from messages
        for worker in [worker for worker, task in self._tasks.items() if task in ended]:
            aborted_as = self._aborted_as.pop(worker, None)
            try:
                ray.get(self._tasks.pop(worker))
            except _Retry:
                pass  # its Failure came through the mailbox
            except _ENDED_FROM_OUTSIDE:
                yield worker, aborted_as or _DIED
                if aborted_as:
                    self._replace(worker)
            except ray.exceptions.RayError as error:
                yield worker, Failure("could not be run by Ray", str(error), is_last=True)

    def admit(self, worker: int) -> None:
        self._mailbox.admit.remote(worker)

    def abort(self, worker: int, failure: Failure) -> None:
        if worker in self._tasks:
            self._aborted_as[worker] = failure
            ray.cancel(self._tasks[worker], force=True)

    def stop(self) -> None:
        if self._is_stopping:
            return
        self._is_stopping = True
        with suppress(ray.exceptions.RayError):
            running = ray.get(self._mailbox.stop.remote())
            for worker in self._tasks.keys() - running:  # it may wait for a node forever
                del self._tasks[worker]

    def close(self) -> None:
        # Ray ends a job's tasks with the job. Cancelling one as it returns can abort the driver.
        with self._connection, suppress(ray.exceptions.RayError):
            self.stop()
            if tasks := list(self._tasks.values()):
                ray.wait(tasks, num_returns=len(tasks), timeout=self._grace_seconds)

    def _submit(self, worker: int) -> None:
        task = self._task.options(max_retries=self._retries - self._failures[worker])
        self._tasks[worker] = task.remote(self._shares[worker], self._folders, self._mailbox)

    def _replace(self, worker: int) -> None:
        """Ray does not retry a task that was cancelled."""
        self._failures[worker] += 1
        with suppress(ray.exceptions.RayError):  # The next `receive` says that Ray has gone.
            ray.get(self._mailbox.forget.remote(worker))
            if not self._is_stopping and self._failures[worker] <= self._retries:
                self._submit(worker)


def _connect(config: Config, runtime_env: dict[str, str]) -> None:
    run, places = config.settings.run, config.places
    where: dict[str, object] = {"address": run.address}
    if run.address is None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        where = {"address": "local", "include_dashboard": False}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if named := _HOST_AND_PORT.fullmatch(run.address or ""):
            # Ray would keep trying for many minutes.
            socket.create_connection((named["host"], int(named["port"])), _CONNECT_SECONDS).close()
        ray.init(**where, runtime_env=runtime_env or None, logging_level=logging.ERROR)
    except (OSError, OverflowError, ValueError) as error:
        if run.address is None:
            raise
        fix = "give the address that `ray start --head` printed, or none for a local Ray"
        problem = f"leads to no Ray cluster ({_first_line(error)}); {fix}"
        raise places.error(("run", "address"), problem) from error
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler exits at once
    if run.address is None:  # a cluster may yet grow
        for name, amount in run.resources.items():
            if amount > (has := ray.cluster_resources().get(name, 0)):
                problem = f"is {amount:g}, but this machine has {has:g}; ask for less"
                raise places.error(("run", "resources", name), problem)


def _task_options(config: Config) -> dict[str, object]:
    run = config.settings.run
    resources = dict(run.resources)
    return {
        "num_cpus": resources.pop("CPU", 1),
        "num_gpus": resources.pop("GPU", 0),
        "memory": resources.pop("memory", None),
        "resources": resources,
        "retry_exceptions": [_Retry],
        "max_calls": 1,  # a fresh process each time, as on the local engine
        "scheduling_strategy": "SPREAD",
    }


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class _Retry(Exception):
    """Makes Ray retry the task."""


class _Mailbox:
    """The actor. It holds workers' messages for the coordinator, and its answers for them."""

    def __init__(self) -> None:
        self._messages: list[tuple[int, Message]] = []
        self._running: set[int] = set()
        self._admitted: set[int] = set()
        self._is_stopped = False

    def begin(self, worker: int) -> bool:
        """Ray retries silently, so a crash shows only as a second start with no result between."""
        if worker in self._running:
            self.post(worker, _DIED)
        if not self._is_stopped:
            self._running.add(worker)
        return not self._is_stopped

    def post(self, worker: int, message: Message) -> bool:
        self._messages.append((worker, message))
        if not isinstance(message, Ready | Tally):
            self.forget(worker)
        return not self._is_stopped

    def forget(self, worker: int) -> None:
        self._running.discard(worker)
        self._admitted.discard(worker)

    def admission(self, worker: int) -> bool | None:
        """None until there is an answer."""
        return False if self._is_stopped else (worker in self._admitted or None)

    def collect(self) -> list[tuple[int, Message]]:
        messages, self._messages = self._messages, []
        return messages

    def admit(self, worker: int) -> None:
        self._admitted.add(worker)

    def stop(self) -> set[int]:
        self._is_stopped = True
        return self._running


class _MailboxChannel:
    """A `Channel`."""

    def __init__(self, mailbox: Any, worker: int) -> None:
        self._mailbox, self._worker = mailbox, worker

    def wait_for_start(self, ready: Ready) -> bool:
        self.send(ready)
        while (answer := ray.get(self._mailbox.admission.remote(self._worker))) is None:
            time.sleep(_ADMISSION_SECONDS)
        return bool(answer)

    def report(self, done: Tally) -> bool:
        return self.send(done)

    def send(self, message: Message) -> bool:
        return bool(ray.get(self._mailbox.post.remote(self._worker, message)))


def _record_share(share: Share, folders: Folders, mailbox: Any) -> None:
    if not ray.get(mailbox.begin.remote(share.worker)):
        return
    channel = _MailboxChannel(mailbox, share.worker)
    result = work(dataclasses.replace(share, config=folders.enter(share.config)), channel)
    if channel.send(result) and isinstance(result, Failure):
        raise _Retry(result.what)
