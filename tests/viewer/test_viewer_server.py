"""What the server answers, and what it refuses."""

import base64
import collections
import re
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from support.viewer import OPENER, ask, fetch, record, served

import gymreplay as gr
from gymreplay._images import as_panels, is_picture
from gymreplay._viewer.catalog import Catalog
from gymreplay._viewer.histogram import Histogram
from gymreplay._viewer.server import listen
from gymreplay.wrappers import AbsorbingState, FrameStack, Quantize, Record, RecordVector


class Flicker(gym.Env):
    action_space = gym.spaces.Discrete(3)

    def __init__(self, shape=(3, 8, 9), high=255, dtype=np.uint8):
        self.observation_space = gym.spaces.Box(0, high, shape, dtype, seed=0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Episodes of 1 to 40 steps. Each step of the n-th pays n % 7, and every third terminates."""
    folder = tmp_path_factory.mktemp("small")
    with gr.ReplayBuffer(None, path=folder) as buffer:
        for n in range(40):
            steps = n + 1
            obs, actions, rewards = np.zeros((steps + 1, 2)), [n % 2] * steps, [n % 7] * steps
            buffer.add_episode(obs, actions, rewards, terminated=n % 3 == 0)
    return folder


def test_the_table_sorts_filters_and_pages(small):
    wanted = [n for n in range(40) if n % 3 and n + 1 >= 5 and (n + 1) * (n % 7) <= 150]
    wanted.sort(key=lambda n: -(n + 1) * (n % 7))
    query = {"sort": "return", "order": "desc", "ending": "truncated"}
    query |= {"min_length": 5, "max_return": 150}
    with served(small) as url:
        pages = [ask(url, "table", page=page, **query) for page in (0, 1)]
        overview = ask(url, "overview")
    assert [row["episode"] for page in pages for row in page["rows"]] == wanted
    assert overview["endings"] == {"terminated": 14, "truncated": 26, "cut": 0, "unfinished": 0}
    assert overview["returns"]["mean"] == [(n + 1) * (n % 7) for n in range(40)]
    action = overview["histograms"][1]
    assert (action["edges"], action["counts"]) == ([0, 1], [400, 420])


def test_many_episodes_are_drawn_as_means_of_runs(tmp_path):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        for n in range(1200):
            buffer.add([0.0], 0, float(n), [1.0], True, False)
    with served(tmp_path) as url:
        curve = ask(url, "overview")["returns"]
    assert curve["mean"] == [first + 2.5 for first in range(0, 1200, 6)]
    assert (curve["low"][1], curve["high"][1]) == (6, 11)


def test_only_the_page_is_served_and_only_under_known_names(small):
    with served(small, ["lab-box"]) as url:
        for host in ("localhost:1", "127.0.0.1", "[::1]:80", "LAB-BOX:8750"):
            assert fetch(url, Host=host)[0] == 200
        for host in ("example.com", "localhost.example.com", "example.com@localhost", "[", ""):
            assert fetch(f"{url}api/overview", Host=host)[0] == 400
        for path in ("dataset.json", "../server.py", "%2e%2e/server.py", "static/main.js", "/etc"):
            assert fetch(url + path)[0] == 404
        for question, query in [
            ("episode", {"episode": "../0"}),
            ("episode", {"episode": "40"}),
            ("steps", {"episode": "0", "start": "2"}),
            ("steps", {"episode": "0", "start": "-1"}),
            ("table", {"sort": "flags"}),
            ("table", {"min_return": "nan"}),
        ]:
            assert "error" in ask(url, question, expect=400, **query)


def test_a_browser_may_keep_the_scripts_until_they_change(small):
    with served(small) as url:
        with OPENER.open(f"{url}plotly.js") as response:
            known = {"If-None-Match": response.headers["ETag"]}
        assert fetch(f"{url}plotly.js", **known) == (304, b"")
        assert fetch(f"{url}main.js", **known)[0] == 200


def test_the_first_step_names_its_seed_and_knows_a_grid_of_codes(tmp_path):
    record(Flicker((7, 7, 3), high=9), tmp_path, [2, 2])
    with served(tmp_path) as url:
        answer = ask(url, "steps", episode=1)
    assert dict(answer["values"])["reset with"] == ["seed=1", None, None]
    assert answer["pictures"][0]["is_codes"]


def test_a_link_out_of_the_dataset_is_not_followed(tmp_path):
    record(gym.make("CartPole-v1"), tmp_path / "data", [5])
    (tmp_path / "data/part-0000").rename(tmp_path / "elsewhere")
    (tmp_path / "data/part-0000").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(gr.DatasetError, match="leads out of the dataset"):
        Catalog(tmp_path / "data")


def test_an_episode_is_read_without_the_files_of_others(tmp_path):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        for n in range(2):
            buffer.add_episode([[n], [n + 0.5]], [0], [1.0], terminated=True)
            buffer.flush()
    with served(tmp_path) as url:
        first = min(tmp_path.glob("part-0000/*.parquet"))
        first.write_bytes(b"")
        assert dict(ask(url, "steps", episode=1)["values"])["obs"] == ["[1.0]", "[1.5]"]
        assert first.name in ask(url, "steps", expect=503, episode=0)["error"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: FrameStack(Flicker(), 3, axis="channels", padding="zero"),
        lambda: FrameStack(FrameStack(Flicker((8, 9)), 2), 3, axis="last"),
        lambda: FrameStack(Quantize(Flicker((20, 20), 1, np.float32)), 2),
        lambda: FrameStack(AbsorbingState(Flicker((4,), 1, np.float32)), 4),
    ],
)
def test_seen_values_are_those_that_the_wrappers_showed(make, tmp_path):
    log = record(make(), tmp_path, [3, 12])
    episode = Catalog(tmp_path).open(1)
    [leaf] = episode.layout.obs.leaves
    assert episode.found
    for places in (range(13), range(1, 3), range(9, 13)):
        expected = log[1]["obs"][places.start : places.stop]
        np.testing.assert_array_equal(episode.seen(leaf, places), expected)


def test_a_partly_evicted_episode_starts_at_its_oldest_step_with_a_whole_stack(tmp_path):
    buffer = gr.ReplayBuffer(5)
    env = Record(FrameStack(Flicker((8, 9)), 3, axis="last"), buffer)
    seen = [env.reset()[0], *(env.step(0)[0] for _ in range(20))]
    buffer.save(tmp_path)
    with served(tmp_path) as url:
        episode = ask(url, "episode", episode=0)
        [picture] = ask(url, "steps", episode=0, seen=1)["pictures"]
    assert (episode["starts"], episode["places"], episode["partial"]) == ([[0, 15]], 6, True)
    panels = np.frombuffer(base64.b64decode(picture["bytes"]), np.uint8).reshape(6, 3, 8, 9)
    np.testing.assert_array_equal(panels, np.moveaxis(seen[15:], -1, 1))


def test_episodes_are_numbered_as_a_loaded_buffer_numbers_them(tmp_path):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        envs = RecordVector(gym.make_vec("CartPole-v1", 3, "sync"), buffer)
        envs.action_space.seed(0)
        catalog = None
        for turn in range(400):  # So many flushes that small segments are merged meanwhile.
            if turn % 150 == 0:
                envs.reset(seed=turn)
            envs.step(envs.action_space.sample())
            if turn % 10 == 9:
                buffer.flush()
                catalog = Catalog(tmp_path, catalog)
        loaded = gr.load(tmp_path)
        assert len(catalog.episodes) == loaded.stats.episodes
        assert catalog.histograms()["reward"].counts.tolist() == [len(loaded)]
        for number in range(len(catalog.episodes)):
            episode = catalog.open(number)
            shown = episode.read(range(len(episode)), episode.layout.obs.leaves).records["obs"]
            np.testing.assert_array_equal(shown, loaded.episode(number)["obs"])


def test_a_long_episode_keeps_its_spikes_and_gaps_keep_their_steps(tmp_path):
    rewards = np.zeros(30_000)
    rewards[[12_345, 20_001]] = 9, -9
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        buffer.add_episode(np.zeros((30_001, 1)), [0] * 30_000, rewards, terminated=True)
        buffer.add([1.0], 0, 3.0, [2.0], False, False, step=10)
        buffer.add([5.0], 0, np.inf, [6.0], True, False, step=20)
    with served(tmp_path) as url:
        long, gapped = (ask(url, "episode", episode=n) for n in (0, 1))
    [line] = long["plots"][0]["lines"]
    assert len(line["x"]) < 5000
    assert {x: y for x, y in zip(line["x"], line["y"], strict=True) if y} == {12_345: 9, 20_001: -9}
    assert gapped["starts"] == [[0, 10], [2, 20]]
    assert gapped["plots"][0]["lines"][0]["y"] == [3, None, None, None]
    assert gapped["return"] == "inf"


def test_histograms_count_exactly_however_the_values_arrive():
    values = np.random.default_rng(0).normal(size=3000) * np.repeat([0.01, 1, 300], 1000)
    histogram = Histogram()
    for piece in np.split(np.append(values, [np.nan, -np.inf]), [3, 40, 1000, 2500]):
        histogram = histogram.plus(piece)
    bars = collections.Counter(value // histogram.width * histogram.width for value in values)
    assert dict(zip(histogram.edges, histogram.counts, strict=True)) == bars
    assert (histogram.not_finite, len(bars) <= 50) == (2, True)


@pytest.mark.parametrize(
    ("axes", "panels", "colours"),
    [
        ("hw", 1, 1),
        ("hwc", 1, 3),
        ("chw", 1, 3),
        ("khw", 4, 1),
        ("hwk", 4, 1),
        ("khwc", 4, 3),
        ("kchw", 4, 3),
        ("hwck", 4, 3),
        ("chwk", 4, 3),
    ],
)
def test_pictures_are_found_in_any_usual_layout(axes, panels, colours):
    expected = np.random.default_rng(0).integers(256, size=(2, panels, 20, 24, colours), dtype="u1")
    given = np.einsum(f"nkhwc->n{axes}", expected)
    assert is_picture(given.shape[1:], given.dtype)
    np.testing.assert_array_equal(as_panels(given, gym.spaces.Box(0, 255, (1,), "u1")), expected)
    floats = gym.spaces.Box(0, 1, given.shape[1:])
    np.testing.assert_array_equal(as_panels(np.float32(given / 255), floats), expected)


def test_states_are_no_pictures():
    assert not any(is_picture(shape, "f4") for shape in [(), (128,), (4, 17), (8, 376), (0, 99)])


def test_the_command_listens_on_loopback_until_ctrl_c(small):
    command = [sys.executable, "-m", "gymreplay", "view", str(small), "--no-browser"]
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
            assert ask(url, "overview")["steps"] == 820
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def test_a_port_that_is_taken_is_named():
    with listen("127.0.0.1", 0) as taken, pytest.raises(gr.InvalidInput, match="another --port"):
        listen("127.0.0.1", taken.getsockname()[1])
