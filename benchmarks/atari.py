"""Sampling stacks of Atari frames."""

from collections.abc import Iterator, Mapping

import numpy as np

import gymreplay as gr
from benchmarks import peers
from benchmarks.experience import STACK, Episode, atari_episodes, filled
from benchmarks.states import fields
from benchmarks.timing import OURS, Result, against_fastest, race

STEPS, BATCH = 100_000, 32


def run() -> Iterator[Result]:
    episodes = atari_episodes("Pong", STEPS)
    buffer = filled(episodes, transforms=[gr.Stack(STACK)])
    rivals = {OURS: lambda: fields(buffer.sample(BATCH)), **peers.atari_samplers(episodes, BATCH)}
    check(rivals, episodes)
    yield against_fastest("Atari, 32 pairs of 4-stacks", race(rivals), target=1.3)
    size = buffer.stats.nbytes / STEPS
    yield Result("Its memory", f"{size:,.0f} bytes a step", "about 7,100", size < 7200)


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
            if name == OURS or step + 1 < len(episode):
                assert np.array_equal(next_obs[item], frames[1:]), name
