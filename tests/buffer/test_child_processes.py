"""What crosses a fork or a spawn: random state, threads, and steps that are not yet on disk."""

import multiprocessing
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import gymreplay as gr

METHODS = multiprocessing.get_all_start_methods()
needs_fork = pytest.mark.skipif("fork" not in METHODS, reason="needs fork")


def filled(seed=0, **arguments):
    buffer = gr.ReplayBuffer(2000, seed=seed, **arguments)
    buffer.add_episode(np.arange(1001)[:, None], [0] * 1000, [0.0] * 1000, terminated=True)
    return buffer


def in_child(call):
    """What `call` returns in a forked child."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(call()), daemon=True)
    child.start()
    assert ours.poll(120), "the child hangs or has failed"
    return ours.recv()


def drawn(batch):
    return tuple(batch.obs.ravel().tolist())


class Draws(torch.utils.data.IterableDataset):
    def __init__(self, way):
        self.buffer, self.way = filled(), way
        self.mix = gr.Mix([filled(1), filled(2)], seed=0)

    def __iter__(self):
        ways = {
            "sample": lambda: self.buffer.sample(8),
            "batches": lambda: next(self.buffer.batches(8)),
            "stream": lambda: next(self.buffer.stream(8)),
            "mix": lambda: self.mix.sample(8),
        }
        yield drawn(ways[self.way]())


def two_epochs(way, method, torch_seed=0):
    loader = torch.utils.data.DataLoader(
        Draws(way),
        batch_size=None,
        num_workers=2,
        multiprocessing_context=method,
        generator=torch.Generator().manual_seed(torch_seed),
    )
    return [tuple(batch) for _ in range(2) for batch in loader]


@needs_fork
@pytest.mark.parametrize("way", ["sample", "batches", "stream", "mix"])
def test_loader_workers_draw_differently_and_repeatably(way):
    filled().sample(1)  # Loads the kernels before the forks.
    batches = two_epochs(way, "fork")
    assert len(set(batches)) == 4
    assert two_epochs(way, "fork") == batches
    assert not set(two_epochs(way, "fork", torch_seed=1)) & set(batches)


@needs_fork
def test_forked_children_differ_from_each_other_and_leave_the_parent_alone():
    def family():
        buffer = filled()
        children = [in_child(lambda: drawn(buffer.sample(8))) for _ in range(2)]
        return [*children, drawn(buffer.sample(8))]

    alone, draws = drawn(filled().sample(8)), family()
    assert len(set(draws)) == 3
    assert draws[-1] == alone
    assert family() == draws


@needs_fork
def test_a_stream_that_was_used_before_a_fork_gives_the_child_its_own_batches():
    with filled().stream(8) as batches:
        next(batches)
        theirs = in_child(lambda: [drawn(next(batches)) for _ in range(5)])
        ours = [drawn(next(batches)) for _ in range(5)]
    assert len({*theirs, *ours}) == 10


@needs_fork
def test_a_child_that_only_samples_steps_staged_before_the_fork_is_not_warned():
    buffer = filled()
    buffer.add([5000], 0, 0.0, [5001], False, False)

    def count():
        warnings.simplefilter("error")
        buffer.close()
        return len(buffer)

    assert in_child(count) == 1001


CHILDREN = """
import multiprocessing, sys, warnings
import gymnasium as gym
import gymreplay as gr
from gymreplay.wrappers import Record

kept = []

def record(buffer, steps):
    env = Record(gym.make("CartPole-v1"), buffer)
    env.reset(seed=0)
    for _ in range(steps):
        if any(env.step(0)[2:4]):
            env.reset()

def record_to(path, keep):
    buffer = gr.ReplayBuffer(1000, path=path, flush_seconds=3600)
    record(buffer, 500)
    if keep:
        kept.append(buffer)

def record_into(buffer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record(buffer, 3)
    [warning] = caught
    assert "the parent will not see these steps" in str(warning.message)
    assert len(buffer) == 3

def run(target, *arguments):
    child = context.Process(target=target, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0

if __name__ == "__main__":
    context, folder = multiprocessing.get_context(sys.argv[1]), sys.argv[2]
    run(record_to, folder + "/kept", True)
    with context.Pool(1) as pool:
        pool.apply(record_to, (folder + "/pooled", False))
        pool.apply(record_into, (gr.ReplayBuffer(10),))
    run(record_into, gr.ReplayBuffer(10))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_child_finishes_its_dataset_and_is_warned_of_its_parents_buffer(method, tmp_path):
    (tmp_path / "children.py").write_text(CHILDREN)
    command = [sys.executable, tmp_path / "children.py", method, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert [len(gr.load(tmp_path / name)) for name in ("kept", "pooled")] == [500, 500]
