"""What a streamed dataset does not keep, and what it keeps only once."""

import json
import warnings

import pytest
from support.datasets import Counter, count, play

import gymreplay as gr
from gymreplay.wrappers import Record


def test_update_warns_once_that_the_dataset_keeps_the_recorded_values(tmp_path):
    with gr.ReplayBuffer(10, path=tmp_path) as buffer:
        count(buffer, 2)
        with pytest.warns(UserWarning, match=r"call save\(\)") as caught:
            [buffer.update(buffer["key"], {"value": [1.0, 2.0]}) for _ in range(3)]
    assert len(caught) == 1
    assert buffer["value"].tolist() == [1.0, 2.0]


def test_carrying_on_from_a_stream_warns_that_priorities_start_afresh(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with gr.ReplayBuffer(10, priority=gr.Prioritized(), path=tmp_path / "stream") as buffer:
            count(buffer, 2)
            buffer.save(tmp_path / "save")
        gr.ReplayBuffer(10, path=tmp_path / "stream").close()
        gr.ReplayBuffer(10, priority=gr.Prioritized(), path=tmp_path / "save").close()
    with pytest.warns(UserWarning, match=r"no priorities.*call save\(\)") as caught:
        gr.ReplayBuffer(10, priority=gr.Prioritized(), path=tmp_path / "stream").close()
    assert len(caught) == 1


def test_equal_recorders_are_listed_once_and_do_not_rewrite_the_manifest(tmp_path):
    manifest = tmp_path / "dataset.json"
    with gr.ReplayBuffer(10, path=tmp_path) as buffer:
        count(buffer, 1).close()
        written = manifest.stat().st_mtime_ns
        for _ in range(30):
            play(Record(Counter(), buffer), 1).close()
    assert manifest.stat().st_mtime_ns == written
    assert len(json.loads(manifest.read_text())["provenance"]["sources"]) == 1
    assert len(gr.load(tmp_path)) == 31
