"""What a buffer holds, in numbers."""

from dataclasses import dataclass

from gymreplay._store.pool import Pool


@dataclass(frozen=True)
class Stats:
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
    mean_length: float
    max_length: int
    mean_return: float
    """Of the rewards as recorded, before any clipping."""
    nbytes: int
    """Memory in use."""


def measure(pool: Pool, nbytes: int) -> Stats:
    episodes, counts = pool.finished_episodes(), pool.counts
    lengths, any_finished = episodes["length"], len(episodes) > 0
    return Stats(
        steps=int(counts["steps"]),
        episodes=len(episodes),
        total_steps=int(counts["total_steps"]),
        total_episodes=int(counts["total_episodes"]),
        min_length=int(lengths.min()) if any_finished else 0,
        mean_length=float(lengths.mean()) if any_finished else 0.0,
        max_length=int(lengths.max()) if any_finished else 0,
        mean_return=float(episodes["score"].mean()) if any_finished else 0.0,
        nbytes=nbytes,
    )
