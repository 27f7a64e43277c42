"""Who records how much, and from which seed. All is fixed before any worker starts."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from gymreplay._config.config import Config
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.manifest import Manifest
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


def amounts(config: Config, earlier: Tally) -> list[int]:
    """What is left of the run, split evenly. Workers that would get nothing are left out."""
    run = config.settings.run
    left = max(run.goal - earlier.of(run.unit), 0)
    each, spare = divmod(left, run.workers)
    return [each + (worker < spare) for worker in range(min(run.workers, left))]


def share_out(config: Config, held: Mapping[Location, Tally], manifest: Manifest) -> list[Share]:
    """Workers take the last parts, so that a lone one writes where a plain run would."""
    earlier = sum(held.values(), Tally())
    split = amounts(config, earlier)
    parts = list(held)[len(held) - len(split) :]
    return [
        Share(worker, amount, part, held[part], config, earlier, manifest)
        for worker, (amount, part) in enumerate(zip(split, parts, strict=True))
    ]
