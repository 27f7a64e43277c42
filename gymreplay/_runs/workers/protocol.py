"""The protocol between the coordinator and its workers: their jobs, messages and engines."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from gymreplay._config.config import Config
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.manifest import Manifest
from gymreplay._errors import GymReplayError
from gymreplay._runs.loop import Tally
from gymreplay._runs.resuming import derived_seed, rest_of, with_run


@dataclass(frozen=True)
class Share:
    """One worker's job. A replacement gets the same, and learns from the part what is left."""

    worker: int
    amount: int  # steps or episodes, as the config counts
    part: Location
    held: Tally  # by the part, before this run
    config: Config
    earlier: Tally  # in the whole dataset, before this run
    manifest: Manifest  # of the dataset, before this run

    @property
    def run_seed(self) -> int:
        return rest_of(self.config, self.earlier).settings.run.seed

    def rest(self, done: Tally) -> Config:
        """The run that completes this share, of which the part has `done`."""
        seed, unit = self.run_seed, self.config.settings.run.unit
        if self.worker or done.steps:
            seed = derived_seed(seed, 3, self.worker, done.steps)
        return with_run(self.config, seed=seed, **{unit: max(self.amount - done.of(unit), 0)})

    def is_met_by(self, done: Tally) -> bool:
        return done.of(self.config.settings.run.unit) >= self.amount

    def with_config(self, config: Config) -> "Share":
        return dataclasses.replace(self, config=config)


@dataclass(frozen=True)
class Ready:
    """The env and the policy are made, and this is what they record."""

    manifest: Manifest


@dataclass(frozen=True)
class Finished:
    """The part has this much of the share: all of it, unless the worker was stopped."""

    done: Tally


@dataclass(frozen=True)
class Mistake:
    """The user's, so another try would not help."""

    error: GymReplayError


@dataclass(frozen=True)
class Failure:
    """`what` completes a sentence that starts with the worker."""

    what: str
    traceback: str = ""
    is_last: bool = False  # whatever retries are left


Ending = Finished | Mistake | Failure
Message = Ready | Tally | Ending  # a Tally is how much of the share is recorded so far


class Line(Protocol):
    """A worker's end."""

    def admitted(self, ready: Ready) -> bool:
        """Waits until the dataset has spaces. False if the run is stopped first."""

    def carry_on(self, done: Tally) -> bool:
        """Reports progress. False once the run is stopped."""


class Engine(Protocol):
    """The owner's end. It runs a worker for each share, and again after a Failure."""

    @property
    def is_running(self) -> bool: ...

    def receive(self, seconds: float) -> Iterable[tuple[int, Message]]:
        """Workers' messages, after a wait of at most `seconds`."""

    def admit(self, worker: int) -> None:
        """Answers that worker's Ready."""

    def abort(self, worker: int, failure: Failure) -> None:
        """Ends a stuck worker, without waiting. It is then reported and replaced as `failure`."""

    def stop(self) -> None:
        """Asks all workers to end after their step, and replaces none from now on."""

    def close(self) -> None:
        """Ends the workers that are left, even stuck ones."""
