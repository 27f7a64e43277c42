"""`preset: envpool`, on the real EnvPool."""

import re
from pathlib import Path

import envpool
import numpy as np
import pytest
import yaml
from support.loop_log import assert_replays, everything, play_vector

import gymreplay as gr
from gymreplay._datasets.reader import Dataset
from gymreplay._runs.replay.verify import Replay

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")  # Of EnvPool's own spaces.

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pool(name="CartPole-v1", num_envs=3, **kwargs):
    return {"env": {"id": name, "preset": "envpool", "num_envs": num_envs, "kwargs": kwargs}}


def first_observations(seed):
    return envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=seed).reset()[0]


@pytest.fixture
def record(command):
    def run(config, *arguments):
        Path("run.yaml").write_text(yaml.safe_dump(config))
        status, printed = command("record", "run.yaml", "output=out", *arguments)
        assert not status, printed
        return everything(gr.load("out"))

    return run


@pytest.mark.parametrize("num_envs", [1, 3])
def test_from_config_gives_a_gymnasium_vector_env(num_envs):
    env, buffer = gr.from_config(
        pool(num_envs=num_envs, max_episode_steps="12"), "buffer.dtype=null"
    )
    log = play_vector(env, 40)
    assert_replays(buffer, log)
    assert everything(buffer).step.max() == 11


def test_seeds_are_envpools_own():
    env, _ = gr.from_config(pool(), "run.seed=7")
    assert np.array_equal(env.reset()[0], first_observations(7))
    for seed in (7, 7, 20):
        assert np.array_equal(env.reset(seed=seed)[0], first_observations(seed))
    assert np.array_equal(env.reset(seed=2**40 + 5)[0], first_observations(5))


def test_a_partial_reset_cuts_only_its_envs_and_takes_no_seed():
    env, buffer = gr.from_config(pool())
    env.reset()
    env.step([0, 0, 0])
    options = {"reset_mask": np.array([False, True, False])}
    rows, _ = env.reset(options=options)
    env.step([0, 0, 0])
    batch = everything(buffer)
    assert batch.step.tolist() == [0, 1, 0, 0, 0, 1]
    assert np.array_equal(batch.obs[3:4], rows)
    with pytest.raises(gr.InvalidInput, match="seeds all its envs together"):
        env.reset(seed=1, options=options)


@pytest.mark.parametrize(
    "config", [pool(), pool("CartpoleBalance-v1", max_episode_steps=9), pool("Pong-v5", 2)], ids=str
)
def test_a_recording_is_exact_and_replays(record, config):
    assert len(record(config, "run.steps=100", "run.seed=3").reward) == 100
    outcome = Replay(Dataset("out")).run()
    assert (outcome.matched, outcome.difference) == (100, None)


def test_a_resumed_run_plays_new_episodes(record):
    record(pool(), "run.episodes=3")
    batch = record(pool(), "run.episodes=6", "--resume")
    assert len(np.unique(batch.obs[batch.step == 0], axis=0)) == 6
    assert Replay(Dataset("out")).run().matched == len(batch.obs)


def test_workers_play_different_episodes(record):
    batch = record(pool(num_envs=2), "run.episodes=4", "run.workers=2")
    assert len(np.unique(batch.obs[batch.step == 0], axis=0)) == 4


def test_a_replay_says_why_it_skips_episodic_life(record):
    assert (
        record(pool("Breakout-v5", 1, episodic_life=True), "run.episodes=2").terminated.sum() == 2
    )
    outcome = Replay(Dataset("out")).run()
    [reason] = outcome.unchecked
    assert "with episodic_life" in reason
    assert (outcome.matched, outcome.difference) == (0, None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (pool("ALE/Pong-v5"), "env.id is not one of EnvPool's ids; did you mean Pong-v5"),
        (pool("Pong-v5", stak_num=2), "env.kwargs.stak_num .* did you mean stack_num"),
        (pool("Pong-v5", episodic_life="maybe"), "episodic_life must be true or false"),
        (pool(max_episode_steps=1.5), "max_episode_steps must be a whole number"),
    ],
)
def test_mistakes_name_their_setting(config, message):
    with pytest.raises(gr.ConfigError, match=message):
        gr.from_config(config)


@pytest.mark.parametrize(("name", "is_atari"), [("CartPole-v1", False), ("Breakout-v5", True)])
def test_init_writes_a_config_for_a_pool(command, name, is_atari):
    status, printed = command("init", name, "env.preset=envpool", "-o", "pool.yaml")
    assert not status, printed
    config = gr.read_config("pool.yaml")
    assert config["env"] | pool(name, 4)["env"] == config["env"]
    assert config["buffer"]["capacity"] == 1_000_000
    assert ("# episodic_life: true" in Path("pool.yaml").read_text()) == is_atari


def test_the_manuals_configs_are_built():
    pages = "".join(page.read_text() for page in sorted(DOCS.glob("*.md")))
    blocks = [
        each for each in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL) if "envpool" in each
    ]
    assert blocks
    for block in blocks:
        env, _ = gr.from_config(yaml.safe_load(block), "output=null")
        assert env.reset()[0].shape == env.observation_space.shape
