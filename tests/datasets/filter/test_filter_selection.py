"""Which episodes go where, and what is refused."""

import errno
import os

import numpy as np
import pytest
from support.filtering import add, numbers, write

import gymreplay as gr
from gymreplay._datasets.reader import Dataset

# The length and return of episodes 1 to 6.
EPISODES = [(3, 5.0), (1, -2.0), (4, 9.0), (2, 5.0), (6, float("nan")), (5, 0.0)]


@pytest.fixture
def run(monkeypatch, command, tmp_path):
    monkeypatch.chdir(tmp_path)
    write("a", EPISODES)
    return lambda line: command("filter", *line.split())


def refused(outcome, message, folders=("a",)):
    status, printed = outcome
    assert (status, printed.count("\n")) == (2, 1)
    assert message in printed
    assert sorted(os.listdir()) == list(folders)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [1, 2, 3, 4, 5, 6]),
        ("--min-return 5", [1, 3, 4]),
        ("--min-return -2 --max-return 0", [2, 6]),
        ("--min-length 2 --max-length 4", [1, 3, 4]),
        ("--best 2", [1, 3]),
        ("--best 5", [1, 2, 3, 4, 6]),
        ("--first 2", [1, 2]),
        ("--last 2", [5, 6]),
        ("--max-length 4 --last 2", [3, 4]),
    ],
)
def test_choices(run, options, expected):
    assert run(f"a -o out {options}")[0] == 0
    assert numbers("out") == expected
    steps = [100 * number + t for number in expected for t in range(EPISODES[number - 1][0])]
    assert gr.load("out")["obs"].ravel().tolist() == steps


def test_it_prints_what_it_kept(run):
    assert run("a -o out --min-return 5 --first 10")[1].splitlines() == [
        "Read 6 episodes and 21 steps.",
        "Kept 3 episodes and 9 steps in out: returns 5 to 9, lengths 2 to 4.",
        "That is all there were, of the 10 asked for.",
    ]


def test_age_runs_over_lanes_and_sources(run):
    with gr.ReplayBuffer(None, path="b") as buffer:
        for number, lane in [(7, 1), (8, 0), (9, 1), (10, 0)]:
            add(buffer, number, 2, lane=lane)
    run("b a -o old --first 1")
    run("a b -o new --last 2")
    assert (numbers("old"), sorted(numbers("new"))) == ([7], [9, 10])


def test_random_choices_and_splits_follow_the_seed(run):
    write("b", [(1, 0.0)] * 40)
    for name, seed in (("x", 1), ("y", 1), ("z", 2)):
        run(f"b -o {name} --random 10 --seed {seed}")
        run(f"b -o {name}0 -o {name}1 -o {name}2 --split 4,1,2 --seed {seed}")
    assert len(numbers("x")) == 10
    assert numbers("x") == numbers("y") != numbers("z")
    assert numbers("x1") == numbers("y1") != numbers("z1")
    shares = [numbers(f"x{share}") for share in range(3)]
    assert [len(share) for share in shares] == [23, 6, 11]  # Of 22.9, 5.7 and 11.4.
    assert sorted(np.concatenate(shares)) == list(range(1, 41))


def test_provenance_and_settings(run, tmp_path):
    write("b", [(2, 7.0)], first=7, view=gr.Sequences(2), transforms=[gr.ClipReward(-1, 1)])
    assert f"those of {tmp_path / 'b'} were kept" in run("b a -o out --best 3")[1]
    target, source = Dataset("out"), Dataset("b")
    assert target.settings == source.settings
    note = target.provenance["filter"]
    assert note["choice"] == {"best": 3, "shares": [1.0], "seed": 0}
    counts = [(each["path"], each["episodes"], each["kept"]) for each in note["inputs"]]
    assert counts == [(str(tmp_path / "b"), 1, 1), (str(tmp_path / "a"), 6, 2)]
    assert note["inputs"][0]["provenance"] == source.provenance


def test_a_seed_that_decides_nothing_says_so(run):
    assert "--seed has no effect" in run("a -o one --best 2 --seed 0")[1]
    assert "no effect" not in run("a -o two --random 2 --seed 1")[1]
    assert "no effect" not in run("a -o three -o four --split 1,1 --seed 1")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a -o out --min-return 10", "returns run from -2 to 9 and lengths from 1 to 6"),
        ("a -o out --min-return nan", "--min-return must be a number"),
        ("a -o out --first 0", "--first must be at least 1"),
        ("a -o out --first 1 --best 1", "only one of --best and --first"),
        ("a -o out --seed -1", "--seed must be at least 0"),
        ("a -o x -o y", "2 targets need --split"),
        ("a -o x --split 1,1", "2 shares for 1 target"),
        ("a -o x -o y --split half", "--split takes numbers"),
        ("a -o x -o y --split 1,0", "above 0"),
        ("a -o x -o y --split 99,1", "leaves target 2 empty"),
        ("a -o x -o x/y --split 1,1", "overlap"),
        ("a ./a -o out", "given twice"),
        ("a -o a", "never overwritten"),
        ("a -o a/dataset.json", "never overwritten"),
        ("absent -o out", "does not exist"),
    ],
)
def test_mistakes(run, line, message):
    refused(run(line), message)
    assert numbers("a") == [1, 2, 3, 4, 5, 6]


def test_empty_sources(run):
    gr.ReplayBuffer(None, path="b").close()
    refused(run("b -o out"), "there are no steps", "ab")
    run("b a -o out --last 1")
    assert numbers("out") == [6]


def test_other_spaces_are_refused(run):
    with gr.ReplayBuffer(None, path="b") as buffer:
        buffer.add(np.zeros(2), 0, 0.0, np.ones(2), True, False)
    refused(run("a b -o out"), "the spaces differ", "ab")


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ([1.0], [[1.0, 2.0]], "shape (2,)"),
        ([1.0], ["text"], "objects"),
        ([2**53 + 1], [0.5], "no dtype holds"),
    ],
)
def test_extras_that_could_not_load_together_are_refused(run, one, other, message):
    for name, values in (("b", one), ("c", other)):
        with gr.ReplayBuffer(None, path=name) as buffer:
            add(buffer, 1, 1, extras={"x": values})
    refused(run("b c -o out"), message, "abc")


def test_a_damaged_source_gives_no_target(run, tmp_path):
    [segment] = write(tmp_path / "b", [(2, 0.0)]).glob("part-*/*.parquet")
    segment.write_bytes(segment.read_bytes()[:-1])
    refused(run("a b -o out"), segment.name, "ab")


@pytest.mark.parametrize("writes", range(8))
def test_a_full_disk_gives_no_target(run, monkeypatch, writes):
    """Each target takes four files: an empty index, a segment, the index and dataset.json."""
    replace, left = os.replace, iter(range(writes))

    def failing(*paths):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(*paths)

    monkeypatch.setattr(os, "replace", failing)
    refused(run("a -o x -o y --split 1,1"), "No space left")


def test_an_empty_folder_and_a_killed_run_are_no_obstacle(run, tmp_path):
    (tmp_path / "out").mkdir()
    write(".out.unfinished", [(2, 0.0)], first=9)
    run("a -o out --first 1")
    assert (numbers("out"), sorted(os.listdir())) == ([1], ["a", "out"])
