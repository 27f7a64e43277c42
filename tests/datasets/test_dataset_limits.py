"""Large real recordings are within the limits, the writer refuses first, and rows are in order."""

import hashlib
import itertools
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from support.datasets import Script, add, count, forge, items, play, segment_files

import gymreplay as gr
from gymreplay._buffer.core import core_of
from gymreplay._datasets import limits
from gymreplay._datasets.filesystem.files import Damaged
from gymreplay._datasets.integrity import check_integrity
from gymreplay._datasets.manifest import Manifest
from gymreplay._datasets.parquet import segments
from gymreplay._datasets.reader import Dataset, in_fresh_lanes
from gymreplay._datasets.row_checks import LaneOrder
from gymreplay._datasets.saving import write_save
from gymreplay._schema import Schema
from gymreplay._store.layout import Layout
from gymreplay._store.rows import FIRST, GAP, SPENT, TERMINATED, Rows
from gymreplay._viewer.catalog import Catalog
from gymreplay.wrappers import Record

LAYOUT = Layout(spaces.Discrete(2), spaces.Discrete(2))


def save_steps(folder, layout, lanes):
    """A step of zeros in each lane, without a buffer's memory."""
    records = np.zeros(2 * lanes, layout.record)
    records["lane"], records["step"] = np.divmod(np.arange(len(records)), 2)
    records["flags"][::2] = FIRST
    write_save(folder, Manifest("save", schema=Schema(layout)), [Rows(records)], {})


def test_4k_frames_that_pack_to_nothing(tmp_path):
    frames = spaces.Box(0, 255, (2160, 3840, 3), np.uint8)
    save_steps(tmp_path, Layout(frames, spaces.Discrete(2)), 1)
    assert segment_files(tmp_path)[0].stat().st_size < frames.low.nbytes / 1000
    assert check_integrity(tmp_path).steps == 1


def test_65536_envs(tmp_path):
    save_steps(tmp_path, LAYOUT, 65_536)
    assert check_integrity(tmp_path).steps == 65_536


@pytest.mark.parametrize(("written_with", "groups"), [(2**62, 1), (2**16, 7)])
def test_the_nulls_of_a_rare_large_extra_take_no_room(tmp_path, monkeypatch, written_with, groups):
    """The first release put them all in one row group. The limits here are a 32,768th."""
    monkeypatch.setattr(segments, "_MOST_ARROW_BYTES", written_with)
    buffer, picture = gr.ReplayBuffer(None), np.ones((100, 100), np.uint8)
    for step in range(40):
        add(buffer, step, extras={"picture": picture} if step == 30 else {})
    buffer.save(tmp_path)
    assert pq.ParquetFile(segment_files(tmp_path)[0]).num_row_groups >= groups

    monkeypatch.setattr(segments, "_MOST_ARROW_BYTES", 2**12)
    monkeypatch.setattr(segments, "GROUP_BYTES", 2**15)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 2**17)
    monkeypatch.setattr(limits, "BEST_RATIO", 1)
    sums = gr.load(tmp_path)["extras"]["picture"].sum(axis=(1, 2))
    assert sums.tolist() == [0] * 30 + [10_000] + [0] * 9


@pytest.mark.parametrize(
    ("limit", "most", "cause"),
    [
        ("_datasets.limits.ELEMENTS", 5, "6 elements"),
        ("_datasets.limits.AXES", 1, "2 axes"),
        ("_datasets.limits.LEAVES", 1, "2 spaces"),
        ("_datasets.limits.ROW_BYTES", 100, "after its transforms"),
        ("_datasets.limits.TRANSFORMS", 0, "1 transforms"),
        ("_datasets.limits.PARTS", 0, "1 parts"),
        ("_datasets.limits.COLUMNS", 11, "12 columns"),
        ("_datasets.limits.UNPACKED_BYTES", 100, "bytes in a step"),
        ("_datasets.parquet.segments.MOST_LANES", 0, "1 lanes"),
        ("_datasets.json_codec.DEPTH", 2, "nest more than"),
        ("_datasets.filesystem.files.DOCUMENT_BYTES", 1300, "bytes in a file"),
        ("_datasets.filesystem.files.FILE_BYTES", 2000, "bytes in a file"),
    ],
)
def test_the_writer_refuses_first(tmp_path, monkeypatch, limit, most, cause):
    buffer = gr.ReplayBuffer(9, transforms=[gr.Stack(4)])
    buffer.add(np.ones((2, 3)), 0, 1.0, np.ones((2, 3)), True, False, extras={"x": 1})
    core_of(buffer).note({"remark": "a" * 500})
    with monkeypatch.context() as patch:
        patch.setattr(f"gymreplay.{limit}", most)
        with pytest.raises(gr.DatasetError, match=f"could not write .*{cause}"):
            buffer.save(tmp_path)
    buffer.save(tmp_path)
    assert len(gr.load(tmp_path)) == 1


