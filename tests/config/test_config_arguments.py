"""Arguments that a config passes on are read as its own settings are."""

from pathlib import Path

import pytest

import gymreplay as gr
from gymreplay._cli import app

PROBE = """\
from __future__ import annotations
from collections.abc import Sequence

def probe(env: OnlyForTypeCheckers, count: int = 0, on: bool = True, shape: tuple[int, ...] = (),
          rates: Sequence[float] = (), limits: dict[str, int] | None = None, name: str = "",
          bare=True, scale=1.0, free=None):
    env.unwrapped.given = locals()
    return env
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)  # which also undoes what configs add to the path
    Path("probe.py").write_text(PROBE)

    def build(text, *overrides):
        Path("my.yaml").write_text(text)
        return gr.from_config("my.yaml", *overrides)

    return build


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("count", "1.5k", 1500),
        ("count", f"'{'123456789' * 4}'", 123456789123456789123456789123456789),
        ("on", "'False'", False),
        ("shape", "['64', 1k]", (64, 1000)),
        ("rates", "['1e-3', 2, -inf]", [0.001, 2.0, float("-inf")]),
        ("limits", "{a: 1M}", {"a": 1_000_000}),
        ("name", "'12'", "12"),
        ("bare", "'no'", False),
        ("scale", "'0.5'", 0.5),
        ("free", "4K", "4K"),
        ("free", "1e30", 1e30),
    ],
)
def test_a_wrappers_arguments(build, name, written, meant):
    env, _ = build(f"env: CartPole-v1\nwrappers:\n- probe.py:probe: {{{name}: {written}}}")
    assert repr(env.unwrapped.given[name]) == repr(meant)


def test_a_path_in_the_home_folder(build, tmp_path):
    env, _ = build("env: CartPole-v1\nwrappers:\n- probe.py:probe: {name: ~/my clips, free: ~a}")
    given = env.unwrapped.given
    assert (given["name"], given["free"]) == (f"{tmp_path}/my clips", "~a")


def test_an_envs_own_arguments(build):
    env, _ = build("env: {id: Pendulum-v1, kwargs: {g: '1.5', max_episode_steps: 1k}}")
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (1.5, 1000)
    env, _ = build("env: {id: CartPole-v1, kwargs: {sutton_barto_reward: 'false'}}")
    env.reset()
    assert env.step(0)[1] == 1  # Sutton and Barto's reward is 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wrappers:\n  - probe.py:probe: {on: flase}", "probe.on must be true or false"),
        ("wrappers:\n  - probe.py:probe: 1,000", "probe.count must be a whole number"),
        ("buffer:\n  priority: {alpha: '0,6'}", "priority.alpha must be a number, not '0,6'"),
    ],
)
def test_text_is_not_passed_for_a_number_or_a_flag(build, text, message):
    with pytest.raises(gr.ConfigError, match=f"my.yaml:3: .*{message}"):
        build("env: CartPole-v1\n" + text)


def test_a_recording_from_a_file_as_windows_saves_it(build, tmp_path):
    folder = tmp_path / "mes expériences"
    folder.mkdir()
    (folder / "à gauche.py").write_text("def act(obs):\n    return 0\n")
    text = """\
x-priority: &priority {alpha: "0.5", normalize: BUFFER}
env:\tCartPole-v1
record:
wrappers:
  - FrameStack: {size: "2", axis: Last}
buffer:
  device: CPU
  dtype: Float64
  capacity: 1k
  priority: {<<: *priority, beta: 5e-1}
  transforms: [clip_reward: {low: "0", high: "2.5e-1"}]
policy: ~/mes expériences/à gauche.py:act
run: {steps: "2e1"}
output: ~/données/run 1
"""
    (folder / "été.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    app(["record", "~/mes expériences/été.yaml"], standalone_mode=False)

    assert not Path("~").exists()
    batch = gr.load(tmp_path / "données" / "run 1").sample(8)
    assert batch.obs.shape == (8, 4, 2)
    assert (batch.action.tolist(), batch.reward.tolist()) == ([0] * 8, [0.25] * 8)
