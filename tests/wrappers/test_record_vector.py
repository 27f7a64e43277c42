from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector
from support.loop_log import assert_replays, everything, play_vector, stored_resets
from support.wrapper_envs import IMAGE, Counter, Noise, pairs

import gymreplay as gr
from gymreplay._buffer.core import core_of
from gymreplay._config.config import load_config
from gymreplay._runs.loop import Tally
from gymreplay._runs.recording import open_recording
from gymreplay._runs.resuming import recorded_in
from gymreplay.wrappers import BitDepth, FrameStack, RecordVector

MODES = ["NextStep", "SameStep", "Disabled"]
KINDS = [SyncVectorEnv, AsyncVectorEnv]
NOTHING = np.zeros(2, int)


@pytest.fixture
def record():
    opened = []

    def build(envs, **arguments):
        opened.append(envs)
        buffer = gr.ReplayBuffer(5000, dtype=None)
        return RecordVector(envs, buffer, **arguments), buffer

    yield build
    for envs in opened:
        envs.close()


def counters(kind=SyncVectorEnv, mode="NextStep", *, reuse=False, info=None, **arguments):
    """Episodes of 2 and of 3 steps; the second env's values are 1000 higher."""
    factories = [
        partial(Counter, (2,), reuse=reuse, info=info),
        partial(Counter, (3,), reuse=reuse, info=info, offset=1000),
    ]
    return kind(factories, autoreset_mode=mode, **arguments)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_steps_in_every_mode(record, kind, mode, reuse):
    envs, buffer = record(counters(kind, mode, reuse=reuse, copy=not reuse))
    play_vector(envs, 5 if mode == "NextStep" else 4, mode)
    assert pairs(buffer) == [
        *("100>101", "101>102", "200>201", "201>202"),
        *("1100>1101", "1101>1102", "1102>1103", "1200>1201"),
    ]
    assert np.flatnonzero(everything(buffer).terminated).tolist() == [1, 3, 6]


def some_info(value):
    info = {"at": value}
    if value % 100 == 2:
        info |= {"word": f"w{value}", "nested": {"x": value / 2, "y": "s"}, "flag": np.bool_(False)}
    return info


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_infos_stay_with_their_steps(record, mode, as_list):
    inner = counters(mode=mode, info=some_info)
    keys = ["word", "nested", "nested/x", "flag"]
    inner = vector.DictInfoToList(inner) if as_list else inner
    envs, buffer = record(inner, info_keys=keys, obs_info_keys=["at"])
    envs.reset()
    for _ in range(5):
        _, _, ended, _, _ = envs.step(NOTHING)
        if mode == "Disabled" and ended.any():
            envs.reset(options={"reset_mask": ended})
    batch = everything(buffer)
    reached = batch.next_obs[:, 0].astype(int)
    has = reached % 100 == 2
    assert has.sum() >= 3
    assert batch.extras["at"].tolist() == batch.obs[:, 0].tolist()
    assert batch.next_extras["at"].tolist() == reached.tolist()
    for key in keys:
        assert batch.present[key].tolist() == has.tolist()
    assert batch.extras["flag"].dtype == bool
    for index in np.flatnonzero(has):
        assert batch.extras["word"][index] == f"w{reached[index]}"
        assert batch.extras["nested"][index] == {"x": reached[index] / 2, "y": "s"}
        assert batch.extras["nested/x"][index] == reached[index] / 2


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("outside", [False, True])
def test_episode_statistics_land_on_last_steps(record, mode, outside):
    if outside:
        inner = vector.RecordEpisodeStatistics(counters(mode=mode))
    else:
        factories = [
            lambda n=n: gym.wrappers.RecordEpisodeStatistics(Counter((n,))) for n in (2, 3)
        ]
        inner = SyncVectorEnv(factories, autoreset_mode=mode)
    envs, buffer = record(inner, info_keys=["episode/r"])
    play_vector(envs, 5, mode)
    batch = everything(buffer)
    assert batch.present["episode/r"].tolist() == batch.terminated.tolist()
    assert batch.extras["episode/r"][batch.terminated].tolist() == [2, 2, 3]


