"""Recording to a dataset, beside Minari's DataCollector; and loading one. Linux only."""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import minari

import gymreplay as gr
from benchmarks.experience import STACK, atari_episodes
from benchmarks.overhead import overhead, stepper
from benchmarks.recording import CAPACITY
from benchmarks.timing import OURS, Result, rounds_of
from gymreplay.wrappers import Record

_LOAD = """
import sys, time, gymreplay as gr
from benchmarks.million import megabytes
gr.load(sys.argv[1])
before, start = megabytes("VmRSS"), time.perf_counter()
buffer = gr.load(sys.argv[2], capacity=int(sys.argv[3]) or None)
print(time.perf_counter() - start, megabytes("VmHWM") - before, buffer.stats.nbytes / 1e6)
"""


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with gr.ReplayBuffer(CAPACITY, path=folder / "pong") as buffer:
            yield overhead("Record Pong to disk", buffer, target=10)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        size /= len(gr.load(folder / "pong"))
        yield Result("Its size", f"{size:.0f} bytes a step", "60", size <= 60)
        yield _cartpole(folder)
        yield from _loading(folder)


def _cartpole(folder: Path) -> Result:
    os.environ["MINARI_DATASETS_PATH"] = str(folder / "minari")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    buffer = gr.ReplayBuffer(CAPACITY, path=folder / "cartpole")
    collector = minari.DataCollector(gym.make("CartPole-v1"), jpeg_encoding=False)
    calls = {
        "bare": stepper(gym.make("CartPole-v1")),
        OURS: stepper(Record(gym.make("CartPole-v1"), buffer)),
        "Minari": stepper(collector),
    }
    for _ in range(2000):
        calls[OURS]()
    buffer.flush()
    rounds = rounds_of(calls, rounds=15, seconds=0.2)
    buffer.close()
    # Means, so that the writer thread's pauses and Minari's at episode ends both count.
    bare = statistics.mean(rounds.pop("bare"))
    times = {name: statistics.mean(own) - bare for name, own in rounds.items()}
    ours, theirs = gr.load(folder / "cartpole").episode(0), collector.create_dataset("bench-v0")[0]
    assert (ours["obs"] == theirs.observations).all()
    ratio = times["Minari"] / times[OURS]
    work = "Record CartPole to disk: wrapped minus bare"
    return Result(work, f"{ratio:.0f}x Minari", "20x", ratio >= 20, times)


def _loading(folder: Path) -> Iterator[Result]:
    paths = [folder / str(steps) for steps in (1000, 100_000, 1_000_000)]
    for path in paths:
        with gr.ReplayBuffer(
            1000, transforms=[gr.Stack(STACK)], compress=False, path=path
        ) as buffer:
            for episode in atari_episodes("Pong", int(path.name)):
                buffer.add_episode(episode.obs, episode.action, episode.reward, terminated=True)
    small = sorted(_load(paths[0], paths[1]) for _ in range(3))[1]  # The first may compile.
    large = _load(paths[0], paths[2])
    ratio = large[0] / small[0]
    measured = f"{ratio:.1f}x the time ({large[0]:.1f} s)"
    yield Result("Load 1M Pong steps, beside 100,000", measured, "10x", ratio <= 10)
    measured = f"{large[1]:,.0f} MB at the peak, for a buffer of {large[2]:,.0f} MB"
    yield Result("Its memory", measured, "little more", large[1] <= 1.25 * large[2])
    newest = _load(paths[0], paths[2], capacity=100_000)
    measured = f"{newest[0] / small[0]:.1f}x the time of 100,000 alone ({newest[0]:.1f} s)"
    yield Result("Load the newest 100,000 of 1M Pong steps", measured, "", None)


def _load(warm_up: Path, path: Path, capacity: int = 0) -> list[float]:
    """Seconds, the peak of memory taken and the buffer's own, in a fresh process."""
    command = [sys.executable, "-c", _LOAD, warm_up, path, str(capacity)]
    output = subprocess.check_output(command, text=True)
    return [float(number) for number in output.split()]
