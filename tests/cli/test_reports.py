"""What the commands say: the same figures of a run, and a note for a setting that did nothing."""

import json
import sys
from pathlib import Path

import pytest
from support.run_envs import COUNTER
from typer.testing import CliRunner

import gymreplay as gr
from gymreplay._cli import app
from gymreplay._viewer.page_api import PageApi


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("run.yaml").write_text(f"env: {COUNTER}\nrun: {{steps: 4}}\noutput: out")


def said(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [" ".join(line.split()) for line in result.output.splitlines()]


def notes(*arguments):
    return [line for line in said(*arguments) if line.startswith("note: ")]


def test_record_info_and_the_viewer_agree_on_complete_episodes():
    """Seeds 2 and 3 give episodes of 4 and 5 steps. Of 14 steps, the first env takes 7."""
    two_envs = "record", "run.yaml", "env.num_envs=2", "run.seed=2"
    lines = said(*two_envs, "run.steps=14")
    assert "Recorded 14 steps and 2 complete episodes in out." in lines
    assert "The complete episodes have a mean return of 4.5." in lines
    # One more step, which makes the viewer call an unfinished episode cut.
    assert "The complete episodes have a mean return of 4.5." in said(
        *two_envs, "run.steps=15", "--resume"
    )

    figures = {"complete_episodes": 2, "complete_mean_return": 4.5, "complete_mean_length": 4.5}
    summary = json.loads("".join(said("info", "out", "--json")))
    assert summary.items() >= (figures | {"episodes": 5, "mean_return": 3}).items()
    assert PageApi("out").overview({}).items() >= (figures | {"episodes": 5}).items()
    assert set(said("info", "out")) >= {
        "episodes 5 (2 complete, 3 cut)",
        "complete_mean_return 4.5",
        "mean_return 3 (cut episodes included)",
    }


def test_no_complete_episode_has_no_mean():
    assert not any("mean return" in line for line in said("record", "run.yaml", "run.steps=1"))
    assert "complete_mean_return -" in said("info", "out")
    assert PageApi("out").overview({})["complete_mean_return"] is None


@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        (["run.retries=5"], "run.retries has no effect without workers"),
        (["run.timeout_seconds=60"], "run.timeout_seconds has no effect without workers"),
        (
            ["output=null", "buffer.flush_seconds=1"],
            "flush_seconds has no effect without an output",
        ),
        (["record.ragged_keys=[plan]"], "record.ragged_keys names 'plan', but there is no such"),
        (["record.info_keys=[t, tt]", "output=null"], "no info had 'tt'"),
        (["record.info_keys=[t, tt]", "run.workers=2", "run.retries=5"], "no info had 'tt'"),
    ],
)
def test_a_setting_that_did_nothing_gets_a_note(overrides, note):
    [line] = notes("record", "run.yaml", *overrides)
    assert note in line


def test_a_config_with_every_default_written_out_gets_no_note():
    config = gr.read_config("run.yaml", "record.info_keys=[t]", "record.ragged_keys=[t]")
    Path("full.yaml").write_text(json.dumps(config))
    assert notes("record", "full.yaml", "output=null") == []


def test_a_browser_that_cannot_be_opened_gets_a_note(monkeypatch):
    said("record", "run.yaml")
    monkeypatch.setattr("gymreplay._viewer.server.serve", lambda app, listener: None)
    monkeypatch.setattr(sys.modules["gymreplay._cli.view"], "_has_screen", lambda: False)
    assert notes("view", "out", "--port=0", "--allow-host=my-proxy.lab", "--allow-host=[::1]") == []
    [line] = notes("view", "out", "--port=0", "--browser")
    assert "--browser needs a display" in line


@pytest.mark.parametrize("name", ["proxy:8080", "https://proxy", "*", "*.lab"])
def test_a_host_that_could_never_match_is_refused(name):
    with pytest.raises(gr.InvalidInput, match="--allow-host takes one host name"):
        said("view", "out", "--allow-host", name)