@pytest.mark.parametrize(
    "provenance",
    [
        {"x": {"$bytes": "AA=="}},
        {"x": [{"$dict": [[1, 2]]}]},
        {"resumes": 3},
        {"converted_from": []},
        {"converted_from": {"num_trajectories": "many"}},
        {"sources": [{"env_id": ["a"]}]},
        {"sources": [{"wrappers": [3]}]},
        {"sources": [{"wrappers": [{"kwargs": [1]}]}]},
    ],
)
def test_provenance_of_another_shape_is_refused(tmp_path, provenance):
    gr.ReplayBuffer(1).save(tmp_path)
    forge(tmp_path / "dataset.json", lambda it: it["provenance"].update(provenance))
    with pytest.raises(gr.DatasetError, match="dataset.json is damaged .provenance"):
        Dataset(tmp_path)


@pytest.mark.parametrize(("column", "values"), [("terminated", [True, True]), ("step", [7, 8])])
def test_verify_finds_rows_out_of_order_across_segments(tmp_path, column, values):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        env = count(buffer, 1)
        buffer.flush()
        play(env, 2, reset=False)
    file = segment_files(tmp_path)[1]
    table = pq.ParquetFile(file).read()
    field, at = table.field(column), table.column_names.index(column)
    pq.write_table(table.set_column(at, field, pa.array(values, field.type)), file)
    entry = {"size": file.stat().st_size, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
    forge(file.with_name("index.json"), lambda it: it["segments"][1].update(entry))

    [damage] = check_integrity(tmp_path).damage
    assert f"{file.name} is damaged (a row does not follow" in damage
    with pytest.raises(gr.DatasetError, match="does not follow"):
        gr.load(tmp_path)


def test_the_order_that_verify_takes_is_the_one_that_a_store_takes(tmp_path):
    kinds = [(0, 0), (0, FIRST), (0, GAP), (0, TERMINATED), (0, SPENT), (1, 0)]
    opening, outcomes = [(0, FIRST), (0, SPENT), (1, FIRST), (1, 0)], set()
    for tail in itertools.product(kinds, repeat=3):
        records = np.zeros(7, LAYOUT.record)
        records["lane"], records["flags"] = zip(*opening, *tail, strict=True)
        for lane in (0, 1):
            records["step"][records["lane"] == lane] = np.arange((records["lane"] == lane).sum())
        buffer, order = gr.ReplayBuffer(None), LaneOrder()
        core_of(buffer).adopt(LAYOUT, ())
        try:
            for rows in in_fresh_lanes([Rows(records.copy())], 2):
                buffer._store.append(rows)
        except gr.InvalidInput:
            order.check(records[:4], tmp_path / "file")
            with pytest.raises(Damaged, match="does not follow"):
                order.check(records[4:], tmp_path / "file")
            outcomes.add("refused")
        else:
            order.check(records, tmp_path / "file")
            outcomes.add("taken")
    assert outcomes == {"taken", "refused"}


def test_a_stream_loads_whole_after_extend_has_used_an_emptied_lane_again(tmp_path):
    evicted = gr.ReplayBuffer(2)
    for step in range(40):
        add(evicted, step)
    for _ in range(2):
        with gr.ReplayBuffer(1, path=tmp_path) as buffer:
            for _ in range(3):
                buffer.extend(evicted)
    assert not check_integrity(tmp_path).damage
    for source in (tmp_path, [tmp_path]):
        stacks = items(gr.load(source, transforms=[gr.Stack(2)]))["obs"]
        assert stacks.reshape(-1, 2).tolist() == [[37, 38], [38, 39]] * 6


def test_the_viewer_makes_only_the_stacks_that_it_shows(tmp_path):
    frames = [np.full(100, step, np.int64) for step in range(201)]
    env = FrameStackObservation(Script(spaces.Box(0, 200, (100,), np.int64), frames), 200)
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        play(Record(env, buffer), 200)
    episode = Catalog(tmp_path).open(0)
    tracemalloc.start()
    try:
        [stack] = episode.seen(episode.layout.obs.leaves[0], range(200, 201))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert stack[:, 0].tolist() == list(range(1, 201))
    assert peak < 20 * stack.nbytes