def test_annotations_on_an_autoreset_are_dropped(record):
    envs, buffer = record(counters())
    envs.reset()
    for step in range(4):
        envs.annotate(value=np.array([step, 10 + step]))
        envs.step(NOTHING)
    for bad in (np.zeros(3), 1.0):
        with pytest.raises(gr.InvalidInput, match="value"):
            envs.annotate(value=bad)
    assert everything(buffer).extras["value"].tolist() == [0, 1, 3, 10, 11, 12]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_partial_reset_cuts_only_its_envs(record, kind, mode):
    envs, buffer = record(counters(kind, mode))
    envs.reset()
    envs.step(NOTHING)
    options = {"reset_mask": np.array([True, False])}
    envs.reset(options=options)
    envs.step(NOTHING)
    assert "reset_mask" in options
    assert pairs(buffer) == ["100>101", "200>201", "1100>1101", "1101>1102"]
    assert everything(buffer).truncated.tolist() == [True, False, False, False]


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_reset_by_hand_just_after_an_end(record, shared_memory):
    envs, buffer = record(counters(AsyncVectorEnv, shared_memory=shared_memory))
    play_vector(envs, 2)
    envs.reset()
    shown = [int(envs.step(NOTHING)[0][0, 0]) for _ in range(2)]
    # Gymnasium resets the first env once more where there is no shared memory.
    later = {(201, 202): ["200>201", "201>202"], (300, 301): ["300>301"]}[tuple(shown)]
    second = ["1100>1101", "1101>1102", "1200>1201", "1201>1202"]
    assert pairs(buffer) == ["100>101", "101>102", *later, *second]


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_needs_open_episodes(record, kind):
    envs, buffer = record(counters(kind, "Disabled"))
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(NOTHING)
    envs.reset()
    envs.step(NOTHING)
    envs.step(NOTHING)
    with pytest.raises(gym.error.ResetNeeded, match=r"envs \[0\]"):
        envs.step(NOTHING)
    assert len(buffer) == 4


def test_bad_calls_change_nothing(record):
    envs, buffer = record(counters())
    envs.reset()
    envs.step(NOTHING)
    with pytest.raises(gr.InvalidInput, match="action"):
        envs.step(np.zeros(3, int))
    with pytest.raises(gr.InvalidInput, match="reset_mask"):
        envs.reset(options={"reset_mask": [True, False]})
    with pytest.raises(gr.InvalidInput, match="seeds"):
        envs.reset(seed=[1, 2, 3])
    with pytest.raises(gr.InvalidInput, match="recording"):
        envs.recording = [True]
    envs.step(NOTHING)
    assert pairs(buffer) == ["100>101", "101>102", "1100>1101", "1101>1102"]


