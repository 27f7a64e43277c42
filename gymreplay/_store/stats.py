"""A buffer's statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

from gymreplay._legacy import PublicClass
from gymreplay._store.pool import Pool


@dataclass(frozen=True)
class Stats(PublicClass):
    """What a buffer holds. Lengths and returns are over `episodes`, and 0 if there are none."""

    steps: int
    """Steps held."""
    episodes: int
    """Finished episodes whose first step is still held."""
    total_steps: int
    """Steps ever recorded."""
    total_episodes: int
    """Episodes ever finished."""
    min_length: int
    """Steps of the shortest episode."""
    mean_length: float
    """Mean steps per episode."""
    max_length: int
    """Steps of the longest episode."""
    mean_return: float
    """Mean sum of an episode's rewards as recorded, before any clipping."""
    nbytes: int
    """Memory in use."""


def measure(pool: Pool, nbytes: int) -> Stats:
    episodes = pool.finished_episodes()
    lengths, any_finished = episodes["length"], len(episodes) > 0
    return Stats(
        steps=pool.steps,
        episodes=len(episodes),
        **pool.totals(),
        min_length=int(lengths.min()) if any_finished else 0,
        mean_length=float(lengths.mean()) if any_finished else 0.0,
        max_length=int(lengths.max()) if any_finished else 0,
        mean_return=float(episodes["score"].mean()) if any_finished else 0.0,
        nbytes=nbytes,
    )


def summed(parts: Sequence[Stats]) -> Stats:
    """The statistics of several buffers together."""
    finished = [part for part in parts if part.episodes]
    episodes = sum(part.episodes for part in parts)
    return Stats(
        steps=sum(part.steps for part in parts),
        episodes=episodes,
        total_steps=sum(part.total_steps for part in parts),
        total_episodes=sum(part.total_episodes for part in parts),
        min_length=min((part.min_length for part in finished), default=0),
        mean_length=sum(part.mean_length * part.episodes for part in finished) / max(episodes, 1),
        max_length=max((part.max_length for part in finished), default=0),
        mean_return=sum(part.mean_return * part.episodes for part in finished) / max(episodes, 1),
        nbytes=sum(part.nbytes for part in parts),
    )
