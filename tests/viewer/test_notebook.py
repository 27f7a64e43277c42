import base64
import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import gymreplay as gr


class Card(HTMLParser):
    def __init__(self, buffer):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        self.feed(buffer._repr_html_())
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = dict(attributes)["src"].removeprefix("data:image/png;base64,")
            self.images.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))))

    def handle_data(self, data):
        self.texts.append(data)


def filled(obs, steps=10, capacity=1000, **options):
    buffer = gr.ReplayBuffer(capacity, seed=0, **options)
    buffer.add_episode(obs, np.arange(steps) + 100, np.full(steps, 0.5), terminated=True)
    return buffer


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_the_repr_is_one_line_without_default_arguments():
    line = repr(filled(np.arange(11.0), view=gr.Sequences(5, burn_in=2)))
    assert line.startswith("<ReplayBuffer 10 of 1,000 steps, 1 episode, mean return 5, ")
    assert line.endswith("B, Sequences(length=5, burn_in=2)>")
    assert repr(gr.ReplayBuffer(None)).startswith("<ReplayBuffer 0 steps, 0 episodes, ")


def test_a_grid_of_codes_is_visible():
    obs = np.zeros((11, 7, 7), np.uint8)
    obs[:, 0, :2] = 1, 5
    assert np.unique(Card(filled(obs)).images).tolist() == [0, 51, 255]


def test_an_empty_buffer_says_how_to_fill_it():
    assert "Empty. Wrap an env in Record" in Card(gr.ReplayBuffer(10)).text


def test_vectors_are_shown_as_steps():
    text = Card(filled(np.arange(22.0).reshape(11, 2))).text
    assert "10 steps of 1,000 1 episodes 5 mean return" in text
    assert "step obs action reward 0 [0, 1] 100 0.5 " in text
    assert text.endswith(" 9 [18, 19] 109 0.5")


@pytest.mark.parametrize("storage", ["ram", "device", "disk"])
def test_frames_are_the_stored_ones(storage):
    frames = noise(11, 3, 32, 40)
    card = Card(filled({"camera": frames, "speed": np.arange(11.0)}, storage=storage))
    assert np.array_equal(card.images, frames[::2].transpose(0, 2, 3, 1))
    assert card.text.endswith("step 0 step 2 step 4 step 6 step 8 step 10")


def test_evicted_frames_are_not_shown():
    frames = noise(11, 32, 32, 3)
    assert np.array_equal(Card(filled(frames, capacity=5)).images, frames[5:])


def test_no_step_is_shown_across_a_gap():
    buffer = gr.ReplayBuffer(None)
    buffer.add(10, 1, 0.5, 11, False, False)
    buffer.add(17, 2, 0.25, 18, False, False, step=7)
    assert Card(buffer).text.endswith("step obs action reward 0 10 1 0.5 7 17 2 0.25")


def test_text_stays_text():
    card = Card(filled({"<script>": ["<i>$1 & $2</i>\ud800"] * 11}))
    assert card.tags <= {"div", "b", "span", "table", "tr", "th", "td"}
    assert "obs/<script>" in card.texts
    assert "<i>$1 & $2</i>\\ud800" in "".join(card.texts)


def test_looking_changes_no_batch():
    seen, unseen = (filled(noise(11, 32, 32, 3), priority=gr.Prioritized()) for _ in range(2))
    Card(seen)
    assert seen.stats == unseen.stats
    assert seen.sample(64).key.tolist() == unseen.sample(64).key.tolist()


def test_looking_does_not_import_torch():
    code = """
import sys, numpy as np, gymreplay as gr
buffer = gr.ReplayBuffer(10)
buffer.add_episode(np.zeros((2, 8, 8), np.uint8), [0], [0], terminated=True)
assert "<img" in buffer._repr_html_() and repr(buffer) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