def test_an_exception_midway_through_a_step_leaves_out_the_running_episodes(record):
    inner = counters(mode="SameStep")
    envs, buffer = record(inner)
    play_vector(envs, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inner.envs[1], "make_info", lambda value: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            envs.step(NOTHING)  # The first env restarts unseen.
    with pytest.warns(UserWarning, match="resumes with the next episode"):
        envs.step(NOTHING)
    envs.step(NOTHING)
    envs.step(NOTHING)
    assert pairs(buffer) == ["100>101", "300>301", "1100>1101", "1200>1201", "1201>1202"]


def test_recording_stops_and_resumes_at_the_next_episode(record):
    envs, buffer = record(counters(mode="SameStep"))
    play_vector(envs, 1, "SameStep")
    envs.recording[1] = False
    envs.step(NOTHING)
    envs.recording = True
    envs.step(NOTHING)
    envs.step(NOTHING)
    assert pairs(buffer)[4:] == ["1100>1101", "1200>1201"]
    assert everything(buffer).truncated[4]


def test_native_cartpole_resets_everything_whatever_the_mask(record):
    envs, buffer = record(gym.make_vec("CartPole-v1", 2))
    play_vector(envs, 1)
    obs, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(NOTHING)
    batch = everything(buffer)
    np.testing.assert_array_equal(batch.obs[[1, 3]], obs)
    assert batch.truncated.tolist() == [True, False, True, False]


def test_a_vector_env_must_declare_its_mode():
    class Silent(gym.vector.VectorEnv):
        num_envs = 2

    with pytest.raises(gr.InvalidInput, match="Silent does not say how it resets"):
        RecordVector(Silent(), gr.ReplayBuffer(10))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_wrappers_are_found_inside_sub_envs(record, kind, mode):
    def make(length):
        stacked = FrameStack(BitDepth(Noise(IMAGE, length), 3), 3, axis="channels")
        return gym.wrappers.TransformReward(stacked, lambda reward: reward)

    envs, buffer = record(kind([partial(make, 2), partial(make, 5)], autoreset_mode=mode))
    log = play_vector(envs, 12, mode)
    assert core_of(buffer).schema.found == (gr.Dequantize(3), gr.Stack(3, axis="channels"))
    assert_replays(buffer, log, lambda obs: np.floor((obs + 0.5) * 8))


@pytest.mark.parametrize("mode", MODES)
def test_nested_observations_in_every_mode(record, mode):
    space = spaces.Dict(a=IMAGE, b=spaces.Tuple((spaces.Discrete(4), spaces.Text(4))))
    factories = [lambda n=n: FrameStack(Noise(space, n), 2, keys="a") for n in (2, 3)]
    envs, buffer = record(SyncVectorEnv(factories, autoreset_mode=mode))
    assert_replays(buffer, play_vector(envs, 9, mode))


def test_sub_envs_that_differ_are_stored_whole(record):
    factories = [lambda p=p: FrameStack(Noise(IMAGE), padding=p) for p in ("reset", "zero")]
    envs, buffer = record(SyncVectorEnv(factories))
    assert_replays(buffer, play_vector(envs, 9))
    assert core_of(buffer).schema.found == ()


def test_a_vector_wrapper_that_changes_observations_hides_the_stack(record):
    inner = SyncVectorEnv([lambda: FrameStack(Counter(), 2)] * 2)
    envs, buffer = record(vector.NormalizeObservation(inner))
    assert_replays(buffer, play_vector(envs, 9))
    assert core_of(buffer).schema.found == ()


def test_a_false_claim_is_caught_in_any_env(record):
    def make(offset):
        def spoil(stack):
            return stack + 1 if stack[-1, 0] == 1102 else stack

        return gym.wrappers.TransformObservation(FrameStack(Counter(offset=offset), 2), spoil, None)

    envs, buffer = record(SyncVectorEnv([partial(make, 0), partial(make, 1000)]), stacked=2)
    play_vector(envs, 1)
    with pytest.raises(gr.InvalidInput, match="older frames"):
        envs.step(NOTHING)
    assert len(buffer) == 2


def test_seeds_and_provenance(record):
    envs, buffer = record(gym.make_vec("CartPole-v1", 2, vectorization_mode="async"))
    play_vector(envs, 2, seed=5)
    (source,) = core_of(buffer).schema.provenance["sources"]
    calls = [[{"seed": seed, "options": None, "source": source["id"]}] for seed in (5, 6)]
    assert stored_resets(buffer) == calls
    facts = [source[key] for key in ("env_id", "num_envs", "autoreset_mode", "fps")]
    assert facts == ["CartPole-v1", 2, "NextStep", 50]
    assert source["wrappers"][-1]["kwargs"] == {"max_episode_steps": 500}


class ForgetfulCartPoles(CartPoleVectorEnv):
    """Like Gymnasium's JAX envs, whose reset leaves an autoreset pending."""

    def reset(self, **arguments):
        ended = self.prev_done
        result = super().reset(**arguments)
        self.prev_done = ended
        return result


def test_an_autoreset_that_outlives_a_reset_is_not_a_step(record):
    envs, buffer = record(ForgetfulCartPoles(2, max_episode_steps=2))
    play_vector(envs, 2)
    envs.reset()
    restarted = envs.step(NOTHING)[0]
    assert len(buffer) == 4
    envs.step(NOTHING)
    np.testing.assert_array_equal(everything(buffer).obs[[2, 5]], restarted)


def test_a_native_env_of_gymnasiums_need_not_say_how_it_resets(record):
    inner = CartPoleVectorEnv(2, max_episode_steps=2)
    inner.metadata = {}  # as in phys2d/Pendulum-v0
    envs, buffer = record(inner)
    assert_replays(buffer, play_vector(envs, 7))
    assert len(buffer) == 10


def test_episodes_that_an_exception_stopped_are_cut_by_the_reset(record):
    inner = counters()
    envs, buffer = record(inner)
    play_vector(envs, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inner.envs[1], "make_info", lambda value: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            envs.step(NOTHING)
    play_vector(envs, 1)
    assert pairs(buffer) == ["100>101", "200>201", "1100>1101", "1200>1201"]
    assert everything(buffer).truncated.tolist() == [True, False, True, False]


def test_a_run_that_its_env_breaks_counts_no_cut_episode_as_finished(tmp_path, monkeypatch):
    broken = partial(Counter, (2,), info=lambda value: {"fine": 1 / (value - 202)})
    spec = gym.envs.registration.EnvSpec("Breaks-v0", lambda: broken())
    monkeypatch.setitem(gym.registry, spec.id, spec)
    settings = {"env": {"id": spec.id, "num_envs": 2}, "run": {"steps": 50}}
    config = load_config({**settings, "output": str(tmp_path / "run")})
    with pytest.raises(ZeroDivisionError), open_recording(config) as recording:
        list(recording.progress)
    assert recorded_in(tmp_path / "run") == Tally(steps=6, episodes=2)
