"""A small buffer that loads a long dataset reads only the values that it keeps."""

import numpy as np
import pytest
from support.datasets import assert_same, counts, items, segment_files

import gymreplay as gr
from gymreplay._buffer.checkpoint import stream_to_part
from gymreplay._buffer.core import core_of
from gymreplay._datasets import partial_load
from gymreplay._datasets.multi_writer import SharedDataset, claim_part

SIDE = 48  # Large enough for a compressed column.
DEPTH = 40  # Deeper than the history that every buffer keeps.


def frame(number):
    pixels = np.zeros((SIDE, SIDE), np.uint8)
    pixels[0, :4] = np.array([number], "<u4").view(np.uint8)
    return pixels


def numbers(frames):
    return np.ascontiguousarray(frames[..., 0, :4]).view("<u4")[..., 0].tolist()


class Lane:
    """Adds numbered frames, and notes the stack of each step in `log`."""

    def __init__(self, buffer, lane, name, log):
        self.buffer, self.lane, self.log = buffer, lane, log
        self.run = [1_000_000 * name]

    def step(self, *, ends=False, after_gap=False, extras=None):
        if after_gap:
            self.run = [self.run[-1] + 10]
        now = self.run[-1]
        outcome = 0, 1.0, frame(now + 1), ends, False
        self.buffer.add(frame(now), *outcome, lane=self.lane, extras=extras)
        self.log.append(([self.run[0]] * DEPTH + self.run)[-DEPTH:])
        self.run = [now + 10] if ends else [*self.run, now + 1]


def stacks(buffer):
    return sorted(numbers(items(buffer)["obs"]))


@pytest.fixture
def rows_read(monkeypatch):
    """The sizes of the groups that were read with their values."""
    sizes, read_groups = [], partial_load.read_groups

    def counting(*arguments, **keywords):
        for rows in read_groups(*arguments, **keywords):
            sizes.append(len(rows))
            yield rows

    monkeypatch.setattr(partial_load, "read_groups", counting)
    return sizes


@pytest.mark.parametrize("seed", range(6))
def test_uneven_lanes_of_several_parts_come_back_with_their_whole_stacks(tmp_path, seed):
    random, log = np.random.default_rng(seed), []
    shared = SharedDataset(tmp_path, 1 + seed % 3)
    for number, part in enumerate(shared.parts):
        buffer = gr.ReplayBuffer(100, transforms=[gr.Stack(DEPTH)])
        stream_to_part(core_of(buffer), part, claim_part(part), flush_seconds=600)
        lanes = [Lane(buffer, lane, 1 + 4 * number + lane, log) for lane in range(4)]
        for _ in range(random.integers(3, 12)):
            speeds = random.dirichlet([0.3] * 4)
            for lane in random.choice(lanes, random.integers(1, 200), p=speeds):
                lane.step(ends=random.random() < 0.01, after_gap=random.random() < 0.01)
            buffer.flush()
        shared.describe(core_of(buffer).manifest("stream"))
        buffer.close()
    shared.close()

    for capacity in (1, 7, 64, len(log) // 3):
        loaded = gr.load(tmp_path, capacity=capacity)
        assert stacks(loaded) == sorted(log[-capacity:])
        in_full = gr.load(tmp_path, capacity=capacity, max_episodes=10**9)
        assert_same(items(loaded), items(in_full))
        assert counts(loaded.stats) == counts(in_full.stats)


def test_a_resumed_buffer_reads_little_and_knows_what_the_evicted_steps_brought(
    tmp_path, rows_read
):
    log, priority = [], gr.Prioritized(alpha=1, eps=0)
    settings = {"path": tmp_path, "transforms": [gr.Stack(DEPTH)], "priority": priority}
    with gr.ReplayBuffer(50, **settings) as buffer:
        busy, paused = Lane(buffer, 0, 1, log), Lane(buffer, 1, 2, log)
        for turn in range(2000):
            is_early = turn == 3
            busy.step(extras={"priority": 7.0, "note": "once", "rare": 1.5} if is_early else None)
            if turn < 100:
                paused.step()
            if turn % 500 == 3:
                buffer.flush()
        paused.step()

    with gr.ReplayBuffer(50, **settings) as buffer:
        assert sum(rows_read) < 250
        assert buffer.stats.total_steps == 2101
        assert stacks(buffer) == sorted(log[-50:])
        present = items(buffer)["present"]
        assert sorted(present) == ["note", "priority", "rare"]
        assert not any(each.any() for each in present.values())

        buffer.update_priorities(buffer["key"], 1.0)
        Lane(buffer, 2, 3, log).step()
        assert buffer.sample(500).probability.max().item() == pytest.approx(7 / (49 + 7))
    assert stacks(gr.load(tmp_path)) == sorted(log)


def test_a_copy_gets_every_step_and_a_short_file_is_noticed_among_the_spared(tmp_path):
    log = []
    with gr.ReplayBuffer(9, path=tmp_path / "long", transforms=[gr.Stack(DEPTH)]) as buffer:
        lane = Lane(buffer, 0, 1, log)
        for turn in range(300):
            lane.step()
            if turn == 99:
                buffer.flush()

    gr.load(tmp_path / "long", capacity=9, path=tmp_path / "copy").close()
    assert stacks(gr.load(tmp_path / "copy")) == sorted(log)

    oldest = segment_files(tmp_path / "long")[0]
    oldest.write_bytes(oldest.read_bytes()[:-1])
    with pytest.raises(gr.DatasetError, match=oldest.name):
        gr.load(tmp_path / "long", capacity=9)
