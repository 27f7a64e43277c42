import sys
from pathlib import Path

import numpy as np
import pytest
from support.formats import assert_same_steps, counters, story

import gymreplay as gr
from gymreplay._cli import main


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    counters((3, True), (2, False)).save("ours")

    def run(words):
        monkeypatch.setattr(sys, "argv", ["gymreplay", "convert", *words.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("form", "name"),
    [("minari", "toy/a-v0"), ("d4rl", "a"), ("transitions", "a.npz"), ("transitions", "a.pt")],
)
def test_each_format_is_detected_and_round_trips(convert, form, name):
    if form == "minari":
        pytest.importorskip("minari")
    assert convert(f"ours {name} --to {form}")[::2] == (0, "")
    said = f"Converted 5 steps from {form} to gymreplay, in back.\n"
    assert convert(f"{name} back --to gymreplay --storage disk") == (0, said, "")
    assert_same_steps(gr.load("back"), gr.load("ours"))


def test_planet_says_what_it_assumed(convert):
    buffer = gr.ReplayBuffer(None)
    frames = np.tile(np.arange(4, dtype=np.uint8)[:, None, None, None], (1, 3, 64, 64))
    buffer.add_episode(frames, np.zeros((3, 1)), np.ones(3), terminated=False)
    buffer.save("frames")
    assert "note: dropped 1 final observation" in convert("frames a.npz --to planet")[2]
    assert "read as terminations" in convert("a.npz one")[2]
    assert "read as terminations" not in convert("a.npz two --ends truncated")[2]
    assert (story(gr.load("one")), story(gr.load("two"))) == ("0>1 1>2 2>2!", "0>1 1>2?")


def test_expert_data_for_dac(convert):
    assert convert("ours a.npz --to transitions --subsample 1000 --add-absorbing")[0] == 0
    with np.load("a.npz") as file:
        assert file["states"].tolist() == [[102, 0], [0, 1]]
        assert file["weights"].tolist() == [0.001, 0.001]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ours ours --to d4rl", "already exists"),
        ("nowhere a", "does not exist"),
        (". a", "no known format"),
        ("ours a --to csv", "--to must be one of"),
        ("ours a --to transitions", ".npz or .pt"),
        ("ours a --ends truncated", "for a planet source"),
    ],
)
def test_mistakes_get_one_line(convert, words, message):
    status, _, errors = convert(words)
    assert (status, len(errors.splitlines())) == (2, 1)
    assert message in errors
    assert [path.name for path in Path().iterdir()] == ["ours"]


def test_an_option_that_has_no_effect_says_so(convert):
    assert "--seed has no effect" in convert("ours a --seed 0")[2]
    assert convert("ours b --seed 1 --subsample 2 --add-absorbing")[::2] == (0, "")
    assert "--add-absorbing has no effect" in convert("b c --add-absorbing")[2]
    assert "--no-absorbing is for a transitions source" in convert("ours d --no-absorbing")[2]
