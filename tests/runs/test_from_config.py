"""gr.from_config builds what the config says, and blames the right line when it cannot."""

import gymnasium as gym
import pytest
import torch
from support.run_envs import COUNTER

import gymreplay as gr
from gymreplay.wrappers import Record, RecordVector


def test_wrappers_view_and_transforms_are_all_wired_up():
    env, buffer = gr.from_config(
        {
            "env": COUNTER,
            "wrappers": [
                {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": "3"}},
                {"FrameStack": {"size": "2", "padding": "Zero"}},
            ],
            "record": {"info_keys": "t"},
            "buffer": {
                "n_step": 2,
                "gamma": 0.5,
                "dtype": "float64",
                "transforms": [{"clip_reward": {"low": 0, "high": 0.5}}],
            },
        }
    )
    assert isinstance(env, Record)
    env.reset(seed=10)
    for _ in range(3):
        env.step(0)

    [batch] = buffer.batches(8, shuffle=False)
    assert batch.obs[..., 0].tolist() == [[0, 100], [100, 101], [101, 102]]
    assert batch.reward.tolist() == [0.75, 0.75, 0.5]
    assert batch.reward.dtype == torch.float64
    assert batch.truncated.tolist() == [False, True, True]
    assert batch.extras["t"].tolist() == [1, 2, 3]


def test_a_shipped_config_with_overrides_streams_to_its_output(tmp_path):
    env, buffer = gr.from_config("cartpole", "env.num_envs=3", f"output={tmp_path / 'run'}")
    assert isinstance(env, RecordVector)
    env.reset(seed=0)
    env.step(env.action_space.sample())
    env.close()
    buffer.close()
    assert len(gr.load(tmp_path / "run")) == 3


def test_a_wrapper_in_a_file_beside_the_config(tmp_path):
    (tmp_path / "wrappers.py").write_text(
        "import gymnasium as gym\n"
        "def scaled(env, by):\n"
        "    return gym.wrappers.TransformReward(env, lambda reward: by * reward)\n"
    )
    (tmp_path / "run.yaml").write_text("env: CartPole-v1\nwrappers:\n- wrappers.py:scaled: 1e-1\n")
    env, buffer = gr.from_config(tmp_path / "run.yaml")
    env.reset()
    env.step(0)
    assert buffer["reward"].tolist() == [0.1]


def test_a_refusal_without_words_is_quoted(tmp_path):
    (tmp_path / "picky.py").write_text("def wrap(env, size):\n    assert size > 0\n")
    (tmp_path / "run.yaml").write_text("env: CartPole-v1\nwrappers:\n- picky.py:wrap: 0\n")
    with pytest.raises(gr.ConfigError, match=r"run.yaml:3: .*picky.py:2, `assert size > 0`"):
        gr.from_config(tmp_path / "run.yaml")


def test_ids_of_installed_packages_need_no_import():
    env, _ = gr.from_config({"env": "MiniGrid-Empty-5x5-v0"})
    assert isinstance(env.observation_space["image"], gym.spaces.Box)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("wrappers: [frame_stak]", "wrappers.0.frame_stak .* did you mean frame_stack"),
        ("wrappers: [time_limit]", "did you mean gymnasium.wrappers:TimeLimit"),
        ("wrappers: [gymnasium.wrappers.ClipAction]", "mean gymnasium.wrappers:ClipAction"),
        ("wrappers: ['gymnasium.wrappers:TransformReward': abs]", "func is a function"),
        ("output: $SCRATCH/run", r"has \$SCRATCH, but a config has no variables"),
        ("output: runs/${env.id}", r"has \${env.id}, but"),
        ("wrappers: [record]", "added for you"),
        ("wrappers: [frame_stack: {sise: 4}]", "frame_stack.sise .* did you mean size"),
        ("wrappers: [frame_stack: {size: 0}]", "wrappers.0.frame_stack: .*size"),
        ("wrappers: [bit_depth]", "wrappers.0.bit_depth: .*uint8"),
        ("wrappers: ['no_such_module:Wrapper']", "needs the module no_such_module"),
        ("wrappers: ['absent.py:Wrapper']", "absent.py, which is not beside the config"),
        ("wrappers: ['gymnasium.wrappers:TimeLimt']", "did you mean TimeLimit"),
        ("wrappers: ['gymnasium.wrappers:TimeLimit']", "max_episode_steps"),
        ("buffer: {transforms: [scal]}", "buffer.transforms.0.scal .* did you mean scale"),
        ("buffer: {transforms: [scale]}", "buffer: .*uint8"),
        ("buffer: {n_step: 0}", "buffer: .*n_step"),
        ("buffer: {device: 'cuda:99'}", "buffer: .*cuda:99"),
        ("buffer: {dtype: float33}", "buffer: .*float33"),
    ],
)
def test_mistakes_that_show_only_when_building(tmp_path, line, message):
    (tmp_path / "run.yaml").write_text(f"env: CartPole-v1\n{line}\n")
    with pytest.raises(gr.ConfigError, match=f"run.yaml:2: .*{message}"):
        gr.from_config(tmp_path / "run.yaml")


def test_a_refused_argument_is_blamed_where_it_was_written(tmp_path):
    (tmp_path / "run.yaml").write_text("env: CartPole-v1\nbuffer:\n  n_step: 2\n  gamma: 7\n")
    with pytest.raises(gr.ConfigError, match="run.yaml:4: buffer: gamma must be"):
        gr.from_config(tmp_path / "run.yaml")
    with pytest.raises(gr.ConfigError, match="override: buffer: n_step must be"):
        gr.from_config(tmp_path / "run.yaml", "buffer.gamma=1", "buffer.n_step=0")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "CartPol-v1"}, "CartPole"),
        ({"id": "maze.py:Maze-v0"}, "not a file; write maze:Maze-v0"),
        ({"id": "CartPole-v1", "max_episode_steps": 5}, "arguments go under kwargs"),
        ({"id": "CartPole-v1", "kwargs": {"gravty": 1}}, "gravty"),
        ({"id": "CartPole-v1", "preset": "Atari"}, "not an Atari game"),
        ({"id": "ALE/Pong-v5", "preset": "atari", "kwargs": {"num_envs": 2}}, "env.num_envs"),
        ({"id": "dm_control/walker-walk-v0"}, "preset: dmc"),
    ],
)
def test_envs_that_cannot_be_made(env, message):
    with pytest.raises(gr.ConfigError, match=message):
        gr.from_config({"env": env})
