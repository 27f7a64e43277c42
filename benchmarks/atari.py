"""Sampling stacks of Atari frames."""

import statistics
from collections.abc import Iterator, Mapping

import numpy as np

import gymreplay as gr
from benchmarks import peers
from benchmarks.experience import GAMES, STACK, Episode, atari_episodes, filled
from benchmarks.states import fields
from benchmarks.timing import OURS, Result, against_fastest, race

STEPS, BATCH = 100_000, 32
COMPRESSED = f"{OURS}, compressed"


def run() -> Iterator[Result]:
    times, sizes = zip(*map(_race_on, GAMES), strict=True)
    mean = {name: statistics.mean(game[name] for game in times) for name in times[0]}
    size = {name: statistics.mean(game[name] for game in sizes) for name in sizes[0]}
    compressed, raw = mean.pop(COMPRESSED), mean.pop(OURS)
    yield against_fastest("Atari, 32 pairs of 4-stacks, uncompressed", {OURS: raw} | mean, 1.3)
    yield Result("Its memory", f"{size[OURS]:,.0f} bytes a step", "", None)
    yield against_fastest("The same, compressed", {OURS: compressed} | mean, target=1)
    each = ", ".join(f"{g} {own[COMPRESSED]:,.0f}" for g, own in zip(GAMES, sizes, strict=True))
    measured = f"{size[COMPRESSED]:,.0f} bytes a step ({each})"
    yield Result("Its memory", measured, "900", size[COMPRESSED] <= 900)


def _race_on(game: str) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds a batch, and our bytes a step."""
    episodes = atari_episodes(game, STEPS)
    raw = filled(episodes, transforms=[gr.Stack(STACK)], compress=False)
    compressed = filled(episodes, transforms=[gr.Stack(STACK)])
    rivals = {
        OURS: lambda: fields(raw.sample(BATCH)),
        COMPRESSED: lambda: fields(compressed.sample(BATCH)),
        **peers.atari_samplers(episodes, BATCH),
    }
    check(rivals, episodes)
    sizes = {OURS: raw.stats.nbytes / STEPS, COMPRESSED: compressed.stats.nbytes / STEPS}
    return race(rivals, rounds=15), sizes


def check(rivals: Mapping[str, peers.Sample], episodes: list[Episode]) -> None:
    """Every rival's stacks must be the source's. The peers do not keep final observations."""
    starts = np.cumsum([0, *map(len, episodes)])
    for name, sample in rivals.items():
        obs, _, reward, next_obs, _ = (field.numpy() for field in sample())
        assert len(obs) == BATCH, name
        for item, number in enumerate(reward.ravel().astype(int)):
            which = int(np.searchsorted(starts, number, side="right")) - 1
            episode, step = episodes[which], number - starts[which]
            frames = episode.obs[np.maximum(np.arange(step + 1 - STACK, step + 2), 0)]
            assert np.array_equal(obs[item], frames[:-1]), name
            if name.startswith(OURS) or step + 1 < len(episode):
                assert np.array_equal(next_obs[item], frames[1:]), name
