"""`--replay` on real envs: it passes what they gave, finds what they did not, and owns up."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from support.damage import Counter, Graphs, falsify, play, reseal

import gymreplay as gr
from gymreplay.wrappers import AbsorbingState, FrameStack, Record, RecordVector


def recorded(folder, env, steps=30, capacity=None, **reset):
    buffer = gr.ReplayBuffer(capacity)
    play(Record(env, buffer), steps, **reset)
    buffer.save(folder)


@pytest.fixture
def replay(command, tmp_path):
    def check(status, *phrases):
        actual, output = command("verify", tmp_path, "--replay")
        assert actual == status, output
        for phrase in phrases:
            assert phrase in output
        return output

    return check


@pytest.fixture
def record(command, tmp_path):
    def run(config, *overrides):
        status, output = command("record", config, f"output={tmp_path}", *overrides)
        assert status == 0, output

    return run


@pytest.mark.parametrize("num_envs", [1, 3])
def test_cartpole_resumed(record, replay, num_envs):
    record("cartpole", "run.steps=101", f"env.num_envs={num_envs}")
    record("cartpole", "run.steps=200", f"env.num_envs={num_envs}", "--resume")
    replay(0, "matches in all 200 steps")


@pytest.mark.parametrize(
    ("column", "row", "change", "report"),
    [
        ("obs", 0, lambda obs: [*obs[:3], 7.0], "step 0, in obs: 1 of 4 values differ; at [3]"),
        ("obs", 5, lambda obs: [7.0, *obs[1:]], "step 4, in next_obs: 1 of 4"),
        ("action", 5, lambda action: 1 - action, "step 4, in next_obs"),
        ("action", 5, lambda _: 9, "step 4, in action: the env raised"),
        ("reward", 3, lambda _: 0.5, "step 2, in reward: the dataset has 0.5, the env gave 1.0"),
        ("terminated", 6, lambda _: True, "step 5, in terminated"),
        ("truncated", 6, lambda _: False, "step 5, in truncated"),
    ],
)
def test_a_wrong_value_is_found_at_its_step(replay, tmp_path, column, row, change, report):
    with gr.ReplayBuffer(None) as buffer:
        envs = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=6)
        envs = RecordVector(envs, buffer)
        envs.reset(seed=1)
        for step in range(30):
            envs.step(np.array([step % 2] * 2))
        buffer.save(tmp_path)
    falsify(tmp_path, 1, 2, row, column, change)
    replay(1, "is sound", f"differs at lane 1, episode 2, {report}")


def test_pong(record, replay, tmp_path):
    pytest.importorskip("ale_py")
    record("pong", "run.steps=41", "env.num_envs=2", "env.kwargs.max_episode_steps=12")
    replay(0, "ale_py", "matches in all 41 steps")
    falsify(tmp_path, 1, 1, 4, "obs", lambda frame: bytes([frame[0] ^ 1]) + frame[1:])
    replay(1, "lane 1, episode 1, step 3, in next_obs: 1 of 7,056 values differ; at [0, 0]")


@pytest.mark.gl
def test_walker_under_its_noise(record, replay):
    record("walker", "run.steps=5", "env.kwargs.max_episode_steps=3")
    replay(0, "matches in all 5 steps")


def test_wrappers_options_cuts_and_empty_episodes(replay, tmp_path):
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32([0]), np.float32([1]))
    env = gym.wrappers.NormalizeObservation(gym.wrappers.ClipReward(env, -np.inf, -1.0))
    env = gym.wrappers.DtypeObservation(env, np.float64)
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        env = Record(FrameStack(AbsorbingState(env), 3), buffer)
        play(env, 5, seed=3, options={"x_init": 0.1})
        env.reset()
        play(env, 4)
        play(env, 3, seed=8)
        env.close()
        # Another env takes over the lane.
        other = gym.wrappers.DtypeObservation(gym.make("Pendulum-v1", g=1.0), np.float64)
        other = gym.wrappers.RescaleAction(other, np.float32([0]), np.float32([1]))
        other = gym.wrappers.NormalizeObservation(other)
        other = gym.wrappers.DtypeObservation(other, np.float64)
        play(Record(FrameStack(AbsorbingState(other), 3), buffer), 6, seed=3)
    replay(0, "matches in all 18 steps")


def test_text_and_dict_observations(replay, tmp_path):
    pytest.importorskip("minigrid")
    recorded(tmp_path, gym.make("MiniGrid-Fetch-5x5-N2-v0"), seed=0)
    replay(0, "matches in all 30 steps")
    falsify(tmp_path, 0, 0, 1, "obs/mission", lambda _: "go home")
    replay(1, "step 0, in next_obs/mission: the dataset has 'go home'")


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_unlike_sub_envs_in_every_autoreset_mode(replay, tmp_path, mode):
    makers = [lambda n=n: gym.make("FrozenLake-v1", max_episode_steps=n) for n in (2, 5)]
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        envs = RecordVector(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), buffer)
        envs.reset(seed=0)
        for step in range(20):
            *_, terminated, truncated, _ = envs.step(np.array([step % 4, 1]))
            mask = np.array([False, step == 7])
            if mode is gym.vector.AutoresetMode.DISABLED:
                mask |= terminated | truncated
            if mask.any():
                envs.reset(options={"reset_mask": mask})
    replay(0, f"matches in all {len(buffer)} steps")


def test_steps_that_were_left_out_are_no_difference(replay, tmp_path):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        envs = RecordVector(gym.make_vec("CartPole-v1", 1, "sync", max_episode_steps=3), buffer)
        envs.reset(seed=0)
        for step in range(15):  # four episodes, with an autoreset between them
            envs.recording = not 3 <= step < 6
            envs.step(np.array([0]))
    replay(2, "6 steps cannot be replayed", "matches in the other 3 steps")


@pytest.mark.parametrize(
    ("make", "arguments", "reason"),
    [
        (Counter, {"seed": 0}, "support.damage:Counter was made by hand"),
        (Counter, {}, "support.damage:Counter was made by hand"),
        (lambda: gym.make("CartPole-v1"), {}, "never given a seed"),
        (lambda: gym.make("CartPole-v1"), {"seed": 0, "options": {"hook": print}}, "an object"),
        (
            lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 2),
            {"seed": 0},
            "TransformReward cannot be made again: an argument is a function",
        ),
    ],
)
def test_what_cannot_be_rebuilt_does_not_pass(replay, tmp_path, make, arguments, reason):
    recorded(tmp_path, make(), **arguments)
    assert "replay matches" not in replay(2, "30 steps cannot be replayed", reason)


def test_added_steps_do_not_pass(replay, tmp_path):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        env = play(Record(gym.make("CartPole-v1"), buffer), 4, seed=0)
        env.close()
        buffer.add(np.zeros(4, np.float32), 0, 1.0, np.ones(4, np.float32), False, False)
    replay(2, "1 step cannot be replayed", "add()", "matches in the other 4 steps")


def test_ales_vector_env_game_by_game(replay, tmp_path):
    gym.register_envs(pytest.importorskip("ale_py"))
    arguments = {"episodic_life": True, "autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        envs = RecordVector(gym.make_vec("ALE/Breakout-v5", 2, **arguments), buffer)
        envs.reset(seed=0)
        for step in range(80):
            envs.step(np.array([1, step % 4]))
        envs.close()
    assert buffer["terminated"].sum() >= 2
    replay(0, "ale_py.vector_env", f"matches in all {len(buffer)} steps")
    falsify(tmp_path, 1, 1, 3, "reward", lambda _: 0.5)
    replay(1, "lane 1, episode 1, step 2, in reward")


def test_a_native_vector_env_does_not_pass(replay, tmp_path):
    with gr.ReplayBuffer(None, path=tmp_path) as buffer:
        envs = RecordVector(gym.make_vec("CartPole-v1", 2, "vector_entry_point"), buffer)
        envs.reset(seed=0)
        envs.step(np.array([0, 1]))
    replay(2, "2 steps cannot be replayed: CartPoleVectorEnv steps its envs as one")


def test_a_save_whose_start_was_evicted_replays_from_its_next_seed(replay, tmp_path):
    buffer = gr.ReplayBuffer(9)
    env = Record(gym.make("Pendulum-v1"), buffer)
    play(env, 100, seed=0)
    play(env, 5, seed=1)
    buffer.save(tmp_path)
    replay(2, "4 steps cannot be replayed", "evicted", "matches in the other 5 steps")


def test_a_filtered_dataset_has_no_false_difference(command, tmp_path):
    with gr.ReplayBuffer(None, path=tmp_path / "all") as buffer:
        env = Record(gym.make("Pendulum-v1"), buffer)
        for steps, seed in ((5, 0), (2, None), (6, None), (7, 1)):
            play(env, steps, seed=seed)
    assert command("filter", tmp_path / "all", "-o", tmp_path / "long", "--min-length", 5)[0] == 0
    status, output = command("verify", tmp_path / "long", "--replay")
    assert status == 2
    assert "6 steps cannot be replayed" in output
    assert "matches in the other 12 steps" in output


def test_a_configs_own_wrapper_and_async_workers(record, replay, tmp_path_factory, monkeypatch):
    code = tmp_path_factory.mktemp("code")
    (code / "own_bonus.py").write_text(
        "import gymnasium\n"
        "class Bonus(gymnasium.RewardWrapper):\n"
        "    def __init__(self, env, size=1):\n"
        "        super().__init__(env)\n"
        "        self.reward = lambda reward: reward + size\n"
    )
    monkeypatch.syspath_prepend(code)
    wrappers = 'wrappers=[{"own_bonus:Bonus": {size: 4}}]'
    record("cartpole", "run.steps=50", "env.vectorization=async", wrappers)
    replay(0, "own_bonus", "matches in all 50 steps")


def test_a_wrapper_from_a_file(record, replay, tmp_path_factory, monkeypatch):
    code = tmp_path_factory.mktemp("code")
    (code / "own_file.py").write_text(
        "import gymnasium\n"
        "class Double(gymnasium.RewardWrapper):\n"
        "    def reward(self, reward):\n"
        "        return 2 * reward\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(code)
    record("cartpole", "run.steps=20", "wrappers=[own_file.py:Double]")
    for name in [name for name in sys.modules if name.startswith("own_file")]:
        del sys.modules[name]  # as in a new process
    replay(0, "own_file.py", "matches in all 20 steps")
    monkeypatch.chdir(code.parent)
    replay(2, "own_file.py is not in", "run this in the config's folder")


def test_only_a_replay_imports_and_it_says_so_first(command, replay, tmp_path, monkeypatch):
    recorded(tmp_path, gym.make("CartPole-v1"), seed=0)
    for name in ("own_world", "own_policy"):
        code = f"print('importing {name}')\nfrom gymnasium.envs.classic_control import *\n"
        (tmp_path / f"{name}.py").write_text(code)

    def point_at_them(document):
        document["provenance"]["config"] = {"policy": "own_policy:act"}
        [source] = document["provenance"]["sources"]
        source["entry_point"] = source["env_class"] = "own_world:CartPoleEnv"

    reseal(tmp_path / "dataset.json", point_at_them)
    replay(2, "needs the module own_world")
    monkeypatch.syspath_prepend(tmp_path)
    assert len(gr.load(tmp_path)) == len(gr.load([tmp_path], on_damage="skip")) == 30
    assert command("info", tmp_path)[0] == command("verify", tmp_path)[0] == 0
    assert "own_world" not in sys.modules

    output = replay(0, "matches in all 30 steps")
    del sys.modules["own_world"]
    notice = "imports and runs code from: gymnasium.wrappers.common, own_world\n"
    assert output.index(notice) < output.index("importing own_world")
    assert "own_policy" not in sys.modules


def test_graphs_in_an_env_that_is_not_registered(replay, tmp_path):
    spec = gym.envs.registration.EnvSpec("Graphs-v0", Graphs, disable_env_checker=True)
    recorded(tmp_path, gym.make(spec), steps=6, seed=0)
    replay(0, "support.damage", "matches in all 6 steps")
    falsify(tmp_path, 0, 0, 0, "resets", lambda calls: calls.replace("0", "1", 1))
    replay(1, "episode 0, step 0, in obs")
